"""One tenant keeps 128 unstreamed requests open while another chats, on two real engines of 8 slots each.

python -m benchmarks.live.priorities vllm|sglang [--duration 30] [--rounds 3]

The same engines serve three runs: round robin, the defaults, and the defaults with the first tenant's key at
`batch` priority. The runs take turns for several rounds, so that a change in the machine's speed hits all
alike, and the figures leave out the first quarter of each. It fails unless the chats' median first token
takes at most 1/4 and 1/10 of round robin's, with 0.8 of its throughput and no refusal.
"""

import argparse
import asyncio
import random
import re
import statistics
import tempfile
import time
from contextlib import ExitStack

import aiohttp

from tests.support.live_fleet import deployment, router
from tests.support.real_engines import SERVERS

OPEN_REQUESTS, USERS, PAUSE_S = 128, 2, 1.0
PROMPT_WORDS, REPLY_TOKENS = 150, 24
WORDS = ["river", "stone", "window", "garden", "letter", "music", "winter", "bread"]
KEYS = "".join(
    f'[[keys]]\nkey = "key-{name}"\ntenant = "{name}"\npriority = "{priority}"\n'
    for name, priority in {"chat": "normal", "normal": "normal", "batch": "batch"}.items()
)
# By run: the router's flags, the first tenant, and the share of round robin's first token that it may take.
RUNS = {
    "round robin": (["--policy", "round-robin"], "normal", 1.0),
    "default": ([], "normal", 1 / 4),
    "batch": ([], "batch", 1 / 10),
}
LEAST_THROUGHPUT = 0.8
HAS_TEXT = re.compile(rb'"content":\s*"[^"]')


async def load(url, tenant, duration_s):
    """Return the chats' times to the first token, the first tenant's replies a second, and the errors."""
    counted_from_s, rng = time.monotonic() + duration_s / 4, random.Random()
    ttfts_s, ends_s, errors = [], [], []

    def ask(key, stream):
        messages = [{"role": "user", "content": " ".join(rng.choices(WORDS, k=PROMPT_WORDS))}]
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "stream": stream}
        return http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer key-{key}"})

    async def bulk():
        while True:
            async with ask(tenant, stream=False) as reply:
                await reply.read()
                (ends_s if reply.status == 200 else errors).append(time.monotonic())

    async def chat():
        while True:
            await asyncio.sleep(rng.uniform(0, 2 * PAUSE_S))
            sent_s = time.monotonic()
            async with ask("chat", stream=True) as reply:
                lines = [(time.monotonic(), line) async for line in reply.content if line.strip()]
            if lines[-1][1].strip() != b"data: [DONE]":
                errors.append(lines[-1])
            elif (first_s := next(at_s for at_s, line in lines if HAS_TEXT.search(line))) >= counted_from_s:
                ttfts_s.append(first_s - sent_s)

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        tasks = [asyncio.create_task(each()) for each in [bulk] * OPEN_REQUESTS + [chat] * USERS]
        failed, _ = await asyncio.wait(tasks, timeout=duration_s, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in failed:
        task.result()
    return ttfts_s, [sum(each >= counted_from_s for each in ends_s) / (0.75 * duration_s)], errors


async def measure(kind, urls, duration_s, rounds):
    """Return, for each run, its chats' times to the first token, each round's throughput, and its errors."""
    results = {name: ([], [], []) for name in RUNS}
    with deployment() as processes:
        (keys := processes.folder / "keys.toml").write_text(KEYS)
        sidecar = processes.worker("--engine", kind, "--engine-url", ",".join(urls))
        for number, (name, (flags, tenant, _)) in enumerate([*RUNS.items()] * rounds):
            async with router(processes, sidecar, len(urls), "--api-keys", keys, *flags) as url:
                if not number:
                    # An engine's first requests are slow.
                    await load(url, tenant, 5)
                for pooled, more in zip(results[name], await load(url, tenant, duration_s), strict=True):
                    pooled += more
    return results


def judge(results):
    """Print each run's figures, and return whether all meet their targets."""
    met, (plain_ttfts_s, plain_rates, _) = True, results["round robin"]
    for name, (ttfts_s, rates, errors) in results.items():
        ttft_s, throughput = statistics.median(ttfts_s), sum(rates) / sum(plain_rates)
        ttft_share = ttft_s / statistics.median(plain_ttfts_s)
        print(
            f"{name:12} {len(ttfts_s)} chats, median first token {ttft_s:.3f} s ({ttft_share:.3f}), "
            f"longest {max(ttfts_s):.2f} s; others a second {[round(each, 1) for each in rates]} "
            f"({throughput:.2f}); {len(errors)} errors"
        )
        met &= ttft_share <= RUNS[name][2] and throughput >= LEAST_THROUGHPUT and not errors
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("vllm", "sglang"))
    parser.add_argument("--duration", type=float, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="engines-", suffix=".log", delete=False))
        print(f"The engines log to {log.name}.", flush=True)
        engines = [SERVERS[options.engine](pool_tokens=16_384, log=log) for _ in range(2)]
        for engine in engines:
            stack.callback(engine.start().kill)
        urls = [engine.wait_ready().url for engine in engines]
        if not judge(asyncio.run(measure(options.engine, urls, options.duration, options.rounds))):
            raise SystemExit("A target was missed.")


if __name__ == "__main__":
    main()
