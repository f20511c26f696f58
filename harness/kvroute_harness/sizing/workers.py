"""The search for the fewest workers that meet the goal under steady traffic."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from kvroute_harness.measures import Run, Search
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import MAX_WORKERS
from kvroute_harness.sizing.traffic import SteadyTraffic, Traffic
from kvroute_harness.sizing.trial import (
    CLOSE_CALL_SCALE,
    SAMPLE_SCALE,
    Trial,
    remedy,
    reported_run,
    run_trial,
)

# A fleet is a close call unless it is above the goal by this many times its noise.
_SURE_NOISES = 3


def find_workers(experiment: Experiment) -> Run:
    """Return the run on the fewest workers that meet the goal or, if none do, on those that come closest."""

    def trial(traffic: Traffic, workers: int, may_give_up: bool = True) -> Trial:
        sized = replace(experiment, fleet=replace(experiment.fleet, workers=workers))
        return run_trial(sized, traffic, may_give_up=may_give_up)

    def finished(workers: int) -> Trial:
        return tried[workers] if tried[workers].run else trial(traffic, workers, may_give_up=False)

    steady, least = SteadyTraffic(experiment), experiment.fleet.prefill_workers + 1
    traffic = steady.at(experiment.speedup, SAMPLE_SCALE)
    best, tried = search_workers(partial(trial, traffic), least, least)
    traffic = steady.at(experiment.speedup, 1)
    best, tried = search_workers(partial(trial, traffic), least, best)
    if _is_close_call(best, tried):
        longer = steady.at(experiment.speedup, CLOSE_CALL_SCALE)
        if longer.to_s - longer.from_s > 1.1 * (traffic.to_s - traffic.from_s):
            traffic = longer
            hopeless = {size: each for size, each in tried.items() if size < best - 1 and not each.run}
            best, tried = search_workers(lambda size: hopeless.get(size) or trial(longer, size), least, best)
    found = finished(best)
    run = reported_run(found, traffic, experiment.speedup)
    search = run.summary.search = Search(question="workers", goal=experiment.goal, noise=found.noise)
    if found.in_slo >= found.goal and not found.is_rising:
        run.summary.workers_needed = best
        if not found.meets:
            run.summary.warnings.append(
                "No fleet passes the goal by more than the noise. This one does best."
            )
        if best > least:
            fewer = finished(best - 1)
            search.fewer_in_slo, search.fewer_noise = fewer.in_slo, fewer.noise
            search.fewer_is_rising = fewer.is_rising
    else:
        run.summary.warnings.append(remedy(run))
    return run


def search_workers(trial: Callable[[int], Trial], least: int, start: int) -> tuple[int, dict[int, Trial]]:
    """Return the fewest workers that meet the goal, or else the best, and every trial that was made.

    More workers can do worse, since they spread a prefix over more caches. So the share in SLO is taken to
    rise to one peak, which may be narrow, and not to rise for ever.
    """
    tried: dict[int, Trial] = {}

    def meets(workers: int) -> bool:
        if workers not in tried:
            tried[workers] = trial(workers)
        return tried[workers].meets

    def below(workers: int) -> int:
        return max((each for each in tried if each < workers), default=least - 1)

    best, step = start, 1
    while not meets(best) and best < min(MAX_WORKERS, least - 1 + tried[best].peak_requests):
        best, step = min(MAX_WORKERS, start + step), 2 * step
    while not meets(best):
        # The peak lies on one side of the best fleet so far.
        best = max(sorted(tried), key=lambda each: tried[each].in_slo)
        above = min((each for each in tried if each > best), default=best)
        if not (sides := sorted({(below(best) + best + 1) // 2, (best + above) // 2} - {best})):
            return best, tried
        best = next(filter(meets, sides), best)
    step = 1
    while True:
        if best - below(best) > 1:
            fewer = max(best - step, (below(best) + best) // 2)
        elif best - 2 >= least:
            # Placing in turn can suit one size much better than the next.
            fewer = best - 2
            if not meets(fewer):
                break
        else:
            break
        if meets(fewer):
            best, step = fewer, 2 * step
    return best, tried


def _is_close_call(best: int, tried: dict[int, Trial]) -> bool:
    found = tried[best]
    is_tight = found.meets and found.in_slo - _SURE_NOISES * found.noise < found.goal
    return is_tight or any(trial.is_undecided for workers, trial in tried.items() if workers <= best)
