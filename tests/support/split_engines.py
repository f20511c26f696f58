"""Prefill and decode engines behind a router: stand-ins, or real vLLM with NIXL and SGLang with Mooncake."""

import asyncio
import json

import aiohttp
from aiohttp import web

from tests.support.metrics import Scrape
from tests.support.nats_server import free_port
from tests.support.real_engines import SglangServer, VllmServer
from tests.support.stand_in_engine import StandInEngine
from tests.support.stand_in_replies import WORD, Reply
from tests.support.stand_in_transfers import SIDES, EngineError, Kv
from tests.support.waiting import eventually

POOL_TOKENS = 8192
# Half of vLLM's default, so that the tests of freezes end sooner.
LEASE_S = 15
PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")


class SplitStandIn(StandInEngine):
    """Without `has_connector` it ignores the handshake, and with `garbles` its transfers give wrong text."""

    has_connector = shows_connector = True
    garbles = False

    def __init__(self, dialect, *, role, network, **options):
        self._has_cache = not (dialect == "sglang" and role == "decode")
        super().__init__(dialect, events=self._has_cache, **options)
        self.side = SIDES[dialect](role, network)
        if dialect == "sglang":
            self.facts = {
                "disaggregation_mode": "null" if role == "agg" else role,
                "disaggregation_bootstrap_port": self.side.port,
                "disaggregation_transfer_backend": "mooncake",
                "disable_radix_cache": not self._has_cache,
            }

    @property
    def bodies(self):
        return [json.loads(each.raw) for each in self.requests]

    def _vllm_pages(self):
        pages = super()._vllm_pages()
        if self.shows_connector:
            pages["/metrics"] += (
                f'\nvllm:nixl_bytes_transferred_sum{{engine="0"}} {float(self.side.transfers)}'
            )
        return pages

    def _sglang_pages(self):
        pages = super()._sglang_pages()
        pages["/metrics"] += f"sglang:kv_transfer_total_mb_sum {float(self.side.transfers)}\n"
        return pages

    async def _generate(self, request, body):
        tokens = self.prompts.tokens_of(request.path, body, ())
        cache = self.caches[int(request.headers.get("x-data-parallel-rank", 0))]
        own = cache.serve(tokens, body.get("cache_salt") or "") if self._has_cache else 0
        try:
            kv = await self.side.serve(body, tokens, own) if self.has_connector else Kv()
        except EngineError as error:
            return web.json_response(
                {"error": {"message": str(error), "code": error.status}}, status=error.status
            )
        is_wrong = kv.is_wrong or (self.garbles and kv.cached is not None)
        reply = Reply(self.kind, request.path, body, len(tokens), own if kv.cached is None else kv.cached)
        whole = reply.whole | ({"kv_transfer_params": kv.handle} if kv.handle else {})
        if request.path == "/v1/completions" and body.get("return_token_ids"):
            count = min(3, body["max_tokens"])
            whole["choices"][0] |= {"prompt_token_ids": tokens, "token_ids": [7 + is_wrong] * count}
        if not body.get("stream"):
            text, kind = json.dumps(whole), "application/json"
        else:
            names = [f"event: {each['type']}\n" if "type" in each else "" for each in reply.events]
            text = "".join(
                f"{n}data: {json.dumps(each)}\n\n" for n, each in zip(names, reply.events, strict=True)
            )
            text, kind = text + "data: [DONE]\n\n" * (not names[0]), "text/event-stream"
        return web.Response(text=text.replace(WORD, " no") if is_wrong else text, content_type=kind)


async def add_stand_ins(site, kind, *roles, **options):
    network = {}
    return [
        await site.add_engine(kind, engine_type=SplitStandIn, role=role, network=network, **options)
        for role in roles
    ]


def real_engine(kind, role, log):
    options = {"pool_tokens": POOL_TOKENS, "log": log}
    if kind == "vllm":
        config = {
            "kv_connector": "NixlConnector",
            "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
            "kv_buffer_device": "cpu",
            "kv_connector_extra_config": {"kv_lease_duration": LEASE_S},
        }
        server = VllmServer(None, "--kv-transfer-config", json.dumps(config), **options)
        server.own_variables = {
            "UCX_TLS": "tcp",
            "UCX_NET_DEVICES": "lo",
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        }
        server.own_variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        return server
    flags = ("--disaggregation-transfer-backend", "mooncake_tcp", "--disaggregation-mode", role)
    flags += ("--disaggregation-bootstrap-port", str(free_port()))
    # Without this, a decode server asks for CUDA.
    flags += ("--disaggregation-decode-retraction-backup", "cpu_tensor") * (role == "decode")
    server = SglangServer(None, *flags * (role != "agg"), **options)
    server.own_variables = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "25"}
    # So a decode server never notices a restart by itself, as it may not when one is quick.
    server.own_variables["SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL"] = "3600"
    return server


async def attach(site, prefill, *others):
    """Only vLLM has to be told which one prefills."""
    if prefill.kind == "vllm":
        await site.attach(*others, prefill_url=(prefill.url,))
    else:
        await site.attach(prefill, *others)
    await all_serve(site, len({prefill.url, *(each.url for each in others)}))


async def all_serve(site, count):
    def check():
        assert [each.state for each in site.router.status.workers()] == ["serving"] * count
        return site.router.catalog.served()[0].text and site.router.pipeline.outside.tokens.is_settled

    await eventually(check, 120, 0.05)


async def transferred(prefill, decode):
    """The engine's own counter, which vLLM has on the decode engine and SGLang on the prefill one."""
    is_vllm = prefill.kind == "vllm"
    async with aiohttp.request("GET", (decode if is_vllm else prefill).url + "/metrics") as reply:
        name = "vllm:nixl_bytes_transferred_sum" if is_vllm else "sglang:kv_transfer_total_mb_sum"
        return sum(each.value for each in Scrape(await reply.text()).samples if each.name == name)


def request_for(path, text, limit=12):
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": limit}
    plain = {"prompt": text, "max_tokens": limit}
    own = {"/v1/completions": plain, "/v1/responses": {"input": text, "max_output_tokens": limit}}
    return own.get(path, chat) | {"temperature": 0}


def text_of(data):
    """Of a whole reply or a stream, on any of the four APIs."""
    if not data.lstrip().startswith(b"{"):
        events = [json.loads(line[5:]) for line in data.splitlines() if line.startswith(b"data: {")]
        assert not [each for each in events if "error" in each or each.get("type") == "response.failed"], data
        return "".join(map(_text_in, events))
    whole = json.loads(data)
    parts = whole.get("content") or [part for item in whole.get("output", ()) for part in item["content"]]
    return "".join(part["text"] for part in parts) or _text_in(whole)


def _text_in(event):
    if choices := event.get("choices"):
        said = [each.get("message") or each.get("delta") or {"content": each.get("text")} for each in choices]
        return "|".join(each.get("content") or "" for each in said)
    delta = event.get("delta") or ""
    return delta if isinstance(delta, str) else delta.get("text", "")


async def text_alone(engine, path, body):
    """Straight from one engine, under a salt that keeps it from any blocks that it was given."""
    fields = {"model": engine.model, **body, "cache_salt": f"alone {asyncio.get_running_loop().time()}"}
    async with aiohttp.request("POST", engine.url + path, json=fields) as reply:
        assert reply.status == 200, await reply.text()
        return text_of(await reply.read())
