"""One tenant keeps 128 unstreamed requests open while another chats, on two real engines of 8 slots each.

python -m benchmarks.live.priorities vllm|sglang [--duration 40]

The same engines serve three runs: round robin, the defaults, and the defaults with the first tenant's key at
`batch` priority. The figures leave out the first quarter of each run. It fails unless the chats' median first
token takes at most 1/4 and 1/10 of round robin's, with 0.8 of its throughput and no refusal.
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
    return ttfts_s, sum(each >= counted_from_s for each in ends_s) / (0.75 * duration_s), len(errors)


async def measure(kind, urls, duration_s):
    """Print each run's figures, and return whether all meet their targets."""
    met, baseline = True, None
    with deployment() as processes:
        (keys := processes.folder / "keys.toml").write_text(KEYS)
        sidecar = processes.worker("--engine", kind, "--engine-url", ",".join(urls))
        for name, (flags, tenant, most_ttft) in RUNS.items():
            async with router(processes, sidecar, len(urls), "--api-keys", keys, *flags) as url:
                if baseline is None:
                    # An engine's first requests are slow.
                    await load(url, tenant, 5)
                ttfts_s, rate, errors = await load(url, tenant, duration_s)
            ttft_s = statistics.median(ttfts_s)
            baseline = baseline or (ttft_s, rate)
            print(
                f"{name:12} {len(ttfts_s)} chats, "
                f"median first token {ttft_s:.3f} s ({ttft_s / baseline[0]:.3f}), "
                f"longest {max(ttfts_s):.2f} s; {rate:.1f} others a second ({rate / baseline[1]:.2f}); "
                f"{errors} errors",
                flush=True,
            )
            met &= ttft_s <= most_ttft * baseline[0] and rate >= LEAST_THROUGHPUT * baseline[1] and not errors
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("vllm", "sglang"))
    parser.add_argument("--duration", type=float, default=40)
    options = parser.parse_args()
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile(prefix="engines-", suffix=".log", delete=False))
        print(f"The engines log to {log.name}.", flush=True)
        engines = [SERVERS[options.engine](pool_tokens=16_384, log=log) for _ in range(2)]
        for engine in engines:
            stack.callback(engine.start().kill)
        urls = [engine.wait_ready().url for engine in engines]
        if not asyncio.run(measure(options.engine, urls, options.duration)):
            raise SystemExit("A target was missed.")


if __name__ == "__main__":
    main()
