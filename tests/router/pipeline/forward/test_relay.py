import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web

from kvroute_protocols.apis import APIS
from kvroute_router.pipeline.engine_client import client as engine_client
from tests.support.fleet import tokens
from tests.support.waiting import eventually

HELLO = [{"role": "user", "content": "hello"}]
EVENT = b'data: {"choices":[{"index":0,"delta":{"content":"hi"}}]}\n\n'


def answer(status, body=b'{"error": {"message": "its own words"} }'):
    async def script(request, _):
        headers = {"retry-after": "7", "access-control-allow-origin": "*"}
        return web.Response(status=status, body=body, content_type="application/json", headers=headers)

    return script


def stream(*pieces, then_dies=False):
    async def script(request, _):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            # Enough turns of the loop for the router to read this piece by itself.
            for _ in range(4):
                await asyncio.sleep(0)
        if then_dies:
            request.transport.close()
        return response

    return script


async def favouring(site, engine):
    """A prompt that is placed on this engine first."""
    prompt = tokens(2000, len(site.traces))
    engine.caches[0].serve(prompt)
    await site.settled()
    return {"prompt": prompt, "stream": True}


async def test_on_every_route_the_body_and_the_reply_pass_byte_for_byte_over_one_connection(site):
    (engine,) = await site.serve()
    engine.script = answer(200, b'{ "z": 1.50, "a": "\\u2028" }')
    body = b'{"zeta": 1.50e0, "model":"m",\n "messages": 7, "alpha": {"b": "\\u00e9", "a": null}}'
    paths = [path for path, api in APIS.items() if "tokenize" not in path and not api.takes_form]
    for path in paths:
        reply = await site.post(
            f"{path}?beta=true", body, headers={"anthropic-beta": "x", "traceparent": "t"}
        )
        request = engine.requests[-1]
        assert (request.raw, request.target) == (body, f"{path}?beta=true")
        assert (request.headers["anthropic-beta"], request.headers["traceparent"]) == ("x", "t")
        assert (reply.body, reply.headers["retry-after"]) == (b'{ "z": 1.50, "a": "\\u2028" }', "7")
        assert reply.headers.getall("x-request-id") == [request.headers["x-request-id"]]
        assert reply.worker == site.id_of(engine)
        assert "access-control-allow-origin" not in reply.headers
    assert [trace.outcome for trace in site.traces] == ["ok"] * len(paths)
    assert len({request.link for request in engine.requests}) == 1


async def test_only_our_own_fields_are_taken_out_and_the_order_stays(site):
    first, second = await site.serve(2)
    nvext = {"backend_instance_id": site.id_of(second), "something_newer": 1}
    extra = {"kv_cache_report_mode": "full", "kept": 1}
    await site.complete("hi", zeta=[{"b": 1, "a": 2}], nvext=nvext, vllm_xargs=extra, alpha=None)
    assert second.requests[0].raw == (
        b'{"model":"m","prompt":"hi","zeta":[{"b": 1, "a": 2}],"vllm_xargs":{"kept":1},"alpha":null}'
    )
    for fields in ({"nvext": 1}, {"nvext": {"annotations": ["query_instance_id"]}}, {"cache_salt": 1}):
        reply = await site.post("/v1/completions", {"prompt": "hi", **fields})
        assert (reply.status, json.loads(reply.body)["error"]["param"].partition(".")[0]) == (400, *fields)
    assert first.requests == []


async def test_control_routes_are_not_passed_on(site):
    (engine,) = await site.serve()
    paths = ["/reset_prefix_cache", "/v1/load_lora_adapter", "/flush_cache", "/v1/responses/%2E%2E/cancel"]
    for path in [*paths, "/v1/responses/..%2F..%2Fsleep%3F/cancel", "/v1/responses/a.b/cancel"]:
        assert (await site.post(path, {})).status == 404
    assert engine.requests == []


async def test_a_stream_cut_at_every_offset_arrives_whole(site):
    (engine,) = await site.serve()
    text = (
        ': hi\r\n\r\ndata: {"delta": "a\u2028b"}\r\n\r\ndata: 1\n\ndata: 2\r\rdata: [DONE]\n\ntail'.encode()
    )
    cuts = [(text[:at], text[at:]) for at in range(1, len(text))]
    for pieces in [*cuts, [bytes([byte]) for byte in text]]:
        engine.script = stream(*pieces)
        assert (await site.post("/v1/chat/completions", {"stream": True})).body == text


