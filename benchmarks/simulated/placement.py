"""The policies against each other in the simulator: the placement tables of docs/benchmarks.md.

python -m benchmarks.simulated.placement FOLDER capacity|tails|fleets|options [--plot docs/capacity.svg]
python -m benchmarks.simulated.placement FOLDER capacity --timing h200-llama-8b

FOLDER holds conversation.jsonl, synthetic.jsonl and agent.jsonl. Each table takes some minutes.
"""

import argparse
from pathlib import Path

from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import PROFILES, load_timing

TRACES = ("conversation", "synthetic", "agent")
# Speed-ups, one for each trace. These only say where a search starts, which saves most of its runs.
STARTS = {
    "latency": (6.02, 7.35, 2.87),
    "affinity": (5.51, 7.04, 2.89),
    "lmetric": (5.2, 6.14, 1.69),
    "dynamo": (4.89, 5.45, 0.46),
}
H200_STARTS = {
    "latency": (3.97, 4.64, 0.648),
    "affinity": (3.58, 4.25, 0.543),
    "lmetric": (3.63, 3.64, 0.215),
}
DYNAMOS_CAPACITY = (4.89, 5.45, 0.451)
FLEETS = {
    "4 workers": (FleetSpec(workers=4), (2.5, 2.85, 0.3)),
    "32 workers": (FleetSpec(workers=32), (25, 36, 20.5)),
    "8, half at half speed": (FleetSpec(worker_speeds=(1, 0.5)), (3.5, 4.6, 0.8)),
}
NEAR_CAPACITY = (6, 7.4, 2.9)
OPTIONS = {
    "defaults": ({}, {}),
    "no targets": ({}, {"target_ttft_ms": None, "target_tpot_ms": None}),
    "peer pull": ({}, {"router_peer_pull": True}),
    "queue": ({}, {"router_queue_threshold": 1}),
    "host tier": ({"host_tokens": 2**22}, {}),
}


def row(label, workloads, speedups, fleet=None, *, search=False, timing="mock", **settings):
    summaries = []
    for workload, speedup in zip(workloads, speedups, strict=True):
        placement = PlacementSettings(**settings)
        experiment = Experiment(
            workload=workload,
            fleet=fleet or FleetSpec(),
            placement=placement,
            speedup=speedup,
            timing=load_timing(timing),
        )
        s = (experiment.find_capacity(stride=1.0199) if search else experiment.run()).summary
        print(
            f"{label:32} {workload.name:20} speed-up {s.speedup:6.3g}  in SLO {s.in_slo:6.1%}  "
            f"hits {s.hit_rate:6.1%}  TTFT mean {s.ttft_mean_ms:6.0f} p99 {s.ttft_p99_ms:6.0f}  "
            f"per token {s.tpot_mean_ms:5.1f}  dropped {sum(s.errors.values())}",
            flush=True,
        )
        summaries.append(s)
    return summaries


def draw(capacities, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"})
    figure, panels = plt.subplots(1, len(TRACES), figsize=(8, 2.1), sharey=True, layout="constrained")
    colours = ["#1f6feb" if policy == "latency" else "#9aa4af" for policy in capacities]
    for number, (panel, trace) in enumerate(zip(panels, TRACES, strict=True)):
        ratios = [each[number] / capacities["dynamo"][number] for each in capacities.values()]
        panel.bar_label(panel.barh(list(capacities), ratios, color=colours), fmt="%.2f×", padding=3)
        panel.set(title=trace, xticks=[], xlim=(0, 1.3 * max(ratios)), ylim=(len(ratios) - 0.5, -0.5))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        "Load served with 90% of requests in SLO, relative to Dynamo's policy (simulated)", size=10
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("table", choices=("capacity", "tails", "fleets", "options"))
    parser.add_argument("--plot", help="with capacity: where to draw it")
    parser.add_argument("--timing", choices=PROFILES, default="mock", help="with capacity")
    options = parser.parse_args()
    workloads = [load_workload(str(options.folder / f"{trace}.jsonl")) for trace in TRACES]
    if options.table == "capacity":
        found = {
            name: row(name, workloads, starts, search=True, timing=options.timing, policy=name)
            for name, starts in (STARTS if options.timing == "mock" else H200_STARTS).items()
        }
        if options.plot:
            draw(
                {name: [each.capacity for each in summaries] for name, summaries in found.items()},
                options.plot,
            )
    elif options.table == "tails":
        for policy in ("latency", "dynamo"):
            row(policy, workloads, DYNAMOS_CAPACITY, policy=policy)
    elif options.table == "fleets":
        for name, (fleet, speedups) in FLEETS.items():
            for policy in STARTS:
                row(f"{name}: {policy}", workloads, speedups, fleet, policy=policy)
    else:
        for name, (fleet, settings) in OPTIONS.items():
            row(name, workloads, NEAR_CAPACITY, FleetSpec(**fleet), **settings)


if __name__ == "__main__":
    main()
