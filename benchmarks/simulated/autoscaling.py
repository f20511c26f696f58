"""An autoscaler that follows kvroute_router_workers_needed, in the simulator, for docs/benchmarks.md.

    python -m benchmarks.simulated.autoscaling wave WORKLOAD [--speedup LOWEST]
    python -m benchmarks.simulated.autoscaling agents SESSIONS [--agents N]

`wave` replays a workload, again and again with new ids, at a rate that rises fourfold and falls back. It
compares the autoscaler with the cheapest schedule that a search finds when it knows the whole wave.
`agents` starts a closed loop on too few workers, and compares the autoscaler with leaving them as they are.
"""

import argparse
import math
from collections import deque

import numpy as np
from msgspec.structs import replace

from kvroute_harness.measures import Slo, measure_window
from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.simulator.run import Simulation
from kvroute_harness.sources import load_workload
from kvroute_router.core.load.demand import SAMPLE_INTERVAL_S, Demand
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import load_timing

RISE, WANTED_IN_SLO = 4, 0.9
HEIGHT_STEP, MAX_SCHEDULES = 1.05, 20
# Kubernetes's defaults, and the time from a new Pod to its first request.
PERIOD_S, TOLERANCE, SCALE_DOWN_WINDOW_S, START_S = 15, 0.1, 300, 60


class Autoscaler:
    """The HorizontalPodAutoscaler's rule, for a metric whose target is an average value of 1."""

    start_s = START_S

    def __init__(self):
        self._wishes = deque()

    def __call__(self, now, replicas, needed):
        self._wishes = self._wishes or deque([(now, replicas)])
        wish = replicas if abs(needed / replicas - 1) <= TOLERANCE else math.ceil(needed)
        self._wishes.append((now, wish))
        while self._wishes[0][0] < now - SCALE_DOWN_WINDOW_S:
            self._wishes.popleft()
        if wish > replicas:
            return min(wish, max(2 * replicas, replicas + 4))
        return min(replicas, max(each for _, each in self._wishes))


