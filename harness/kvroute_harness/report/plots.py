"""The report's plots, as SVG. They name runs by colour alone, so no text from outside enters them."""

import io
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from kvroute_harness.measures import RequestResult, Run, Slo, Summary, summarize

# Okabe and Ito's palette, which readers with colour blindness can tell apart, then two more.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#8c6d31", "#7b68ee")
_GREY = "#667085"
_CURVE_POINTS = 400
_MAX_TIME_BINS = 30
_MIN_REQUESTS_PER_BIN = 15
_MEAN_TTFT_MS = attrgetter("ttft_mean_ms")


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def draw_plots(runs: Sequence[Run], slo: Slo) -> Iterator[tuple[str, str]]:
    """Yield the title and the SVG of each plot for which some run has data."""
    summaries = [run.summary for run in runs]
    has_ceiling = any(summary.hit_rate_ceiling is not None for summary in summaries)
    plots: dict[str, Callable[[Axes], None]] = {
        "Capacity: the highest speed-up in SLO": lambda axes: _answers(
            axes, [s.capacity for s in summaries], ".3g"
        ),
        "Workers needed": lambda axes: _answers(axes, [s.workers_needed for s in summaries], "d"),
        "Time to first token": lambda axes: _distribution(axes, runs, lambda r: r.ttft_ms, slo.slo_ttft_ms),
        "Time per output token": lambda axes: _distribution(axes, runs, lambda r: r.tpot_ms, slo.slo_tpot_ms),
        "Mean time to first token, over the run": lambda axes: _over_time(axes, runs, _MEAN_TTFT_MS, "ms"),
        "Hit rate, over the run": lambda axes: _over_time(axes, runs, _hit_percent, "% of prompt tokens"),
        "Hit rate" + "; a line marks the ceiling" * has_ceiling: lambda axes: _hit_rates(axes, runs),
        "Requests per worker": lambda axes: _spread(axes, runs),
    }
    for title, draw in plots.items():
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": title, "font.size": 9}):
            figure = Figure(figsize=(5.6, 3.1), layout="constrained")
            axes = figure.subplots()
            draw(axes)
            if axes.has_data():
                axes.spines[["top", "right"]].set_visible(False)
                axes.grid(axis="y", alpha=0.25)
                axes.set_axisbelow(True)
                svg = io.StringIO()
                figure.savefig(
                    svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
                )
                yield title, svg.getvalue()[svg.getvalue().index("<svg") :]


def _distribution(
    axes: Axes, runs: Sequence[Run], measure: Callable[[RequestResult], float | None], limit_ms: float
) -> None:
    """Plot each run's cumulative distribution of a latency, with a line at the SLO."""
    shares = np.linspace(0, 1, _CURVE_POINTS)
    for index, run in enumerate(runs):
        if values := [ms for result in run.results if not result.error and (ms := measure(result))]:
            axes.plot(np.quantile(values, shares), shares, color=colour(index))
    if axes.has_data():
        axes.axvline(limit_ms, color=_GREY, linestyle=":")
        axes.annotate("SLO", (limit_ms, 0.02), (-4, 0), textcoords="offset points", color=_GREY, ha="right")
        axes.set(xscale="log", xlabel="ms", ylabel="replies at least this quick", ylim=(0, 1.02))
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 1000 * low else (1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _over_time(
    axes: Axes, runs: Sequence[Run], measure: Callable[[Summary], float | None], unit: str
) -> None:
    """Plot a measure of each run's complete requests, in bins by their time of arrival."""
    for index, run in enumerate(runs):
        results = sorted((result for result in run.results if not result.error), key=lambda r: r.arrived_at_s)
        size = max(_MIN_REQUESTS_PER_BIN, -(-len(results) // _MAX_TIME_BINS))
        bins = [results[start : start + size] for start in range(0, len(results), size)]
        values = [(part[len(part) // 2].arrived_at_s, measure(summarize("", part, Slo()))) for part in bins]
        if points := [(at_s, value) for at_s, value in values if value is not None]:
            axes.plot(*zip(*points, strict=True), color=colour(index), marker=".")
    axes.set(xlabel="seconds", ylabel=unit, ylim=(0, None))


def _hit_percent(summary: Summary) -> float | None:
    return None if summary.hit_rate is None else 100 * summary.hit_rate


def _bars(axes: Axes, values: Sequence[float | None], number_format: str) -> None:
    for index, value in enumerate(values):
        if value is not None:
            bar = axes.bar(index, value, width=0.6, color=colour(index))
            label = format(value, number_format)
            axes.bar_label(bar, [label], label_type="center", bbox={"color": "white", "pad": 2})
    axes.set(xticks=[], xlim=(-1, len(values)))


def _answers(axes: Axes, values: Sequence[float | None], number_format: str) -> None:
    # A lone bar would only repeat the headline.
    if len(values) > 1:
        _bars(axes, values, number_format)
        axes.yaxis.set_major_locator(MaxNLocator(integer=number_format == "d"))


def _hit_rates(axes: Axes, runs: Sequence[Run]) -> None:
    _bars(axes, [run.summary.hit_rate for run in runs], ".1%")
    for index, run in enumerate(runs):
        if (ceiling := run.summary.hit_rate_ceiling) is not None:
            axes.hlines(ceiling, index - 0.4, index + 0.4, color=_GREY)
    axes.set(ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _spread(axes: Axes, runs: Sequence[Run]) -> None:
    width = 0.8 / len(runs)
    for index, run in enumerate(runs):
        counts = sorted(run.summary.requests_by_worker.values(), reverse=True)
        axes.bar(np.arange(len(counts)) + 0.6 + (index + 0.5) * width, counts, width, color=colour(index))
    axes.set(xlabel="workers, busiest first")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
