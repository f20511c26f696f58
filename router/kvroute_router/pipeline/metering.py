"""Counts what each call to a model uses, once, for the usage log and for the tenant's rate and metrics."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import TypeVar

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.delta import Usage
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.forward.carrier import ForwardCarrier
from kvroute_router.pipeline.lifecycle.leases import Leases
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import Outcome, RequestTrace
from kvroute_router.pipeline.tokens.reply import Reply
from kvroute_router.usage.log import UsageLog, UsageRecord
from kvroute_router.usage.rates import TenantRates

_COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens")
_Answer = TypeVar("_Answer", Reply, ForwardCarrier)


class Metering:
    """Reserves a call's predicted tokens before it is placed, and settles by the engine's count."""

    def __init__(self, leases: Leases, rates: TenantRates, log: UsageLog | None) -> None:
        self._leases = leases
        self.rates, self.log = rates, log
        self.listeners: list[Callable[[UsageRecord], None]] = [log.add] if log else []

    @asynccontextmanager
    async def metered(
        self,
        model: ServedModel,
        api: Api,
        caller: Caller,
        prompts: Sequence[TokenRequest],
        num_choices: int,
        new_answer: Callable[[], _Answer],
        *,
        has_fallback: bool = False,
    ) -> AsyncIterator[_Answer]:
        """Enter the answer to a call with these prompts, or raise a 429 if its tenant has no tokens left.

        With `has_fallback`, a 404 sends the call on to another model, whose record will be the call's.
        """
        tenant, limit, reserved, expected = caller.tenant, caller.tokens_per_minute, 0, 0
        if limit is not None:
            reserved = sum([await self._uncached_tokens(model, request) for request in prompts])
            if api.limit_fields:
                usual = self.rates.expected_output(tenant, limit)
                expected = num_choices * min(usual, prompts[0].sampling.max_tokens or usual)
            self.rates.check(tenant, limit)
            self.rates.spend(tenant, limit, reserved := reserved + expected)
        answer, failure = new_answer(), None
        try:
            async with answer:
                yield answer
        except Exception as error:
            failure = error.code if isinstance(error, RequestError) else "internal_error"
            failure = failure or "invalid_request"
            raise
        finally:
            record = _record_of(answer, model, api, caller, prompts[0], failure)
            if limit is not None:
                output = record.output_tokens
                if "output_tokens" in record.estimated:
                    # No token is seen of an unstreamed reply that is given up or made in the background.
                    output = output or expected * (not caller.is_streamed)
                elif record.outcome == "ok" and api.limit_fields:
                    self.rates.note_output(tenant, limit, output / num_choices)
                self.rates.spend(
                    tenant, limit, record.prompt_tokens - record.cached_tokens + output - reserved
                )
            if not (has_fallback and isinstance(answer, ForwardCarrier) and answer.status == 404):
                for listener in self.listeners:
                    listener(record)

    async def _uncached_tokens(self, model: ServedModel, request: TokenRequest) -> int:
        with suppress(RequestError):
            return request.num_prompt_tokens - (await self._leases.preview(model, request)).cached_tokens
        return request.num_prompt_tokens


def _record_of(
    answer: Reply | ForwardCarrier,
    model: ServedModel,
    api: Api,
    caller: Caller,
    request: TokenRequest,
    failure: str | None,
) -> UsageRecord:
    """Describe a call that has ended. Its counts are those that its client was told, or would have been."""
    outcome: Outcome
    if isinstance(answer, Reply):
        outcome = "ok" if answer.done else "error" if failure else "cancelled"
        stated = answer.usage() if answer.done else answer.usage_of_workers()
        traces = answer.prompt_traces()
    else:
        traces = [trace := answer.lifecycle.trace]
        outcome, failure, told = trace.outcome or "cancelled", trace.error_code or failure, answer.usage
        # A stream's early events may state an output, which is not the last word.
        output = told.output_tokens if outcome == "ok" else None
        if not (output or api.limit_fields or trace.output_tokens):
            # A route such as that for embeddings has no output to state.
            output = 0
        stated = Usage(told.prompt_tokens, told.cached_tokens, output)
    if worked := list(filter(_has_taken_work, traces)):
        prompt = stated.prompt_tokens or sum(each.request.num_prompt_tokens for each in worked)
        predicted = sum(each.predicted_cached_tokens for each in worked)
        cached = min(prompt, predicted if stated.cached_tokens is None else stated.cached_tokens)
        output = worked[0].output_tokens if stated.output_tokens is None else stated.output_tokens
        estimated = [name for name in _COUNTS if getattr(stated, name) is None]
    else:
        prompt, cached, output, estimated = 0, 0, 0, []
    return UsageRecord(
        time=datetime.now(UTC),
        request_id=caller.request_id,
        tenant=caller.tenant,
        key_name=caller.key_name,
        model=model.name,
        alias=caller.alias,
        path=api.path,
        priority=request.priority_class,
        outcome=outcome,
        error=failure if outcome == "error" else None,
        prompt_tokens=prompt,
        cached_tokens=cached,
        output_tokens=output,
        estimated=estimated,
    )


def _has_taken_work(trace: RequestTrace) -> bool:
    """Return whether it counts. One that failed before its first token, or left while it waited, does not."""
    return trace.was_prefilled or (trace.outcome == "cancelled" and trace.placed_at_s is not None)
