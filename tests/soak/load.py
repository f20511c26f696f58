"""A light, steady mix of requests: good ones, bad ones, and ones whose clients leave."""

import asyncio
import itertools
from collections import Counter
from contextlib import suppress

import aiohttp

from tests.support.stand_in_engine import MODEL as OUTSIDE_MODEL
from tests.support.stand_in_writer import PROMPT_END

OWN_MODEL = "builtin"
# Chats repeat, or the cache of their tokens would take hours to fill. Completions never do.
_NUM_CHATS = 200


class Load:
    def __init__(self, url, rate, rng):
        self.outcomes = Counter()
        self._url, self._rate, self._rng = url, rate, rng
        self._numbers = itertools.count()

    async def run_until(self, done):
        """Leaves no request and no connection open."""
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=120)
        async with aiohttp.ClientSession(self._url, connector=connector, timeout=timeout) as http:
            await self._send_until(done, http)

    async def _send_until(self, done, http):
        async with asyncio.TaskGroup() as requests:
            while not done():
                requests.create_task(self._send(http))
                await asyncio.sleep(self._rng.expovariate(self._rate))

    async def _send(self, http):
        kinds = self._rng.choices(
            (self._ask, self._leave, self._err, self._break_off, self._watch), (80, 8, 6, 3, 3)
        )
        try:
            self.outcomes[await kinds[0](http)] += 1
        except (aiohttp.ClientError, OSError) as error:
            self.outcomes[type(error).__name__] += 1

    def _request(self):
        rng, model = self._rng, self._rng.choice((OWN_MODEL, OUTSIDE_MODEL))
        body = {"model": model, "max_tokens": 8, "stream": True}
        if rng.random() < 0.3:
            content = f"Chat {rng.randrange(_NUM_CHATS)}. " * 20
            return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": content}]}
        prompt = f"System {rng.randrange(8)}. " * 20 + rng.randbytes(rng.choice((50, 200, 600))).hex()
        if model == OWN_MODEL:
            body |= {"n": rng.choice((1, 1, 1, 3)), "stream": rng.random() < 0.8}
        return "/v1/completions", body | {"prompt": prompt + PROMPT_END}

    async def _ask(self, http):
        path, body = self._request()
        async with http.post(
            path, json=body, headers={"x-request-id": f"soak-{next(self._numbers)}"}
        ) as reply:
            text = await reply.text()
        return f"failed with {reply.status}" if '"error"' in text else "served"

    async def _leave(self, http):
        path, body = self._request()
        async with http.post(path, json=body | {"stream": True, "max_tokens": 500}) as reply:
            await reply.content.readany()
            reply.close()
        return "left"

    async def _err(self, http):
        path, body = self._request()
        wrong = self._rng.choice(({"model": self._rng.randbytes(8).hex()}, {"model": OWN_MODEL, "n": 0}))
        async with http.post(path, json=body | wrong) as reply:
            await reply.read()
        return "refused" if reply.status in (400, 404) else f"bad request got {reply.status}"

    async def _break_off(self, _):
        host, _, port = self._url.removeprefix("http://").partition(":")
        _, writer = await asyncio.open_connection(host, port)
        head = b"POST /v1/completions HTTP/1.1\r\ncontent-length: 99\r\n\r\n{"
        writer.write(head[: self._rng.choice((0, 30, len(head)))])
        await asyncio.sleep(1)
        with suppress(OSError):
            writer.close()
            await writer.wait_closed()
        return "broke off"

    async def _watch(self, http):
        async with http.get(self._rng.choice(("/metrics", "/health", "/admin/workers"))) as reply:
            await reply.read()
        return "watched"
