"""The in-process client, in front of an outside engine, whose reply passes through as it came."""

import pytest

from kvroute_router.api.app import create_app
from kvroute_router.errors import RequestError
from kvroute_router.inputs.client import stream_choices
from tests.support.engine_site import open_site


async def test_an_outside_engines_stream_and_errors_are_understood(tmp_path):
    async with open_site(tmp_path) as site:
        await site.serve()
        app = create_app(site.router, site.router.settings.http)
        body = {"prompt": "hello", "max_tokens": 5}
        choices = [choice async for choice in stream_choices(app, "/v1/completions", body)]
        whole = await (await site.post("/v1/completions", body)).json()
        assert "".join(choice["text"] for choice in choices) == whole["choices"][0]["text"] != ""
        with pytest.raises(RequestError, match="context") as caught:
            await anext(stream_choices(app, "/v1/completions", body | {"prompt": "x" * 200_000}))
        assert caught.value.status == 400
