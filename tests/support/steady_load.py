"""Streams that never stop coming, for engines that come and go."""

import asyncio
import random
import time

import aiohttp


class Pace:
    """In place of a stand-in engine's `generating`: each token takes this long."""

    def __init__(self, seconds):
        self._seconds = seconds
        # By time.monotonic().
        self.first_token_at = None

    async def wait(self):
        self.first_token_at = self.first_token_at or time.monotonic()
        await asyncio.sleep(self._seconds)


class SteadyLoad:
    """No request is tried twice, so each one that fails is in `failures`. Leaving the block asserts none."""

    def __init__(self, url, *, clients, model="m", key=None):
        self.served, self.failures = 0, []
        self._url, self._clients, self._model, self._key = url, clients, model, key
        self._stopping = False

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {self._key}"} if self._key else None,
            # A new connection for each, so that a Service's choice of router follows its endpoints.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=60),
        )
        self._tasks = asyncio.gather(*map(self._talk, range(self._clients)))
        return self

    async def __aexit__(self, error_type, *_):
        self._stopping = True
        await self._tasks
        await self._http.close()
        assert error_type or (self.served and not self.failures), self.failures[:5]

    async def _talk(self, seed):
        rng = random.Random(seed)
        while not self._stopping:
            body = {"model": self._model, "prompt": rng.randbytes(40).hex(), "max_tokens": 64, "stream": True}
            try:
                async with self._http.post(f"{self._url}/v1/completions", json=body) as reply:
                    text = await reply.text()
                assert reply.status == 200 and text.endswith("[DONE]\n\n") and '"error"' not in text, text
                self.served += 1
            except (AssertionError, aiohttp.ClientError, TimeoutError) as error:
                self.failures.append(repr(error))
                await asyncio.sleep(0.1)
