"""One fleet under steady traffic, and whether it meets the goal by more than chance."""

import math
from collections.abc import Callable, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from kvroute_harness.measures import RequestResult, Run, Slo
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.run import TOO_LONG
from kvroute_harness.sizing.traffic import MAX_REQUESTS, Traffic

# A search first looks with runs of this scale, and settles a close call with runs of the second.
SAMPLE_SCALE, CLOSE_CALL_SCALE = 1 / 8, 3
_STANDARD_ERRORS = 3
# A trial is given up once it has this many times the misses that the goal allows.
_HOPELESS = 2
# Latency is rising if it grew by this factor between the halves of a run, and at that pace would pass its
# limit within this many more halves.
_RISE, _HALVES_AHEAD = 1.2, 10
_STEADY_CORRELATION = 0.8


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """How a fleet did. One that was given up has no `run`, and its share covers the requests until then."""

    goal: float
    in_slo: float
    run: Run | None = None
    noise: float = 0.0
    is_rising: bool = False
    # The most requests that were open at once. Workers beyond that number would stand idle.
    peak_requests: int

    @property
    def meets(self) -> bool:
        return self.run is not None and self.in_slo - self.noise >= self.goal and not self.is_rising

    @property
    def is_undecided(self) -> bool:
        """Whether it does not meet the goal, but a longer run might."""
        return self.run is not None and not self.meets and self.in_slo + self.noise >= self.goal


def run_trial(experiment: Experiment, traffic: Traffic, *, may_give_up: bool = True) -> Trial:
    """Run the traffic on the experiment's fleet, and judge the measured part of it."""
    experiment = replace(experiment, workload=traffic.workload, agents=traffic.agents)
    simulation, goal, slo = experiment.simulation(), experiment.goal, experiment.slo
    results, measured = simulation.results, _measured(traffic, experiment.speedup)
    may_give_up = may_give_up and not traffic.agents.agents
    checked, late = measured.start, 0
    missed = served = 0
    for count, ended in enumerate(simulation.run(traffic.agents), 1):
        experiment.on_progress(count)
        if not may_give_up:
            continue
        # In a long queue a request has missed well before it ends.
        due_s = (ended.ended_at_s or 0.0) - slo.slo_ttft_ms / 1000
        while checked < min(len(results), measured.stop) and results[checked].arrived_at_s < due_s:
            late += (results[checked].ttft_ms or math.inf) > slo.slo_ttft_ms
            checked += 1
        if traffic.from_s <= ended.arrived_at_s < traffic.to_s:
            missed, served = missed + (not ended.meets(slo)), served + 1
        if max(late, missed) > _HOPELESS * (1 - goal) * len(measured):
            share = 1 - max(late / max(1, checked - measured.start), missed / max(1, served))
            return Trial(goal=goal, in_slo=share, peak_requests=_peak_requests(results))
    kept = results if traffic.agents.agents else results[measured.start : measured.stop]
    run = experiment.measure(kept, traffic.to_s - traffic.from_s)
    is_judged = 1 < traffic.parts <= len(run.results)
    return Trial(
        goal=goal,
        in_slo=run.summary.in_slo,
        run=run,
        noise=_noise(run.results, traffic.parts, slo) if is_judged else 0.0,
        is_rising=is_judged and _is_rising(run.results, traffic.parts, slo, goal),
        peak_requests=_peak_requests(results),
    )


def reported_run(trial: Trial, traffic: Traffic, speedup: float) -> Run:
    """Return a finished trial's run, with what a report says about its traffic."""
    run, length_s = trial.run, traffic.to_s - traffic.from_s
    assert run is not None
    summary = run.summary
    summary.assumptions.append(
        f"{traffic.origin} The figures cover {summary.requests:,} requests in {length_s:,.0f} s "
        f"({summary.requests / length_s:,.1f} a second), after {max(0, traffic.from_s):,.0f} s of warm-up."
    )
    if traffic.is_cut:
        summary.warnings.append(
            f"A search measures about {MAX_REQUESTS:,} requests at most, or fewer of long prompts, which is "
            "too short at this rate to show a slowly growing queue. Size a part of the traffic, and multiply."
        )
    if not traffic.agents.agents:
        summary.offered_per_s = summary.requests / length_s
        requests, measured = traffic.workload.requests, _measured(traffic, speedup)
        served = [requests[n] for n, result in zip(measured, run.results, strict=True) if not result.error]
        seen = replace(traffic.workload, requests=requests[: measured.start] + served)
        summary.hit_rate_ceiling = seen.hit_rate_ceiling(measured.start) if served else None
    return run


def remedy(run: Run) -> str:
    """Return what to change when a search cannot meet its goal."""
    if count := run.summary.errors.get(TOO_LONG):
        return f"{count:,} requests are longer than a worker's pool: raise --pool-tokens."
    if run.summary.prefill_workers:
        return "Relax the SLO, or change --prefill-workers."
    return "Relax the SLO, or try another policy."


def _measured(traffic: Traffic, speedup: float) -> range:
    """Return the numbers of an open loop's measured requests."""
    times_ms = np.array([request.timestamp_ms for request in traffic.workload.requests])
    return range(*np.searchsorted((times_ms - times_ms[0]) / 1000 / speedup, [traffic.from_s, traffic.to_s]))


def _noise(results: Sequence[RequestResult], parts: int, slo: Slo) -> float:
    """Return how far the share in SLO may be off, from how it varies between the parts of the run.

    Misses come in runs, so the error of independent requests is only a floor. That is needed where repeats go
    exactly alike, since the least change in their order would still move the share.
    """
    shares = [part.mean() for part in np.array_split(np.array([each.meets(slo) for each in results]), parts)]
    by_chance = np.array([each.meets(slo) or each.error == TOO_LONG for each in results])
    variance = max(float(np.var(shares, ddof=1)) / parts, float(by_chance.var()) / len(results))
    return round(_STANDARD_ERRORS * math.sqrt(variance), 6)


def _is_rising(results: Sequence[RequestResult], parts: int, slo: Slo, goal: float) -> bool:
    """Return whether latency rose steadily through the run, so that a longer one would miss the goal."""

    def rises(measure: Callable[[RequestResult], float | None], limit_ms: float) -> bool:
        """Return whether this latency climbs steadily, and will soon pass its limit."""
        times_ms = [ms for each in results if not each.error and (ms := measure(each))]
        if len(times_ms) < parts:
            return False
        levels = np.array([np.quantile(part, goal) for part in np.array_split(times_ms, parts)])
        first, second = (half.mean() for half in np.split(levels, 2))
        if second <= _RISE * first or second + _HALVES_AHEAD * (second - first) <= limit_ms:
            return False
        # A late burst also lifts the second half, but not part after part.
        return bool(np.corrcoef(np.arange(parts), levels)[0, 1] > _STEADY_CORRELATION)

    return rises(lambda r: r.ttft_ms, slo.slo_ttft_ms) or rises(lambda r: r.tpot_ms, slo.slo_tpot_ms)


def _peak_requests(results: Sequence[RequestResult]) -> int:
    arrivals_s = np.array([each.arrived_at_s for each in results])
    ends_s = np.sort([math.inf if each.ended_at_s is None else each.ended_at_s for each in results])
    return int((np.arange(1, len(results) + 1) - np.searchsorted(ends_s, arrivals_s, "right")).max(initial=0))
