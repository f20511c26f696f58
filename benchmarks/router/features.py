"""The CPU that each feature takes through the interface that users call, on a small and a large input.

    python -m benchmarks.router.features [GROUP ...]

A request has 8 output tokens. A small one has a new prompt of 130 tokens, and a large one is the next turn
of a coding agent. Figures are the router's for each request, or those of the whole command.
"""

import argparse
import asyncio
import json
import resource
import statistics
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np
import tritonclient.grpc.aio as triton

from benchmarks.router import front_cost
from benchmarks.router.agent_turns import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TEMPLATE, Agent
from benchmarks.router.quick_engine import QuickEngine
from tests.support.long_tokenizer import download
from tests.support.nats_server import free_port
from tests.support.processes import KVROUTE, Deployment
from tests.support.waiting import eventually

APIS = {"chat": CHAT, "completions": COMPLETIONS, "messages": MESSAGES, "responses": RESPONSES}
OUTPUT_TOKENS, WARM_UP, ROUNDS, REQUESTS = 8, 4, 3, 10
KEY = "key-of-the-benchmark"


def cpu_s(pid):
    """Linux's clock of a process's CPU, which is finer than the ticks in /proc."""
    return time.clock_gettime(~pid << 3 | 2)


def report(name, small_s, large_s):
    print(f"{name:42}{1000 * small_s:10.1f} ms{1000 * large_s:10.1f} ms", flush=True)


async def cost_s(pid, call):
    """The process's CPU for each call, as the median of a few rounds."""
    for _ in range(WARM_UP):
        await call()
    rounds = []
    for _ in range(ROUNDS):
        before = cpu_s(pid)
        for _ in range(REQUESTS):
            await call()
        rounds.append((cpu_s(pid) - before) / REQUESTS)
    return statistics.median(rounds)


async def time_api(name, url, pid, path, model="m", images=0):
    async with aiohttp.ClientSession(url, headers={"authorization": f"Bearer {KEY}"}) as http:

        async def call(agent):
            async with http.post(path, json={"model": model, **agent.next_body(OUTPUT_TOKENS)}) as reply:
                assert (text := await reply.text()) and reply.status == 200, text

        agents = (
            Agent(path, name, is_large=False, images=images > 0),
            Agent(path, name, is_large=True, images=images),
        )
        report(name, *[await cost_s(pid, partial(call, agent)) for agent in agents])


@asynccontextmanager
async def in_front(folder, program, *flags, prefills=False):
    """A router in front of two stand-in engines, and perhaps one more that only prefills."""
    async with AsyncExitStack() as stack:
        engines = [
            await stack.enter_async_context(QuickEngine(folder / "model")) for _ in range(2 + prefills)
        ]
        deployment = stack.enter_context(Deployment(tempfile.mkdtemp(dir=folder)))
        flags += ("--prefill-url", engines.pop().url, "--enforce-disagg") if prefills else ()
        urls = ",".join(each.url for each in engines)
        router = deployment.serve("--engine", "vllm", "--engine-url", urls, *flags, program=program)
        await router.says("Serving")
        # For the tokenizer and the probes of the engines' format.
        await asyncio.sleep(3)
        yield router.url, router.popen.pid


async def own_workers(folder, program):
    async with front_cost.kvroute(tempfile.mkdtemp(dir=folder), folder, program) as (url, pids):
        for name, path in APIS.items():
            await time_api(f"{name}, our workers", url, pids[0], path)


async def outside_engines(folder, program):
    async with in_front(folder, program) as (url, pid):
        for name, path in APIS.items():
            await time_api(f"{name}, outside engines", url, pid, path, "m")
        await time_api("chat with 1 and 10 images of 150 kB", url, pid, CHAT, images=10)


async def options(folder, program):
    (folder / "aliases.toml").write_text('[aliases]\ncoder = "m"\n')
    (folder / "keys.toml").write_text(
        f'[[keys]]\nkey = "{KEY}"\ntenant = "a"\ntokens_per_minute = 1000000000\n'
    )
    teams = "--api-keys", folder / "keys.toml", "--usage-log", folder / "usage.jsonl"
    for name, model, flags in (
        ("chat under an alias", "coder", ("--model-aliases", folder / "aliases.toml")),
        ("chat with a key, a rate and a usage log", "m", teams),
        ("chat, split", "m", ()),
    ):
        async with in_front(folder, program, *flags, prefills=not flags) as (url, pid):
            await time_api(name, url, pid, CHAT, model)


