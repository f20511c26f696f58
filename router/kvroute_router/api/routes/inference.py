"""The routes that reach a worker or a tokenizer."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import msgspec

from kvroute_protocols.blocks import unpack_tokens
from kvroute_protocols.messages import MAX_PROCESS_ID
from kvroute_router.api.exchange import Exchange
from kvroute_router.api.openai_format import DONE, ChatFormatter, CompletionFormatter, Formatter, Json
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.encoder import PromptEncoder, chat_of
from kvroute_router.pipeline.request.openai_schema import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    Name,
    RequestTemplate,
    StreamOptions,
    TokenizeRequest,
    decode_request,
)
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.pipeline.tokens.choice import Delta
from kvroute_router.pipeline.tokens.prepare import Plan, prepare
from kvroute_router.pipeline.tokens.reply import Reply
from kvroute_router.router import Router
from kvroute_router.settings.http import HttpSettings

# Answers for a model of outside engines. It gets the body unchecked, and is cancelled if the client leaves.
Forwarder = Callable[[Exchange, Caller, ServedModel, bytes], Awaitable[None]]

# /tokenize is how a client learns that a text is too long, so it reads past the context.
_TOKENIZE_LIMIT = 2**20
_NO_STREAM_OPTIONS = StreamOptions()


class _ModelField(msgspec.Struct):
    model: Name | None = None


class Inference:
    def __init__(
        self, router: Router, settings: HttpSettings, forward: Forwarder, answer_chat: Forwarder | None
    ) -> None:
        """`answer_chat` replaces our own handling of chats, for every model."""
        self._router = router
        self._answer_chat = answer_chat
        self._shares_cache = settings.share_cache_between_tenants
        self._template = RequestTemplate.read(settings.template_file) if settings.template_file else None
        self._to_engine = forward

    async def chat(self, exchange: Exchange, body: bytes) -> None:
        """Create a chat completion."""
        body = self._template.fill(body) if self._template else body
        if self._answer_chat is None:
            await self._generate(exchange, body, ChatRequest, ChatFormatter)
        else:
            await self._answer_chat(exchange, self.caller(exchange), self._model_of(exchange, body), body)

    async def completions(self, exchange: Exchange, body: bytes) -> None:
        """Continue one or more prompts."""
        await self._generate(exchange, body, CompletionRequest, CompletionFormatter)

    async def outside_only(self, exchange: Exchange, body: bytes) -> None:
        """Passed on to vLLM or SGLang. kvroute's own workers do not serve it."""
        await self._forward(exchange, self._model_of(exchange, body), body)

    async def tokenize(self, exchange: Exchange, body: bytes) -> None:
        """The token ids of a prompt or a chat."""
        model = self._model_of(exchange, body)
        if model.outside:
            await self._forward(exchange, model, body)
            return
        request = decode_request(body, TokenizeRequest)
        encoder = PromptEncoder(model, self._router.executor, _TOKENIZE_LIMIT)
        if (request.prompt is None) == (request.messages is None):
            raise RequestError(400, "Give either `prompt` or `messages`.", param="prompt")
        if request.prompt is not None:
            ids = await encoder.plain(
                request.prompt, add_special_tokens=request.add_special_tokens is not False
            )
        elif request.add_special_tokens:
            raise RequestError(
                400, "A chat's special tokens come from its template.", param="add_special_tokens"
            )
        else:
            ids = (await encoder.chat(chat_of(request), self.caller(exchange).salt(None))).tokens
        tokens = unpack_tokens(ids)
        await exchange.reply_json(
            {"count": len(tokens), "max_model_len": encoder.card.context_length, "tokens": tokens}
        )

    async def detokenize(self, exchange: Exchange, body: bytes) -> None:
        """The text of token ids."""
        model = self._model_of(exchange, body)
        if model.outside:
            await self._forward(exchange, model, body)
            return
        request = decode_request(body, DetokenizeRequest)
        encoder = PromptEncoder(model, self._router.executor)
        encoder.ids(request.tokens, "tokens")
        await exchange.reply_json({"prompt": encoder.text.tokenizer.decode(request.tokens)})

    def caller(self, exchange: Exchange) -> Caller:
        key, headers = exchange.key, exchange.headers
        return Caller(
            request_id=exchange.request_id,
            tenant=key.tenant if key else "",
            shares_cache=self._shares_cache,
            may_name_workers=key is None or key.admin,
            worker_id=_worker_id(headers.get(b"x-worker-instance-id")),
            prefill_worker_id=_worker_id(headers.get(b"x-prefill-instance-id")),
            traceparent=headers.get(b"traceparent", b"")[:128].decode("latin-1"),
            arrived_at_s=asyncio.get_running_loop().time(),
        )

    def model_named_in(self, body: bytes) -> ServedModel:
        return self._router.catalog.get(self._name_in(body))

    def _model_of(self, exchange: Exchange, body: bytes) -> ServedModel:
        name = self._name_in(body)
        # Before `get`, so that a known model's 503s are counted under its name.
        if self._router.catalog.find(name):
            exchange.model = name
        return self._router.catalog.get(name)

    def _name_in(self, body: bytes) -> str:
        name = decode_request(body, _ModelField).model or self._router.settings.model_name
        if name is None:
            # As on a single engine, there is no need to name the only model.
            served = self._router.catalog.served()
            if len(served) != 1:
                raise RequestError(
                    400, "`model` is required.", param="model", code="missing_required_parameter"
                )
            name = served[0].name
        return name

    async def _forward(self, exchange: Exchange, model: ServedModel, body: bytes) -> None:
        if not model.outside:
            path = exchange.scope["path"]
            message = f"{path} is not supported for {model.name!r}. It needs a model on vLLM or SGLang."
            raise RequestError(400, message, code="unsupported_route")
        await self._to_engine(exchange, self.caller(exchange), model, body)

    async def _generate(
        self,
        exchange: Exchange,
        body: bytes,
        request_type: type[ChatRequest | CompletionRequest],
        formatter_type: type[Formatter],
    ) -> None:
        model = self._model_of(exchange, body)
        if model.outside:
            await self._forward(exchange, model, body)
            return
        request = decode_request(body, request_type)
        plan = await prepare(self._router, model, request, self.caller(exchange))
        formatter = formatter_type(exchange.request_id, model.name, plan.text.pieces)
        if request.nvext and request.nvext.annotations:
            await self._dry_run(exchange, request, plan, formatter)
            return
        async with Reply(self._router, plan) as reply:
            if request.stream:
                await _stream(exchange, request, reply, formatter)
                return
            choices = await reply.read_whole()
        extra = {"usage": reply.usage(), **_nvext(request, reply.trace)}
        await exchange.reply_json(formatter.reply(choices, extra), trace_headers(reply.trace))

    async def _dry_run(
        self, exchange: Exchange, request: GenerationRequest, plan: Plan, formatter: Formatter
    ) -> None:
        first = plan.choices[0].request
        decision = await self._router.dry_run(plan.model, first)
        worker_id = decision.worker.id
        extra = {"nvext": {"worker_id": _ids(worker_id, worker_id), "token_ids": unpack_tokens(first.prompt)}}
        headers = _placement_headers(worker_id, decision.cached_tokens)
        if request.stream:
            await exchange.start_events(headers)
            await exchange.end(formatter.closing_chunk(extra) + DONE)
        else:
            await exchange.reply_json(formatter.reply([], extra), headers)