class Schedule:
    """With hindsight, workers are ready the moment that they are wanted, and their start costs nothing."""

    start_s = 0

    def __init__(self, plan):
        self.plan = plan

    def __call__(self, now, replicas, needed):
        return self.plan[min(int(now // PERIOD_S), len(self.plan) - 1)]


class ScaledSimulation(Simulation):
    """A worker starts with an empty cache, and is paid for from its order to the end of its drain."""

    def __init__(self, workload, fleet, scaler, until_s, **options):
        super().__init__(workload, fleet, settings := PlacementSettings(), **options)
        self._scaler, self._until_s = scaler, until_s
        self.demand = Demand(self.placer.table, settings.target_tpot_ms)
        self._serving, self._draining, self._ready_at_s = list(self.workers), [], []
        self.worker_s, self.replicas, self.waiting_for_room = 0.0, [], []
        self._at(0.0, self._sample)

    def _sample(self):
        now = self._now
        self._report_coasting(*self.workers)
        records = [worker.record for worker in self._serving + self._draining]
        self.placer.ledger.sessions.expire(now)
        self.demand.sample(records, [self._queue.waiting()], now)
        self.waiting_for_room.append(len(self._queue.lines["cache"]))
        if now and not now % PERIOD_S:
            self._scale(now)
        while self._ready_at_s and self._ready_at_s[0] <= now:
            del self._ready_at_s[0]
            self._serving.append(self.add_worker())
        for worker in [each for each in self._draining if not each.awake]:
            self._draining.remove(worker)
            self.placer.ledger.remove_worker(worker.record)
        self._decode_rows = np.array(sorted(worker.record.row for worker in self._serving))
        if now < self._until_s:
            self.worker_s += SAMPLE_INTERVAL_S * len(self._serving + self._draining + self._ready_at_s)
            self._at(now + SAMPLE_INTERVAL_S, self._sample)

    def _scale(self, now):
        replicas = len(self._serving) + len(self._ready_at_s)
        self.replicas.append(wanted := self._scaler(now, replicas, self.demand.needed.workers))
        self._ready_at_s += [now + self._scaler.start_s] * (wanted - replicas)
        # As a Deployment chooses: those that are not ready, and then the newest.
        for _ in range(replicas - wanted):
            if self._ready_at_s:
                self._ready_at_s.pop()
            else:
                self._draining.append(self._serving.pop())


def make_wave(workload, lowest_speedup, duration_s):
    """The rate follows one period of a cosine."""
    times_s = np.arange(duration_s + 1.0)
    swing = (1 - np.cos(2 * np.pi * times_s / duration_s)) / 2
    replayed_ms = 1000 * np.cumsum(lowest_speedup * (1 + (RISE - 1) * swing))
    source, requests = workload.requests, []
    span_ms = source[-1].timestamp_ms - source[0].timestamp_ms
    stride = 1 + max(max(each.hash_ids, default=0) for each in source)
    for lap in range(math.ceil(replayed_ms[-1] / span_ms)):
        for each in source:
            if (at_ms := lap * span_ms + each.timestamp_ms - source[0].timestamp_ms) <= replayed_ms[-1]:
                ids = tuple(id_ + lap * stride for id_ in each.hash_ids)
                at_s = float(np.interp(at_ms, replayed_ms, times_s))
                requests.append(replace(each, timestamp_ms=1000 * at_s, hash_ids=ids))
    return replace(workload, requests=requests)


def run_wave(wave, fleet, scaler, duration_s, **options):
    """The share in SLO, the worker-hours, and the replicas at each decision."""
    simulation = ScaledSimulation(wave, fleet, scaler, duration_s, **options)
    in_slo = np.mean([result.meets(Slo()) for result in simulation.run()])
    return float(in_slo), simulation.worker_s / 3600, simulation.replicas


def best_in_hindsight(wave, fleet, duration_s, hours, **options):
    """Lowers a schedule from `hours` until it fails. It follows the prompt tokens that arrive around then."""
    at_s = np.array([each.timestamp_ms / 1000 for each in wave.requests])
    tokens = np.array([each.input_length for each in wave.requests])
    offered = []
    for middle_s in range(0, int(duration_s) + 1, PERIOD_S):
        from_s, to_s = max(0, middle_s - duration_s / 20), min(duration_s, middle_s + duration_s / 20)
        offered.append(tokens[(from_s <= at_s) & (at_s < to_s)].sum() / (to_s - from_s))
    shape, enough = np.array(offered) / np.mean(offered) * 3600 / duration_s, {}
    rung = round(math.log(hours, HEIGHT_STEP))
    while rung not in enough and len(enough) < MAX_SCHEDULES:
        plan = np.rint(shape * HEIGHT_STEP**rung).clip(1).astype(int).tolist()
        run = run_wave(wave, replace(fleet, workers=plan[0]), Schedule(plan), duration_s, **options)
        yield run
        enough[rung] = run[0] >= WANTED_IN_SLO
        rung += -1 if enough[rung] else 1


def run_agents(workload, fleet, scaler, agents, **options):
    """After the warm-up: the figures, and the mean number waiting for room. And the replicas."""
    simulation = ScaledSimulation(workload, fleet, scaler, agents.duration, **options)
    deque(simulation.run(agents), maxlen=0)
    run = measure_window("", simulation.results, Slo(), agents.warm_up, agents.duration)
    waiting = np.mean(simulation.waiting_for_room[int(agents.warm_up / SAMPLE_INTERVAL_S) :])
    return run.summary, float(waiting), simulation.replicas


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=["wave", "agents"])
    parser.add_argument("workload")
    parser.add_argument("--speedup", type=float, default=1.0, help="at the wave's low points")
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--workers", type=int, default=4, help="at the start")
    parser.add_argument("--agents", type=int, default=128)
    parser.add_argument("--timing", type=load_timing, default="mock")
    args = parser.parse_args()
    workload, fleet, duration_s = (
        load_workload(args.workload),
        FleetSpec(workers=args.workers),
        60 * args.minutes,
    )
    if args.table == "agents":
        agents = AgentSettings(agents=args.agents, warm_up=duration_s / 2, duration=duration_s)
        for name, scaler in (("fixed", Schedule([args.workers])), ("autoscaler", Autoscaler())):
            s, waiting, replicas = run_agents(workload, fleet, scaler, agents, timing=args.timing)
            print(
                f"{name:11} turns a minute {60 * s.requests_per_s:4.0f}  hits {s.hit_rate:.1%}  "
                f"in SLO {s.in_slo:.1%}  waiting for room {waiting:.1f}  "
                f"TTFT p99 {s.ttft_p99_ms / 1000:.1f} s, longest {s.ttft_max_ms / 1000:.1f} s  "
                f"{replicas[::8]}"
            )
        return

    def show(name, in_slo, hours, replicas):
        print(f"{name:11} in SLO {in_slo:.1%}  worker-hours {hours:.2f}  {replicas[::8]}", flush=True)
        return hours if in_slo >= WANTED_IN_SLO else math.inf

    wave = make_wave(workload, args.speedup, duration_s)
    show("autoscaler", *(ours := run_wave(wave, fleet, Autoscaler(), duration_s, timing=args.timing)))
    runs = best_in_hindsight(wave, fleet, duration_s, ours[1] / 1.2, timing=args.timing)
    best = min((show("hindsight", *run) for run in runs), default=math.inf)
    print(
        f"{ours[1] / best:.2f} times the best"
        if best < math.inf
        else "No schedule that was tried was enough."
    )


if __name__ == "__main__":
    main()
