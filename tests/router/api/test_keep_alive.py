"""A stream that is held for long gets signs of life, so that neither a proxy nor its client cuts it."""

import asyncio
import json
import math
from contextlib import ExitStack, contextmanager

import anthropic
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


@pytest.fixture
async def front(tmp_path):
    async with open_site(tmp_path) as site:
        yield site


async def response_events(client, model, release):
    """What the official client reads of a response, whose hold `release` ends after some signs of life."""
    events, quiet = [], 0
    async with client.responses.stream(model=model, input="hi") as stream:
        async for event in stream:
            events.append(event)
            quiet = quiet + 1 if event.type == "response.in_progress" else 0
            if quiet == 4:
                release()
    kinds = [event.type for event in events]
    assert (kinds[0], kinds.count("response.created"), kinds[-1]) == (
        "response.created",
        1,
        "response.completed",
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert len({event.response.id for event in events if hasattr(event, "response")}) == 1
    return events


@pytest.mark.parametrize("server", ["own", "vllm", "sglang"])
async def test_a_held_response_opens_early_under_the_id_that_it_is_stored_with(site, front, server):
    model = "echo" if server == "own" else MODEL
    if server != "own":
        await (site := front).serve(1, server)
    with ExitStack() as hold:
        hold.enter_context(suspended(site, model))
        events = await response_events(site.client, model, hold.close)
    stored = await site.client.responses.retrieve(events[0].response.id)
    assert stored.output_text == events[-1].response.output_text != ""


async def test_a_silence_in_mid_response_is_filled_with_events(front):
    [engine] = await front.serve()
    engine.generating.clear()
    kinds = [event.type for event in await response_events(front.client, MODEL, engine.generating.set)]
    assert "response.in_progress" in kinds[kinds.index("response.output_text.delta") :]


async def test_a_server_that_chooses_its_own_id_has_it_in_the_signs_of_life(front):
    async def slow_start(request, _):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        for number, kind in enumerate(("response.created", "response.completed")):
            event = {"type": kind, "sequence_number": number, "response": {"id": "its-own", "output": []}}
            await reply.write(f"event: {kind}\ndata: {json.dumps(event)}\n\n".encode())
            await released.wait()
        return reply

    released, [engine] = asyncio.Event(), [await front.add_engine("openai")]
    await front.attach(engine)
    await front.sees("approximate")
    engine.script = slow_start
    # So that the engine's first event is there before the stream must open.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "KEEP_ALIVE_AFTER_S", 1.0)
        assert (await response_events(front.client, MODEL, released.set))[0].response.id == "its-own"


async def test_messages_get_pings_before_and_in_mid_reply(front):
    [engine] = await front.serve()
    engine.generating.clear()
    body = {"model": MODEL, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 16, "stream": True}
    with ExitStack() as hold:
        hold.enter_context(suspended(front, MODEL))
        async with front.http.post("/v1/messages", json=body) as reply:
            assert (await reply.content.readline()) == b"event: ping\n"
            hold.close()
            await reply.content.readuntil(b"text_delta")
            await reply.content.readuntil(b"event: ping")
            engine.generating.set()
            assert (await reply.read()).endswith(b'"message_stop"}\n\n')


@pytest.mark.parametrize("is_held", [False, True])
async def test_a_broken_response_ends_in_response_failed_and_the_official_client_raises(front, is_held):
    async def dies(request, _):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        opening = {"type": "response.created", "response": {"id": "resp_1", "output": []}}
        for number, event in enumerate((opening, {"type": "response.output_text.delta", "delta": "a"})):
            data = json.dumps(event | {"sequence_number": number})
            await reply.write(f"event: {event['type']}\ndata: {data}\n\n".encode())
        return reply

    [engine] = await front.serve()
    engine.script, body = dies, {"model": MODEL, "input": "hi", "stream": True}
    with ExitStack() as hold:
        if is_held:
            hold.enter_context(suspended(front, MODEL))
        async with front.http.post("/v1/responses", json=body) as reply:
            hold.close()
            events = [
                json.loads(line[6:]) for line in (await reply.text()).splitlines() if line[:5] == "data:"
            ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    failed = events[-1]["response"]
    assert (failed["id"], failed["status"]) == (events[0]["response"]["id"], "failed")
    assert "cannot move" in failed["error"]["message"]
    with pytest.raises(openai.APIError, match="cannot move"):
        async for _ in await front.client.responses.create(**body):
            pass


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 8 tokens. However, you requested 9.",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
    ],
)
async def test_an_engines_refusal_of_a_long_prompt_is_put_as_each_client_needs_it(front, words):
    async def refuse(request, body):
        return web.json_response({"error": {"message": words}}, status=400)

    [engine] = await front.serve()
    engine.script = refuse
    async with anthropic.AsyncAnthropic(base_url=front.url, api_key="none") as client:
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long: Th"):
            await client.messages.create(
                model=MODEL, messages=[{"role": "user", "content": "hi"}], max_tokens=1
            )
    with ExitStack() as hold:
        hold.enter_context(suspended(front, MODEL))
        async with front.http.post(
            "/v1/responses", json={"model": MODEL, "input": "hi", "stream": True}
        ) as reply:
            hold.close()
            last = json.loads((await reply.text()).rpartition("data:")[2])
    assert last["response"]["error"] == {"code": "context_length_exceeded", "message": words}
