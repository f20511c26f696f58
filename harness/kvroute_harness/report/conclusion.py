"""What a report opens with: a search's answer, or which run won and by how much, or why none did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvroute_harness.measures import CAPACITY_MARGIN, Summary
from kvroute_harness.report.answers import (
    full_answer,
    is_at_limit,
    is_search,
    meets_goal,
    short_answer,
    split_of,
)
from kvroute_harness.report.comparison import why_unlike
from kvroute_harness.report.figures import format_number, format_share
from kvroute_harness.report.saved import SavedRun

# Shares of all requests. A run that is behind another by more is clearly worse.
_FAILURE_MARGIN, _SLO_MARGIN = 0.01, 0.02


@dataclass(frozen=True)
class _Measure:
    """A figure by which runs can be ranked."""

    value_of: Callable[[Summary], float | None]
    # A clause with a place for the formatted value.
    words: str
    # Given the best value, returns by how much a run may trail it and still be level.
    margin: Callable[[float], float]
    is_lower_better: bool = False
    format: Callable[[float | None], str] = format_number


# The first that sets one run apart decides. Latencies cover only complete replies, so they come last.
_MEASURES = (
    _Measure(lambda run: run.requests_per_s, "it finishes {} requests a second", lambda best: 0.05 * best),
    _Measure(
        lambda run: run.in_slo, "it has {} of its requests in SLO", lambda _: _SLO_MARGIN, format=format_share
    ),
    _Measure(
        lambda run: run.ttft_mean_ms,
        "its mean time to the first token is {} ms",
        lambda best: 0.05 * best,
        True,
    ),
)


def conclude(runs: Sequence[SavedRun]) -> str:
    """Return a report's first sentences. A winner is named only among runs that did the same work."""
    summaries = [saved.run.summary for saved in runs]
    if len(runs) == 1:
        return _describe_alone(summaries[0])
    searches = [each for each in summaries if is_search(each)]
    if reason := why_unlike(runs):
        failures = _failures([each for each in summaries if not is_search(each)])
        return f"{_answers(searches)} No winner is named, because {reason}. {failures}".strip()
    return _rank_searches(searches) if len(searches) == len(runs) else _rank_runs(summaries)


def describe_run(summary: Summary) -> str:
    """Return the end of a sentence that says how a run was made."""
    # Only the simulator knows the size of its fleet.
    source = "measured" if summary.workers is None else "simulated"
    return " ".join(filter(None, [f"was {source}", summary.pace, summary.setup])) + "."


def _describe_alone(summary: Summary) -> str:
    if is_search(summary):
        return full_answer(summary)
    subject = f"{summary.policy} was interrupted. It" if summary.is_interrupted else summary.policy
    return (
        f"{subject} finished {_num_complete(summary):,} of {summary.requests:,} requests, "
        f"with {format_share(summary.in_slo)} in SLO."
    )


def _rank_searches(summaries: list[Summary]) -> str:
    """Rank by the answers alone. Each run ended near the goal, so its other figures say little."""
    answers, able = _answers(summaries), [each for each in summaries if meets_goal(each)]
    if not able:
        return f"{answers} No run wins."
    if any(map(is_at_limit, able)):
        return f"{answers} No winner is named, because the search reached its limit."
    best, *others = sorted(able, key=lambda each: each.workers_needed or -(each.capacity or 0))
    if not others:
        missed = _answers([each for each in summaries if each is not best])
        return f"{best.policy} wins: it {short_answer(best)}. {missed}"
    second = others[0]
    if _are_level(best, second):
        return f"{answers} No run wins: {best.policy} and {second.policy} are level, or within the noise."
    if _failed_share(best) > min(map(_failed_share, others)) + _FAILURE_MARGIN:
        return f"{answers} No winner is named, because {_failures([best])}"
    against = (
        f"{format_number(second.workers_needed or second.capacity)}{split_of(second)} for {second.policy}"
    )
    ratio = _ratio(best.capacity, second.capacity) if best.capacity and second.capacity else ""
    rest = _answers([each for each in summaries if each is not best and each is not second])
    return f"{best.policy} wins: it {short_answer(best)}, against {against}{ratio}. {rest}".strip()


