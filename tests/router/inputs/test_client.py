"""The in-process client, in front of an outside engine, whose reply passes through as it came."""

import pytest
from aiohttp import web

from kvroute_router.api.app import create_app
from kvroute_router.errors import RequestError
from kvroute_router.inputs.client import stream_choices
from tests.support.engine_site import open_site


async def test_an_outside_engines_stream_and_errors_are_understood(tmp_path):
    async with open_site(tmp_path) as site:
        [engine] = await site.serve()
        app = create_app(site.router, site.router.settings.http)
        body = {"prompt": "hello", "max_tokens": 5}
        choices = [choice async for choice in stream_choices(app, "/v1/completions", body)]
        whole = await (await site.post("/v1/completions", body)).json()
        assert "".join(choice["text"] for choice in choices) == whole["choices"][0]["text"] != ""

        async def refuse(request, body):
            return web.json_response({"object": "error", "message": "too long", "code": 400}, status=400)

        engine.script = refuse
        with pytest.raises(RequestError, match=r"^too long$") as caught:
            await anext(stream_choices(app, "/v1/completions", body))
        assert caught.value.status == 400
