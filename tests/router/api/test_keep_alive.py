"""A stream that is held for long gets comments, so that a proxy does not cut it."""

import asyncio
import json
import math
from contextlib import ExitStack, contextmanager

import openai
import pytest
from aiohttp import web

from kvroute_router.api import exchange
from tests.support.engine_site import open_site
from tests.support.stand_in_engine import MODEL
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def _short_times(monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_AFTER_S", 0.05)
    monkeypatch.setattr(exchange, "KEEP_ALIVE_EVERY_S", 0.01)


@contextmanager
def suspended(site, model):
    queue = site.router.catalog.get(model).queue
    queue.suspend(math.inf)
    yield
    queue.suspended_until_s = 0


async def held_stream(site, model, **fields):
    """The events that follow once two comments have come and the queue has let go."""
    body = {"model": model, "messages": [{"role": "user", "content": "hi"}], "stream": True, **fields}
    with ExitStack() as stack:
        stack.enter_context(suspended(site, model))
        async with site.http.post("/v1/chat/completions", json=body) as reply:
            assert (reply.status, reply.content_type) == (200, "text/event-stream")
            assert await reply.content.readexactly(22) == b": waiting\n\n" * 2
            stack.close()
            events = (await reply.text()).split("\n\n")
    return [event.removeprefix("data: ") for event in events if event.startswith("data: ")]


async def test_our_workers_reply_follows_the_comments(site):
    *chunks, last = await held_stream(site, "echo")
    assert last == "[DONE]"
    assert "".join(json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks) == "hi"


async def test_an_engines_reply_or_its_error_follows_the_comments(tmp_path):
    async def refuse(request, body):
        return web.json_response({"message": "no such tool"}, status=400)

    async with open_site(tmp_path) as site:
        [engine] = await site.serve()
        assert (await held_stream(site, MODEL, max_tokens=2))[-1] == "[DONE]"
        engine.script = refuse
        [event] = await held_stream(site, MODEL)
        assert "no such tool" in json.loads(event)["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_late_refusal_has_its_status_unless_the_stream_had_to_begin(serve, stream):
    site = await serve(admission_timeout_secs=0.3)
    with (
        suspended(site, "echo"),
        pytest.raises(openai.APIError, match="time limit") as caught,
    ):
        await (site.chunks() if stream else site.chat())
    assert getattr(caught.value, "status_code", None) == (None if stream else 503)


async def test_a_client_that_leaves_a_kept_stream_leaves_nothing_behind(site):
    with suspended(site, "echo"):
        reader, writer = await site.open_socket(site.body(stream=True))
        await asyncio.wait_for(reader.readuntil(b": waiting"), 10)
        writer.close()
        await eventually(site.is_idle)
