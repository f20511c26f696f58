"""CPU and memory of a router plus NATS against Dynamo's router, each in front of four mock workers.

    benchmarks/dynamo-peer.sh DIR
    unshare -rn sh -c 'ip link set lo up && python -m benchmarks.router.front_cost DIR'

Dynamo's event sockets listen on every interface, hence the network namespace.

With --baseline the peer is an earlier commit of kvroute, and the figures are the routers' alone:

    python -m benchmarks.router.front_cost --baseline COMMIT
"""

import argparse
import asyncio
import json
import os
import socket
import statistics
import sys
import tempfile
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.router.front_load import USUAL, WORKLOADS, Workload, measure
from tests.compatibility import release
from tests.support.long_tokenizer import download
from tests.support.nats_server import NatsServer, free_port
from tests.support.processes import KVROUTE, Deployment
from tests.support.waiting import eventually

MODEL = "m"
FLEET = ["--model-name", MODEL, "--num-workers", 4, "--block-size", 64]
WARM_UP = Workload(4, 4, 1, 0, 40, 0, 4)


@asynccontextmanager
async def kvroute(folder, peer, program=KVROUTE, counts_nats=True, flags=()):
    with ExitStack() as stack:
        nats = NatsServer(folder).start()
        stack.callback(nats.kill)
        deployment = stack.enter_context(Deployment(folder, nats.url))
        router = deployment.router(*flags, program=program)
        deployment.worker(peer / "model", "--engine", "mock", *FLEET, program=program)
        await deployment.ready(router, 4)
        yield router.url, [router.popen.pid, *[nats.process.pid] * counts_nats]


@asynccontextmanager
async def dynamo(folder, peer):
    hosts = {
        f"DYN_{name}_HOST": "127.0.0.1"
        for name in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
    }
    variables = (
        os.environ | hosts | {"DYN_FILE_KV": f"{folder}/discovery", "DYN_LOG": "warn", "HF_HUB_OFFLINE": "1"}
    )
    options, port = {"program": peer / "venv/bin/python", "env": variables}, free_port()
    with Deployment(folder) as deployment:
        discovery = ["--discovery-backend", "file"]
        deployment.run("-m", "dynamo.mocker", "--model-path", peer / "model", *FLEET, *discovery, **options)
        flags = ["--router-mode", "kv", "--http-host", "127.0.0.1", "--http-port", port]
        router = deployment.run("-m", "dynamo.frontend", *flags, *discovery, **options)
        router.url = f"http://127.0.0.1:{port}"

        async def serving():
            models = (await deployment.call(router, "/v1/models"))[1].get("data")
            instances = (await deployment.call(router, "/health"))[1].get("instances", [])
            return models and sum(each["endpoint"] == "generate" for each in instances) >= 4

        await eventually(serving, 120)
        yield router.url, [router.popen.pid]


@contextmanager
def beside(commit):
    """A folder with the tokenizer, and programs for this checkout and that commit, on the same libraries."""
    with tempfile.TemporaryDirectory() as name:
        folder = release.unpack(name, commit)
        paths = release.environment(folder)["PYTHONPATH"]
        program = folder / "run"
        program.write_text(f'#!/bin/sh\nPYTHONPATH="{paths}" exec "{KVROUTE}" "$@"\n')
        program.chmod(0o700)
        download(folder / "model")
        yield folder, {"kvroute": KVROUTE, commit: program}


def make_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    peers = parser.add_mutually_exclusive_group(required=True)
    peers.add_argument("peer", nargs="?", type=Path, help="the folder given to dynamo-peer.sh")
    peers.add_argument("--baseline", metavar="COMMIT", help="compare with this commit of kvroute")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--program", default=KVROUTE, help="the kvroute to measure against the peer")
    parser.add_argument("--together", action="store_true", help="run the sides at once, on a noisy machine")
    return parser


async def compare(sides, workloads, runs, first_seed=0, together=False):
    """`sides` maps a name to a context that starts it in a folder. The first is compared with the last.

    Sides that run `together` share whatever else the machine is doing, which steadies a ratio near 1.
    """
    results = {name: {side: [] for side in sides} for name in workloads}

    async def run(side, seed, others):
        with tempfile.TemporaryDirectory() as folder:
            async with sides[side](folder) as (url, pids):
                await measure(url, MODEL, pids, WARM_UP, -1)
                for name in workloads:
                    await others.wait()
                    figures = await measure(url, MODEL, pids, WORKLOADS[name], seed)
                    results[name][side].append(figures)
                    print(json.dumps({"side": side, "workload": name, **figures}), file=sys.stderr)

    for seed in range(first_seed, first_seed + runs):
        for group in [list(sides)] if together else [[side] for side in sides]:
            others = asyncio.Barrier(len(group))
            await asyncio.gather(*(run(side, seed, others) for side in group))
    for name, by_side in results.items():
        for figure in ("cpu_us_per_token" if name == "stream" else "cpu_ms_per_request", "rss_mb"):
            medians = {side: statistics.median(run[figure] for run in runs) for side, runs in by_side.items()}
            *_, peer = medians.values()
            cells = (f"{side} {value:g} ({value / peer:.2f}x)" for side, value in medians.items())
            print(f"{name:16}{figure:20}", *cells, sep="  ")


def main():
    parser = make_parser(__doc__)
    parser.add_argument(
        "--also", metavar="PROGRAM", help="another installation's kvroute, to measure as well"
    )
    args = parser.parse_args()
    if args.baseline:
        with beside(args.baseline) as (peer, programs):
            start = partial(kvroute, peer=peer, counts_nats=False)
            sides = {name: partial(start, program=program) for name, program in programs.items()}
            asyncio.run(compare(sides, args.workload or USUAL, args.runs, together=True))
        return
    if any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex()):
        parser.error("run this in a network namespace of its own, as --help shows")
    sides = {"kvroute": lambda folder: kvroute(folder, args.peer, args.program)}
    if args.also:
        sides["also"] = lambda folder: kvroute(folder, args.peer, args.also)
    sides["dynamo"] = lambda folder: dynamo(folder, args.peer)
    asyncio.run(compare(sides, args.workload or USUAL, args.runs, together=args.together))


if __name__ == "__main__":
    main()
