"""What a forwarded request is counted as, and which limits hold for it."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.router.pipeline.forward.test_relay import answer
from tests.support import assembled
from tests.support.stand_in_writer import Writer, is_whole
from tests.support.waiting import eventually

HI = [{"role": "user", "content": "Hi"}]


def counted(site, name):
    families = site.router.monitor.collect_metrics()
    return [
        sample for family in families for sample in family.samples if sample.name == name and sample.value
    ]


async def test_the_models_output_is_not_read_as_usage(site):
    [engine] = await site.serve()
    call = {"type": "tool_use", "input": {"prompt_tokens": 1, "usage": {"input_tokens": 2}}}
    usage = {"input_tokens": 5000, "output_tokens": 9}
    engine.script = answer(200, json.dumps({"usage": usage, "content": [call]}).encode())
    await site.post("/v1/messages", {"messages": HI, "max_tokens": 9})
    assert (site.traces[-1].prompt_tokens, site.traces[-1].output_tokens) == (5000, 9)


async def test_counting_tokens_is_billed_to_nobody(make_site, keys):
    site = await make_site(api_keys=keys)
    await site.serve()
    for path, is_billed in (
        ("/v1/messages/count_tokens", False),
        ("/tokenize", False),
        ("/v1/messages", True),
    ):
        reply = await site.post(path, {"messages": HI, "max_tokens": 1}, headers={"x-api-key": "key-a"})
        assert (reply.status, bool(counted(site, "kvroute_router_tenant_tokens_total"))) == (200, is_billed)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
async def test_the_routers_context_length_holds_on_an_engine(make_site, path):
    site = await make_site(context_length=100)
    [engine] = await site.serve()
    for length, limit, status in ((90, 7, 200), (90, 8, 400), (120, 1, 400), (90, None, 200)):
        reply = await site.post(
            path, {"messages": [{"role": "user", "content": "x" * length}], "max_tokens": limit}
        )
        assert (reply.status, b"context_length_exceeded" in reply.body) == (status, status == 400)
    sent = json.loads(engine.requests[-1].raw)
    assert (sent.get("max_completion_tokens") or sent["max_tokens"]) == 7


async def test_a_request_that_only_scores_its_prompt_is_given_no_reply_to_make(make_site):
    site = await make_site(context_length=100)
    [engine] = await site.serve()
    engine.script = answer(200, b"{}")
    for length in (10, 100):
        reply = await site.post("/v1/completions", {"prompt": [1] * length, "max_tokens": 0, "echo": True})
        assert (reply.status, json.loads(engine.requests[-1].raw)["max_tokens"]) == (200, 0)


async def test_the_routers_context_length_holds_on_sglangs_own_route(make_site):
    site = await make_site(context_length=100)
    [engine] = await site.serve(1, "sglang")
    engine.script = answer(200, b"{}")
    body = {"input_ids": [1] * 90}
    for too_long in ({"max_new_tokens": 11}, [{"max_new_tokens": 11}]):
        assert (await site.post("/generate", body | {"sampling_params": too_long})).status == 400
    for given, sent in (
        ({"top_k": 1}, {"top_k": 1, "max_new_tokens": 10}),
        ({"max_new_tokens": 0}, {"max_new_tokens": 0}),
        ([{"top_k": 1}], [{"top_k": 1, "max_new_tokens": 10}]),
    ):
        assert (await site.post("/generate", body | {"sampling_params": given})).status == 200
        assert json.loads(engine.requests[-1].raw)["sampling_params"] == sent


async def test_a_prompt_beyond_the_context_is_no_disagreement_of_tokenizers(site):
    await site.serve()
    for length in (300_000, 10, 11, 12):
        await site.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "x" * length}]})
    assert [trace.request.tokens for trace in site.traces[1:]] == ["engine", "engine", "router"]


async def test_a_client_that_hangs_up_at_the_last_event_has_been_served(site):
    [engine] = await site.serve()
    writer = Writer("vllm", engine.prompts.tokens_of)

    async def never_ends_its_body(request, body):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        async for event in writer.stream(request.path, body):
            await response.write(event)
        await asyncio.Event().wait()

    engine.script = never_ends_its_body
    async with site.http.post("/v1/responses", json={"input": "Hi", "stream": True}) as reply:
        await reply.content.readuntil(b"event: response.completed")
        reply.close()
    await eventually(lambda: counted(site, "kvroute_frontend_requests_total"))
    [sample] = counted(site, "kvroute_frontend_requests_total")
    assert ("success" in sample.labels.values(), site.traces[-1].outcome) == (True, "ok")


@pytest.mark.parametrize(
    ("kind", "api", "route"), [("vllm", "responses", "/health"), ("sglang", "messages", "/ready")]
)
async def test_an_abort_that_is_reported_as_a_finish_does_not_pass_for_one(site, kind, api, route):
    engines = await site.serve(2, kind)
    writers = [Writer(kind, each.prompts.tokens_of) for each in engines]

    async def aborts_once(request, body):
        engine = next(each for each in engines if each.port == request.url.port)
        for each, writer in zip(engines, writers, strict=True):
            each.script = writer
        engine.failing |= {route: 503, "/ping": 200}
        # A shorter script ends as a finished reply does, which is how these two report an abort.
        return await Writer(kind, engine.prompts.tokens_of, num_words=2)(request, body)

    for engine in engines:
        engine.script = aborts_once
    reply = await assembled.APIS[api](site, "Hello.", 200, model="m")
    assert is_whole(reply.text) and len(site.traces[-1].migrations) == 1


async def test_an_aborted_reply_that_is_not_streamed_is_made_again(site):
    engines = await site.serve(2)
    aborted = answer(200, b'{"choices": [{"text": "half", "finish_reason": "abort"}]}')

    async def aborts_once(request, body):
        for engine in engines:
            engine.script = None
        return await aborted(request, body)

    for engine in engines:
        engine.script = aborts_once
    reply = await site.post("/v1/completions", {"prompt": "Hi"})
    assert (reply.status, b"abort" in reply.body, len(site.traces[-1].migrations)) == (200, False, 1)
