"""CPU and memory of forwarding to four outside engines, against SGLang's gateway, which does not tokenize.

    python -m venv GATEWAY && GATEWAY/bin/pip install smg
    python -m benchmarks.router.forward_cost DIR GATEWAY/bin/smg
    python -m benchmarks.router.forward_cost --baseline COMMIT    # against an earlier commit of kvroute

DIR is the folder given to dynamo-peer.sh, for its tokenizer. The engines are stand-ins that stream a token
every 7 ms. kvroute's figure includes its sidecars, which run in the same process.
With --bare, a proxy on the same HTTP libraries shows how much of the cost is theirs.
"""

import asyncio
import sys
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from benchmarks.router.front_cost import beside, compare, make_parser
from benchmarks.router.front_load import USUAL
from benchmarks.router.quick_engine import QuickEngine
from tests.support.nats_server import free_port
from tests.support.processes import Deployment
from tests.support.waiting import eventually

NUM_ENGINES = 4


@asynccontextmanager
async def fronted_by(start, model_folder, folder, **options):
    async with AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(QuickEngine(model_folder, **options)) for _ in range(NUM_ENGINES)
        ]
        deployment = stack.enter_context(Deployment(folder))
        router, routes_to = start(deployment, [engine.url for engine in engines])

        async def serving():
            assert router.popen.poll() is None, router.log
            listed = (await deployment.call(router, routes_to))[1].get("workers", [])
            return sum(each.get("is_healthy", True) for each in listed) == NUM_ENGINES

        await eventually(serving, 120)
        yield router.url, [router.popen.pid]


def kvroute(program, deployment, urls):
    return deployment.serve(
        "--engine", "vllm", "--engine-url", ",".join(urls), program=program
    ), "/admin/workers"


def gateway(program, deployment, urls):
    port = free_port()
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    flags += [
        "--policy",
        "cache_aware",
        "--log-level",
        "warn",
        "--disable-tokenizer-autoload",
        "--worker-urls",
        *urls,
    ]
    router = deployment.run("launch", *flags, program=program)
    router.url = f"http://127.0.0.1:{port}"
    return router, "/workers"


def bare_proxy(deployment, urls):
    port = free_port()
    proxy = deployment.run(Path(__file__).with_name("bare_proxy.py"), port, *urls, program=sys.executable)
    proxy.url = f"http://127.0.0.1:{port}"
    return proxy, "/"


def main():
    parser = make_parser(__doc__)
    parser.add_argument("gateway", nargs="?")
    parser.add_argument("--events", action="store_true", help="have the engines publish cache events")
    parser.add_argument("--bare", action="store_true", help="also measure the bare proxy")
    args = parser.parse_args()
    with ExitStack() as stack:
        if args.baseline:
            args.peer, programs = stack.enter_context(beside(args.baseline))
            starts = {name: partial(kvroute, program) for name, program in programs.items()}
        elif args.gateway:
            starts = {
                "kvroute": partial(kvroute, args.program),
                **({"bare proxy": bare_proxy} if args.bare else {}),
                "gateway": partial(gateway, args.gateway),
            }
        else:
            parser.error("name the gateway's program after the folder")
        sides = {
            name: partial(fronted_by, start, args.peer / "model", events=args.events)
            for name, start in starts.items()
        }
        asyncio.run(
            compare(sides, args.workload or USUAL, args.runs, together=args.together or bool(args.baseline))
        )


if __name__ == "__main__":
    main()
