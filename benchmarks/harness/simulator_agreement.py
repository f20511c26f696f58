"""A live load test through NATS and mock workers, against `simulate` on the router's recording of it.

python -m benchmarks.harness.simulator_agreement [--speedup-ratio 0.4] [--policy latency] [--workload SPEC]

The workers run at another speed than the simulator assumes, so only calibration can make the two agree.
"""

import argparse
import asyncio
import shutil

from tests.support.live_fleet import deployment, router, run_json

# The chats that are open at once about fill the four pools, so that eviction matters.
WORKLOAD = "chat:requests=360,rate=8,prefix=2048,context=4096,turns=6,input=512,output=48,pause=4"
WORKERS, POOL_TOKENS, BLOCK_SIZE = 4, 65_536, 64
MEANS = ("ttft_mean_ms", "tpot_mean_ms")


async def measure(options):
    with deployment() as processes:
        recording = processes.folder / "recording.jsonl"
        workers = processes.worker(
            *("builtin", "--engine", "mock", "--num-workers", WORKERS),
            *("--block-size", BLOCK_SIZE, "--num-gpu-blocks", POOL_TOKENS // BLOCK_SIZE),
            *("--speedup-ratio", options.speedup_ratio),
        )
        policy = ("--policy", options.policy)
        async with router(processes, workers, WORKERS, *policy, "--record", recording) as url:
            live = run_json("loadtest", url, "--workload", options.workload)
        if options.keep:
            shutil.copy(recording, options.keep)
        simulate = ("simulate", recording, *policy, "--workers", WORKERS, "--pool-tokens", POOL_TOKENS)
        runs = {
            "live": live,
            "calibrated": run_json(*simulate, "--calibrate"),
            "default": run_json(*simulate),
        }
    for name, run in runs.items():
        points = 100 * (run["hit_rate"] - live["hit_rate"])
        ttft, tpot = (f"{run[key]:.1f} ms ({run[key] / live[key] - 1:+.0%})" for key in MEANS)
        print(
            f"{name:>10}: hit rate {run['hit_rate']:.1%} ({points:+.1f} points), mean TTFT {ttft}, "
            f"per token {tpot}, {sum(run['errors'].values())} errors"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--speedup-ratio", type=float, default=0.4)
    parser.add_argument("--policy", default="latency")
    parser.add_argument("--workload", default=WORKLOAD)
    parser.add_argument("--keep", metavar="FILE", help="copy the recording here")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
