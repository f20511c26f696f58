"""A request's life: admit, place, book, attempt, retry or move, release, record. Nothing else does these.

It is driven by plain calls, and has a task of its own only while it waits for another worker.
"""

import asyncio
import logging
from collections.abc import Callable

from kvroute_router.core.load.booking import Prompt
from kvroute_router.core.retry import AttemptFailure, RetryLimits, Verdict, after_failure
from kvroute_router.errors import RequestError, as_request_error, unavailable
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership
from kvroute_router.pipeline.lifecycle.carrier import Carrier, Observer, Unmovable
from kvroute_router.pipeline.lifecycle.eligibility import PastAttempts
from kvroute_router.pipeline.lifecycle.leases import Lease, Leases
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import Outcome, RequestTrace, ResumeMethod

logger = logging.getLogger(__name__)


class Lifecycle:
    """Leads one request from its placement to its end, over as many attempts as it takes."""

    def __init__(
        self,
        model: ServedModel,
        request: TokenRequest,
        carrier: Carrier,
        *,
        leases: Leases,
        membership: Membership,
        limits: RetryLimits,
        observer: Observer,
    ) -> None:
        self._model = model
        self._carrier = carrier
        self._leases = leases
        self._membership = membership
        self._limits = limits
        self._observer = observer
        self._loop = asyncio.get_running_loop()
        self.trace = RequestTrace(request=request, model=model.name, received_at_s=self._loop.time())
        # What the client is to be told, if the request has failed.
        self.error: RequestError | None = None
        self._attempt: _Attempt | None = None
        self._past = PastAttempts()
        # They reported an error, which is theirs only if another worker then succeeds.
        self._suspects: list[Member] = []
        # When the wait for a worker ends, and the output that it was set at.
        self._deadline_s, self._deadline_tokens = 0.0, -1
        self._moving: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once the request has been sent somewhere. If this raises, nothing is left behind."""
        try:
            self._begin(await self._leases.place(self._model, self.trace, self._carrier))
        except Exception as error:
            self.close("error", refusal := as_request_error(error, self.trace.request.request_id))
            raise refusal from None
        except BaseException:
            self.close("cancelled")
            raise

    def close(self, outcome: Outcome, error: RequestError | None = None) -> None:
        """End the request, and release what it holds. Only the first call counts."""
        trace, attempt, now = self.trace, self._attempt, self._loop.time()
        if trace.outcome is not None:
            return
        trace.outcome, trace.ended_at_s, trace.error_code = outcome, now, error.code if error else None
        self.error = error
        if self._moving is not None:
            self._moving.cancel()
        try:
            if outcome == "cancelled" and attempt is not None:
                attempt.booking.is_cancelled = True
            elif outcome == "ok" and attempt is not None:
                attempt.lease.on_finished(trace.cached_tokens, trace.output_tokens, now)
                # Only now is it known that a prefill worker's blocks have arrived.
                members = [each.member for each in (attempt.lease, attempt.lease.prefill) if each]
                for member in members:
                    member.on_success()
                for suspect in self._suspects:
                    if suspect not in members:
                        self._membership.blame(suspect, now)
            self._end_attempt()
            self._carrier.on_ended(trace, attempt)
        finally:
            self._observer.on_ended(trace)
            # The carrier holds this in turn, and the prompt should not have to wait for the collector.
            del self._carrier

    def _begin(self, lease: Lease) -> None:
        """Begin an attempt on a leased worker. Its placement is recorded if no token has come yet."""
        trace = self.trace
        attempt = self._attempt = _Attempt(self, lease)
        trace.worker_id = lease.member.id
        trace.is_between_workers = False
        if not lease.member.worker.gone and trace.first_token_at_s is None:
            trace.note_placement((lease.prefill or lease).decision, self._loop.time())
            trace.split = lease.decision.split
            self._observer.on_placed(trace)
        self._send(attempt)

    def _send(self, attempt: "_Attempt") -> None:
        if attempt.member.worker.gone:
            attempt.on_failed(AttemptFailure("gone", "The worker is gone.", leg="decode"))
        else:
            self._carrier.send(attempt)

    def _on_failed(self, attempt: "_Attempt", failure: AttemptFailure) -> bool:
        """Retry, move or end the request. Return False if the client should get the engine's answer."""
        trace, now, prefill = self.trace, self._loop.time(), attempt.lease.prefill
        is_prefills = failure.leg == "prefill" if failure.leg else attempt.prefill_member is not None
        member = prefill.member if prefill and is_prefills else attempt.member
        if prefill is not None and not attempt.booking.output_tokens:
            trace.failed_splits += 1
            if failure.kind in ("handoff", "gone"):
                pair = prefill.member.name, attempt.member.name
                logger.warning("A split between the workers %s and %s failed. %s", *pair, failure.message)
        verdict = after_failure(
            failure,
            trace.retries,
            len(trace.migrations),
            self._limits,
            has_begun=trace.output_tokens > 0,
            has_fallback=is_prefills and self._leases.eligibility.can_do_without_prefill_workers(self._model),
        )
        if verdict.blame == "now":
            self._membership.blame(member, now)
        elif verdict.blame == "sideline":
            self._membership.sideline(member, now)
        elif verdict.blame == "if_another_succeeds":
            self._suspects.append(member)
        if not verdict.keeps_worker:
            # A broken connection speaks of the whole server, and not of one of its ranks.
            ranks = self._membership.ranks_of(member) if verdict.reason == "gone" else [member]
            self._past.tried.update(rank.id for rank in ranks)
        if trace.output_tokens and self._past.began_on is None:
            self._past.began_on = attempt.member.card
        if verdict.budget != "time" or trace.output_tokens != self._deadline_tokens:
            self._deadline_s, self._deadline_tokens = (
                now + self._limits.failover_timeout_s,
                trace.output_tokens,
            )

        if failure.has_answer:
            # The client can have that answer at once, so it is not made to wait for a better one.
            leases, prompt = self._leases, attempt.booking.prompt
            decision = verdict.tries_again and leases.decide_elsewhere(
                self._model, trace.request, prompt, self._past
            )
            if not decision:
                return False
            self._give_up_attempt(member, verdict)
            self._begin(leases.take(decision))
        elif not verdict.tries_again or (verdict.budget == "time" and now >= self._deadline_s):
            self.close("error", _error_for(failure, verdict, member))
        else:
            self._end_attempt()
            self._moving = self._loop.create_task(
                self._move(attempt.booking.prompt, member, failure, verdict)
            )
        return True

    def _give_up_attempt(self, member: Member, verdict: Verdict) -> None:
        if verdict.budget == "moves":
            self.trace.migrations.append((member.id, verdict.reason, self.trace.output_tokens))
        elif verdict.budget != "time":
            self.trace.retries += 1
        self.trace.is_between_workers = True
        self._end_attempt()

    async def _move(self, prompt: Prompt, member: Member, failure: AttemptFailure, verdict: Verdict) -> None:
        """Begin another attempt from the output so far, or end the request with the reason why not."""
        request, leases = self.trace.request, self._leases
        try:
            if self.trace.output_tokens:
                # Planning the move of a long stream takes many milliseconds, and an engine has hundreds.
                await leases.moves.wait()
            if isinstance(output := self._carrier.output_so_far(), Unmovable):
                self.trace.unmovable = output.reason
                why = f"{failure.message} The reply cannot move. {output.message}"
                message = f"The engine failed in mid-reply. {why}"
                self.close("error", RequestError(502, message, code=f"worker_{verdict.reason}"))
                return
            self._give_up_attempt(member, verdict)
            if verdict.budget == "time" and (
                verdict.keeps_worker or not leases.decide_elsewhere(self._model, request, prompt, self._past)
            ):
                await leases.back_off(self._model, goes_first=verdict.goes_first)
            self._begin(await leases.reacquire(self._model, request, output, self._past, self._deadline_s))
        except RequestError as error:
            has_others = self._past.began_on and len(self._model.eligible.decode_rows)
            reason = "A reply goes on only with the same weights and engine." if has_others else error.message
            message = f"The request's worker failed, and no other could take over. {reason}"
            self.close("error", unavailable(message, "no_workers"))
        except Exception as error:
            self.close("error", as_request_error(error, request.request_id))

    def _end_attempt(self) -> None:
        """Release the attempt's bookings, which cannot fail, and then stop its worker."""
        attempt, self._attempt = self._attempt, None
        if attempt is not None:
            attempt.lease.release(attempt.seq)
            self._carrier.abort()


