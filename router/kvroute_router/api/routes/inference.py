"""The routes that reach a model: the Pipeline's answer, written out as HTTP."""

import asyncio
import time
from urllib.parse import quote

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.delta import Delta
from kvroute_protocols.apis.schema import Nvext
from kvroute_protocols.blocks import unpack_tokens
from kvroute_router.api.exchange import Exchange
from kvroute_router.api.routes.relay import pass_on
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.entry import DryRun, Pipeline
from kvroute_router.pipeline.request.caller import HeaderList
from kvroute_router.pipeline.request.trace import RequestTrace, placement_headers
from kvroute_router.pipeline.tokens.reply import Reply

_MAX_IGNORED_CHARS = 1024


async def infer(pipeline: Pipeline, api: Api, exchange: Exchange, body: bytes) -> None:
    """Answer one request to an API."""
    with exchange.kept_alive(lambda: exchange.caller.is_streamed):
        for is_last_try in (False, True):
            try:
                async with await pipeline.open(api, body, exchange.caller) as answer:
                    if isinstance(answer, Reply):
                        await (_stream if exchange.caller.is_streamed else _whole)(exchange, answer)
                    elif isinstance(answer, DryRun):
                        await _dry_run(exchange, answer)
                    elif isinstance(answer, dict):
                        await exchange.reply_json(answer)
                    else:
                        await pass_on(exchange, answer)
                return
            except RequestError as error:
                has_begun = exchange.is_event_stream
                if is_last_try or has_begun or not exchange.caller.can_change_version(error):
                    raise


async def _whole(exchange: Exchange, reply: Reply) -> None:
    plan, choices = reply.plan, await reply.read_whole()
    whole = plan.writer.whole(choices, reply.usage(), _nvext(plan.nvext, reply.trace))
    if plan.store:
        plan.store(whole)
    await exchange.reply_json(whole, _headers(reply))


async def _stream(exchange: Exchange, reply: Reply) -> None:
    """Write a reply as server-sent events, and store it if the request asked for that."""
    plan, writer = reply.plan, reply.plan.writer

    def write_now(delta: Delta) -> bool:
        if is_passed := exchange.can_write_now():
            exchange.write_now(writer.write(delta))
        return is_passed

    # The status waits for a token, because until then a worker may yet refuse the request.
    delta = await reply.read()
    await exchange.start_events(_headers(reply))
    data = writer.start(reply.usage())
    while not reply.done:
        if data := data + writer.write(delta, reply.usage() if writer.wants_running_usage else None):
            await exchange.write(data)
        data, delta = b"", await reply.read(None if writer.wants_running_usage else write_now)
    data += writer.end(delta, reply.usage(), _nvext(plan.nvext, reply.trace))
    if plan.store:
        plan.store(writer.stored_reply())
    await exchange.end(data)


async def _dry_run(exchange: Exchange, dry_run: DryRun) -> None:
    """Answer with the worker and the tokens that a request would get, and run nothing."""
    plan, worker_id = dry_run.plan, dry_run.decision.worker.id
    token_ids = unpack_tokens(plan.choices[0].request.prompt)
    extra = {"nvext": {"worker_id": _ids(worker_id, worker_id), "token_ids": token_ids}}
    headers = placement_headers(worker_id, dry_run.decision.cached_tokens)
    if exchange.caller.is_streamed:
        await exchange.start_events(headers)
        await exchange.end(plan.writer.end(None, None, extra))
    else:
        await exchange.reply_json(plan.writer.whole([], None, extra), headers)


def _headers(reply: Reply) -> HeaderList:
    headers = placement_headers(reply.trace.worker_id or 0, reply.trace.predicted_cached_tokens)
    if reply.plan.ignored:
        names = ", ".join(quote(str(name), safe="") for name in reply.plan.ignored)
        headers.append((b"x-kvroute-ignored", names[:_MAX_IGNORED_CHARS].strip(", ").encode()))
    return headers


def _ids(prefill_worker_id: int | None, decode_worker_id: int | None) -> Json:
    # Each data-parallel rank is a worker of its own here.
    return {
        "prefill_worker_id": prefill_worker_id,
        "prefill_dp_rank": 0,
        "decode_worker_id": decode_worker_id,
        "decode_dp_rank": 0,
    }


def _nvext(nvext: Nvext, trace: RequestTrace) -> Json:
    """Return the fields of Dynamo's that the request has asked to have in its reply."""
    if not (wanted := nvext.extra_fields):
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
