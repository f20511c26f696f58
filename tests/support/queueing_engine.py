"""A stand-in for vLLM that queues, as the real one does, and like it does not state its limit.

python -m tests.support.queueing_engine MODEL_FOLDER PORT POOL_TOKENS

It runs `max_num_seqs` requests at once, first come first served, and prefills one at a time. So that prompts
of any length cost it little CPU, it makes no tokens of them: its cache holds pieces of the body's bytes.
"""

import asyncio
import json
import re
import sys
import zlib
from collections import OrderedDict

from aiohttp import web

from tests.support.stand_in_engine import StandInEngine

PIECE_BYTES, BYTES_PER_TOKEN = 1024, 5.4
_TOKEN = b'data: {"choices": [{"index": 0, "delta": {"content": " ok"}, "finish_reason": null}]}\n\n'
_END = b'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}\n\ndata: [DONE]\n\n'


class QueueingEngine(StandInEngine):
    """It answers chats. A body's `messages` must come before anything in it that changes between turns."""

    def __init__(self, *, max_num_seqs=8, step_s=0.02, prefill_token_s=2.5e-5, pool_tokens=2**18, **options):
        super().__init__("vllm", events=False, num_pages=pool_tokens // 16, **options)
        self.waiting = 0
        self._slots, self._prefilling = asyncio.Semaphore(max_num_seqs), asyncio.Lock()
        self._step_s, self._piece_s = step_s, prefill_token_s * PIECE_BYTES / BYTES_PER_TOKEN
        self._pieces, self._max_pieces = OrderedDict(), pool_tokens * BYTES_PER_TOKEN / PIECE_BYTES

    def _vllm_pages(self):
        pages = super()._vllm_pages()
        pages["/metrics"] = re.sub(
            r"(?m)^(vllm:num_requests_waiting\{.*\}) .*$", rf"\1 {self.waiting}.0", pages["/metrics"]
        )
        pages["/v1/models"] = {"data": [{"id": self.model, "root": self.root, "max_model_len": 262_144}]}
        return pages

    async def _infer(self, request):
        raw = await request.read()
        self.waiting += 1
        try:
            await self._slots.acquire()
        finally:
            self.waiting -= 1
        self.running += 1
        try:
            async with self._prefilling:
                await asyncio.sleep(self._cache(raw) * self._piece_s)
            return await self._decode(request, json.loads(raw))
        finally:
            self.running -= 1
            self._slots.release()

    def _cache(self, raw):
        """Store a body's pieces, evicting the least recently used, and return how many were missing."""
        names, digest = [], 0
        for start in range(0, len(raw), PIECE_BYTES):
            names.append((start, digest := zlib.crc32(raw[start : start + PIECE_BYTES], digest)))
        missing = sum(name not in self._pieces for name in names)
        for name in reversed(names):
            self._pieces[name] = None
            self._pieces.move_to_end(name)
        while len(self._pieces) > self._max_pieces:
            self._pieces.popitem(last=False)
        return missing

    async def _decode(self, request, body):
        stream, tokens = None, body.get("max_tokens", 16)
        if body.get("stream"):
            stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await stream.prepare(request)
        for _ in range(tokens):
            await asyncio.sleep(self._step_s)
            self.steps += 1
            if stream is not None:
                await stream.write(_TOKEN)
        if stream is None:
            choice = {"index": 0, "message": {"content": " ok" * tokens}, "finish_reason": "length"}
            return web.json_response({"choices": [choice], "usage": {"completion_tokens": tokens}})
        await stream.write_eof(_END)
        return stream


async def main(folder, port, pool_tokens):
    engine = QueueingEngine(root=folder, max_num_seqs=256, pool_tokens=int(pool_tokens))
    engine.port = int(port)
    async with engine:
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
