"""What the inputs that are not HTTP get from an outside engine."""

import pytest
from aiohttp import web

from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.caller import Caller
from tests.support.engine_site import open_site


async def test_an_outside_engines_stream_and_errors_are_understood(tmp_path):
    async with open_site(tmp_path) as site:
        [engine] = await site.serve()
        deltas, caller = site.router.pipeline.deltas, Caller(request_id="r")
        body = {"prompt": "hello", "max_tokens": 5}
        choices = [choice async for choice in deltas("/v1/completions", body, caller)]
        whole = await (await site.post("/v1/completions", body)).json()
        assert "".join(choice.text for choice in choices) == whole["choices"][0]["text"] != ""

        async def refuse(request, body):
            return web.json_response({"object": "error", "message": "too long", "code": 400}, status=400)

        engine.script = refuse
        with pytest.raises(RequestError, match=r"^too long$") as caught:
            await anext(deltas("/v1/completions", body, caller))
        assert caught.value.status == 400
