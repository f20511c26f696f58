"""A stand-in for vLLM that takes bodies of any size without reading them, so that any pause is the router's.

python -m tests.stress.engine MODEL_FOLDER PORT
"""

import asyncio
import json
import sys

from aiohttp import web

from tests.support.stand_in_engine import StandInEngine

CONTEXT_TOKENS = 1_100_000
_READ_BYTES, _TOKEN_INTERVAL_S = 2**18, 0.01
_TOKEN = b'data: {"choices": [{"index": 0, "delta": {"content": " ok"}}]}\n\n'
_TOO_LONG = {
    "error": {"message": f"This model's maximum context length is {CONTEXT_TOKENS}.", "code": "engine"}
}


class Engine(StandInEngine):
    async def _describe(self, request):
        if request.path != "/v1/models":
            return await super()._describe(request)
        return web.json_response(
            {"data": [{"id": self.model, "root": self.root, "max_model_len": CONTEXT_TOKENS}]}
        )

    async def _tokenize(self, request):
        self.tokenizations.clear()
        if request.content_length <= _READ_BYTES:
            return await super()._tokenize(request)
        await _skim(request)
        return web.json_response(_TOO_LONG, status=400)

    async def _infer(self, request):
        tokens = 1
        if request.content_length <= _READ_BYTES:
            tokens = json.loads(await request.read()).get("max_tokens", 1)
        elif b"image_url" not in await _skim(request) and request.content_length > 7 * CONTEXT_TOKENS:
            return web.json_response(_TOO_LONG, status=400)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(tokens):
            await asyncio.sleep(_TOKEN_INTERVAL_S)
            self.steps += 1
            await response.write(_TOKEN)
        await response.write_eof(b"data: [DONE]\n\n")
        return response


async def _skim(request):
    """Only the start of the body is kept."""
    start = await request.content.readexactly(1024)
    async for _ in request.content.iter_any():
        pass
    return start


async def main(folder, port):
    engine = Engine("vllm", root=folder, events=False, num_pages=2**18)
    engine.port = int(port)
    async with engine:
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
