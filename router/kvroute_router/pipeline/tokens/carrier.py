"""One reply from our own workers, as token ids. Moving it between workers is hidden in here."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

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
from kvroute_router.errors import RequestError, unavailable
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.lifecycle.leases import Lease
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace

if TYPE_CHECKING:
    from kvroute_router.router import Router

# A lost message, a worker turning the request away, or a prefill that can be done where the request decodes,
# is no reason to give up a stream. This many of those are tried again without counting as migrations.
MAX_RETRIES = 8
GRANT_TTL_S = 30.0

logger = logging.getLogger(__name__)


class Generation:
    """Read `tokens` as it grows, `wait` for more, and always `close`.

    A reader that falls behind holds nothing but these ids, which the context length bounds.
    """

    def __init__(self, router: "Router", model: ServedModel, request: TokenRequest) -> None:
        self._router = router
        self._model = model
        self._loop = asyncio.get_running_loop()
        self.request = request
        self.trace = RequestTrace(request=request, model=model.name, received_at_s=self._loop.time())
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.finish: FinishReason | None = None
        self._error: RequestError | None = None
        self._reader: asyncio.Future[None] | None = None
        self._on_more: Callable[[], bool] | None = None
        # The worker that decodes, and while it runs, the one that prefills for it.
        self._lease: Lease | None = None
        self._prefill_lease: Lease | None = None
        self._attempt: tuple[Member, int] | None = None
        self._grant: tuple[Member, bytes] | None = None
        self._seq = 0
        self._tried: list[int] = []
        self._resuming: asyncio.Task[None] | None = None

    async def start(self) -> None:
        try:
            self._launch(await self._router.leases.place(self._model, self.trace))
        except RequestError as error:
            self._fail(error)
            raise
        except BaseException:
            self.close()
            raise

    async def wait(self, seen_tokens: int, on_more: Callable[[], bool] | None = None) -> None:
        """Return once there are more tokens than that, or `finish` is set. A failure raises RequestError.

        If `on_more` is given, new tokens lead to a call of that, and the wait goes on while it returns True.
        """
        while len(self.tokens) <= seen_tokens and self.finish is None:
            if self._error is not None:
                raise self._error
            self._reader, self._on_more = self._loop.create_future(), on_more
            try:
                await self._reader
            finally:
                self._on_more = None

    def close(self, *, complete: bool = False) -> None:
        """Stop the worker if it is still going. `complete` says the reader has all it wanted."""
        if self.finish is None and self._error is None:
            self._error = RequestError(499, "The request was cancelled.", code="cancelled")
        self._end("ok" if complete else "cancelled")

    def _launch(self, lease: Lease) -> None:
        self._lease, self._seq = lease, 0
        if lease.member.worker.gone:
            self._on_failure(lease.member, Failure("gone", "The worker is gone."))
            return
        router, trace, decision = self._router, self.trace, lease.decision
        trace.worker_id = lease.member.id
        if self._wants_remote_prefill(lease):
            prompt = replace(lease.booking.prompt, max_output_tokens=1, expected_output_tokens=1)
            if remote := router.leases.decide_prefill(self._model, self.request, prompt, lease, self._tried):
                decision, self._prefill_lease = remote, router.leases.take(remote)
            elif router.settings.enforce_disagg:
                raise unavailable(
                    "No prefill worker is ready, and the router enforces them.", "no_prefill_workers"
                )
        if not self.tokens:
            trace.placed_at_s = trace.placed_at_s or self._loop.time()
            trace.decision, trace.prefill_worker_id = decision, decision.worker.id
            trace.predicted_cached_tokens, trace.cached_tokens = decision.cached_tokens, None
            router.monitor.on_placed(trace)
        if self._prefill_lease is not None:
            router.placer.ledger.waive_prefill(lease.booking)
            self._send_prefill(self._prefill_lease.member)
        elif decision.pull_from is not None and (peer := self._model.members.get(decision.pull_from.id)):
            self._send(lease, self._arrange_pull(peer, lease, decision.cached_tokens, required=False))
        else:
            self._send(lease, None)

    def _wants_remote_prefill(self, lease: Lease) -> bool:
        settings = self._router.settings
        if self.request.sampling.prompt_logprobs:
            return False
        if settings.enforce_disagg or self.request.prefill_worker_id is not None:
            return True
        worthwhile = lease.booking.prefill_tokens >= settings.min_remote_prefill_tokens
        # After a failure the plainest way is the likeliest to work.
        return worthwhile and not self._tried and len(self._model.eligible.prefill_rows) > 0

    def _work(self) -> Generate:
        request = self.request
        return Generate(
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

    def _send(self, lease: Lease, pull: Pull | None) -> None:
        work = self._work()
        work.pull = pull
        if work.sampling.max_tokens is None and self._router.settings.context_length is not None:
            # The worker would run on to its own limit, not knowing of this router's.
            room = self._router.placer.table.max_tokens.item(lease.member.worker.row)
            work.sampling = replace(work.sampling, max_tokens=room - self.request.num_prompt_tokens)
        self._attempt = lease.member, self._router.dispatch.start(lease.member, work, self._on_output)

    def _send_prefill(self, member: Member) -> None:
        """One token, which is thrown away: all that is wanted is the blocks in that worker's cache."""
        work = self._work()
        work.prompt, work.output = work.prompt + work.output, b""
        work.sampling = Sampling(temperature=0.0, max_tokens=1)
        self._attempt = member, self._router.dispatch.start(member, work, self._on_prefill_output)

    def _arrange_pull(self, source: Member, lease: Lease, tokens: int, *, required: bool) -> Pull | None:
        ids = lease.booking.ids[: tokens // lease.member.card.block_size * ID_BYTES]
        if not ids:
            return None
        ticket = self._router.rng.randbytes(16)
        self._grant = source, ticket
        source.send(Grant(ticket=ticket, ids=ids, ttl_s=GRANT_TTL_S))
        return Pull(address=source.card.transfer_address, ticket=ticket, required=required)

    def _on_prefill_output(self, output: Output, seq: int) -> None:
        prefill, lease = self._prefill_lease, self._lease
        assert prefill is not None and lease is not None
        if output.failure is not None:
            self._on_failure(prefill.member, output.failure)
            return
        if not self.tokens:
            self.trace.cached_tokens = output.cached_tokens
        self._end_attempt(cancel=False)
        prefill.on_tokens(1, self._loop.time())
        prefill.release(seq)
        prefill.member.on_success()
        self._prefill_lease = None
        if lease.member.worker.gone:
            self._on_failure(lease.member, Failure("gone", "The worker is gone."))
            return
        tokens, required = lease.booking.prompt.num_tokens - 1, self._router.settings.enforce_disagg
        self._send(lease, self._arrange_pull(prefill.member, lease, tokens, required=required))

    def _on_output(self, output: Output, seq: int) -> None:
        lease, tokens, trace = self._lease, self.tokens, self.trace
        assert lease is not None
        repeated = len(tokens) - output.offset
        if output.failure is not None or repeated < 0:
            self._on_failure(lease.member, output.failure or Failure("lost", "Some of its tokens were lost."))
            return
        self._seq = seq
        if (count := len(output.tokens) - repeated) > 0:
            now = self._loop.time()
            if not tokens:
                trace.first_token_at_s, self.prompt_logprobs = now, output.prompt_logprobs
                if trace.cached_tokens is None:
                    trace.cached_tokens = output.cached_tokens
            tokens += output.tokens[repeated:]
            if output.logprobs:
                self.logprobs += output.logprobs[repeated:]
            lease.on_tokens(count, now)
        if output.finish is not None:
            self.finish = output.finish
            lease.member.on_success()
            self._end_attempt(cancel=False)
            self._end("ok")
        elif self._on_more is not None:
            self._router.dispatch.after_frames(self._offer_tokens)
        else:
            self._wake_reader()

    def _offer_tokens(self) -> None:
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

    def _on_failure(self, member: Member, failure: Failure) -> None:
        router, trace = self._router, self.trace
        started = self._lease is not None and self._lease.booking.first_token_at_s is not None
        can_fall_back = self._prefill_lease is not None and not router.settings.enforce_disagg
        self._let_go()
        if failure.kind == "invalid":
            self._fail(RequestError(400, failure.message))
            return
        if failure.kind == "engine":
            router.membership.blame(member, self._loop.time())
        # Then the same worker, which has the cache, is still the best place.
        bus_failed = failure.kind == "lost" or not router.bus.connected
        if not bus_failed:
            self._tried.append(member.id)
        if bus_failed or can_fall_back or (failure.kind in ("busy", "draining") and not started):
            trace.retries += 1
            exhausted = trace.retries > MAX_RETRIES
        else:
            exhausted = len(trace.migrations) >= router.settings.migration_limit
            if not exhausted:
                trace.migrations.append((member.id, failure.kind, len(self.tokens)))
        if exhausted:
            message = f"Worker {member.id} could not finish the request, and it may not move again."
            self._fail(unavailable(f"{message} {failure.message}", f"worker_{failure.kind}"))
        else:
            self._resuming = self._loop.create_task(self._resume())

    async def _resume(self) -> None:
        leases, request = self._router.leases, self.request
        try:
            self._launch(await leases.reacquire(self._model, request, pack_tokens(self.tokens), self._tried))
        except RequestError as error:
            message = f"The request's worker failed, and no other could take over. {error.message}"
            self._fail(unavailable(message, "no_workers"))
        except Exception:
            logger.exception("Request %r could not be resumed.", request.request_id)
            self._fail(RequestError(500, "The router failed to resume the request."))

    def _fail(self, error: RequestError) -> None:
        self._error, self.trace.error_code = error, error.code
        self._end("error")

    def _end(self, outcome: Literal["ok", "cancelled", "error"]) -> None:
        trace, lease, ttl_s = self.trace, self._lease, self.request.pin_ttl_s
        if trace.outcome is not None:
            return
        trace.outcome, trace.output_tokens = outcome, len(self.tokens)
        if self._resuming is not None:
            self._resuming.cancel()
        self._wake_reader()
        try:
            if outcome == "ok" and lease is not None and ttl_s and self._router.settings.enable_cache_control:
                blocks = self.request.num_prompt_tokens // lease.member.card.block_size
                lease.member.send(Pin(ids=lease.booking.ids[: blocks * ID_BYTES], ttl_s=ttl_s))
            self._let_go()
        finally:
            self._router.report(trace)

    def _let_go(self) -> None:
        """Give back everything that the current attempt holds. The books come first: they cannot fail."""
        if self._prefill_lease is not None:
            self._prefill_lease.release()
        if self._lease is not None:
            self._lease.release(self._seq)
        self._lease = self._prefill_lease = None
        self._end_attempt(cancel=True)
        grant, self._grant = self._grant, None
        if grant is not None:
            grant[0].send(Grant(ticket=grant[1], ids=b"", ttl_s=0.0))

    def _end_attempt(self, *, cancel: bool) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            self._router.dispatch.end(*attempt, cancel=cancel)
