"""CPU and memory of forwarding to four outside engines, against SGLang's gateway, which does not tokenize.

    python -m venv GATEWAY && GATEWAY/bin/pip install smg
    python -m benchmarks.router.forward_cost DIR GATEWAY/bin/smg
    python -m benchmarks.router.forward_cost --baseline COMMIT    # against an earlier commit of kvroute

DIR is the folder given to dynamo-peer.sh, for its tokenizer. The engines are stand-ins that stream a token
every 7 ms and publish no events. kvroute's figure includes its sidecars, which run in the same process.
A bare proxy on the same HTTP libraries shows how much of the cost is theirs.
"""

import asyncio
import json
import sys
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from aiohttp import web

from benchmarks.router.front_cost import MODEL, beside, compare, make_parser
from benchmarks.router.front_load import WORKLOADS
from tests.support.nats_server import free_port
from tests.support.processes import KVROUTE, Deployment
from tests.support.stand_in_engine import StandInEngine
from tests.support.stand_in_prompts import load_tokenizer
from tests.support.waiting import eventually

NUM_ENGINES, TOKEN_INTERVAL_S = 4, 0.007
# A million tokens. With less room than the workloads need, kvroute would make requests wait for it.
POOL = {"page_size": 16, "num_pages": 65536}


def event(**fields):
    head = {
        "id": "chatcmpl-0123456789abcdef",
        "object": "chat.completion.chunk",
        "created": 0,
        "model": MODEL,
    }
    return f"data: {json.dumps(head | fields)}\n\n".encode()


def token(**fields):
    choice = {"index": 0, "delta": {"content": " ok"}, "logprobs": None, "finish_reason": None}
    return event(choices=[choice | fields])


TOKEN, TOKEN_WITH_ID = token(), token(token_ids=[1234])


async def stream_tokens(request, body):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    # kvroute asks for the ids, so that it could continue the stream, and must then take them out again.
    has_ids = body.get("return_token_ids")
    echo = {"prompt_token_ids": [1234] * (request.content_length // 3)} if has_ids else {}
    opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    await response.write(event(choices=[opening], **echo))
    for _ in range(body["max_tokens"]):
        await asyncio.sleep(TOKEN_INTERVAL_S)
        await response.write(TOKEN_WITH_ID if has_ids else TOKEN)
    # Counting would take most of the machine, and a wrong count would make kvroute doubt its own tokens.
    usage = {"prompt_tokens": 0, "completion_tokens": body["max_tokens"]}
    await response.write_eof(event(choices=[], usage=usage) + b"data: [DONE]\n\n")
    return response


@asynccontextmanager
async def fronted_by(start, model_folder, folder):
    # Here, since transformers cannot be imported by two threads at once.
    load_tokenizer("vllm", str(model_folder))
    async with AsyncExitStack() as stack:
        options = {"root": str(model_folder), "events": False, **POOL}
        engines = [StandInEngine("vllm", **options) for _ in range(NUM_ENGINES)]
        for engine in engines:
            await stack.enter_async_context(engine)
            engine.script = stream_tokens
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
    parser.add_argument("--program", default=KVROUTE, help="the kvroute to measure against the gateway")
    args = parser.parse_args()
    with ExitStack() as stack:
        if args.baseline:
            args.peer, programs = stack.enter_context(beside(args.baseline))
            starts = {name: partial(kvroute, program) for name, program in programs.items()}
        elif args.gateway:
            starts = {
                "kvroute": partial(kvroute, args.program),
                "bare proxy": bare_proxy,
                "gateway": partial(gateway, args.gateway),
            }
        else:
            parser.error("name the gateway's program after the folder")
        sides = {name: partial(fronted_by, start, args.peer / "model") for name, start in starts.items()}
        asyncio.run(compare(sides, args.workload or list(WORKLOADS), args.runs, together=bool(args.baseline)))


if __name__ == "__main__":
    main()
