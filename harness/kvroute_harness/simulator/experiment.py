"""The questions asked of the simulator: how a run goes, how much load fits, how many workers are needed."""

import math
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from kvroute_harness.measures import Run, Slo, measure_window, summarize
from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.fleet import MAX_WORKERS, FleetSpec
from kvroute_harness.simulator.run import TOO_LONG, Simulation
from kvroute_harness.workload import Workload
from kvroute_router.core.policy.weights import FITTED, Weights
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import MockTiming

MIN_SPEEDUP, MAX_SPEEDUP = 1 / 64, 1024.0
CAPACITY_PRECISION = 0.02


class Experiment(msgspec.Struct, frozen=True, kw_only=True):
    """A workload, a fleet and a policy, which can be replayed or searched."""

    workload: Workload
    fleet: FleetSpec = FleetSpec()
    placement: PlacementSettings = PlacementSettings()
    timing: MockTiming = MockTiming()
    weights: Weights = FITTED
    agents: AgentSettings = AgentSettings()
    slo: Slo = Slo()
    speedup: float = 1.0
    # The share of requests that the searches want in SLO.
    goal: float = 0.9
    # Told how many requests of the current replay have ended.
    on_progress: Callable[[int], None] = lambda ended: None

    def run(self) -> Run:
        run = self._replay(goal=0.0)
        assert run is not None
        return run

    def find_capacity(self, stride: float = 2.0) -> Run:
        """Return the run at the highest speed-up that meets the goal.

        The search widens from `speedup`, at first by the factor `stride`, and then bisects.
        """
        best, low, high, speedup = None, 0.0, math.inf, self.speedup
        while high > low * (1 + CAPACITY_PRECISION):
            if run := replace(self, speedup=speedup)._replay(self.goal):
                best, low = run, speedup
            else:
                high = speedup
            if (not low and high <= MIN_SPEEDUP) or (high == math.inf and low >= MAX_SPEEDUP):
                break
            speedup = (
                high / stride if not low else low * stride if high == math.inf else math.sqrt(low * high)
            )
            stride = min(2.0, stride**2)
        if best is None:
            best = replace(self, speedup=high).run()
            best.summary.warnings.append(f"Even a speed-up of {high:.3g} misses the goal. {_remedy(best)}")
        elif high == math.inf:
            best.summary.warnings.append("No speed-up misses the goal. The workload is too short to tell.")
        best.summary.capacity = low
        return best

    def find_workers(self) -> Run:
        """Return the run on the fewest workers that meet the goal, found by bisection."""
        # More workers than requests would stand idle.
        most = min(MAX_WORKERS, self.fleet.prefill_workers + len(self.workload.requests))
        best, too_few, enough = None, self.fleet.prefill_workers, most + 1
        workers = min(self.fleet.workers, most)
        while enough - too_few > 1:
            if run := self._with_workers(workers)._replay(self.goal):
                best, enough = run, workers
            else:
                too_few = workers
            workers = (too_few + enough) // 2 if best else min(most, 2 * too_few)
        if best is None:
            best = self._with_workers(most).run()
            best.summary.warnings.append(f"Even {most} workers miss the goal. {_remedy(best)}")
        else:
            best.summary.workers_needed = enough
        return best

    def _with_workers(self, workers: int) -> "Experiment":
        return replace(self, fleet=replace(self.fleet, workers=workers))

    def _replay(self, goal: float) -> Run | None:
        """Replay the workload, but return None as soon as `goal` is out of reach."""
        simulation = Simulation(
            self.workload,
            self.fleet,
            self.placement,
            speedup=self.speedup,
            timing=self.timing,
            weights=self.weights,
        )
        count, misses = len(self.workload.requests), 0
        for ended, result in enumerate(simulation.run(self.agents), 1):
            self.on_progress(ended)
            misses += not result.meets(self.slo)
            if (count - misses) / count < goal and not self.agents.agents:
                return None
        policy, results = self.placement.policy, simulation.results
        if self.agents.agents:
            end_s = self.agents.duration or max(result.ended_at_s or 0.0 for result in results)
            run = measure_window(policy, results, self.slo, self.agents.warm_up, end_s)
        else:
            run = Run(summary=summarize(policy, results, self.slo), results=results)
        summary = run.summary
        summary.speedup, summary.workers = self.speedup, self.fleet.workers
        decoders = map(str, range(self.fleet.prefill_workers, self.fleet.workers))
        summary.requests_by_worker = dict.fromkeys(decoders, 0) | summary.requests_by_worker
        return run if summary.in_slo >= goal else None


def _remedy(run: Run) -> str:
    if count := run.summary.errors.get(TOO_LONG):
        return f"{count:,} requests are longer than a worker's pool: raise --pool-tokens."
    return "Relax the SLO."
