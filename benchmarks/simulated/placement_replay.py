"""The simulator against Dynamo's own offline replay, on the same traces and the same fleet.

python -m benchmarks.simulated.placement_replay FOLDER --dynamo-python PATH

FOLDER holds the traces. PATH is the interpreter that dynamo-peer.sh installs.
Both times include reading the trace.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.sources import load_workload
from kvroute_router.settings.placement import PlacementSettings

ROWS = [
    ("conversation", 4, "round-robin"),
    ("conversation", 4, "dynamo"),
    ("conversation", 5, "dynamo"),
    ("synthetic", 3, "round-robin"),
    ("synthetic", 3, "dynamo"),
    ("agent", 1, "dynamo"),
]
REPLAY = """
import json, sys, time
from dynamo._core import run_mocker_trace_replay
path, speedup, policy = sys.argv[1:]
start = time.process_time()
s = run_mocker_trace_replay(
    [path], extra_engine_args={"engine": {"block_size": 64, "num_gpu_blocks": 16384}}, num_workers=8,
    router_mode="kv_router" if policy == "dynamo" else "round_robin", arrival_speedup_ratio=float(speedup),
    trace_block_size=512, sla_ttft_ms=2000, sla_itl_ms=50, capture_planner_details=False,
).summary
in_slo = s["goodput_completed_requests"] / s["num_requests"]
print(json.dumps([in_slo, s["prefix_cache_reused_ratio"], s["mean_ttft_ms"], time.process_time() - start]))
"""


def ours(path, speedup, policy):
    start = time.process_time()
    experiment = Experiment(
        workload=load_workload(path), placement=PlacementSettings(policy=policy), speedup=speedup
    )
    summary = experiment.run().summary
    return summary.in_slo, summary.hit_rate, summary.ttft_mean_ms, time.process_time() - start


def theirs(python, path, speedup, policy):
    command = [python, "-c", REPLAY, path, str(speedup), policy]
    return json.loads(subprocess.check_output(command, env=os.environ | {"DYN_LOG": "error"}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dynamo-python", required=True)
    options = parser.parse_args()
    print("Each pair is kvroute, then Dynamo.")
    for trace, speedup, policy in ROWS:
        case = str(options.folder / f"{trace}.jsonl"), speedup, policy
        a, b = ours(*case), theirs(options.dynamo_python, *case)
        print(
            f"{trace:12} {speedup} {policy:11}  in SLO {a[0]:.1%} {b[0]:.1%}  hits {a[1]:.1%} {b[1]:.1%}  "
            f"TTFT {a[2]:.0f} {b[2]:.0f} ms  CPU {a[3]:.1f} {b[3]:.1f} s, ratio {a[3] / b[3]:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
