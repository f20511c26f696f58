"""How a router's CPU grows with prompts and streams, and its memory with the requests it has served.

    python -m benchmarks.router.growth DIR

DIR is the folder given to dynamo-peer.sh, for its tokenizer.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.router.front_cost import MODEL, WARM_UP, kvroute
from benchmarks.router.front_load import Workload, measure, text
from tests.support.processes import KVROUTE

# Each pair differs tenfold in one thing. No prompt shares anything with another.
PAIRS = {
    "a prompt of 1,000 and of 10,000 words": (
        Workload(4, 25, 1, 0, 1000, 0, 4),
        Workload(4, 8, 1, 0, 10_000, 0, 4),
    ),
    "50 and 500 open streams": (Workload(50, 1, 1, 0, 40, 0, 200), Workload(500, 1, 1, 0, 40, 0, 200)),
}
CLIENTS, REPORTS = 128, 12


async def compare_sizes(url, pids, runs):
    for name, pair in PAIRS.items():
        costs = [[], []]
        for run in range(runs):
            for size, load in enumerate(pair):
                figures = await measure(url, MODEL, pids, load, f"{name}/{run}/{size}")
                costs[size].append(figures["cpu_ms_per_request"] * load.clients / pair[0].clients)
        small, large = map(statistics.median, costs)
        print(f"{name}: {large / small:.1f} times the CPU", flush=True)


async def watch_memory(url, router, requests):
    rng = random.Random(0)

    async def client(http, count):
        for _ in range(count):
            body = {"model": MODEL, "messages": [{"role": "user", "content": text(rng, 40)}], "max_tokens": 1}
            async with http.post("/v1/chat/completions", json=body) as response:
                assert response.status == 200, await response.text()
                await response.read()

    each = -(-requests // (REPORTS * CLIENTS))
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        for report in range(1, REPORTS + 1):
            await asyncio.gather(*(client(http, each) for _ in range(CLIENTS)))
            print(
                f"after {report * each * CLIENTS} requests: {router.memory_info().rss >> 20} MiB", flush=True
            )


async def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", type=Path)
    parser.add_argument("--program", default=KVROUTE, help="the kvroute to measure")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--requests", type=int, default=300_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        async with kvroute(folder, args.peer, args.program) as (url, pids):
            await measure(url, MODEL, pids, WARM_UP, -1)
            await compare_sizes(url, pids, args.runs)
    with tempfile.TemporaryDirectory() as folder:
        async with kvroute(folder, args.peer, args.program) as (url, pids):
            await watch_memory(url, psutil.Process(pids[0]), args.requests)


if __name__ == "__main__":
    uvloop.run(main())
