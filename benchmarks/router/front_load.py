"""Chat workloads, and the CPU that the given processes spend on them, measured from outside."""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass

import aiohttp
import psutil

_PROSE = "the of and to in is for with cache block router worker request prefix token stream"
_CODE = "def return self.index (x, y): 42 1024 error: None value = [] naïve 数据 path/to/file.py"
WORDS = _PROSE.split() + _CODE.split()


@dataclass(frozen=True)
class Workload:
    clients: int
    conversations: int  # per client
    turns: int
    system_words: int  # the same for every conversation
    first_words: int
    later_words: int
    output_tokens: int


WORKLOADS = {
    "short": Workload(32, 40, 1, 0, 40, 0, 16),
    "agent": Workload(16, 2, 10, 2000, 1800, 150, 64),
    "stream": Workload(128, 1, 1, 0, 40, 0, 800),
}


def text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def tree(pids: list[int]) -> list[psutil.Process]:
    roots = [psutil.Process(pid) for pid in pids]
    return roots + [child for root in roots for child in root.children(recursive=True)]


def cpu_seconds(pids: list[int]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in tree(pids))


async def ask(session: aiohttp.ClientSession, body: dict) -> tuple[str, dict, float]:
    """The reply, its usage, and the seconds to its first text."""
    start, first, parts, usage = time.perf_counter(), 0.0, [], {}
    async with session.post("/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                usage = chunk.get("usage") or usage
                for choice in chunk["choices"]:
                    if content := choice["delta"].get("content"):
                        first = first or time.perf_counter() - start
                        parts.append(content)
    if usage.get("completion_tokens") != body["max_tokens"]:
        raise RuntimeError(f"asked for {body['max_tokens']} tokens, got usage {usage}")
    return "".join(parts), usage, first


async def measure(url: str, model: str, pids: list[int], load: Workload, seed: int) -> dict:
    system = text(random.Random(seed), load.system_words)
    results: list[tuple[dict, float]] = []

    async def client(session: aiohttp.ClientSession, number: int) -> None:
        rng = random.Random(f"{seed}/{number}")
        for _ in range(load.conversations):
            messages = [{"role": "system", "content": system}] if system else []
            for turn in range(load.turns):
                words = load.later_words if turn else load.first_words
                messages.append({"role": "user", "content": text(rng, words)})
                reply, usage, ttft = await ask(
                    session,
                    {
                        "model": model,
                        "messages": messages,
                        "max_tokens": load.output_tokens,
                        "ignore_eos": True,
                        "stream": True,
                        "stream_options": {"include_usage": True},
                    },
                )
                messages.append({"role": "assistant", "content": reply})
                results.append((usage, ttft))

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        before, start = cpu_seconds(pids), time.perf_counter()
        async with asyncio.timeout(180):
            await asyncio.gather(*(client(session, n) for n in range(load.clients)))
        cpu, wall = cpu_seconds(pids) - before, time.perf_counter() - start
    return {
        "requests": len(results),
        "prompt_tokens": round(statistics.mean(usage["prompt_tokens"] for usage, _ in results)),
        "cpu_ms_per_request": round(1e3 * cpu / len(results), 2),
        "cpu_us_per_token": round(1e6 * cpu / len(results) / load.output_tokens, 1),
        "median_ttft_ms": round(1e3 * statistics.median(ttft for _, ttft in results), 1),
        "wall_s": round(wall, 1),
        "rss_mb": sum(process.memory_info().rss for process in tree(pids)) >> 20,
    }
