"""Our rule for splitting against two fixed ones: the figures of docs/split.md.

python -m benchmarks.simulated.split FOLDER/conversation.jsonl FOLDER/synthetic.jsonl
python -m benchmarks.simulated.split FOLDER/agent.jsonl --speedup 0.5

It finds the highest speed-up with 90% of requests in SLO, or with --speedup the share in SLO there, on 8
workers with the timing h200-llama-8b. The rules share all but the verdict: the choice of each leg's worker,
admission, and the model of transfers.
"""

import argparse
import statistics
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload
from kvroute_router.core.policy.decision import Split
from kvroute_router.core.policy.split_costs import SplitCosts
from kvroute_worker.engines.timing import load_timing

# Each rule's --min-remote-prefill-tokens.
RULES = {"ours": FleetSpec().min_remote_prefill_tokens, "always": 0, "above 2,048": 2049}
# Speed-ups, by trace and prefill workers, one for each rule. They only say where a search starts.
STARTS = {
    ("conversation", 2): (3.7, 0.44, 0.44),
    ("conversation", 4): (3.5, 2.05, 2.4),
    ("synthetic", 2): (4.4, 0.65, 0.534),
    ("synthetic", 4): (4.2, 2.2, 1.92),
}


def split_whatever_it_costs(costs, in_place, decode, prefill, *, is_short):
    return Split("required", prefill)


@contextmanager
def rule_in_force(rule, workload, prefill_workers):
    """Yield an experiment that splits by this rule."""
    fleet = FleetSpec(prefill_workers=prefill_workers, min_remote_prefill_tokens=RULES[rule])
    with nullcontext() if rule == "ours" else patch.object(SplitCosts, "compare", split_whatever_it_costs):
        yield Experiment(workload=workload, fleet=fleet, timing=load_timing("h200-llama-8b"))


def measure(rule, workload, prefill_workers, start, speedup):
    with rule_in_force(rule, workload, prefill_workers) as experiment:
        if speedup:
            return replace(experiment, speedup=speedup).run().summary.in_slo
        return replace(experiment, speedup=start).find_capacity(stride=1.0199).summary.capacity


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--prefill-workers", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--speedup", type=float)
    options = parser.parse_args()
    ratios = []
    for trace in options.traces:
        workload = load_workload(str(trace))
        for count in options.prefill_workers:
            label, found = f"{trace.stem}, {count} prefill workers:", {}
            for rule, start in zip(RULES, STARTS.get((trace.stem, count), (1.0, 1.0, 1.0)), strict=True):
                found[rule] = measure(rule, workload, count, start, options.speedup)
                print(f"{label:36}{rule:14}{found[rule]:.3g}", flush=True)
            ours, better = found.pop("ours"), max(found.values())
            if ours and better:
                ratios.append(ours / better)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"Ours ÷ the better of the others: lowest {min(ratios):.2f}, geometric mean {mean:.2f}")


if __name__ == "__main__":
    main()
