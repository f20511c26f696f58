"""The routes that a plain proxy would pass, and engines that differ in their context."""

import asyncio
import json
import random

import openai
import pytest
from aiohttp import web

from kvroute_protocols.apis import APIS
from tests.support.clients import openai_client
from tests.support.engine_site import open_site
from tests.support.fleet import tokens
from tests.support.stand_in_engine import MODEL, StandInEngine
from tests.support.waiting import eventually

TOKEN_ROUTE = "/inference/v1/generate"
A = {"authorization": "Bearer key-a"}
# Brackets that would be far too deep for JSON, and bytes that are no text.
SPEECH = b"[" * 5000 + random.Random(0).randbytes(100_000)


class SpeechEngine(StandInEngine):
    """Keeps each form as aiohttp reads it."""

    async def _infer(self, request):
        form = await request.post()
        self.requests.append({name: getattr(each, "file", None) or each for name, each in form.items()})
        self.requests[-1]["file"] = self.requests[-1]["file"].read()
        return web.json_response({"text": self.model})


class ShortEngine(StandInEngine):
    """States a context of its own, and refuses what vLLM would."""

    async def _describe(self, request):
        reply = await super()._describe(request)
        return web.Response(text=reply.text.replace("65536", str(self.context))) if reply.text else reply

    async def _generate(self, request, body):
        if max(len(self.prompts.tokens_of(request.path, body)), body["max_tokens"]) > self.context:
            return web.json_response({"error": {"message": "too long"}}, status=400)
        return await super()._generate(request, body)


@pytest.fixture
async def site(tmp_path):
    async with open_site(tmp_path) as site:
        yield site


@pytest.fixture
async def keyed(tmp_path):
    """A router with one tenant, whose key is in `A`, and with an alias."""
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "key-a"\ntenant = "a"')
    (aliases := tmp_path / "aliases.toml").write_text('[aliases]\n"whisper-*" = "speech"')
    async with open_site(tmp_path, api_keys=str(keys), model_aliases=str(aliases)) as site:
        yield site


async def serve(site, *engines):
    for engine in engines:
        site.engines.append(await site._stack.enter_async_context(engine))
    await site.attach(*engines)
    await site.sees(*["exact"] * len(engines))


@pytest.mark.parametrize(("words", "limit"), [(600, 6000), (100, 8000), (600, 16)])
async def test_a_request_goes_only_to_engines_whose_context_takes_it(site, words, limit):
    short, long = ShortEngine(root=site.root), ShortEngine(root=site.root)
    short.context, long.context = 2048, 8192
    await serve(site, short, long)
    chats = [[{"role": "user", "content": f"{number}abc " * words}] for number in range(8)]
    posts = (site.post("/v1/chat/completions", {"messages": each, "max_tokens": limit}) for each in chats)
    assert [reply.status for reply in await asyncio.gather(*posts)] == [200] * 8


async def test_token_ids_are_placed_exactly_and_streamed(site):
    async def generate(request, body):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        for finish in (None, None, "length"):
            event = {"choices": [{"index": 0, "finish_reason": finish, "token_ids": [7]}]}
            await reply.write(f"data: {json.dumps(event)}\n\n".encode())
        await reply.write(b"data: [DONE]\n\n")
        return reply

    engines, ids = await site.serve(3), tokens(200, 1)
    engines[1].caches[0].serve(ids)
    engines[1].script = generate
    await site.settled()
    reply = await site.post(
        TOKEN_ROUTE, {"token_ids": ids, "sampling_params": {"max_tokens": 3}, "stream": True}
    )
    assert (reply.worker, reply.predicted, reply.body.count(b"[7]")) == (site.id_of(engines[1]), 192, 3)
    trace = site.traces[-1]
    assert (trace.request.tokens, trace.request.sampling.max_tokens, trace.output_tokens) == ("router", 3, 3)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"sampling_params": {"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}}}, 403),
        ({"features": {"mm_hashes": {"image": ["another's"]}}}, 403),
        ({"sampling_params": {"n": 1000}}, 400),
        ({"content_parts": [{"type": "image_url", "url": "file:///tmp/a.png"}]}, 400),
    ],
)
async def test_a_tenant_is_confined_on_the_token_route(keyed, fields, status):
    site = keyed
    [engine] = await site.serve()
    body = {"token_ids": [1, 2], "sampling_params": {"extra_args": {"kv_cache_report_mode": "full"}}}
    assert (await site.post(TOKEN_ROUTE, body | fields, headers=A)).status == status
    assert not engine.requests
    engine.script = lambda *_: asyncio.sleep(0, web.json_response({}))
    await site.post(TOKEN_ROUTE, body | {"priority": -9}, headers=A)
    sent = json.loads(engine.requests[0].raw)
    assert sent["cache_salt"] and "priority" not in sent and sent["sampling_params"] == {"extra_args": {}}


async def test_a_tenant_has_a_salt_or_is_refused_on_every_route_and_none_controls_an_engine(keyed):
    site = keyed
    [engine] = await site.serve()
    engine.script = lambda *_: asyncio.sleep(0, web.json_response({}))
    refused = set()
    for path, api in APIS.items():
        if not api.takes_form and (await site.post(path, api.example, headers=A)).status == 403:
            refused.add(path)
    assert engine.requests and all(json.loads(each.raw)["cache_salt"] for each in engine.requests)
    assert refused == {
        *("/cohere/v2/chat", "/v1/decisions", "/v1/systemone", "/invocations", "/vertex_generate"),
        *("/api/chat", "/api/generate"),
    }
    engine.requests.clear()
    for path in (
        "/sleep",
        "/pause",
        "/v1/load_lora_adapter",
        "/flush_cache",
        "/abort_request",
        "/open_session",
    ):
        assert (await site.post(path, {}, headers=A)).status in (403, 404)
    assert not engine.requests


async def test_lines_of_json_are_passed_on_as_they_come(site):
    async def lines(request, _):
        reply = web.StreamResponse(headers={"content-type": "application/x-ndjson"})
        await reply.prepare(request)
        await reply.write(b'{"done": false}\n')
        await first_is_read.wait()
        await reply.write(b'{"done": true}\n')
        return reply

    [engine], first_is_read = await site.serve(1, "sglang"), asyncio.Event()
    engine.script = lines
    async with site.http.post("/api/generate", json={"model": MODEL, "prompt": "hi"}) as reply:
        assert await asyncio.wait_for(reply.content.readline(), 10) == b'{"done": false}\n'
        first_is_read.set()
        assert await reply.read() == b'{"done": true}\n'


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("route", ["transcriptions", "translations"])
async def test_a_form_reaches_an_engine_of_its_model_or_alias(keyed, route):
    site = keyed
    await serve(site, SpeechEngine(root=site.root), engine := SpeechEngine(model="speech", root=site.root))
    async with openai_client(site.url).with_options(api_key="key-a") as client:
        create = getattr(client.audio, route).create
        for name in ("speech", "whisper-1"):
            assert (await create(model=name, file=("a.wav", SPEECH), prompt="größer")).text == "speech"
        with pytest.raises(openai.PermissionDeniedError, match="admin key"):
            options = json.dumps({"kv_transfer_params": "a"})
            await create(model="speech", file=("a.wav", SPEECH), extra_body={"vllm_xargs": options})
    assert engine.requests == [{"model": "speech", "prompt": "größer", "file": SPEECH}] * 2
    await eventually(lambda: [trace.outcome for trace in site.traces] == ["ok", "ok"])