# A Lifecycle, with the parts that all of a router's requests share already given.
NewLifecycle = Callable[[ServedModel, TokenRequest, Carrier], Lifecycle]


class _Attempt:
    """Implements `carrier.Attempt`, and holds the leases behind it."""

    def __init__(self, lifecycle: Lifecycle, lease: Lease) -> None:
        self._lifecycle = lifecycle
        self.lease = lease
        self.member, self.booking, self.decision = lease.member, lease.booking, lease.decision
        self.prefill_member = lease.prefill.member if lease.prefill else None
        self.prefill_booking = lease.prefill.booking if lease.prefill else None
        # The worker's event batch that has the blocks of all that it has reported.
        self.seq = 0

    def on_prefilled(self, cached_tokens: int | None, seq: int, *, sends_again: bool = True) -> None:
        """Release the prefill worker, and send the request on unless the decode worker has it."""
        lifecycle, prefill = self._lifecycle, self.lease.prefill
        if lifecycle._attempt is not self or prefill is None or self.prefill_member is None:
            return
        if lifecycle.trace.decision is prefill.decision:
            lifecycle.trace.cached_tokens = cached_tokens
        prefill.on_tokens(1, lifecycle._loop.time())
        prefill.release(seq)
        self.prefill_member = None
        if sends_again:
            lifecycle._send(self)

    def expect_no_tokens(self) -> None:
        self.lease.expect_no_tokens(self._lifecycle._loop.time())

    def on_tokens(self, count: int, cached_tokens: int | None = None, seq: int = 0) -> None:
        """Count new tokens in the trace and in the books, unless this attempt has been given up."""
        lifecycle = self._lifecycle
        if lifecycle._attempt is not self:
            return
        trace, now = lifecycle.trace, lifecycle._loop.time()
        if trace.first_token_at_s is None and count:
            trace.first_token_at_s = now
            if trace.cached_tokens is None:
                trace.cached_tokens = cached_tokens
        trace.output_tokens += count
        self.seq = seq
        self.lease.on_tokens(count, now)

    def on_continued(self, method: ResumeMethod) -> None:
        self._lifecycle.trace.continuations.append(method)

    def on_usage(
        self, cached_tokens: int | None, output_tokens: int | None, prompt_tokens: int | None = None
    ) -> None:
        """Record the engine's own counts of tokens, unless this attempt has been given up."""
        if self._lifecycle._attempt is self:
            trace = self._lifecycle.trace
            trace.prompt_tokens, trace.output_tokens = prompt_tokens, output_tokens or trace.output_tokens
            # The hit on record is the prefill worker's, with which a decode engine may mix its own.
            if self.lease.prefill is None or (self.prefill_member and not self.member.card.prefix_caching):
                trace.cached_tokens = cached_tokens

    def on_failed(self, failure: AttemptFailure) -> bool:
        return self._lifecycle._attempt is not self or self._lifecycle._on_failed(self, failure)


def _error_for(failure: AttemptFailure, verdict: Verdict, member: Member) -> RequestError:
    code = f"worker_{verdict.reason}"
    if failure.kind == "invalid":
        return RequestError(400, failure.message)
    message = f"Worker {member.id} could not finish the request, and it may not move again."
    return unavailable(f"{message} {failure.message}", code)
