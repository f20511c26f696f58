"""On real engines on the CPU: how well kvroute predicts hits on tiny hybrid models, and sizes their pools.

    sh scripts/ensure-engine.sh vllm
    python -m benchmarks.engines.hybrids gemma3 predictions pool
    python -m benchmarks.engines.hybrids qwen3-next placement agents    # These two start two engines.

Further flags after `--` go to the engines.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import aiohttp

from kvroute.diagnosis.doctor import examine
from kvroute.diagnosis.settings import ClientSettings
from kvroute_protocols.bus.settings import BusSettings
from kvroute_router.settings.engines import EngineSettings
from tests.support.engine_site import open_site
from tests.support.hybrid_models import MODELS, hybrid_server, write_model
from tests.support.hybrid_traffic import MixedChats, score, send_chat, text
from tests.support.random_model import MODEL
from tests.support.waiting import eventually

# A conversation's tokens at its last turn, and its turns.
CONVERSATIONS = ((1000, 1), (1000, 3), (2500, 4), (7000, 4))
AGENT_TOKENS, AGENT_TURN_TOKENS, AGENT_TURNS = 5000, 130, 12


async def attach(site, *engines, **settings):
    group = await site.attach(*engines, heartbeat_interval_s=0.5, **settings)
    await eventually(
        lambda: len(site.states()) == len(engines) and site.router.pipeline.outside.tokens.is_settled, 60
    )
    return group


@asynccontextmanager
async def front(engines, **settings):
    with tempfile.TemporaryDirectory() as folder:
        async with open_site(Path(folder), **settings) as site:
            site.group = await attach(site, *engines)
            yield site


async def empty(engines):
    for engine in engines:
        path = "/reset_prefix_cache" if engine.kind == "vllm" else "/flush_cache"
        async with aiohttp.request("POST", engine.url + path) as reply:
            reply.raise_for_status()


async def predictions(engines, seed):
    engine = engines[0]
    async with front([engine]) as site:
        chats = MixedChats(site, MODEL, seed)
        print(f"One at a time: {score(await chats.run(200))}; the index is {site.states()[0]}")
        checks = examine(
            ClientSettings(url=site.url), BusSettings(), EngineSettings(), needs_jetstream=False, wait_s=5
        )
        print("The doctor's complaints:", [each.message async for each in checks if each.level != "ok"])
        print(f"Eight at a time: {score(await chats.run(200, 8))}")
        print(f"The audit passes: {(await site.router.indexer.audit()).ok}")
        endpoint = site.group.workers[0].feed.source.endpoint
        for how, settings in (("with", {}), ("without", {"engine_events": (endpoint,)})):
            await site.group.close()
            site.group = await attach(site, engine, **settings)
            results = [each for each in await chats.run(120) if each.turn]
            print(f"From the second turn, after a sidecar's restart {how} replay: {score(results)}")


async def pool(engines, seed):
    """Fills the pool twice over, and counts what the conversations' next turns would hit."""
    rng, engine = random.Random(seed), engines[0]
    async with front([engine]) as site:
        (member,) = site.router.membership.members.values()
        size, table = member.card.block_size, site.router.placer.table
        for tokens, turns in CONVERSATIONS:
            await empty([engine])
            next_turns = []
            for _ in range(2 * member.card.num_blocks * size // tokens + 1):
                messages = []
                for _ in range(turns):
                    messages.append({"role": "user", "content": text(rng, (tokens - 30) // turns - 12)})
                    messages.append((await send_chat(site, MODEL, messages)).message)
                next_turns.append([*messages, {"role": "user", "content": "Go on."}])
            await asyncio.sleep(2 * member.heartbeat.interval_s)
            assumed, hit = table.cache_blocks.item(member.worker.row) * size, 0
            # The newest first. These add next to nothing, and the first miss is where the rest was evicted.
            while next_turns and (cached := (await send_chat(site, MODEL, next_turns.pop())).cached):
                hit += cached
            print(
                f"{tokens} tokens in {turns} turns: {assumed} assumed, {hit} hit "
                f"({assumed / hit - 1:+.0%}), of {member.card.num_blocks * size} stated"
            )


async def placement(engines, seed):
    """One engine has a long match with no kept point in it, and the other a shorter one that it can use."""
    rng, right = random.Random(seed), 0
    async with front(engines) as site:
        first, second = ({"x-worker-instance-id": str(site.id_of(each))} for each in engines)
        for _ in range(4):
            system, shared = {"role": "system", "content": text(rng, 900)}, text(rng, 600)

            def chat(start="", system=system):
                return [system, {"role": "user", "content": f"{start} {text(rng, 900)}"}]

            for messages, headers in ((chat(shared), first), (chat(), second), (chat(), second)):
                await send_chat(site, MODEL, messages, headers=headers)
            result = await send_chat(site, MODEL, chat(shared))
            right += result.worker == site.id_of(engines[1]) and result.predicted == result.cached > 0
    print(f"The engine that could hit was chosen, and hit as predicted, {right} times of 4")


async def agents(engines, seed, num_agents=None, seconds=60):
    """Twice the agents that fit, each of which is followed by a new one when it has had its turns."""
    turns = {}
    for policy in ("latency", "affinity"):
        await empty(engines)
        async with front(engines, policy=policy) as site:
            turns[policy] = await _run_agents(site, random.Random(seed), num_agents, seconds)
    print(
        f"{num_agents} agents for {seconds} s: {turns}, a ratio of {turns['latency'] / turns['affinity']:.2f}"
    )


async def _run_agents(site, rng, count, seconds):
    done = []

    async def agent():
        while True:
            messages = [{"role": "user", "content": text(rng, AGENT_TOKENS)}]
            for _ in range(AGENT_TURNS):
                done.append(await send_chat(site, MODEL, messages, 4))
                messages += [done[-1].message, {"role": "user", "content": text(rng, AGENT_TURN_TOKENS)}]
                await asyncio.sleep(0.1)

    tasks = [asyncio.create_task(agent()) for _ in range(count)]
    failed, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for task in failed:
        task.result()
    pools = [
        int(site.router.placer.table.cache_blocks[each.worker.row]) * each.card.block_size
        for each in site.router.membership.members.values()
    ]
    hit_rate = sum(each.cached for each in done) / sum(each.prompt_tokens for each in done)
    print(f"  {site.router.placer.policy_name}: {hit_rate:.0%} of prompt tokens hit; pools of {pools} tokens")
    return len(done)


def main():
    ours, engine_flags = (
        (sys.argv[1:], [])
        if "--" not in sys.argv
        else (sys.argv[1 : (at := sys.argv.index("--"))], sys.argv[at + 1 :])
    )
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("parts", nargs="+", choices=("predictions", "pool", "placement", "agents"))
    parser.add_argument("--engine", choices=("vllm", "sglang"), default="vllm")
    parser.add_argument("--agents", type=int, default=12)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args(ours)
    with ExitStack() as stack:
        folder, engines, started_s = stack.enter_context(tempfile.TemporaryDirectory()), [], time.monotonic()
        root = write_model(arguments.model, folder)
        for _ in range(2 if {"placement", "agents"} & set(arguments.parts) else 1):
            engines.append(
                hybrid_server(arguments.engine, arguments.model, root, *engine_flags, log=sys.stderr).start()
            )
            stack.callback(engines[-1].kill)
        for engine in engines:
            engine.wait_ready()
        print(f"{arguments.model} on {arguments.engine}, up after {time.monotonic() - started_s:.0f} s")
        for part in arguments.parts:
            options = (arguments.agents,) if part == "agents" else ()
            asyncio.run(globals()[part](engines, arguments.seed, *options))


if __name__ == "__main__":
    main()
