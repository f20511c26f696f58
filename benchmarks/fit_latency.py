"""Fits the weights of the `latency` policy on some workloads, and judges them on others.

python -m benchmarks.fit_latency --fit WORKLOAD@SPEEDUP... --judge WORKLOAD@SPEEDUP... [--seed N]

A workload is a trace's path or a generator. Choose speed-ups at which about 90% of requests are in SLO.
Each round scales a few weights at random, and keeps the change if more requests are in SLO.
"""

import argparse
import random
import statistics

from msgspec.structs import asdict, replace

from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload
from kvroute_router.core.policy.weights import FITTED
from kvroute_worker.engines.timing import load_timing

CHANGED_PER_ROUND = 3
# Any change reshuffles the placements, so a gain below this is taken for luck.
LEAST_GAIN = 0.002


def in_slo(experiments, weights):
    return [replace(experiment, weights=weights).run().summary.in_slo for experiment in experiments]


def fit(experiments, weights, rounds, rng):
    best = statistics.mean(in_slo(experiments, weights))
    for number in range(rounds):
        changed = rng.sample(sorted(asdict(weights).items()), CHANGED_PER_ROUND)
        scaled = {name: float(f"{value * rng.lognormvariate(0, 0.7):.2g}") for name, value in changed}
        share = statistics.mean(in_slo(experiments, replace(weights, **scaled)))
        print(f"round {number}: {share:.1%} against {best:.1%} with {scaled}", flush=True)
        if share > best + LEAST_GAIN:
            best, weights = share, replace(weights, **scaled)
    return weights


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", nargs="+", required=True)
    parser.add_argument("--judge", nargs="+", required=True)
    parser.add_argument("--workers", type=int, default=FleetSpec().workers)
    parser.add_argument("--pool-tokens", type=int, default=FleetSpec().pool_tokens)
    parser.add_argument("--timing", default="mock")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    fleet = FleetSpec(workers=options.workers, pool_tokens=options.pool_tokens)

    def experiment(case):
        spec, _, speedup = case.partition("@")
        return Experiment(
            workload=load_workload(spec),
            fleet=fleet,
            speedup=float(speedup or 1),
            timing=load_timing(options.timing),
        )

    fitting, judging = ([experiment(case) for case in cases] for cases in (options.fit, options.judge))
    if {each.workload.name for each in fitting} & {each.workload.name for each in judging}:
        parser.error("A workload that the weights are fitted on cannot judge them.")
    weights = fit(fitting, FITTED, options.rounds, random.Random(options.seed))
    print(weights)
    for case, before, after in zip(
        options.judge, in_slo(judging, FITTED), in_slo(judging, weights), strict=True
    ):
        print(f"held out, {case}: {before:.1%} in SLO with the default weights, {after:.1%} with these")


if __name__ == "__main__":
    main()