@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n", b"\r\r"])
async def test_an_event_goes_out_as_soon_as_it_is_whole(site, ending):
    (engine,) = await site.serve()

    async def script(request, body):
        await stream(b"data: 1" + ending[:1], ending[1:] + b"data: ha")(request, body)
        await asyncio.Event().wait()

    engine.script = script
    async with site.http.post("/v1/completions", json={"prompt": "x", "stream": True}) as reply:
        assert await reply.content.readany() == b"data: 1" + ending


async def test_a_reply_too_large_to_hold_is_passed_on_in_pieces(site, monkeypatch):
    monkeypatch.setattr(engine_client, "MAX_HELD_BYTES", 1000)
    (engine,) = await site.serve()
    engine.script = answer(200, body := json.dumps(list(range(200_000))).encode())
    assert (await site.post("/v1/embeddings", {"input": "x"})).body == body


async def test_a_client_that_stops_reading_holds_the_engine_back_and_then_gets_every_token_in_order(site):
    (engine,), sent = await site.serve(), []
    reading = asyncio.Event()

    def token(number):
        choice = {"index": 0, "text": f"{number:16000}", "finish_reason": None}
        return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()

    async def script(request, body):
        def pieces():
            # Some more after the client has caught up, which take the quick way again.
            while len(sent) < 5000 and (not reading.is_set() or len(sent) % 100):
                sent.append(token(len(sent)))
                yield sent[-1]

        response = await stream()(request, body)
        for piece in pieces():
            await response.write(piece)
            await asyncio.sleep(0)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    engine.script = script
    async with site.http.post("/v1/completions", json={"prompt": "x", "stream": True}) as reply:
        await eventually(lambda: engine.requests[-1].link.get_write_buffer_size() > 2**16)
        assert len(sent) < 5000
        reading.set()
        assert await reply.read() == b"".join(sent) + b"data: [DONE]\n\n"
    await eventually(lambda: site.traces)
    assert (site.traces[-1].outcome, site.traces[-1].output_tokens) == ("ok", len(sent))


async def test_three_hundred_streams_are_open_at_once(site):
    (engine,) = await site.serve()
    engine.generating.clear()
    body = {"messages": HELLO, "stream": True}
    replies = await asyncio.gather(*(site.http.post("/v1/chat/completions", json=body) for _ in range(300)))
    assert (engine.running, site.router.status.workers()[0].active_requests) == (300, 300)
    assert site.router.status.workers()[0].active_prefill_tokens == 0
    engine.generating.set()
    assert {(await reply.read()).count(b" ok") for reply in replies} == {3}


@pytest.mark.parametrize("when", ["before the headers", "mid-stream", "not streamed"])
async def test_a_client_that_leaves_closes_the_engines_connection(site, when):
    (engine,) = await site.serve()
    engine.generating.clear()
    if when == "before the headers":
        engine.script = lambda *_: asyncio.Event().wait()
    body = json.dumps({"prompt": "x", "stream": when != "not streamed"})
    reader, writer = await asyncio.open_connection("127.0.0.1", site.port)
    writer.write(
        f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    await (reader.readuntil(b" ok") if when == "mid-stream" else eventually(lambda: engine.running))
    writer.close()
    await eventually(lambda: not engine.running)
    assert [trace.outcome for trace in site.traces] == ["cancelled"]


async def test_hanging_up_after_the_last_event_is_no_cancellation(site):
    (engine,) = await site.serve()

    async def script(request, body):
        await stream(EVENT, b"data: [DONE]\n\n")(request, body)
        await asyncio.Event().wait()

    engine.script = script
    async with site.http.post("/v1/chat/completions", json={"stream": True}) as reply:
        await reply.content.readuntil(b"[DONE]")
    await eventually(lambda: [(trace.outcome, trace.output_tokens) for trace in site.traces] == [("ok", 1)])


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (404, 1), (307, 1), (429, 3), (500, 3), (503, 3)])
async def test_an_engines_own_error_arrives_unchanged_and_sidelines_nobody(site, status, tries):
    engines = await site.serve(4)
    for engine in engines:
        engine.script = answer(status)
    for _ in range(6):
        reply = await site.post("/v1/completions", {"prompt": "x", "stream": True})
        assert (reply.status, reply.body) == (status, b'{"error": {"message": "its own words"} }')
        assert reply.headers["retry-after"] == "7"
    assert sum(len(engine.requests) for engine in engines) == 6 * tries
    assert {each.state for each in site.router.status.workers()} == {"serving"}
    assert {(trace.outcome, trace.error_code) for trace in site.traces} == {("error", "engine_error")}


