"""The routes that reach a model: the Pipeline's answer, written out as HTTP."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import msgspec

from kvroute_protocols.blocks import unpack_tokens
from kvroute_router.api.exchange import Exchange
from kvroute_router.api.openai_format import DONE, ChatFormatter, CompletionFormatter, Formatter, Json
from kvroute_router.api.routes.relay import pass_on
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.entry import DryRun, Pipeline
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.delta import Delta
from kvroute_router.pipeline.request.openai_schema import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    StreamOptions,
    TokenizeRequest,
    decode_request,
)
from kvroute_router.pipeline.request.trace import RequestTrace, placement_headers
from kvroute_router.pipeline.tokens.prepare import Plan
from kvroute_router.pipeline.tokens.reply import Reply

_NO_STREAM_OPTIONS = StreamOptions()

# By path: the name and the description in /docs, and the body's type.
INFERENCE_ROUTES: dict[str, tuple[str, str, Any]] = {
    paths.CHAT: ("chat", "Create a chat completion.", ChatRequest),
    paths.COMPLETIONS: ("completions", "Continue one or more prompts.", CompletionRequest),
    paths.TOKENIZE: ("tokenize", "The token ids of a prompt or a chat.", TokenizeRequest),
    paths.DETOKENIZE: ("detokenize", "The text of token ids.", DetokenizeRequest),
    **dict.fromkeys(
        paths.OUTSIDE_ONLY,
        (
            "outside_only",
            "Passed on to vLLM or SGLang. kvroute's own workers do not serve it.",
            dict[str, Any],
        ),
    ),
}


async def infer(pipeline: Pipeline, exchange: Exchange, body: bytes) -> None:
    with exchange.kept_alive(lambda: _asks_for_stream(body)):
        async with await pipeline.open(exchange.scope["path"], body, exchange.caller) as answer:
            if isinstance(answer, Reply):
                await _reply(exchange, answer)
            elif isinstance(answer, DryRun):
                await _dry_run(exchange, answer)
            elif isinstance(answer, dict):
                await exchange.reply_json(answer)
            else:
                await pass_on(exchange, answer)


class _StreamField(msgspec.Struct):
    stream: Any = None


def _asks_for_stream(body: bytes) -> bool:
    with suppress(RequestError):
        return decode_request(body, _StreamField).stream is True
    return False


def _formatter_for(plan: Plan, request_id: str) -> Formatter:
    kind = ChatFormatter if isinstance(plan.request, ChatRequest) else CompletionFormatter
    return kind(request_id, plan.model.name, plan.text.pieces)


async def _reply(exchange: Exchange, reply: Reply) -> None:
    request, formatter = reply.plan.request, _formatter_for(reply.plan, exchange.request_id)
    if request.stream:
        await _stream(exchange, request, reply, formatter)
        return
    choices = await reply.read_whole()
    extra = {"usage": reply.usage(), **_nvext(request, reply.trace)}
    await exchange.reply_json(formatter.reply(choices, extra), _trace_headers(reply.trace))


async def _dry_run(exchange: Exchange, dry_run: DryRun) -> None:
    plan, worker_id = dry_run.plan, dry_run.decision.worker.id
    formatter, token_ids = (
        _formatter_for(plan, exchange.request_id),
        unpack_tokens(plan.choices[0].request.prompt),
    )
    extra = {"nvext": {"worker_id": _ids(worker_id, worker_id), "token_ids": token_ids}}
    headers = placement_headers(worker_id, dry_run.decision.cached_tokens)
    if plan.request.stream:
        await exchange.start_events(headers)
        await exchange.end(formatter.closing_chunk(extra) + DONE)
    else:
        await exchange.reply_json(formatter.reply([], extra), headers)


async def _stream(exchange: Exchange, request: GenerationRequest, reply: Reply, formatter: Formatter) -> None:
    options = request.stream_options or _NO_STREAM_OPTIONS
    running_usage = options.continuous_usage_stats

    def write_now(delta: Delta) -> bool:
        if is_passed := exchange.can_write_now():
            exchange.write_now(formatter.chunk(delta))
        return is_passed

    # The status waits for a token, because until then a worker may yet refuse the request.
    delta = await reply.read()
    await exchange.start_events(_trace_headers(reply.trace))
    while not reply.done:
        if data := formatter.chunk(delta, {"usage": reply.usage()} if running_usage else None):
            await exchange.write(data)
        delta = await reply.read(None if running_usage else write_now)
    nvext, usage = _nvext(request, reply.trace), {"usage": reply.usage()}
    data = formatter.chunk(delta, {**usage, **nvext} if running_usage else nvext)
    if options.include_usage:
        data += formatter.closing_chunk({**usage, **nvext})
    await exchange.end(data + DONE)


def _trace_headers(trace: RequestTrace) -> list[tuple[bytes, bytes]]:
    return placement_headers(trace.worker_id or 0, trace.predicted_cached_tokens)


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
