"""`make soak`: does a router, a worker or a sidecar keep growing, under light load and repeated faults?

The run is made of rounds. Each has every fault once, then lets the load end, and takes a census.
"""

import argparse
import asyncio
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import psutil

from tests.soak.census import is_level, take_census, thirds
from tests.soak.load import OWN_MODEL, Load
from tests.support.nats_server import NatsServer
from tests.support.ports import free_port
from tests.support.processes import Deployment
from tests.support.stand_in_engine import StandInEngine, write_byte_model
from tests.support.stand_in_writer import Writer, byte_tokens

# Longer than the 2 s after which a silent process counts as dead.
DOWNTIME_S, FAULT_INTERVAL_S = 3.0, 4.0
# Until the router has closed its idle connections to the engines.
QUIET_S = 5.0
# Small pools, so that they are full and evicting early in the run.
MOCK = (OWN_MODEL, "--engine", "mock", "--num-gpu-blocks", 512, "--num-host-blocks", 128)
NUM_WORKERS = 5
ROW = "{:<9}{:<13}{:>13}{:>14}{:>12}  {}"


class Site:
    """The three processes that are watched live throughout. A prefill worker, NATS and the engines do not."""

    def __init__(self, deployment, nats, engines, rng):
        self.deployment, self._nats, self._engines, self._rng = deployment, nats, engines, rng
        self.faults = Counter()
        watched = {"program": sys.executable, "cwd": Path(__file__).parents[2]}

        def start(*arguments):
            return deployment.run("-m", "tests.soak.watched", *arguments, "--nats", nats.url, **watched)

        port = free_port()
        self.watched = {
            "router": start("router", "--http-port", port, "--min-remote-prefill-tokens", 512),
            "worker": start("worker", *MOCK, "--num-workers", 2),
            "sidecar": start("worker", "--engine", "vllm", "--engine-url", ",".join(e.url for e in engines)),
        }
        self.router = self.watched["router"]
        self.router.url = f"http://127.0.0.1:{port}"
        self._prefill = self._start_prefill()

    async def break_everything_once(self):
        faults = {f"{name} frozen": self._freeze(process) for name, process in self.watched.items()}
        faults |= {"worker killed": self._kill_worker(), "NATS killed": self._kill_nats()}
        faults |= {"engine killed": self._kill_engine(), "events lost": self._lose_events()}
        for name in self._rng.sample(list(faults), len(faults)):
            await asyncio.sleep(FAULT_INTERVAL_S)
            await faults[name]
            self.faults[name] += 1
        await asyncio.sleep(FAULT_INTERVAL_S)

    async def settle(self):
        """Everything is back, nothing is booked, and the index is right."""
        await self.deployment.ready(self.router, NUM_WORKERS)
        await self.deployment.check(self.router)
        for engine in self._engines:
            engine.requests.clear()
        await asyncio.sleep(QUIET_S)

    def _start_prefill(self):
        return self.deployment.worker(*MOCK, "--disaggregation-mode", "prefill")

    async def _freeze(self, process):
        process.signal(signal.SIGSTOP)
        await asyncio.sleep(DOWNTIME_S)
        process.signal(signal.SIGCONT)

    async def _kill_worker(self):
        self._prefill.kill()
        self._prefill = self._start_prefill()

    async def _kill_nats(self):
        self._nats.kill()
        await asyncio.sleep(DOWNTIME_S)
        await asyncio.to_thread(self._nats.start)

    async def _kill_engine(self):
        engine = max(self._engines, key=lambda each: (each.running, self._rng.random()))
        await engine.stop()
        await asyncio.sleep(DOWNTIME_S)
        await engine.start()

    async def _lose_events(self):
        self._rng.choice(self._engines).publishers[0].lose = 3


def write_replies(engine):
    """Slow enough for faults to land in mid-stream, and with the events of a cache."""
    writer = Writer("vllm", byte_tokens, token_s=0.02)

    async def reply(request, body):
        engine.caches[0].serve(byte_tokens(request.path, body | {"messages": body.get("messages", [])[:1]}))
        engine.steps += 1
        return await writer(request, body)

    engine.script = reply


async def soak(folder, nats, minutes, rate, rng):
    series = defaultdict(list)
    async with AsyncExitStack() as stack:
        deployment, root = stack.enter_context(Deployment(folder, nats.url)), write_byte_model(Path(folder))
        engines = [await stack.enter_async_context(StandInEngine(root=root)) for _ in range(2)]
        for engine in engines:
            write_replies(engine)
        site = Site(deployment, nats, engines, rng)
        await site.settle()
        load, began_s, began_cpu_s, rounds = Load(site.router.url, rate, rng), time.monotonic(), cpu_s(), 0
        while time.monotonic() - began_s < 60 * minutes or rounds < 3:
            faults = asyncio.create_task(site.break_everything_once())
            await load.run_until(faults.done)
            await faults
            await site.settle()
            counts = {name: await take_census(process) for name, process in site.watched.items()}
            for name, figures in counts.items():
                for figure, value in figures.items():
                    series[name, figure].append(value)
            rounds, wall_s = rounds + 1, time.monotonic() - began_s
            print(f"{wall_s:.0f} s: {json.dumps(counts)}", file=sys.stderr, flush=True)
        print(f"{rounds} rounds in {wall_s:.0f} s, on {(cpu_s() - began_cpu_s) / wall_s:.2f} cores.")
        print(f"Faults: {dict(site.faults)}\nRequests: {dict(load.outcomes)}")
        return print_table(series) and load.outcomes["served"] > load.outcomes.total() / 2


def cpu_s():
    """Of this process and all that it has started."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [own, *own.children()])


def print_table(series):
    """True if all is level."""
    print(ROW.format("Process", "Figure", "First third", "Middle third", "Last third", ""))
    for (name, figure), values in series.items():
        medians = (f"{value:,.1f}".removesuffix(".0") for value in thirds(values))
        print(ROW.format(name, figure, *medians, "level" if is_level(figure, values) else "GROWS"))
    return all(is_level(figure, values) for (_, figure), values in series.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    # Enough to fill the router's table of conversations in the first third of the run.
    parser.add_argument("--rate", type=float, default=35, help="Requests a second.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        nats = NatsServer(folder).start()
        try:
            passed = asyncio.run(soak(folder, nats, args.minutes, args.rate, random.Random(args.seed)))
        finally:
            nats.kill()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
