"""What a report opens with: which run won, by how much, and how each run was made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvroute_harness.measures import Summary
from kvroute_harness.report.figures import format_number, format_share
from kvroute_harness.report.saved import SavedRun


@dataclass(frozen=True)
class _Measure:
    """A figure by which runs can be ranked."""

    value_of: Callable[[Summary], float | None]
    # A clause with a place for the formatted value.
    words: str
    # A run that trails the best by a smaller share than this is level with it.
    margin: float
    is_lower_better: bool = False
    format: Callable[[float | None], str] = format_number


# The first that sets one run apart decides. Latencies cover only complete replies, so they come last.
_MEASURES = (
    _Measure(lambda run: run.capacity, "it carries a speed-up of {}", 0.03),
    _Measure(lambda run: run.workers_needed, "it needs {} workers", 0, is_lower_better=True),
    _Measure(lambda run: run.requests_per_s, "it finishes {} requests a second", 0.05),
    _Measure(lambda run: run.in_slo, "it has {} of its requests in SLO", 0.02, format=format_share),
    _Measure(lambda run: run.ttft_mean_ms, "its mean time to the first token is {} ms", 0.05, True),
)


def conclude(runs: Sequence[SavedRun]) -> str:
    """Return a sentence that names the winning run and its margin, or says why there is none."""
    summaries = [saved.run.summary for saved in runs]
    if len(runs) == 1:
        return _describe_alone(summaries[0])
    # Runs that were saved by an earlier release do not state their pace.
    paces = {summary.pace for summary in summaries} - {""}
    if len(paces) > 1 or len({(saved.workload, saved.slo) for saved in runs}) > 1:
        return "No winner is named, because the runs differ in their workload, pace or SLO."
    leaders = [summary for summary in summaries if _num_complete(summary)]
    if len(leaders) < 2:
        return f"Only {leaders[0].policy} finished any request." if leaders else "No run finished a request."
    for measure in _MEASURES:
        ranked = [(value, each) for each in leaders if (value := measure.value_of(each)) is not None]
        if len(ranked) < len(leaders):
            continue
        ranked.sort(key=lambda pair: pair[0], reverse=not measure.is_lower_better)
        (best, winner), (second, runner_up) = ranked[:2]
        leaders = [each for value, each in ranked if not abs(best - value) > measure.margin * best]
        if len(leaders) == 1:
            ratio = f" ({best / second:.2f} times)" if second else ""
            return (
                f"{winner.policy} wins: {measure.words.format(measure.format(best))}, "
                f"against {measure.format(second)} for {runner_up.policy}{ratio}."
            )
    names = " and ".join(summary.policy for summary in leaders)
    return f"No run wins: {names} are within 5% of each other in throughput and in time to the first token."


def describe_run(summary: Summary) -> str:
    """Return the end of a sentence that says how a run was made."""
    # Only the simulator knows the size of its fleet.
    source = "measured" if summary.workers is None else "simulated"
    return " ".join(filter(None, [f"was {source}", summary.pace, summary.setup])) + "."


def _describe_alone(summary: Summary) -> str:
    found = [
        f", and {measure.words.format(measure.format(value))}"
        for measure in _MEASURES[:2]
        if (value := measure.value_of(summary)) is not None
    ]
    return (
        f"{summary.policy} finished {_num_complete(summary):,} of {summary.requests:,} requests, "
        f"with {format_share(summary.in_slo)} in SLO{''.join(found)}."
    )


def _num_complete(summary: Summary) -> int:
    return summary.requests - sum(summary.errors.values())
