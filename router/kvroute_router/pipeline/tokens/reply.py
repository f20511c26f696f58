"""A reply from our own workers, as text deltas: one carrier for each choice, read together."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Self

from kvroute_protocols.apis.delta import Delta, ScoredToken, Usage, join_deltas
from kvroute_protocols.blocks import unpack_tokens
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.pipeline.tokens.carrier import TokenCarrier
from kvroute_router.pipeline.tokens.prepare import Plan, PlannedChoice

# A reader that has fallen behind catches up in pieces, since a token with log probabilities takes kilobytes.
MAX_DELTA_TOKENS = 256


class _Running:
    """One choice that has been placed."""

    def __init__(self, planned: PlannedChoice, carrier: TokenCarrier) -> None:
        self.planned = planned
        self.carrier = carrier
        self._choice = planned.choice
        self._echo = planned.echo
        self._declined: Delta | None = None

    async def read(self, shortcut: Callable[[Delta], bool] | None = None) -> Delta:
        """Return the next delta that `shortcut` has not already passed on to the client."""

        def offer() -> bool:
            delta = self._take()
            is_behind = self._choice.num_tokens < len(self.carrier.tokens)
            if delta.finish or is_behind or shortcut is None or not shortcut(delta):
                self._declined = delta
                return False
            return True

        await self.carrier.wait(self._choice.num_tokens, offer if shortcut else None)
        delta, self._declined = self._declined, None
        return delta or self._take()

    def _take(self) -> Delta:
        """Return the delta for the next of the tokens that have arrived."""
        carrier, seen = self.carrier, self._choice.num_tokens
        if self.planned.prompt_only:
            delta = self._choice.feed((), None, "length")
        else:
            end = seen + MAX_DELTA_TOKENS
            finish = carrier.finish if end >= len(carrier.tokens) else None
            delta = self._choice.feed(carrier.tokens[seen:end], carrier.logprobs[seen:end], finish)
        if self._echo is not None:
            delta.text, self._echo = self._echo + delta.text, None
            if carrier.request.sampling.prompt_logprobs:
                scores = [None, *(carrier.prompt_logprobs or ())]
                prompt = map(ScoredToken, unpack_tokens(carrier.request.prompt), scores)
                delta.scored = [*prompt, *delta.scored]
        if delta.finish:
            carrier.close(complete=True)
        return delta


class Reply:
    """All the choices of one request. Entering places them. Leaving, however it happens, stops them."""

    def __init__(
        self, plan: Plan, generate: Callable[[ServedModel, TokenRequest], Awaitable[TokenCarrier]]
    ) -> None:
        self._generate = generate
        self.plan = plan
        self._running: list[_Running] = []
        self._unfinished = len(plan.choices)
        self._cleanup = ExitStack()
        # Only several choices need tasks and a queue.
        self._merged: asyncio.Queue[Delta | Exception] | None = None
        self.done = False

    async def __aenter__(self) -> Self:
        try:
            for planned in self.plan.choices:
                if self._running:
                    await asyncio.sleep(0)
                carrier = await self._generate(self.plan.model, planned.request)
                self._cleanup.callback(carrier.close)
                self._running.append(_Running(planned, carrier))
            if len(self._running) > 1:
                self._merged = asyncio.Queue(len(self._running))
                for running in self._running:
                    self._cleanup.callback(asyncio.create_task(_pump(running, self._merged)).cancel)
        except BaseException:
            self._cleanup.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cleanup.close()

    async def read(self, shortcut: Callable[[Delta], bool] | None = None) -> Delta:
        """Return the next delta of any choice. A failure raises RequestError.

        Meanwhile `shortcut` may be offered deltas. It returns True to take one, which spares the caller's
        task a wake-up.
        """
        if self._merged is None:
            delta = await self._running[0].read(shortcut)
        elif isinstance(item := await self._merged.get(), Exception):
            raise item
        else:
            delta = item
        if delta.finish:
            self._unfinished -= 1
            self.done = not self._unfinished
        return delta

    async def read_whole(self) -> list[Delta]:
        """Return each choice in full, in order."""
        deltas: list[list[Delta]] = [[] for _ in self._running]

        def keep(delta: Delta) -> bool:
            deltas[delta.index].append(delta)
            return True

        while not self.done:
            keep(await self.read(keep))
        return list(map(join_deltas, deltas))

    @property
    def trace(self) -> RequestTrace:
        """The first choice's trace."""
        return self._running[0].carrier.trace

    def usage(self) -> Usage:
        """Return the token counts so far, in which each prompt counts once."""
        prompt_tokens = cached_tokens = output_tokens = reasoning_tokens = 0
        for running in self._running:
            output_tokens += running.planned.choice.num_tokens
            reasoning_tokens += running.planned.choice.num_reasoning_tokens
            if running.planned.is_first_of_prompt:
                prompt_tokens += running.carrier.request.num_prompt_tokens
                cached_tokens += running.carrier.trace.cached_tokens or 0
        return Usage(prompt_tokens, cached_tokens, output_tokens, reasoning_tokens)

    def usage_of_workers(self) -> Usage:
        """Return the counts of a reply that was cut short, with the tokens that its client has not read."""
        usage = self.usage()
        usage.output_tokens = sum(running.carrier.trace.output_tokens for running in self._running)
        if any(trace.cached_tokens is None for trace in self.prompt_traces()):
            usage.cached_tokens = None
        return usage

    def prompt_traces(self) -> list[RequestTrace]:
        """Return a trace for each prompt that has been placed."""
        return [running.carrier.trace for running in self._running if running.planned.is_first_of_prompt]


async def _pump(running: _Running, merged: asyncio.Queue[Delta | Exception]) -> None:
    """Put one choice's deltas, or its error, in the queue that all choices share."""
    try:
        while True:
            delta = await running.read()
            await merged.put(delta)
            if delta.finish:
                return
    except Exception as error:
        await merged.put(error)