@pytest.mark.parametrize(
    "failure",
    [stream(then_dies=True), stream(EVENT[:20], then_dies=True), answer(500)],
    ids=["headers", "half", "500"],
)
async def test_until_its_first_byte_a_request_moves_and_the_failing_engine_is_sidelined(site, failure):
    failing, sound = await site.serve(2)
    failing.script = failure
    for _ in range(3):
        reply = await site.post("/v1/completions", await favouring(site, failing))
        assert (reply.worker, reply.body.count(b" ok")) == (site.id_of(sound), 3)
        assert [worker for worker, _, _ in site.traces[-1].migrations] == [site.id_of(failing)]
    assert sorted(each.state for each in site.router.status.workers()) == ["serving", "sidelined"]


@pytest.mark.parametrize("limit", [0, 1])
async def test_an_engine_that_died_unnoticed_costs_no_migration(make_site, limit):
    site = await make_site(migration_limit=limit)
    dead, sound = await site.add_engine(), await site.add_engine()
    await site.attach(dead, sound, heartbeat_interval_s=60)
    await site.sees("exact", "exact")
    body = await favouring(site, dead)
    await dead.stop()
    reply = await site.post("/v1/completions", body)
    assert (reply.status, len(sound.requests)) == (200, 1)
    assert str(dead.port).encode() not in reply.body


async def test_a_stream_that_cannot_move_ends_with_an_error_that_every_client_raises(make_site):
    site = await make_site(engine_seeds="never")
    engines = await site.serve(2)
    for engine in engines:
        engine.script = stream(EVENT + EVENT[:30], then_dies=True)
    chunks = await site.client.chat.completions.create(model="m", messages=HELLO, stream=True, n=2)
    assert (await anext(chunks)).choices[0].delta.content == "hi"
    with pytest.raises(openai.APIError, match="mid-reply"):
        await anext(chunks)
    with pytest.raises(openai.APIError, match="mid-reply"):
        [_ async for _ in await site.client.responses.create(model="m", input="x", stream=True)]
    async with anthropic.AsyncAnthropic(base_url=site.url, api_key="none", max_retries=0) as client:
        with pytest.raises(anthropic.APIStatusError, match="mid-reply"):
            [
                _
                async for _ in await client.messages.create(
                    model="m", messages=HELLO, max_tokens=5, stream=True
                )
            ]
    assert sum(len(engine.requests) for engine in engines) == 3
    assert [trace.error_code for trace in site.traces] == ["worker_gone"] * 3


async def test_requests_on_a_frozen_engine_move_or_fail_by_the_stall_timeout(make_site):
    site = await make_site(stall_timeout=0.3)
    (frozen,), (sound,) = await site.serve(), await site.serve()
    frozen.generating.clear()
    started = await site.http.post("/v1/completions", json=await favouring(site, frozen))
    waiting = asyncio.create_task(
        site.post("/v1/completions", {**await favouring(site, frozen), "stream": False})
    )
    await eventually(lambda: frozen.running == 2)
    frozen.awake.clear()
    await site.groups[0].close()
    assert (await waiting).worker == site.id_of(sound)
    assert b"stopped answering" in await started.read()


async def test_a_stream_outlives_its_engines_sidecar(make_site):
    site = await make_site(stall_timeout=5)
    (engine,) = await site.serve()
    engine.generating.clear()
    reply = await site.http.post("/v1/completions", json={"prompt": "x", "stream": True})
    await site.groups[0].close()
    await site.sees()
    engine.generating.set()
    assert (await reply.read()).endswith(b"[DONE]\n\n")


async def test_engines_are_served_while_the_bus_is_down(make_site):
    site = await make_site(liveness_timeout=0.2)
    await site.serve(2)
    first = await site.complete(tokens(200))
    await site.settled()
    site.bus.connected, site.bus.faults = False, lambda *_: []
    await site.sees("approximate", "approximate")
    second = await site.complete(tokens(300))
    assert (second.worker, second.predicted, second.cached) == (first.worker, 192, 192)


@pytest.mark.parametrize(("path", "body"), [("/tokenize", {"prompt": "x"}), ("/detokenize", {"tokens": [1]})])
async def test_the_engine_answers_for_its_own_tokens(site, path, body):
    (engine,) = await site.serve()
    engine.script = answer(200, b'{"from": "the engine"}')
    assert (await site.post(path, body)).body == b'{"from": "the engine"}'
    assert engine.requests[-1].target == path
