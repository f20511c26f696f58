import asyncio
import json
import random

import openai
import pytest

from kvroute_protocols.apis.schema import ChatRequest, CompletionRequest
from kvroute_router.api.json_limits import MAX_DEPTH, JsonLimits
from kvroute_router.errors import RequestError
from kvroute_worker.engines.mock import MockEngine
from kvroute_worker.scheduling.step import InvalidRequestError
from tests.support.waiting import eventually

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
HUGE_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": ["x" * 200_000]}}}
MISTAKES = [
    ({"messages": []}, 400, "messages", "length"),
    ({"messages": [{"role": "user"}]}, 400, "messages[0].content", "required"),
    ({"messages": [{"role": "robot", "content": ""}]}, 400, "messages[0].role", "robot"),
    ({"messages": IMAGE}, 400, "messages", "image_url"),
    ({"messages": [{"role": "user", "content": "x" * 300}]}, 400, None, "maximum context length"),
    ({"temperature": "hot"}, 400, "temperature", "float"),
    ({"model": "gpt"}, 404, "model", "'echo'"),
    ({"n": 10**9}, 400, "n", "128"),
    ({"stop": ["x"] * 10_000}, 400, "stop", "32"),
    ({"logit_bias": {"261": 1}}, 400, "logit_bias", "260"),
    ({"logit_bias": {"-1": 1}}, 400, "logit_bias", "-1"),
    ({"top_logprobs": 2}, 400, "top_logprobs", "logprobs"),
    ({"min_tokens": 9, "max_tokens": 8}, 400, "min_tokens", "8"),
    ({"response_format": HUGE_SCHEMA}, 400, "response_format", "128 KiB"),
    ({"tools": [{"type": "function", "function": {}}]}, 400, "tools[0].function.name", "required"),
    ({"tool_choice": "required"}, 400, "tool_choice", "no tools"),
    ({"chat_template_kwargs": {"messages": []}}, 400, "chat_template_kwargs", "messages"),
    ({"lora_request": {"name": "a"}}, 400, "lora_request", "not supported"),
    ({"nvext": {"max_thinking_tokens": 5}}, 400, "nvext.max_thinking_tokens", "not supported"),
    (
        {"nvext": {"agent_hints": {"speculative_prefill": True}}},
        400,
        "nvext.agent_hints.speculative_prefill",
        "not",
    ),
    ({"nvext": {"cache_control": {"ttl": "soon"}}}, 400, "nvext.cache_control.ttl", "smh"),
    ({"nvext": {"token_data": [1]}}, 400, "nvext.token_data", "backend_instance_id"),
]


async def test_mistakes_get_a_status_before_any_stream_and_name_their_field(serve):
    site = await serve({"context_length": 200})
    for fields, status, param, words in MISTAKES:
        for stream in (False, True):
            got, reply = await site.post(site.body(**fields, stream=stream))
            assert reply["error"].keys() == {"message", "type", "param", "code"}
            assert (got, reply["error"]["param"]) == (status, param) and words in reply["error"]["message"]
    for body in (b"", b'{"model": "echo",', b"[]", b'{"model": "\xff"}', b'{"model": "\\ud800"}'):
        assert (await site.post(body))[0] == 400
    for prompt in ("", [], [[]], ["a", 1], [261], ["a"] * 129):
        assert (await site.post({"prompt": prompt}, "/v1/completions"))[1]["error"]["param"] == "prompt"
    for path in ("/generate", "/v1/embeddings"):
        status, reply = await site.post(site.body(), path)
        assert status == 400 and path in reply["error"]["message"]
    assert (await site.post({}, "/v1/nothing"))[1]["error"]["type"] == "invalid_request_error"
    assert not site.sent


async def test_a_workers_refusal_is_still_a_status(site):
    class Picky(MockEngine):
        async def admit(self, sequence):
            raise InvalidRequestError("This schema cannot be compiled.")

    await site.fleet.add_mock_workers(engine=Picky)
    with pytest.raises(openai.BadRequestError, match="cannot be compiled"):
        await site.chat(model="m", stream=True, n=2)


async def test_without_workers_health_fails_and_a_known_model_is_unavailable(site):
    async with site.http.get("/health") as health:
        assert (health.status, (await health.json())["endpoints"]) == (200, ["dyn://test.backend.generate"])
    assert [model.id async for model in site.client.models.list()] == ["echo"]
    assert (await site.client.models.retrieve("echo")).id == "echo"
    await site.fleet.workers.pop().close()
    await eventually(lambda: not site.router.status.ready)
    with pytest.raises(openai.InternalServerError) as caught:
        await site.chat(stream=True)
    assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (503, "1")
    assert [(await site.http.get(path)).status for path in ("/health", "/live")] == [503, 200]


