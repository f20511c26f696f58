"""The CPU of a router with an option and without it, each in front of four mock workers.

    python -m benchmarks.router.option_cost admission    # on against off, while everything fits in the caches
    python -m benchmarks.router.option_cost processes    # two against one, with their NATS server's CPU

The two run at once, so that they share whatever else the machine is doing.
"""

import argparse
import asyncio
import sys
import tempfile
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.router.front_cost import WARM_UP, compare, kvroute
from benchmarks.router.front_load import WORKLOADS, tree
from tests.support.long_tokenizer import download
from tests.support.metrics import Scrape

# The two values of each option that are compared, and the workloads that it is measured on by default.
OPTIONS = {
    "admission": (("on", "off"), ["short", "agent"]),
    "processes": ((2, 1), ["short", "agent", "stream"]),
}


@asynccontextmanager
async def fleet(option, value, peer, workloads, hit_rates, folder):
    """Run a router with the option. Afterwards, check that its metrics count all that was sent."""
    flags = (f"--{option}", value)
    async with kvroute(folder, peer, counts_nats=option == "processes", flags=flags) as (url, pids):
        yield url, pids
        async with aiohttp.request("GET", url + "/metrics") as reply:
            scrape = Scrape(await reply.text())
        cpu_s = [round(sum(each.cpu_times()[:2]), 1) for each in tree(pids[:1])]
    loads = [WARM_UP, *(WORKLOADS[name] for name in workloads)]
    requests = [load.clients * load.conversations * load.turns for load in loads]
    tokens = sum(count * load.output_tokens for count, load in zip(requests, loads, strict=True))
    counted = scrape("kvroute_frontend_requests_total"), scrape("kvroute_frontend_output_tokens_total")
    if counted != (sum(requests), tokens):
        raise RuntimeError(f"Sent {sum(requests)} requests for {tokens} tokens, but /metrics has {counted}.")
    hits = scrape("kvroute_router_hit_tokens_total")
    hit_rates[value].append(hits / (hits + scrape("kvroute_router_missed_tokens_total")))
    print(f"{value}: requests and tokens {counted}, CPU seconds by process {cpu_s}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("option", choices=OPTIONS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--apart", action="store_true", help="run the two in turns, not at once")
    args = parser.parse_args()
    values, workloads = OPTIONS[args.option]
    workloads, hit_rates = args.workload or workloads, defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        download(Path(folder, "model"))
        sides = {
            f"--{args.option} {value}": partial(fleet, args.option, value, Path(folder), workloads, hit_rates)
            for value in values
        }
        asyncio.run(compare(sides, workloads, args.runs, together=not args.apart))
    print(
        "hit rate", *(f"--{args.option} {value} {median(hit_rates[value]):.1%}" for value in values), sep="  "
    )


if __name__ == "__main__":
    main()
