"""The ordinary clients of a router under stress: open streams, new chats, and a probe."""

import asyncio
import statistics
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp

from tests.stress.loads import CHAT, chat, words

NUM_STREAMS, CHAT_TOKENS, CHAT_INTERVAL_S = 4, 2000, 0.2
_PATIENCE = aiohttp.ClientTimeout(sock_connect=20, sock_read=20)


@dataclass
class Seen:
    longest_pause_s: float = 0.0
    # Beyond that of an idle router.
    longest_ttft_s: float = 0.0
    # How late this process itself has been. If that is long, the machine was too busy for the other figures.
    own_lag_s: float = 0.0
    failures: list = field(default_factory=list)


@asynccontextmanager
async def _reply(url, body):
    """On a connection of its own, as a new client would have."""
    async with aiohttp.request("POST", url + CHAT, data=body, timeout=_PATIENCE) as reply:
        if reply.status != 200:
            raise aiohttp.ClientError(await reply.text())
        yield reply


async def _ttft_s(url):
    body, began_s = chat(words(CHAT_TOKENS)), time.monotonic()
    async with _reply(url, body) as reply:
        await reply.content.readany()
        first_s = time.monotonic()
        await reply.read()
    return first_s - began_s


async def idle_ttft_s(url):
    """It also warms the router up."""
    return statistics.median([await _ttft_s(url) for _ in range(9)])


@asynccontextmanager
async def bystanders(url, idle_s):
    seen, begun = Seen(), asyncio.Semaphore(0)
    heard_at_s = {}

    async def stream():
        async with _reply(url, chat(words(20), max_tokens=100_000, ignore_eos=True)) as reply:
            begun.release()
            heard_at_s[reply] = time.monotonic()
            async for _ in reply.content.iter_any():
                seen.longest_pause_s = max(seen.longest_pause_s, time.monotonic() - heard_at_s[reply])
                heard_at_s[reply] = time.monotonic()
        raise aiohttp.ClientError("A stream ended early.")

    async def ask():
        seen.longest_ttft_s = max(await _ttft_s(url) - idle_s, seen.longest_ttft_s)

    async def probe():
        async with aiohttp.request("GET", url + "/live", timeout=_PATIENCE, raise_for_status=True):
            pass

    async def keep_at(work):
        while not is_over:
            try:
                await work()
            except (aiohttp.ClientError, OSError) as error:
                seen.failures.append(f"{work.__name__}: {error!r}")
            due_s = time.monotonic() + CHAT_INTERVAL_S
            await asyncio.sleep(CHAT_INTERVAL_S)
            seen.own_lag_s = max(seen.own_lag_s, time.monotonic() - due_s)

    is_over = False
    streams = [asyncio.create_task(keep_at(stream)) for _ in range(NUM_STREAMS)]
    others = [asyncio.create_task(keep_at(work)) for work in (ask, probe)]
    try:
        for _ in streams:
            await asyncio.wait_for(begun.acquire(), 60)
        yield seen
    finally:
        is_over = True
        await asyncio.gather(*others)
        silences_s = [time.monotonic() - each for each in heard_at_s.values()]
        seen.longest_pause_s = max([seen.longest_pause_s, *silences_s])
        for task in streams:
            task.cancel()
        await asyncio.wait(streams)