async def test_a_stream_that_cannot_move_ends_with_an_error_and_no_finish(serve):
    workers = {"echo_delay_ms": 5, "heartbeat_interval_s": 0.1}
    site = await serve(workers, migration_limit=0, liveness_timeout=0.5)
    stream = await site.chat("x" * 5000, stream=True)
    await site.fleet.kill(site.fleet.workers[0])
    with pytest.raises(openai.APIError, match="could not finish"):
        async for chunk in stream:
            assert chunk.choices[0].finish_reason is None


async def test_our_own_fault_is_a_500_that_names_only_the_request(site, monkeypatch, caplog):
    monkeypatch.setattr(site.router.catalog, "find", lambda name: {}["secret"])
    status, reply = await site.post(site.body(), headers={"x-request-id": "r-1"})
    assert status == 500 and "r-1" in reply["error"]["message"] and "secret" not in str(reply)
    assert "r-1" in caplog.text and "KeyError" in caplog.text


async def test_no_value_of_any_field_breaks_the_router_or_a_neighbouring_stream(serve):
    site = await serve({"context_length": 3000})
    site.fleet.excuse_predictions("concurrent requests share prefixes")
    neighbour = await site.chat("n" * 1400, stream=True)
    odd = [0, -1, 1e-320, 1e308, 2**31, 2**63, -(2**70), 1.5, True, "", "\0\n", "x" * 2000, [], [[]], [None]]
    odd += [
        {},
        {"1": 1e308},
        {"type": None},
        [{}],
        [{"role": "user", "content": [{"type": "text"}]}],
        [2**32],
    ]
    for path, request_type, base in [
        ("/v1/chat/completions", ChatRequest, site.body("a")),
        ("/v1/completions", CompletionRequest, {"prompt": "a"}),
    ]:
        for field in request_type.__struct_fields__:
            bodies = [{**base, "max_tokens": 2, field: value} for value in odd]
            bodies = [body for body in bodies if body.get("stream") is not True]
            for body, (status, reply) in zip(
                bodies, await asyncio.gather(*(site.post(body, path) for body in bodies)), strict=True
            ):
                assert status in (400, 404) or reply["choices"][0]["finish_reason"], body
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in neighbour]) == "n" * 1400
    assert not any(trace.migrations or trace.outcome != "ok" for trace in site.fleet.traces)


async def test_bodies_over_the_limits_are_refused_unread(serve):
    site = await serve(http_body_limit_mb=3)

    async def undeclared_length():
        for _ in range(64):
            yield b" " * 65536

    def nested(depth):
        return site.body(metadata=json.loads("[" * (depth - 1) + "]" * (depth - 1)))

    assert (await site.post(site.body("x" * 2**22)))[0] == 413
    assert (await site.http.post("/v1/completions", data=undeclared_length())).status == 413
    assert (await site.post(site.body(metadata=[[]] * 400_000)))[0] == 413
    assert (await site.post(b"[" * 100_000))[1]["error"]["code"] == "body_too_deep"
    assert (await site.post(nested(MAX_DEPTH + 1)))[1]["error"]["code"] == "body_too_deep"
    assert not site.sent
    assert (await site.post(nested(MAX_DEPTH)))[0] == 200
    assert (await site.post(b"\xef\xbb\xbf" + json.dumps(site.body('\\"[{' * 99, max_tokens=1)).encode()))[
        0
    ] == 200


def test_depth_is_measured_outside_strings_however_the_body_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        depth, value = MAX_DEPTH + rng.randint(0, 1), 0
        for _ in range(depth):
            noise = "".join(rng.choices('\\\\"[]{}\né', k=4)) + "\\" * rng.choice([0, 0, 1, 6])
            value = rng.choice([[noise, value], {noise: value}])
        body, limits = json.dumps(value).encode(), JsonLimits()
        try:
            while body:
                size = rng.randrange(40)
                limits.feed(body[:size])
                body = body[size:]
        except RequestError:
            assert depth > MAX_DEPTH
        else:
            assert depth == MAX_DEPTH


async def test_the_openapi_page_describes_the_requests(site):
    page = await (await site.http.get("/openapi.json")).json()
    body = page["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]
    schema = page["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]
    assert schema["required"] == ["messages"] and "cache_salt" in schema["properties"]
