"""A router with --processes 2 against one with a single process, each in front of four mock workers.

    python -m benchmarks.processes

The two run at once, so that they share whatever else the machine is doing. CPU is that of all the router's
processes and of its NATS server.
"""

import argparse
import asyncio
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.front_cost import FLEET, WARM_UP, compare
from benchmarks.front_load import WORKLOADS, tree
from benchmarks.long_tokenizer import download
from tests.support.metrics import Scrape
from tests.support.nats_server import NatsServer
from tests.support.processes import Deployment


@asynccontextmanager
async def fleet(processes, model, workloads, hit_rates, folder):
    with ExitStack() as stack:
        nats = NatsServer(folder).start()
        stack.callback(nats.kill)
        deployment = stack.enter_context(Deployment(folder, nats.url))
        router = deployment.router("--processes", processes)
        deployment.worker(model, "--engine", "mock", *FLEET)
        await deployment.ready(router, 4)
        yield router.url, [router.popen.pid, nats.process.pid]
        async with aiohttp.request("GET", router.url + "/metrics") as reply:
            scrape = Scrape(await reply.text())
        cpu_s = [round(sum(each.cpu_times()[:2]), 1) for each in tree([router.popen.pid])]
    loads = [WARM_UP, *(WORKLOADS[name] for name in workloads)]
    requests = [load.clients * load.conversations * load.turns for load in loads]
    tokens = sum(count * load.output_tokens for count, load in zip(requests, loads, strict=True))
    counted = scrape("kvroute_frontend_requests_total"), scrape("kvroute_frontend_output_tokens_total")
    if counted != (sum(requests), tokens):
        raise RuntimeError(f"Sent {sum(requests)} requests for {tokens} tokens, but /metrics has {counted}.")
    hits = scrape("kvroute_router_hit_tokens_total")
    hit_rates[processes].append(hits / (hits + scrape("kvroute_router_missed_tokens_total")))
    print(f"{processes}: requests and tokens {counted}, CPU seconds by process {cpu_s}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--apart", action="store_true", help="run the two in turns, not at once")
    args = parser.parse_args()
    workloads, hit_rates = args.workload or list(WORKLOADS), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        download(model := Path(folder, "model"))
        sides = {f"--processes {n}": partial(fleet, n, model, workloads, hit_rates) for n in (2, 1)}
        asyncio.run(compare(sides, workloads, args.runs, together=not args.apart))
    print("hit rate", *(f"--processes {n} {median(hit_rates[n]):.1%}" for n in (2, 1)), sep="  ")


if __name__ == "__main__":
    main()
