"""How many engines a sidecar carries, with real processes, ZeroMQ and NATS.

    python -m benchmarks.engines.sidecars idle      # 1,000 idle engines under one sidecar
    python -m benchmarks.engines.sidecars busy      # 300 that each store and remove 20,000 tokens a second
    python -m benchmarks.engines.sidecars three     # three sidecars share 90 of those, and one is killed
    python -m benchmarks.engines.sidecars busy --engines 40 --baseline COMMIT

The engines are stand-ins for vLLM with pools of 320,000 tokens. CPU is counted once the pools are full.
The lag runs from the engines' last batch until the router's index has it. It needs two cores and 6 GB.
"""

import argparse
import asyncio
import json
import math
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.engines.busy_fleet import POOL_TOKENS, TOKENS_PER_S, Traffic, stand_ins
from benchmarks.router.front_cost import beside
from benchmarks.router.front_load import cpu_seconds
from kvroute_protocols.blocks import hash_blocks
from tests.support.metrics import Scrape
from tests.support.nats_server import NatsServer, free_port
from tests.support.processes import KVROUTE, Deployment
from tests.support.waiting import eventually

FILL_S = POOL_TOKENS / TOKENS_PER_S + 1
LOOK_S = 0.25


class Site:
    """A router and sidecars in front of some engines."""

    def __init__(self, processes, engines, program):
        self.processes, self.engines, self._program = processes, engines, program
        self.list = processes.folder / "engines.txt"
        self.list.write_text("\n".join(engine.url for engine in engines))
        self.router = processes.router(program=program)

    def start_sidecar(self):
        port = free_port()
        flags = ["--engine=vllm", f"--engine-discovery=file:{self.list}", f"--worker-metrics-port={port}"]
        sidecar = self.processes.worker(*flags, program=self._program)
        sidecar.url = f"http://127.0.0.1:{port}"
        return sidecar

    async def exact_count(self):
        workers = await self.processes.workers(self.router)
        return sum((each["state"], each["index"]) == ("serving", "exact") for each in workers)

    async def seconds_until(self, check, interval_s=LOOK_S, limit_s=30):
        """Infinite if it takes longer than the limit."""
        began_s = time.monotonic()
        try:
            await eventually(check, limit_s, interval_s)
        except AssertionError:
            return math.inf
        return time.monotonic() - began_s

    async def is_exact(self):
        return await self.exact_count() == len(self.engines)

    async def lag_s(self, blocks):
        async def has_all():
            counts = [each["indexed_blocks"] for each in await self.processes.workers(self.router)]
            return counts == [blocks] * len(self.engines)

        return await self.seconds_until(has_all, 0.1, limit_s=10)

    async def watch(self, sidecar, seconds):
        """The sidecar's and the router's costs over that time, and the fewest engines that were exact."""
        pids = {"sidecar": [sidecar.popen.pid], "router": [self.router.popen.pid]}
        began_s, before = time.monotonic(), {name: cpu_seconds(pids[name]) for name in pids}
        counts, speeds = [], []
        while (left_s := began_s + seconds - time.monotonic()) > 0:
            counts.append(await self.exact_count())
            speeds.append(hash_ns())
            await asyncio.sleep(min(1, left_s))
        took_s = time.monotonic() - began_s
        return {
            "fewest exact": min(counts),
            "machine's speed, ns to hash a block": statistics.median(speeds),
            **{
                f"{name}, % of a core": 100 * (cpu_seconds(pids[name]) - before[name]) / took_s
                for name in pids
            },
            "sidecar, MiB": psutil.Process(sidecar.popen.pid).memory_info().rss / 2**20,
        }

    def losses(self):
        return sum(self.router.log.count(words) for words in ("went silent", "restarted.", "left."))


def hash_ns():
    """On a shared host this varies threefold, and every cost with it."""
    began_ns = time.thread_time_ns()
    hash_blocks(b"", bytes(64 * 1000), 16)
    return (time.thread_time_ns() - began_ns) / 1000


async def share_of(sidecar):
    """How many engines a sidecar follows, and for how many it speaks."""
    async with aiohttp.request("GET", sidecar.url + "/metrics") as reply:
        text = await reply.text()
    return int(Scrape(text)("kvroute_worker_followed_engines")), text.count(
        "\nkvroute_component_total_blocks{"
    )


