"""What a search found, in words: the answer, and how sure it is."""

from kvroute_harness.measures import Search, Summary
from kvroute_harness.report.figures import format_goal, format_number, format_share
from kvroute_router.observe.wording import counted


def is_search(summary: Summary) -> bool:
    # Runs of the first format have only the answer.
    return bool(summary.search or summary.workers_needed or summary.capacity is not None)


def meets_goal(summary: Summary) -> bool:
    return bool(summary.workers_needed or summary.capacity)


def is_at_limit(summary: Summary) -> bool:
    return bool(summary.search and summary.search.is_at_limit)


def short_answer(summary: Summary) -> str:
    """Return what follows a run's name in a sentence that gives its search's answer."""
    if summary.workers_needed:
        return f"needs {counted(summary.workers_needed, 'worker')}"
    if summary.capacity is None:
        return "misses the goal with any number of workers"
    if not summary.capacity:
        is_near = summary.search is not None and summary.in_slo >= summary.search.goal
        return f"{'does not clearly pass' if is_near else 'misses'} the goal at any speed-up"
    amount = f"{'at least ' * is_at_limit(summary)}{format_number(summary.capacity)}"
    return f"carries a speed-up of {amount}{split_of(summary)}"


def split_of(summary: Summary) -> str:
    """Return the words that follow a capacity to say how the fleet was split, if that was the question."""
    if not summary.search or summary.search.question != "split":
        return ""
    return f" with {counted(summary.prefill_workers or 0, 'prefill worker')} of {summary.workers}"


def full_answer(summary: Summary) -> str:
    """Return a sentence with one search's answer, its goal and its load."""
    search, answer = summary.search, f"{summary.policy} {short_answer(summary)}"
    if search is None or not meets_goal(summary):
        return f"{answer}."
    load = f"under load {summary.pace}"
    if summary.offered_per_s:
        load = f"at {format_number(summary.offered_per_s)} requests a second"
    advice = ""
    if search.question == "split" and not search.is_at_limit:
        advice = "Split: " if summary.prefill_workers else "Do not split: "
    return f"{advice}{answer}, to keep {format_goal(search.goal)} in SLO {load}."


def evidence(summary: Summary) -> str:
    """Return the sentences that say how sure a search's answer is, and what came next to it."""
    if (search := summary.search) is None:
        return ""
    share = _with_noise(summary.in_slo, search.noise)
    if search.question == "workers":
        workers = summary.workers or 0
        if not summary.workers_needed:
            return f"The best fleet, of {counted(workers, 'worker')}, has {share} in SLO."
        return f"With {counted(workers, 'worker')}, {share} of requests are in SLO.{_fewer(search, workers)}"
    if search.is_at_limit:
        return "No speed-up that the search tries misses the goal, so the capacity is not known."
    if not summary.capacity:
        return f"At a speed-up of {format_number(summary.speedup)}, {share} of requests are in SLO."
    return f"At its capacity, {share} of requests are in SLO.{_other_split(search, summary)}"


def _fewer(search: Search, workers: int) -> str:
    """Return a sentence on how the fleet does with one worker fewer, if that was tried."""
    if search.fewer_in_slo is None:
        return ""
    if search.fewer_in_slo + search.fewer_noise < search.goal:
        verdict = "which misses the goal"
    elif search.fewer_is_rising:
        verdict = "but latency was still rising at the end"
    else:
        verdict = f"which is within the noise of the goal, so {workers - 1:,} might do"
    return f" With {workers - 1:,} it is {_with_noise(search.fewer_in_slo, search.fewer_noise)}, {verdict}."


def _other_split(search: Search, summary: Summary) -> str:
    """Return a sentence on the choice that lost: no split, or else the best split."""
    if search.question != "split":
        return ""
    if summary.prefill_workers:
        if not search.unsplit_capacity:
            return " Without prefill workers it misses the goal at any speed-up."
        return f" Without prefill workers it carries {format_number(search.unsplit_capacity)}."
    if not search.split_capacity:
        return " Every split that was tried misses the goal at any speed-up."
    best = counted(search.split_prefill_workers or 0, "prefill worker")
    level = ", which is no clear gain" if search.split_capacity > (summary.capacity or 0) else ""
    return f" The best split, with {best}, carries {format_number(search.split_capacity)}{level}."


def _with_noise(share: float, noise: float) -> str:
    return f"{format_share(share)} ± {100 * noise:.1f}" if noise else format_share(share)