def _are_level(best: Summary, second: Summary) -> bool:
    """Return whether two searches' answers differ by no more than their noise."""
    if best.capacity and second.capacity:
        return best.capacity <= second.capacity * (1 + CAPACITY_MARGIN)
    search = second.search
    might_do_with_fewer = bool(
        search
        and not search.fewer_is_rising
        and (search.fewer_in_slo or 0) + search.fewer_noise >= search.goal
    )
    return (second.workers_needed or 0) - might_do_with_fewer <= (best.workers_needed or 0)


def _rank_runs(summaries: list[Summary]) -> str:
    """Return the verdict on several runs, in which one that failed more requests cannot win."""
    served = [each for each in summaries if _num_complete(each)]
    if len(served) < 2:
        return f"Only {served[0].policy} finished any request." if served else "No run finished a request."
    # A run that fails requests is spared their work, which makes the rest of its figures look good.
    fewest = min(map(_failed_share, served))
    sound = [each for each in served if _failed_share(each) <= fewest + _FAILURE_MARGIN]
    if len(sound) == len(summaries):
        return f"{_rank_sound_runs(sound)} {_failures(summaries)}".strip()
    if len(sound) == 1:
        return (
            f"{_failures(summaries)} No winner is named, because the runs did not finish the same requests."
        )
    return (
        f"{_failures(summaries)} Of {_names(sound)}, {_rank_sound_runs(sound).replace('No run', 'none', 1)}"
    )


def _rank_sound_runs(summaries: list[Summary]) -> str:
    """Return the verdict by the first measure that has a clear leader, or else the trade-off."""
    leaders, most_in_slo = summaries, max(summaries, key=lambda each: each.in_slo)
    for measure in _MEASURES:
        ranked = [(value, each) for each in leaders if (value := measure.value_of(each)) is not None]
        if len(ranked) < len(leaders):
            continue
        ranked.sort(key=lambda pair: pair[0], reverse=not measure.is_lower_better)
        (best, winner), (second, runner_up) = ranked[:2]
        leaders = [each for value, each in ranked if not abs(best - value) > measure.margin(best)]
        if len(leaders) == 1:
            break
    first = max(leaders, key=lambda each: each.in_slo)
    if most_in_slo.in_slo > first.in_slo + _SLO_MARGIN:
        return _trade_off(most_in_slo, first)
    if len(leaders) > 1:
        level = "are within 5% of each other in throughput and in time to the first token"
        return f"No run wins: {_names(leaders)} {level}."
    return (
        f"{winner.policy} wins: {measure.words.format(measure.format(best))}, "
        f"against {measure.format(second)} for {runner_up.policy}{_ratio(best, second)}."
    )


def _trade_off(in_slo: Summary, quick: Summary) -> str:
    """Return the verdict when one run has more requests in SLO and another is quicker."""
    if in_slo.requests_per_s < quick.requests_per_s * 0.99:
        cost = f"finishes {1 - in_slo.requests_per_s / quick.requests_per_s:.0%} fewer requests a second"
    else:
        times = (format_number(each.ttft_mean_ms) for each in (in_slo, quick))
        cost = "its mean time to the first token is {} ms against {}".format(*times)
    return (
        f"No run wins outright: {in_slo.policy} has {format_share(in_slo.in_slo)} of its requests in SLO, "
        f"against {format_share(quick.in_slo)} for {quick.policy}, but {cost}."
    )


def _answers(summaries: Sequence[Summary]) -> str:
    return " ".join(f"{each.policy} {short_answer(each)}." for each in summaries)


def _failures(summaries: Sequence[Summary]) -> str:
    """Return a sentence on the runs that failed more than a few of their requests, or ""."""
    clauses = [
        f"{each.policy} failed {sum(each.errors.values()):,} of {each.requests:,} requests ({share:.0%})"
        for each in sorted(summaries, key=_failed_share, reverse=True)
        if (share := _failed_share(each)) > _FAILURE_MARGIN
    ]
    return f"{', and '.join(clauses)}." if clauses else ""


def _ratio(best: float, second: float) -> str:
    if not second:
        return ""
    return f" ({best / second:.2f} times)" if best > second else f" ({1 - best / second:.0%} less)"


def _names(summaries: Sequence[Summary]) -> str:
    return " and ".join(summary.policy for summary in summaries)


def _failed_share(summary: Summary) -> float:
    return sum(summary.errors.values()) / max(1, summary.requests)


def _num_complete(summary: Summary) -> int:
    return summary.requests - sum(summary.errors.values())
