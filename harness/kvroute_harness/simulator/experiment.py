"""A workload on a simulated fleet: how one pass of it goes, and how fast that pass can be."""

import math
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from kvroute_harness.measures import RequestResult, Run, Slo, measure_window, summarize
from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.simulator.run import Simulation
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
        """Return the run at the highest speed-up at which one pass of the workload meets the goal.

        That is how benchmarks on long traces are compared. `sizing` finds what a fleet can keep up.
        """
        met: dict[float, Run | None] = {}

        def meets(speedup: float) -> bool:
            met[speedup] = replace(self, speedup=speedup)._replay(self.goal)
            return met[speedup] is not None

        low, high = bracket_speedup(meets, self.speedup, stride)
        best = met.get(low) or replace(self, speedup=high).run()
        best.summary.capacity = low
        return best

    def simulation(self) -> Simulation:
        """Return a new simulation of this experiment, which has not yet run."""
        return Simulation(
            self.workload,
            self.fleet,
            self.placement,
            speedup=self.speedup,
            timing=self.timing,
            weights=self.weights,
        )

    def measure(self, results: list[RequestResult], duration_s: float | None = None) -> Run:
        """Return the run that these results of a simulation make."""
        policy, fleet = self.placement.policy, self.fleet
        if self.agents.agents:
            end_s = self.agents.duration or max(result.ended_at_s or 0.0 for result in results)
            run = measure_window(policy, results, self.slo, self.agents.warm_up, end_s)
        else:
            run = Run(summary=summarize(policy, results, self.slo, duration_s), results=results)
        summary = run.summary
        summary.speedup, summary.workers = self.speedup, fleet.workers
        summary.prefill_workers = fleet.prefill_workers
        decoders = map(str, range(fleet.prefill_workers, fleet.workers))
        summary.requests_by_worker = dict.fromkeys(decoders, 0) | summary.requests_by_worker
        return run

    def _replay(self, goal: float) -> Run | None:
        """Replay the workload, but return None as soon as `goal` is out of reach."""
        simulation = self.simulation()
        count, misses = len(self.workload.requests), 0
        for ended, result in enumerate(simulation.run(self.agents), 1):
            self.on_progress(ended)
            misses += not result.meets(self.slo)
            if (count - misses) / count < goal and not self.agents.agents:
                return None
        run = self.measure(simulation.results)
        return run if run.summary.in_slo >= goal else None


def bracket_speedup(meets: Callable[[float], bool], start: float, stride: float) -> tuple[float, float]:
    """Return the highest speed-up that was found to meet a goal, or 0, and the lowest that missed, or inf.

    The search widens from `start`, at first by the factor `stride`, and then bisects.
    """
    low, high, speedup = 0.0, math.inf, start
    while high > low * (1 + CAPACITY_PRECISION):
        low, high = (speedup, high) if meets(speedup) else (low, speedup)
        if (not low and high <= MIN_SPEEDUP) or (high == math.inf and low >= MAX_SPEEDUP):
            break
        speedup = high / stride if not low else low * stride if high == math.inf else math.sqrt(low * high)
        stride = min(2.0, stride**2)
    return low, high
