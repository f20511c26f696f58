"""The searches for the highest speed-up that a fleet can keep up, and for its best split."""

import math
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from kvroute_harness.measures import CAPACITY_MARGIN, Run, Search
from kvroute_harness.simulator.experiment import CAPACITY_PRECISION, MIN_SPEEDUP, Experiment, bracket_speedup
from kvroute_harness.sizing.traffic import SteadyTraffic
from kvroute_harness.sizing.trial import SAMPLE_SCALE, Trial, remedy, reported_run, run_trial

# A sample's capacity is seldom off by more than this factor.
_FIRST_STRIDE = 1.1
_SAMPLED_SPLITS = 8


class _Capacity(msgspec.Struct, frozen=True):
    """The highest speed-up that met the goal, or 0, and the trial that showed it."""

    prefill_workers: int
    speedup: float
    is_at_limit: bool
    trial: Trial | None


def find_capacity(experiment: Experiment) -> Run:
    """Return the run at the highest speed-up that meets the goal under steady traffic."""
    fleets = _Fleets(experiment)
    found = fleets.capacity(*fleets.guess([experiment.fleet.prefill_workers], experiment.speedup))
    return fleets.report(found, Search(question="capacity", goal=experiment.goal))


def find_split(experiment: Experiment) -> Run:
    """Return the run with the number of prefill workers that carries the most: 0, unless a split pays."""
    fleets, workers = _Fleets(experiment), experiment.fleet.workers
    unsplit = fleets.capacity(*fleets.guess([0], experiment.speedup))
    step = math.ceil((workers - 1) / _SAMPLED_SPLITS)
    split = fleets.capacity(*fleets.guess(range(1, workers, step), unsplit.speedup or experiment.speedup))
    tried = {0, split.prefill_workers}
    while step and not split.is_at_limit:
        # One trial just above the best capacity so far rules a neighbour out.
        above = max(MIN_SPEEDUP, split.speedup * (1 + CAPACITY_PRECISION))
        sides = [split.prefill_workers + step, split.prefill_workers - step]
        for count in (each for each in sides if 0 < each < workers and each not in tried):
            tried.add(count)
            if fleets.trial(count, above, 1).meets:
                split = fleets.capacity(count, above)
                break
        else:
            step //= 2
    search = Search(
        question="split",
        goal=experiment.goal,
        unsplit_capacity=unsplit.speedup,
        split_capacity=split.speedup,
        split_prefill_workers=split.prefill_workers,
    )
    pays = split.speedup > unsplit.speedup * (1 + CAPACITY_MARGIN) and not unsplit.is_at_limit
    return fleets.report(split if pays else unsplit, search)


class _Fleets:
    """Tries an experiment's fleet at any speed-up, with any number of prefill workers."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._steady = SteadyTraffic(experiment)

    def trial(self, prefill_workers: int, speedup: float, scale: float) -> Trial:
        return run_trial(self._with(prefill_workers, speedup), self._steady.at(speedup, scale))

    def guess(self, counts: Iterable[int], start: float) -> tuple[int, float]:
        """Return which of these numbers of prefill workers carries the most in short runs, and how much."""
        leaders = list(counts)

        def any_meets(speedup: float) -> bool:
            met = [count for count in leaders if self.trial(count, speedup, SAMPLE_SCALE).meets]
            leaders[:] = met or leaders
            return bool(met)

        low, high = bracket_speedup(any_meets, start, 2.0)
        return leaders[0], low or high

    def capacity(self, prefill_workers: int, start: float) -> _Capacity:
        """Search for the highest speed-up that meets the goal with this many prefill workers."""
        best = None

        def meets(speedup: float) -> bool:
            nonlocal best
            if (trial := self.trial(prefill_workers, speedup, 1)).meets:
                best = trial
            return trial.meets

        low, high = bracket_speedup(meets, start, _FIRST_STRIDE)
        return _Capacity(prefill_workers, low, high == math.inf, best)

    def report(self, found: _Capacity, search: Search) -> Run:
        """Return the run at a capacity. Where that is 0, one slow pass of the workload shows why."""
        if found.trial is None:
            run = self._with(found.prefill_workers, MIN_SPEEDUP).run()
            run.summary.warnings.append(remedy(run))
        else:
            run = reported_run(found.trial, self._steady.at(found.speedup, 1), found.speedup)
            search.noise = found.trial.noise
        search.is_at_limit = found.is_at_limit
        run.summary.capacity, run.summary.search = found.speedup, search
        return run

    def _with(self, prefill_workers: int, speedup: float) -> Experiment:
        fleet = replace(self._experiment.fleet, prefill_workers=prefill_workers)
        return replace(self._experiment, fleet=fleet, speedup=speedup)
