"""Carries a request to our own workers as token ids, and collects the ids that come back."""

import asyncio
import random
from collections.abc import Callable

from msgspec.structs import replace

from kvroute_protocols.blocks import ID_BYTES, pack_tokens
from kvroute_protocols.messages import (
    Failure,
    FinishReason,
    Generate,
    Grant,
    Output,
    Pin,
    Pull,
    Sampling,
    TokenLogprobs,
)
from kvroute_router.core.retry import AttemptFailure, FailureKind
from kvroute_router.errors import CLIENT_LEFT, RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.dispatch import Dispatch, Listener
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.lifecycle.carrier import Attempt
from kvroute_router.pipeline.lifecycle.lifecycle import NewLifecycle
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.pipeline.tokens.sending import send_work
from kvroute_router.settings.router import RouterSettings

GRANT_TTL_S = 30.0


class TokenCarrier:
    """Read `tokens` as it grows, `wait` for more, and always `close`.

    A reader that falls behind holds nothing but these ids, which the context length bounds.
    """

    _attempt: Attempt

    def __init__(
        self,
        model: ServedModel,
        request: TokenRequest,
        new_lifecycle: NewLifecycle,
        dispatch: Dispatch,
        settings: RouterSettings,
        rng: random.Random,
    ) -> None:
        self._model = model
        self._dispatch = dispatch
        self._settings = settings
        self._rng = rng
        self.request = request
        self.lifecycle = new_lifecycle(model, request, self)
        self.trace = self.lifecycle.trace
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.finish: FinishReason | None = None
        self._reader: asyncio.Future[None] | None = None
        self._on_more: Callable[[], bool] | None = None
        # The worker that has our work now, and the number that it has there.
        self._sent: tuple[Member, int] | None = None
        self._prefilled_on: Member | None = None
        self._grant: tuple[Member, bytes] | None = None
        # A worker has lost an attempt, perhaps for lack of the prompt that it referred to.
        self._was_lost = False
        # The worker was sent only what is new since the conversation's last turn.
        self._sent_only_rest = False

    async def wait(self, seen_tokens: int, on_more: Callable[[], bool] | None = None) -> None:
        """Return once there are more tokens than that, or `finish` is set. A failure raises RequestError.

        If `on_more` is given, new tokens lead to a call of that, and the wait goes on while it returns True.
        """
        while len(self.tokens) <= seen_tokens and self.finish is None:
            if self.trace.outcome is not None:
                raise self.lifecycle.error or RequestError(
                    CLIENT_LEFT, "The request was cancelled.", code="cancelled"
                )
            self._reader, self._on_more = asyncio.get_running_loop().create_future(), on_more
            try:
                await self._reader
            finally:
                self._on_more = None

    def close(self, *, complete: bool = False) -> None:
        """Stop the worker if it is still going. `complete` says the reader has all it wanted."""
        self.lifecycle.close("ok" if complete else "cancelled")

    def send(self, attempt: Attempt) -> None:
        """Send the request and its output so far to the attempt's worker, or first to its prefill one."""
        self._attempt, request, decision = attempt, self.request, attempt.decision
        work = Generate(
            router=0,
            attempt=0,
            epoch=0,
            request_id=request.request_id,
            prompt=request.prompt,
            output=pack_tokens(self.tokens),
            sampling=request.sampling,
            salt=request.salt,
            priority=request.priority,
        )
        if (member := attempt.prefill_member) is not None:
            # One token, which is thrown away: all that is wanted is the blocks in that worker's cache.
            work.prompt, work.output = work.prompt + work.output, b""
            work.sampling = Sampling(temperature=0.0, max_tokens=1)
            self._start(member, work, self._on_prefill_output)
            return
        if self._prefilled_on is not None:
            tokens, required = attempt.booking.prompt.num_tokens - 1, self._settings.enforce_disagg
            work.pull = self._arrange_pull(self._prefilled_on, tokens, required=required)
        elif decision.pull_from is not None and (peer := self._model.members.get(decision.pull_from.id)):
            work.pull = self._arrange_pull(peer, decision.cached_tokens, required=False)
        if work.sampling.max_tokens is None and self._settings.context_length is not None:
            # The worker would run on to its own limit, not knowing of this router's.
            card = attempt.member.card
            room = min(card.model.context_length, card.num_blocks * card.block_size)
            work.sampling = replace(work.sampling, max_tokens=room - request.num_prompt_tokens)
        self._start(attempt.member, work, self._on_output)

    def shrink(self) -> None:
        """Keep everything, since this holds only the tokens."""

    def abort(self) -> None:
        self._stop_listening(cancel=self.finish is None)
        grant, self._grant, self._prefilled_on = self._grant, None, None
        if grant is not None:
            grant[0].send(Grant(ticket=grant[1], ids=b"", ttl_s=0.0))

    def output_so_far(self) -> bytes:
        return pack_tokens(self.tokens)

    def on_ended(self, trace: RequestTrace, attempt: Attempt | None) -> None:
        self._wake_reader()
        ttl_s = self.request.pin_ttl_s
        if trace.outcome == "ok" and attempt is not None and ttl_s and self._settings.enable_cache_control:
            blocks = self.request.num_prompt_tokens // attempt.member.card.block_size
            attempt.member.send(Pin(ids=attempt.booking.ids[: blocks * ID_BYTES], ttl_s=ttl_s))

    def _start(self, member: Member, work: Generate, listener: Listener) -> None:
        attempt = send_work(self._dispatch, member, self.request, work, listener, is_whole=self._was_lost)
        self._sent, self._sent_only_rest = (member, attempt), work.prompt_beginning is not None

    def _arrange_pull(self, source: Member, tokens: int, *, required: bool) -> Pull | None:
        ids = self._attempt.booking.ids[: tokens // self._attempt.member.card.block_size * ID_BYTES]
        if not ids:
            return None
        ticket = self._rng.randbytes(16)
        self._grant = source, ticket
        source.send(Grant(ticket=ticket, ids=ids, ttl_s=GRANT_TTL_S))
        return Pull(address=source.card.transfer_address, ticket=ticket, required=required)

    def _on_prefill_output(self, output: Output, seq: int) -> None:
        if output.failure is not None:
            self._on_failure(output.failure)
            return
        self._stop_listening(cancel=False)
        self._prefilled_on = self._attempt.prefill_member
        self._attempt.on_prefilled(output.cached_tokens, seq)

    def _on_output(self, output: Output, seq: int) -> None:
        """Keep the tokens that are new, and pass them on. A gap in them fails the attempt."""
        tokens = self.tokens
        repeated = len(tokens) - output.offset
        if output.failure is not None or repeated < 0:
            self._on_failure(output.failure or Failure("lost", "Some of its tokens were lost."))
            return
        if (count := len(output.tokens) - repeated) > 0:
            if not tokens:
                self.prompt_logprobs = output.prompt_logprobs
            elif not self._attempt.booking.output_tokens:
                self._attempt.on_continued("ids")
            tokens += output.tokens[repeated:]
            if output.logprobs:
                self.logprobs += output.logprobs[repeated:]
            self._attempt.on_tokens(count, output.cached_tokens, seq)
        if output.finish is not None:
            self.finish = output.finish
            self.lifecycle.close("ok")
        elif self._on_more is not None:
            self._dispatch.after_frames(self._offer_tokens)
        else:
            self._wake_reader()

    def _on_failure(self, failure: Failure) -> None:
        """Report a worker's failure, or send the whole prompt if it has only forgotten the last turn."""
        kind: FailureKind = failure.kind
        self._was_lost = kind == "lost"
        if self._was_lost and self._sent_only_rest and not self._attempt.booking.output_tokens:
            # A worker may forget a turn, which is no failure of the attempt.
            self._stop_listening(cancel=True)
            self.send(self._attempt)
            return
        if kind == "draining" and self._attempt.booking.first_token_at_s is not None:
            kind = "handed_over"
        self._attempt.on_failed(AttemptFailure(kind, failure.message))

    def _offer_tokens(self) -> None:
        """Pass on new tokens without waking the reader, unless they are declined."""
        reader, on_more = self._reader, self._on_more
        if reader is None or on_more is None or reader.done():
            return
        try:
            if not on_more():
                self._wake_reader()
        except Exception as error:
            # The reader's to deal with: other streams are waiting for their turn.
            if not reader.done():
                reader.set_exception(error)

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    def _stop_listening(self, *, cancel: bool) -> None:
        sent, self._sent = self._sent, None
        if sent is not None:
            self._dispatch.end(*sent, cancel=cancel)
