"""Fits the weights of the `latency` policy on some workloads, and judges them on others.

python -m benchmarks.simulated.fit_latency --judge CASE... [--fit CASE...]

A case is WORKLOAD@SPEEDUP or WORKLOAD@SPEEDUP@TIMING, and a workload is a trace's path or a generator. To
fit, choose speed-ups at which 80 to 90% of requests can be in SLO. To judge, the speed-up is where the search
for the capacity starts. Every weight starts at 1, so the result owes nothing to the default weights.
"""

import argparse
import statistics

from msgspec.structs import replace

from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload
from kvroute_router.core.policy.weights import Weights
from kvroute_worker.engines.timing import load_timing

_LONG = "block=512,requests=2000,spread=1"
_CHATS = f"chat:{_LONG},rate=4,prefix=512,context=12000,turns=4,input=1500,output=300,pause=90"
_AGENTS = f"agents:{_LONG},rate=2,context=30000,turns=25,input=2000,output=300,pause=30"
_DOCUMENTS = f"shared-prefix:{_LONG},rate=4,prefixes=500,prefix=16384,input=2000,output=150"
# Each at 1.1 times the capacity that `affinity` has on it.
GENERATED = (
    f"{_CHATS}@4.8",
    f"{_AGENTS}@6.2",
    f"{_AGENTS}@1.8@h200-llama-8b",
    f"{_DOCUMENTS}@3.9@h200-llama-8b",
)
# Half the standard pool, so that so few requests overflow the caches.
FITTING_POOL_TOKENS = 524_288
# The prices of the cache come first: until they are about right the fleet collapses, and hides the others'
# effects. The length of a reply is not searched for, but read off the workloads.
SEARCHED = (
    *("common_prompts", "copy", "eviction", "move_steps"),
    *("miss_tokens", "late", "decode", "pool_drain_steps"),
)
# Each pass tries these factors on one weight after another. The first is wide, to cross flat stretches.
PASSES = ((4, 16, 64, 256, 1024), (1 / 4, 4), (1 / 2, 2), (1 / 2, 2))
# Any change reshuffles the placements, so a gain below this is taken for luck.
LEAST_GAIN = 0.002


def in_slo(experiments, weights):
    return statistics.mean(replace(each, weights=weights).run().summary.in_slo for each in experiments)


def uninformed(experiments):
    replies = (request.output_length for each in experiments for request in each.workload.requests)
    return Weights(reply_tokens=round(statistics.mean(replies)), **dict.fromkeys(SEARCHED, 1.0))


def fit(experiments, passes=PASSES):
    weights = uninformed(experiments)
    best = in_slo(experiments, weights)
    for factors in passes:
        for name in SEARCHED:
            for trial in [replace(weights, **{name: getattr(weights, name) * each}) for each in factors]:
                share = in_slo(experiments, trial)
                print(f"{name} {getattr(trial, name):g}: {share:.1%} in SLO, against {best:.1%}", flush=True)
                if share > best + LEAST_GAIN:
                    best, weights = share, trial
    return weights


def experiment(case, fleet):
    spec, speedup, timing, *_ = *case.split("@"), "", ""
    return Experiment(
        workload=load_workload(spec),
        fleet=fleet,
        speedup=float(speedup or 1),
        timing=load_timing(timing or "mock"),
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--fit", nargs="+", default=GENERATED, help="by default, generated workloads")
    parser.add_argument("--judge", nargs="+", required=True)
    parser.add_argument("--workers", type=int, default=FleetSpec().workers)
    parser.add_argument("--pool-tokens", type=int, default=FITTING_POOL_TOKENS, help="while fitting")
    options = parser.parse_args(arguments)
    fleet = FleetSpec(workers=options.workers)
    fitting = [experiment(case, replace(fleet, pool_tokens=options.pool_tokens)) for case in options.fit]
    judging = [experiment(case, fleet) for case in options.judge]
    if {each.workload.name for each in fitting} & {each.workload.name for each in judging}:
        parser.error("A workload that the weights are fitted on cannot judge them.")
    print(weights := fit(fitting), flush=True)
    for case, each in zip(options.judge, judging, strict=True):
        capacity = replace(each, weights=weights).find_capacity(stride=1.0199).summary.capacity
        print(f"held out, {case}: capacity {capacity:.3g}", flush=True)


if __name__ == "__main__":
    main()
