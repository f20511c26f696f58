"""Clients that check every word they get, behind a load balancer that follows /health."""

import asyncio
import json
import random
import time
from zlib import crc32

import aiohttp

from kvroute_protocols.blocks import pack_tokens

REQUEST_TIMEOUT_S = 60


def expected_reply(prompt, count):
    """What a mock worker with the built-in tokenizer must say, worked out without one."""
    checksum, reply = crc32(pack_tokens(prompt)), []
    for _ in range(count):
        reply.append(ord("a") + checksum % 26)
        checksum = crc32(pack_tokens(reply[-1:]), checksum)
    return reply


class Traffic:
    def __init__(self, urls, *, clients, output_tokens):
        self.healthy = list(urls)
        self.served = 0
        self.failures = []
        self.longest_pause_s = 0.0
        self._urls, self._clients, self._output_tokens = urls, clients, output_tokens
        self._stopping = False

    async def __aenter__(self):
        timeout = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)
        self._http = aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(limit=0))
        tasks = [*map(self._watch, self._urls), *map(self._talk, range(self._clients))]
        self._tasks = asyncio.gather(*tasks)
        return self

    async def __aexit__(self, *_):
        self._stopping = True
        await self._tasks
        await self._http.close()

    async def _watch(self, url):
        while not self._stopping:
            try:
                async with self._http.get(f"{url}/health") as response:
                    well = response.status == 200
            except aiohttp.ClientError:
                well = False
            self.healthy = [each for each in self.healthy if each != url] + [url] * well
            await asyncio.sleep(0.1)

    async def _talk(self, seed):
        rng, history = random.Random(seed), []
        while not self._stopping:
            history = (history if len(history) < 1500 else []) + rng.choices(
                range(32, 127), k=rng.randint(1, 200)
            )
            expected = expected_reply(history, rng.randint(*self._output_tokens))
            try:
                text = await self._ask(rng.choice(self.healthy or self._urls), history, len(expected))
                assert text == bytes(expected).decode(), f"wrong text: {text!r}"
                self.served += 1
            except (AssertionError, aiohttp.ClientError, TimeoutError) as error:
                self.failures.append(repr(error))
                await asyncio.sleep(0.1)
            history += expected

    async def _ask(self, url, prompt, max_tokens):
        body = {"model": "builtin", "prompt": prompt, "max_tokens": max_tokens, "stream": True}
        text, heard_at = "", time.monotonic()
        async with self._http.post(f"{url}/v1/completions", json=body) as response:
            assert response.status == 200, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event, now = json.loads(line[6:]), time.monotonic()
                    assert "error" not in event, event
                    text += event["choices"][0]["text"]
                    self.longest_pause_s, heard_at = max(self.longest_pause_s, now - heard_at), now
        return text
