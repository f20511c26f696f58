"""Turns a minute against the number of agents, in the simulator: the agent tables of docs/benchmarks.md.

python -m benchmarks.simulated.agents SESSIONS [--agents N...] [--policy NAME...] >> rows.jsonl
python -m benchmarks.simulated.agents rows.jsonl --plot docs/agents.svg
"""

import argparse
import json
from pathlib import Path

from msgspec.structs import replace

from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import PROFILES

COLOURS = {"latency": "#1f6feb", "affinity": "#57606a", "lmetric": "#9aa4af", "dynamo": "#d4a72c"}


def behind_system_prompt(workload, tokens):
    blocks = tokens // workload.block_size
    ids, added = tuple(range(-blocks, 0)), blocks * workload.block_size
    requests = [
        replace(r, input_length=added + r.input_length, hash_ids=ids + r.hash_ids) for r in workload.requests
    ]
    return replace(workload, requests=requests)


def measure(workload, policy, agents, workers):
    summary = (
        Experiment(
            workload=workload,
            fleet=FleetSpec(workers=workers),
            placement=PlacementSettings(policy=policy),
            timing=PROFILES["h200-llama-8b"],
            agents=AgentSettings(agents=agents, warm_up=300, duration=1500),
        )
        .run()
        .summary
    )
    return {
        "policy": policy,
        "agents": agents,
        "turns_per_minute": round(60 * summary.requests_per_s, 1),
        "hit_rate": round(summary.hit_rate, 3),
        "ttft_p50_s": round(summary.ttft_p50_ms / 1000, 2),
        "ttft_max_s": round(summary.ttft_max_ms / 1000),
        "errors": summary.errors,
    }


def draw(rows, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for policy, colour in COLOURS.items():
        if points := sorted(
            (row["agents"], row["turns_per_minute"]) for row in rows if row["policy"] == policy
        ):
            axes.plot(*zip(*points, strict=True), marker="o", color=colour, label=policy)
    axes.set(xlabel="Agents at once (simulated)", ylabel="Turns a minute", ylim=(0, None))
    axes.set_xticks(sorted({row["agents"] for row in rows}))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(COLOURS), loc="lower center")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--agents", type=int, nargs="+", default=(24, 40, 64, 128))
    parser.add_argument("--policy", nargs="+", default=list(COLOURS))
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--system-tokens", type=int, default=0)
    parser.add_argument("--plot", help="draw the rows of an earlier run here")
    options = parser.parse_args()
    if options.plot:
        draw([json.loads(line) for line in Path(options.file).read_text().splitlines()], options.plot)
        return
    workload = behind_system_prompt(load_workload(options.file), options.system_tokens)
    for policy in options.policy:
        for agents in options.agents:
            print(json.dumps(measure(workload, policy, agents, options.workers)), flush=True)


if __name__ == "__main__":
    main()
