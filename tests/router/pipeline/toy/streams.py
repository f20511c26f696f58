"""Run by test_seams.py, against a copy of the protocols that has the two toys."""

import json

import pytest
from aiohttp import web

from tests.router.pipeline.test_official_clients import add_workers
from tests.support.engine_site import open_site

SPEECH = "One, two, three."


@pytest.fixture
async def site(tmp_path):
    async with open_site(tmp_path) as site:
        yield site


async def said_in(site, ask):
    reply = await site.post("/toy", {"ask": ask, "stream": True})
    *events, last = [json.loads(line[6:]) for line in reply.body.splitlines() if line]
    assert last == {"bye": True}
    return "".join(event["say"] for event in events)


async def toy_server(request, body):
    """It breaks off on /toy, and so a reply is whole only if it is resumed as a chat."""
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    if request.path == "/toy":
        events = [json.dumps({"say": SPEECH[:5]})]
    else:
        rest = SPEECH.removeprefix(body["said"])
        choice = {"delta": {"content": rest}, "finish_reason": "stop"}
        events = [json.dumps({"choices": [choice], "made": list(rest.encode())}), "[DONE]"]
    await response.write("".join(f"data: {each}\n\n" for each in events).encode())
    return response


async def test_a_stream_of_a_toy_api_on_a_toy_engine_is_placed_and_resumed(site):
    engines = [await site.add_engine("openai") for _ in range(2)]
    for engine in engines:
        engine.script = toy_server
    await site.attach(*engines, engine="toy", model=site.root)
    await site.sees("approximate", "approximate")
    assert await said_in(site, "Count.") == SPEECH
    assert [sorted(each.target for each in engine.requests) for engine in engines] in (
        [["/toy"], ["/v1/chat/completions"]],
        [["/v1/chat/completions"], ["/toy"]],
    )
    assert (site.traces[-1].continuations, site.traces[-1].request.num_prompt_tokens) == (["text"], 9)


async def test_our_own_workers_serve_the_toy_api_too(site):
    await add_workers(site)
    assert await said_in(site, SPEECH) == SPEECH
