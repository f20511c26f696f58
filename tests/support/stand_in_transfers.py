"""How vLLM and SGLang move a prompt's KV between two engines, with the traps that real ones have.

It has no I/O, so it serves both the stand-in servers and the fault simulation. It is harsher than the real
thing: blocks are overwritten the moment that they are free, and a lease is never renewed.
"""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass

_NUMBERS = itertools.count(1)


class EngineError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@dataclass
class Kv:
    """What a request got. `handle` is for the reply, and `cached` the prefill engine's hit."""

    is_wrong: bool = False
    handle: dict | None = None
    cached: int | None = None


def now():
    return asyncio.get_running_loop().time()


class Side:
    """One engine's part. `network` is a dictionary that all engines share."""

    def __init__(self, role, network, *, lease_s=30.0):
        self.role, self.network, self.lease_s = role, network, lease_s
        self.port = 20_000 + next(_NUMBERS) % 40_000
        # Cleared, the whole process is frozen.
        self.running = asyncio.Event()
        self.running.set()
        # Seconds for a prefill leg, and those for which a decode leg queues before it takes its blocks.
        self.prefill_s = self.queue_s = 0.0
        self.waiting = self.transfers = 0
        self.restart()

    def restart(self):
        self.name, self.is_up = f"engine-{next(_NUMBERS)}", True
        self.network[self.name] = self.network[self.port] = self
        self.held, self.poisoned = {}, set()

    def kill(self):
        self.is_up = False
        del self.network[self.name], self.network[self.port]

    async def _work(self, seconds):
        await asyncio.sleep(seconds)
        await self.running.wait()


class NixlSide(Side):
    """vLLM with NixlConnector. Either role also serves whole requests."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        # How often each handle has come here.
        self.uses = Counter()
        self.late_reads = set()

    async def serve(self, body, tokens, cached=0):
        params, salt = body.get("kv_transfer_params") or {}, body.get("cache_salt")
        prefix = salt, tuple(tokens[:16])
        if params.get("do_remote_decode"):
            return await self._hold(body, tokens, cached, is_wrong=prefix in self.poisoned)
        if not params.get("do_remote_prefill"):
            return Kv(is_wrong=prefix in self.poisoned)
        self.uses[params["remote_request_id"]] += 1
        self.waiting += 1
        try:
            await self._work(self.queue_s)
            if source := self.network.get(params["remote_engine_id"]):
                await source.running.wait()
            await self.running.wait()
        except asyncio.CancelledError:
            if not self.running.is_set():
                self.late_reads.add(asyncio.create_task(self._read_on_thaw(params, tokens, prefix)))
            elif source := self.network.get(params["remote_engine_id"]):
                source.held.pop(params["remote_request_id"], None)
            raise
        finally:
            self.waiting -= 1
        if not self._read(params, tokens, prefix):
            raise EngineError(500, "Internal server error")
        is_wrong = prefix in self.poisoned or body.get("n", 1) > 1 or _is_list(body.get("prompt"))
        return Kv(is_wrong=is_wrong, cached=params["remote_prefill_cached_tokens"])

    async def _hold(self, body, tokens, cached, *, is_wrong):
        if body.get("min_tokens") or (body.get("stream_options") and not body.get("stream")):
            raise EngineError(400, "The options do not fit together.")
        await self._work(self.prefill_s)
        request_id = f"request-{next(_NUMBERS)}"
        self.held[request_id] = None if is_wrong else tokens, now() + self.lease_s
        handle = {"do_remote_prefill": True, "do_remote_decode": False, "remote_block_ids": [[1, 2]]}
        handle |= {"remote_engine_id": self.name, "remote_request_id": request_id, "transfer_mode": "pull"}
        # The reply's way out, on which the process can freeze.
        await self._work(self.prefill_s / 10)
        return Kv(handle=handle | {"remote_prefill_cached_tokens": cached})

    def _read(self, params, tokens, prefix):
        if (source := self.network.get(params["remote_engine_id"])) is None:
            return False
        held, expires_at_s = source.held.pop(params["remote_request_id"], (None, 0))
        if held != tokens or now() >= expires_at_s:
            self.poisoned.add(prefix)
        self.transfers += 1
        return True

    async def _read_on_thaw(self, params, tokens, prefix):
        """It takes its next step before it hears that the client has gone."""
        name = self.name
        await self.running.wait()
        if self.name == name:
            self._read(params, tokens, prefix)


class BootstrapSide(Side):
    """SGLang. `held` has a prefill server's open rooms."""

    TIMEOUT_S = 300
    # A decode server has the old address of a prefill server that has restarted, until a request times out.
    is_stale = False

    async def serve(self, body, tokens, cached=0):
        if isinstance(prompt := body.get("prompt"), list) and not any(prompt):
            raise EngineError(400, "The prompt is empty.")
        room = body.get("bootstrap_room")
        if self.role == "agg" or (self.role == "prefill" and room is None and body.get("max_tokens") == 1):
            return Kv()
        if room is None or body.get("n", 1) > 1:
            raise EngineError(
                400, "Invalid request: Disaggregated request received without bootstrap room id."
            )
        try:
            async with asyncio.timeout(self.TIMEOUT_S):
                if self.role == "prefill":
                    return await self._offer(room, tokens, cached)
                return await self._take(body["bootstrap_port"], room, tokens)
        except TimeoutError:
            self.is_stale = False
            raise EngineError(500, "The other side did not come.") from None

    async def _offer(self, room, tokens, cached):
        await self._work(self.prefill_s)
        rooms, taken = self.held, asyncio.Event()
        rooms.setdefault(room, (tokens, cached, taken))
        try:
            await taken.wait()
            await self._work(self.prefill_s / 10)
        finally:
            rooms.pop(room, None)
        self.transfers += 1
        return Kv()

    async def _take(self, port, room, tokens):
        await self._work(self.queue_s + self.TIMEOUT_S * self.is_stale)
        while not ((source := self.network.get(port)) and source.running.is_set() and room in source.held):
            if source is None:
                await self._work(10)
                raise EngineError(500, "Decode handshake failed.")
            await self._work(max(0.005, source.prefill_s / 5))
        held, cached, taken = source.held[room]
        taken.set()
        return Kv(is_wrong=held != tokens, cached=cached)


def _is_list(prompt):
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


SIDES = {"vllm": NixlSide, "sglang": BootstrapSide}
