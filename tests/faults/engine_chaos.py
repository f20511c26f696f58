"""`make chaos`, second part: real routers and a real sidecar, with stand-in engines that fail in turn."""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import aiohttp

from tests.support.nats_server import NatsServer
from tests.support.processes import Deployment
from tests.support.stand_in_engine import MODEL, StandInEngine, write_byte_model
from tests.support.stand_in_writer import PROMPT_END, Writer, byte_tokens, is_whole

NUM_ENGINES, NUM_ROUTERS, NUM_CLIENTS, NUM_WORDS = 4, 2, 48, 3
STALL_TIMEOUT_S, REQUEST_TIMEOUT_S = 3, 60
PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses")


def text_in(events):
    text = ""
    for event in (json.loads(line[6:]) for line in events.splitlines() if line.startswith(b"data: {")):
        assert "error" not in event, event
        for choice in event.get("choices", ()):
            text += choice.get("text") or choice.get("delta", {}).get("content", "")
        delta = event.get("delta", "")
        text += delta if isinstance(delta, str) else delta.get("text", "")
    return text


async def talk(http, urls, tally, rng):
    """Only what docs/failover.md calls movable on vLLM."""
    while not tally.stopping:
        path, prompt = rng.choice(PATHS), f"Request {rng.random()}{PROMPT_END}"
        given = {"/v1/completions": {"prompt": prompt}, "/v1/responses": {"input": prompt, "store": False}}
        sampling = rng.choice(({"temperature": 0}, {}, *([] if path == "/v1/messages" else [{"seed": 1}])))
        body = {"model": MODEL, "stream": True, "max_tokens": 100, **sampling}
        body |= given.get(path, {"messages": [{"role": "user", "content": prompt}]})
        url, request_id = rng.choice(urls), f"chaos-{rng.getrandbits(64)}"
        try:
            async with http.post(url + path, json=body, headers={"x-request-id": request_id}) as reply:
                assert reply.status == 200, await reply.text()
                text = text_in(await reply.read())
            assert is_whole(text, NUM_WORDS), f"wrong text: {text!r}"
            if sampling:
                oracle = Writer("vllm", byte_tokens, num_words=NUM_WORDS).stream(path, body)
                assert text == text_in(b"".join([each async for each in oracle])), f"other text: {text!r}"
            tally.served += 1
        except (AssertionError, aiohttp.ClientError, TimeoutError) as error:
            async with http.get(f"{url}/admin/requests/{request_id}") as explanation:
                tally.failures.append(f"{path} {sampling} {error!r} {await explanation.text():.1500}")


def writer_for(engine):
    """Its prompts are cached, or the routers would doubt their tokens when no event shows them."""

    def cache(ids):
        engine.caches[0].serve(ids)

    return Writer("vllm", byte_tokens, token_s=0.005, num_words=NUM_WORDS, on_prompt=cache)


async def break_for_a_while(engine, fault):
    writer = engine.script
    if fault in ("frozen", "hung"):
        writer.stepping.clear()
        if fault == "frozen":
            engine.awake.clear()
        await asyncio.sleep(STALL_TIMEOUT_S + 2)
        engine.awake.set()
        writer.stepping.set()
    else:
        writer.aborts = fault == "restarted"
        await asyncio.sleep(0.1 * writer.aborts)
        await engine.stop()
        await asyncio.sleep(1)
        writer.aborts = False
        await engine.start()
    engine.steps += 1


async def run(folder, nats, requests, limit_s, rng):
    async with AsyncExitStack() as stack:
        deployment, root = stack.enter_context(Deployment(folder, nats.url)), write_byte_model(Path(folder))
        engines = [await stack.enter_async_context(StandInEngine(root=root)) for _ in range(NUM_ENGINES)]
        for engine in engines:
            engine.script = writer_for(engine)
        routers = [deployment.router("--stall-timeout", STALL_TIMEOUT_S) for _ in range(NUM_ROUTERS)]
        deployment.worker("--engine", "vllm", "--engine-url", ",".join(engine.url for engine in engines))
        for router in routers:
            await deployment.ready(router, NUM_ENGINES)
        timeout = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)
        http = await stack.enter_async_context(aiohttp.ClientSession(timeout=timeout))
        tally, faults, began = (
            SimpleNamespace(served=0, failures=[], stopping=False),
            Counter(),
            time.monotonic(),
        )
        urls = [router.url for router in routers]
        clients = asyncio.gather(
            *(talk(http, urls, tally, random.Random(seed)) for seed in range(NUM_CLIENTS))
        )
        for fault in itertools.cycle(("killed", "frozen", "restarted", "hung")):
            await asyncio.sleep(2)
            if tally.served >= requests or time.monotonic() - began > limit_s or tally.failures:
                break
            await break_for_a_while(max(engines, key=lambda each: (each.running, rng.random())), fault)
            faults[fault] += 1
        tally.stopping = True
        await clients
        for url in urls:
            async with http.get(f"{url}/metrics") as page:
                for line in (await page.text()).splitlines():
                    if line.startswith("kvroute_router_continued_streams_total"):
                        faults["continued_by_" + line.split('"')[3]] += round(float(line.split()[-1]))
    figures = {"requests": tally.served, "failures": len(tally.failures), **faults}
    print(json.dumps(figures | {"wall_s": round(time.monotonic() - began)}), *tally.failures[:10], sep="\n")
    return not tally.failures and tally.served >= requests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--limit-s", type=float, default=480)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        nats = NatsServer(folder).start()
        try:
            passed = asyncio.run(run(folder, nats, args.requests, args.limit_s, random.Random(args.seed)))
        finally:
            nats.kill()
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