async def idle(site, _, seconds):
    sidecar = site.start_sidecar()
    figures = {"seconds until all are exact": await site.seconds_until(site.is_exact, 1)}
    return figures | await site.watch(sidecar, seconds) | {"engines lost": site.losses()}


async def busy(site, traffic, seconds):
    sidecar = site.start_sidecar()
    await eventually(site.is_exact, 30, LOOK_S)
    playing = asyncio.create_task(traffic.play(site.engines))
    await asyncio.sleep(FILL_S)
    figures = await site.watch(sidecar, seconds - 0.5)
    return figures | {"lag, s": await site.lag_s(await playing), "engines lost": site.losses()}


async def three(site, traffic, _):
    sidecars = [site.start_sidecar() for _ in range(3)]

    async def each_has_two_followers():
        shares = [await share_of(each) for each in sidecars]
        return sum(followed for followed, _ in shares) == 2 * len(site.engines) and shares

    await eventually(site.is_exact, 30, LOOK_S)
    playing = asyncio.create_task(traffic.play(site.engines))
    await asyncio.sleep(FILL_S)
    shares = await eventually(each_has_two_followers, 5, LOOK_S)
    (followed, spoken), victim = max(zip(shares, sidecars, strict=True), key=lambda each: each[0][1])
    victim.kill()
    sidecars.remove(victim)

    async def is_taken_over():
        return (
            sum([(await share_of(each))[1] for each in sidecars]) == len(site.engines)
            and await site.is_exact()
        )

    figures = {
        "most engines that one follows": max(followed for followed, _ in shares),
        "the killed one followed": followed,
        "the killed one spoke for": spoken,
        "seconds until all are exact again": (took_s := await site.seconds_until(is_taken_over)),
        "seconds until each has two followers": took_s + await site.seconds_until(each_has_two_followers),
        "lag, s": await site.lag_s(await playing),
        "exact at the end": await site.exact_count(),
        "engines lost": site.losses(),
    }
    assert (await site.processes.call(site.router, "/admin/audit", "POST"))[1]["ok"]
    return figures


@asynccontextmanager
async def open_site(options, program):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        nats = NatsServer(folder).start()
        stack.callback(nats.kill)
        async with stand_ins(options.engines, options.page_size) as engines:
            with Deployment(Path(folder), nats.url) as processes:
                yield Site(processes, engines, program)


SCENES = {"idle": (idle, 1000), "busy": (busy, 300), "three": (three, 90)}


async def measure(options, programs):
    scene, runs = SCENES[options.scene][0], {name: [] for name in programs}
    traffic = scene is not idle and Traffic(
        FILL_S + options.seconds, options.steps_per_second, options.page_size
    )

    async def run(name):
        async with open_site(options, programs[name]) as site:
            runs[name].append(await scene(site, traffic, options.seconds))
        print(name, json.dumps(runs[name][-1]), file=sys.stderr)

    for _ in range(options.runs):
        # Together, so that both sides share whatever else the machine is doing.
        await asyncio.gather(*map(run, programs))
    print(f"{f'{options.engines} engines, medians of {options.runs}':40}", *(f"{name:>10}" for name in runs))
    for figure in runs["kvroute"][0]:
        medians = (statistics.median(each[figure] for each in side) for side in runs.values())
        print(f"{figure:40}", *(f"{median:10.1f}" for median in medians))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scene", choices=SCENES)
    parser.add_argument("--engines", type=int)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=15, help="How long to measure.")
    parser.add_argument("--steps-per-second", type=int, default=10, help="Batches of each busy engine.")
    parser.add_argument("--page-size", type=int, default=16, choices=(1, 16, 64))
    parser.add_argument("--baseline", metavar="COMMIT", help="Run this commit of kvroute beside it.")
    options = parser.parse_args()
    # Or the processes would outlive a time limit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.engines = options.engines or SCENES[options.scene][1]
    with ExitStack() as stack:
        programs = (
            stack.enter_context(beside(options.baseline))[1] if options.baseline else {"kvroute": KVROUTE}
        )
        uvloop.run(measure(options, programs))


if __name__ == "__main__":
    main()