async def _stream(exchange: Exchange, request: GenerationRequest, reply: Reply, formatter: Formatter) -> None:
    options = request.stream_options or _NO_STREAM_OPTIONS
    running_usage = options.continuous_usage_stats

    def pass_on(delta: Delta) -> bool:
        if is_passed := exchange.can_write_now():
            exchange.write_now(formatter.chunk(delta))
        return is_passed

    # The status waits for a token, because until then a worker may yet refuse the request.
    delta = await reply.read()
    await exchange.start_events(trace_headers(reply.trace))
    while not reply.done:
        if data := formatter.chunk(delta, {"usage": reply.usage()} if running_usage else None):
            await exchange.write(data)
        delta = await reply.read(None if running_usage else pass_on)
    nvext, usage = _nvext(request, reply.trace), {"usage": reply.usage()}
    data = formatter.chunk(delta, {**usage, **nvext} if running_usage else nvext)
    if options.include_usage:
        data += formatter.closing_chunk({**usage, **nvext})
    await exchange.end(data + DONE)


def trace_headers(trace: RequestTrace) -> list[tuple[bytes, bytes]]:
    return _placement_headers(trace.worker_id or 0, trace.predicted_cached_tokens)


def _placement_headers(worker_id: int, cached_tokens: int) -> list[tuple[bytes, bytes]]:
    return [
        (b"x-kvroute-worker", b"%d" % worker_id),
        (b"x-kvroute-predicted-cached-tokens", b"%d" % cached_tokens),
    ]


def _worker_id(header: bytes | None) -> int | None:
    """As in Dynamo, a value that cannot be read is ignored."""
    if header and header.isdigit() and len(header) <= 20 and int(header) <= MAX_PROCESS_ID:
        return int(header)
    return None


def _ids(prefill_worker_id: int | None, decode_worker_id: int | None) -> Json:
    # Each data-parallel rank is a worker of its own here.
    return {
        "prefill_worker_id": prefill_worker_id,
        "prefill_dp_rank": 0,
        "decode_worker_id": decode_worker_id,
        "decode_dp_rank": 0,
    }


def _nvext(request: GenerationRequest, trace: RequestTrace) -> Json:
    if not request.nvext or not (wanted := request.nvext.extra_fields):
        return {}
    now, received_at_s = asyncio.get_running_loop().time(), trace.request.arrived_at_s or trace.received_at_s
    placed_at_s, first_token_at_s = trace.placed_at_s or now, trace.first_token_at_s or now
    fields = {
        "worker_id": _ids(trace.prefill_worker_id, trace.worker_id),
        "timing": {
            "request_received_ms": round(1000 * (time.time() - (now - received_at_s))),
            "prefill_wait_time_ms": 1000 * (placed_at_s - received_at_s),
            "prefill_time_ms": 1000 * (first_token_at_s - placed_at_s),
            "ttft_ms": 1000 * (first_token_at_s - received_at_s),
            "total_time_ms": 1000 * (now - received_at_s),
            "kv_hit_rate": (trace.cached_tokens or 0) / trace.request.num_prompt_tokens,
        },
    }
    return {"nvext": {name: fields[name] for name in wanted}}
