"""On a real engine on the CPU: what it costs to ask for a prompt's tokens, and what a seed costs the engine.

    sh scripts/ensure-engine.sh vllm
    python -m benchmarks.engines.engine_costs vllm    # or sglang

The model has one layer, so sampling is a far larger share of its work than of a real model's. Read the
difference for each token, and not the ratio.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import psutil

from kvroute_router.pipeline.prompts import asking
from kvroute_router.pipeline.request.caller import Caller
from tests.support.any_engine import ask, fresh_ids, fresh_text
from tests.support.conversations import CHAT, COMPLETIONS
from tests.support.engine_site import open_site
from tests.support.real_engines import SERVERS
from tests.support.waiting import eventually

NUM_MESSAGES, WORDS_PER_MESSAGE = 61, 485
BATCH_SIZE, OUTPUT_TOKENS = 8, 48
# With this for a template the router's tokens never agree with the engine's, so it always asks.
WRONG_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def turns(count):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": fresh_text(WORDS_PER_MESSAGE)} for at in range(count)]


async def tokenizing(engine, folder, repeats, **sidecar):
    """Median times until the router has placed a new chat, and the same chat two messages later."""
    async with open_site(folder) as site:
        await site.attach(engine, **sidecar)
        pipeline, times_ms, calls = site.router.pipeline, defaultdict(list), set()
        await eventually(lambda: any(model.text for model in site.router.catalog.served()), 120)

        async def place(messages):
            await eventually(lambda: pipeline.outside.tokens.is_settled, 120)
            body = json.dumps({"model": engine.model, "messages": messages}).encode()
            with patch.object(asking, "_post", wraps=asking._post) as post:
                began = time.perf_counter()
                request, _ = await pipeline.dry_run(CHAT, body, Caller(request_id="benchmark"))
                return request, 1000 * (time.perf_counter() - began), post.call_count

        for _ in range(3):
            await place(turns(3))
        for _ in range(repeats):
            messages = turns(NUM_MESSAGES)
            for name, sent in (("new_chat_ms", messages[:-2]), ("next_turn_ms", messages)):
                request, elapsed_ms, num_calls = await place(sent)
                times_ms[name].append(elapsed_ms)
                calls.add((request.tokens, num_calls))
    medians = {name: round(statistics.median(each), 1) for name, each in times_ms.items()}
    return {"prompt_tokens": request.num_prompt_tokens, **medians, "source_and_calls": sorted(calls)}


def cpu_seconds(engine):
    server = psutil.Process(engine.pid)
    return sum(sum(each.cpu_times()[:2]) for each in (server, *server.children(recursive=True)))


async def sampling(engine, repeats, top_p):
    """The engine's median CPU for each token of a full batch, by how many of its requests have a seed."""
    costs_ms = defaultdict(list)
    body = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 1, "top_p": top_p}
    for _ in range(repeats):
        for num_seeded in (0, 1, BATCH_SIZE):
            seeds = [{"seed": random.getrandbits(31)} if at < num_seeded else {} for at in range(BATCH_SIZE)]
            began = cpu_seconds(engine)
            await asyncio.gather(
                *(ask(engine, COMPLETIONS, body | seed | {"prompt": fresh_ids(8)}) for seed in seeds)
            )
            costs_ms[num_seeded].append(1000 * (cpu_seconds(engine) - began) / (BATCH_SIZE * OUTPUT_TOKENS))
    return {f"{count}_seeded_ms": round(statistics.median(each), 2) for count, each in costs_ms.items()}


async def measure(engine, folder, repeats):
    (template := folder / "wrong.jinja").write_text(WRONG_TEMPLATE)
    print("router's tokens", await tokenizing(engine, folder, repeats), flush=True)
    print("engine's tokens", await tokenizing(engine, folder, repeats, chat_template=str(template)))
    for top_p in (1, 0.9):
        print(f"top_p {top_p}", await sampling(engine, repeats, top_p), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engine", choices=("vllm", "sglang"))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    engine = SERVERS[args.engine](pool_tokens=32768, max_seqs=BATCH_SIZE, log=subprocess.DEVNULL).start()
    try:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(engine.wait_ready(), Path(folder), args.repeats))
    finally:
        engine.kill()


if __name__ == "__main__":
    main()
