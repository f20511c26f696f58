"""Mean TTFT of `--policy latency` against round robin, on chats that fit two pools but outgrow one.

python -m benchmarks.live.multi_turn
python -m benchmarks.live.multi_turn --engine-url URL --engine-url URL

The first starts two torch workers. The second needs two vLLM servers with pools of 4,096 tokens.
Any other flag goes to `kvroute worker`.
"""

import argparse
import asyncio

from tests.support.live_fleet import deployment, router, run_json

# Eight chats of eight turns, which come to about 6,000 tokens in all.
WORKLOAD = "chat:requests=64,rate=1000,prefix=0,context=512,turns=8,input=24,output=4,spread=0.2,block=32"
POOL_TOKENS = 4096
BLOCK_SIZE = 32
ROUTERS = {"round-robin": ("--router-mode", "round-robin"), "latency": ("--policy", "latency")}


async def measure(options, worker_flags):
    if options.engine_url:
        engine = ["--engine", "vllm", *(word for url in options.engine_url for word in ("--engine-url", url))]
    else:
        engine = [
            "--num-workers",
            2,
            "--block-size",
            BLOCK_SIZE,
            "--num-gpu-blocks",
            POOL_TOKENS // BLOCK_SIZE,
        ]
    num_workers, runs = len(options.engine_url) or 2, {}
    with deployment() as processes:
        workers = processes.worker(*engine, *worker_flags)
        # Each run draws new tokens, so it gains nothing from the caches that the other left.
        for name, flags in ROUTERS.items():
            async with router(processes, workers, num_workers, *flags) as url:
                if not runs:
                    run_json("loadtest", url, "--workload", WORKLOAD, "--max-requests", 2, "--concurrency", 2)
                load = ["--workload", options.workload, "--concurrency", options.concurrency]
                saving = ["--save", options.save] if options.save else []
                runs[name] = run = run_json("loadtest", url, "--name", name, *load, *saving)
            print(
                f"{name}: mean TTFT {run['ttft_mean_ms']:.0f} ms, p99 {run['ttft_p99_ms']:.0f} ms, hit rate "
                f"{run['hit_rate'] or 0:.1%} of {run['hit_rate_ceiling']:.1%}, {run['duration_s']:.0f} s, "
                f"{sum(run['errors'].values())} errors, spread {list(run['requests_by_worker'].values())}",
                flush=True,
            )
    print(
        f"latency / round-robin: {runs['latency']['ttft_mean_ms'] / runs['round-robin']['ttft_mean_ms']:.2f}"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--engine-url", action="append", default=[])
    parser.add_argument("--workload", default=WORKLOAD)
    parser.add_argument("--concurrency", type=int, default=2)
    parser.add_argument("--save", help="keep the runs in this file, for --compare")
    asyncio.run(measure(*parser.parse_known_args()))


if __name__ == "__main__":
    main()
