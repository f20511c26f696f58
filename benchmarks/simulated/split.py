"""Our rule for splitting against two fixed ones, and against no prefill workers: the table of docs/split.md.

python -m benchmarks.simulated.split FOLDER [--traces conversation synthetic agent]

FOLDER holds the three traces. Each figure is the highest speed-up with 90% of requests in SLO, on 8 workers
with the timing h200-llama-8b. The rules share everything but the verdict: the choice of each leg's worker,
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
# Speed-ups, by trace and prefill workers, for each rule. They only say where a search starts.
STARTS = {
    "conversation": {0: (3.97,), 2: (3.5, 1.2, 1.2), 4: (3.5, 3, 3)},
    "synthetic": {0: (4.64,), 2: (4.3, 1, 1), 4: (4.3, 3, 3)},
    "agent": {0: (0.648,), 2: (0.5, 0.1, 0.1), 4: (0.4, 0.3, 0.3)},
}


def split_whatever_it_costs(costs, in_place, decode, prefill, *, is_short):
    return Split("required", prefill)


@contextmanager
def rule_in_force(rule, workload, prefill_workers):
    """Yield an experiment that splits by this rule."""
    fleet = FleetSpec(prefill_workers=prefill_workers, min_remote_prefill_tokens=RULES[rule])
    with nullcontext() if rule == "ours" else patch.object(SplitCosts, "compare", split_whatever_it_costs):
        yield Experiment(workload=workload, fleet=fleet, timing=load_timing("h200-llama-8b"))


def capacity(workload, prefill_workers, rule, start):
    with rule_in_force(rule, workload, prefill_workers) as experiment:
        return replace(experiment, speedup=start).find_capacity(stride=1.0199).summary.capacity


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--traces", nargs="+", choices=STARTS, default=list(STARTS))
    options = parser.parse_args()
    ratios = []
    for trace in options.traces:
        workload = load_workload(str(options.folder / f"{trace}.jsonl"))
        for count, starts in STARTS[trace].items():
            found = {
                rule: capacity(workload, count, rule, start)
                for rule, start in zip(RULES, starts, strict=False)
            }
            line = "  ".join(f"{rule} {each:5.3g}" for rule, each in found.items())
            if count:
                ratios.append(found.pop("ours") / max(found.values()))
                line += f"  ours ÷ the better {ratios[-1]:.2f}"
            print(f"{trace:13} {count} prefill workers  {line}", flush=True)
    print(f"lowest {min(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
