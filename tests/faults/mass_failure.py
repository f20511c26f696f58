"""`make chaos`, third part: many engines die at once under light load, and a router stops under heavy load.

Every part is a real process. The engines are stand-ins for vLLM, and they are ended with SIGKILL.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import aiohttp

from tests.faults.engine_chaos import text_in
from tests.support.ports import free_port
from tests.support.processes import Deployment
from tests.support.stand_in_engine import MODEL, StandInEngine, write_byte_model
from tests.support.stand_in_writer import PROMPT_END, Writer, byte_tokens, is_whole
from tests.support.waiting import eventually

# By name: the servers, the ranks of each, and how many servers are killed at once.
FLEETS = {"ranks": (2, 8, 1), "half": (8, 1, 4), "many": (64, 1, 8)}
NUM_STREAMS, NUM_WORDS, TOKEN_S = 16, 20, 0.03
# Each engine is forked from a process that has imported transformers, which takes seconds.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.faults.engine_chaos", "transformers.models.auto.tokenization_auto"])


def run_engines(root, ports, ranks):
    async def serve():
        async with AsyncExitStack() as stack:
            for port in ports:
                engine = StandInEngine(root=root, ranks=ranks, events=False)
                engine.port = port
                engine.script = Writer("vllm", byte_tokens, token_s=TOKEN_S, num_words=NUM_WORDS)
                await stack.enter_async_context(engine)
            await asyncio.Event().wait()

    asyncio.run(serve())


async def stream(http, url, body, on_begun):
    """Return how a streamed completion ended, and its text."""
    try:
        async with http.post(url + "/v1/completions", json={"stream": True, **body}) as reply:
            if reply.status != 200:
                return f"{reply.status} {(await reply.json())['error']['code']}", ""
            events = await reply.content.readany()
            on_begun(int(reply.headers["x-kvroute-worker"]))
            events += await reply.content.read()
        return "whole" if events.endswith(b"[DONE]\n\n") else "cut", text_in(events)
    except (AssertionError, aiohttp.ClientError):
        return "cut", ""


async def kill_engines(folder, http, name, kills, rng):
    servers, ranks, killed = FLEETS[name]
    root, ports, figures = write_byte_model(Path(folder)), [free_port() for _ in range(servers)], Counter()
    with Deployment(folder) as deployment, ExitStack() as stack:

        def start(ports):
            process = _FORKS.Process(target=run_engines, args=(root, ports, ranks))
            process.start()
            stack.callback(process.kill)
            return process

        async def serving():
            workers = await deployment.workers(router)
            assert [each["state"] for each in workers] == ["serving"] * servers * ranks
            return {each["id"]: int(each["engine_url"].rpartition(":")[2]) for each in workers}

        # Those that are never killed share one process.
        start(ports[killed:])
        urls = ",".join(f"http://127.0.0.1:{port}" for port in ports)
        router = deployment.serve("--engine", "vllm", "--engine-url", urls)
        for _ in range(kills):
            victims, begun = [start([port]) for port in ports[:killed]], []
            port_of = await eventually(serving, 120, interval_s=0.2)
            body = {"model": MODEL, "max_tokens": 200, "temperature": 0}
            streams = []
            # In a large fleet, 16 streams might miss the victims altogether.
            while (
                len(streams) < NUM_STREAMS or sum(port_of[each] in ports[:killed] for each in begun) < killed
            ):
                prompt = f"{rng.random()}{PROMPT_END}"
                streams.append(
                    asyncio.create_task(stream(http, router.url, body | {"prompt": prompt}, begun.append))
                )
                await eventually(lambda begun=begun, streams=streams: len(begun) == len(streams), 15, 0.001)
            for victim in victims:
                victim.kill()
            ends = await asyncio.gather(*streams)
            figures["streams"] += len(ends)
            figures["on_killed_engines"] += sum(port_of[each] in ports[:killed] for each in begun)
            figures["lost"] += sum(end != "whole" or not is_whole(text, NUM_WORDS) for end, text in ends)
    print(json.dumps({"scenario": name, "kills": kills, **figures}), flush=True)
    return not figures["lost"]


async def stop_router(folder, http, rng, requests=800, tokens=4500):
    """Most of the requests wait for prefill when SIGTERM comes, and each reply takes over half a minute."""
    with Deployment(folder) as deployment:
        router = deployment.serve(
            "builtin", "--engine", "mock", "--num-workers", 2, "--num-gpu-blocks", 2**16
        )
        await deployment.ready(router, 2)
        refused_at_s = []

        async def ask():
            body = {"prompt": rng.choices(range(256), k=2000), "max_tokens": tokens, "ignore_eos": True}
            end, _ = await stream(http, router.url, body, lambda _: None)
            if end != "whole":
                refused_at_s.append(time.monotonic())
            return end

        async def have_all_arrived():
            overview = (await deployment.call(router, "/admin/overview"))[1]
            booked = sum(each["active_requests"] for each in await deployment.workers(router))
            return booked + sum(overview["queued_for"].values()) >= requests

        asking = asyncio.gather(*(ask() for _ in range(requests)))
        await eventually(have_all_arrived, 60, interval_s=0.2)
        router.signal(signal.SIGTERM)
        signalled_s = time.monotonic()
        ends, status = Counter(await asking), await router.exit_status()
    times = {"last_refusal_s": max(refused_at_s, default=0), "exit_s": time.monotonic()}
    print(json.dumps({"scenario": "stop", **ends} | {k: round(s - signalled_s, 1) for k, s in times.items()}))
    return ends.keys() == {"whole", "503 shutting_down"} and status == 0


async def run(scenarios, kills, rng):
    passed = True
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=300)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        for name in scenarios:
            with tempfile.TemporaryDirectory() as folder:
                if name == "stop":
                    passed &= await stop_router(folder, http, rng)
                else:
                    passed &= await kill_engines(folder, http, name, kills, rng)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", action="append", choices=[*FLEETS, "stop"])
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    scenarios = args.scenario or [*FLEETS, "stop"]
    raise SystemExit(not asyncio.run(run(scenarios, args.kills, random.Random(args.seed))))


if __name__ == "__main__":
    main()