async def grpc(folder, program):
    with Deployment(tempfile.mkdtemp(dir=folder)) as deployment:
        flags = "--input", "grpc", "--engine", "mock", "--model-name", "m", "--grpc-metrics-port", free_port()
        router = deployment.serve(folder / "model", *flags, program=program)
        await router.says("Serving")
        async with triton.InferenceServerClient(f"127.0.0.1:{router.port}") as client:
            await eventually(partial(client.is_model_ready, "m"), 60)

            async def call(agent):
                text = triton.InferInput("text_input", [1], "BYTES")
                text.set_data_from_numpy(np.array([agent.next_body(1)["prompt"]], object))
                await client.infer("m", [text], parameters={"max_tokens": OUTPUT_TOKENS})

            agents = [Agent(COMPLETIONS, "grpc", is_large=is_large) for is_large in (False, True)]
            report(
                "gRPC, with its worker", *[await cost_s(router.popen.pid, partial(call, a)) for a in agents]
            )


async def command_s(program, *words):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    process = await asyncio.create_subprocess_exec(program, *map(str, words), **pipes)
    output, _ = await process.communicate()
    assert process.returncode == 0, output.decode()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


async def commands(folder, program):
    run = partial(command_s, program)
    template = {"model": "builtin", "temperature": 0, "max_completion_tokens": OUTPUT_TOKENS}
    (folder / "template.json").write_text(json.dumps(template))

    async def batch(lines):
        (path := folder / "lines.jsonl").write_text(
            "".join(f'{{"text": "Question {n}."}}\n' for n in range(lines))
        )
        flags = "--engine", "mock", "--template-file", folder / "template.json"
        return await run("serve", "builtin", "--input", f"batch:{path}", *flags)

    report("batch of 10 and 1,000 lines", await batch(10), await batch(1000))
    sizes = [await run("simulate", f"chat:requests={count}") for count in (100, 5000)]
    report("simulate, 100 and 5,000 requests", *sizes)

    found = {}
    for workers in (2, 200):
        with Deployment(tempfile.mkdtemp(dir=folder)) as deployment:
            router = deployment.serve(
                "builtin", "--engine", "mock", "--num-workers", workers, program=program
            )
            await router.says("Serving")
            pid, load = router.popen.pid, f"chat:requests={5 * workers},input=100,output=8,pause=0"
            figures = {"start-up, 2 and 200 workers": cpu_s(pid)}
            figures["loadtest, 10 and 1,000 requests"] = await run(
                "loadtest", router.url, "--workload", load, "--concurrency", 32
            )
            for command in ("status", "doctor"):
                figures[f"{command}, 2 and 200 workers"] = await run(command, router.url)
            async with aiohttp.ClientSession(router.url, raise_for_status=True) as http:

                async def get(path, http=http):
                    async with http.get(path) as reply:
                        await reply.read()

                for name, path in (("the dashboard's refresh", "/admin/overview"), ("/metrics", "/metrics")):
                    figures[f"{name}, 2 and 200 workers"] = await cost_s(pid, partial(get, path))
        for name, seconds in figures.items():
            found.setdefault(name, []).append(seconds)
    for name, sizes in found.items():
        report(name, *sizes)


GROUPS = {each.__name__: each for each in (own_workers, outside_engines, options, grpc, commands)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", help=f"some of {', '.join(GROUPS)}")
    parser.add_argument("--program", default=KVROUTE, help="the kvroute to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        download((folder := Path(name)) / "model")
        config = json.loads((path := folder / "model/tokenizer_config.json").read_text())
        path.write_text(json.dumps(config | {"chat_template": TEMPLATE}))
        for group in args.groups or GROUPS:
            asyncio.run(GROUPS[group](folder, args.program))


if __name__ == "__main__":
    main()
