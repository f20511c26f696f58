"""The figures of a run as text, for the terminal's table and the page's."""

from collections.abc import Callable, Sequence

from kvroute_harness.measures import Summary

_MISSING = "-"
_MAX_ERROR_KINDS = 3


def printable(text: str) -> str:
    """Replace control characters, so that text from files and servers cannot steer a terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)


def format_share(value: float | None) -> str:
    return _MISSING if value is None else f"{value:.1%}"


def format_goal(goal: float) -> str:
    return f"{100 * goal:.10g}%"


def format_number(value: float | None) -> str:
    if value is None:
        return _MISSING
    return f"{value:,.0f}" if value >= 100 or value % 1 == 0 else f"{value:.3g}"


def _errors(summary: Summary) -> str:
    kinds = sorted(summary.errors.items(), key=lambda item: -item[1])[:_MAX_ERROR_KINDS]
    listed = ", ".join(f"{printable(kind)}: {count}" for kind, count in kinds)
    return f"{sum(summary.errors.values()):,} ({listed})" if kinds else "0"


def _spread(summary: Summary) -> str:
    counts = summary.requests_by_worker.values()
    return f"{min(counts):,} to {max(counts):,}" if counts else _MISSING


def _prefill_workers(summary: Summary) -> str:
    was_asked = summary.search is not None and summary.search.question == "split"
    return format_number(summary.prefill_workers) if summary.prefill_workers or was_asked else _MISSING


_FIGURES: dict[str, Callable[[Summary], str]] = {
    "Capacity (speed-up)": lambda s: format_number(s.capacity),
    "Workers needed": lambda s: format_number(s.workers_needed),
    "In SLO": lambda s: format_share(s.in_slo),
    "Hit rate": lambda s: format_share(s.hit_rate),
    "Hit rate ceiling": lambda s: format_share(s.hit_rate_ceiling),
    "TTFT mean, ms": lambda s: format_number(s.ttft_mean_ms),
    "TTFT p50, ms": lambda s: format_number(s.ttft_p50_ms),
    "TTFT p99, ms": lambda s: format_number(s.ttft_p99_ms),
    "TTFT max, ms": lambda s: format_number(s.ttft_max_ms),
    "Per token mean, ms": lambda s: format_number(s.tpot_mean_ms),
    "Per token p99, ms": lambda s: format_number(s.tpot_p99_ms),
    "Offered requests/s": lambda s: format_number(s.offered_per_s),
    "Requests/s": lambda s: format_number(s.requests_per_s),
    "Output tokens/s": lambda s: format_number(s.output_tokens_per_s),
    "Requests": lambda s: format_number(s.requests),
    "Errors": _errors,
    "Duration, s": lambda s: format_number(s.duration_s),
    "Speed-up": lambda s: format_number(s.speedup),
    "Workers": lambda s: format_number(s.workers or len(s.requests_by_worker) or None),
    "Prefill workers": _prefill_workers,
    "Requests per worker": _spread,
}


def figure_rows(summaries: Sequence[Summary]) -> list[tuple[str, list[str]]]:
    """Return a row for each figure that some run has, with a cell for each run."""
    rows = [(label, list(map(show, summaries))) for label, show in _FIGURES.items()]
    return [(label, cells) for label, cells in rows if set(cells) != {_MISSING}]
