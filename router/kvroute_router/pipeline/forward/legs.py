"""The prefill leg of a split attempt, and the watch over both legs until the decode engine has the blocks."""

import asyncio
import math
from collections import deque
from contextlib import suppress

import msgspec

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.events import StreamError, error_in_reply
from kvroute_protocols.apis.sse import MISSHAPEN
from kvroute_protocols.blocks import reusable_blocks
from kvroute_protocols.engines import ENGINES
from kvroute_router.core.load.booking import Booking
from kvroute_router.core.retry import AttemptFailure, FailureKind, Leg, kind_of_status
from kvroute_router.pipeline.engine_client.client import Call, EngineClient, EngineLostError
from kvroute_router.pipeline.engine_client.headers import to_engine
from kvroute_router.pipeline.engine_client.liveness import SILENCE_S, Signs
from kvroute_router.pipeline.forward.doubts import Doubts, indexed_tokens
from kvroute_router.pipeline.lifecycle.carrier import Attempt
from kvroute_router.pipeline.prompts.engines import OTHER_TOKENS
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.resume.planner import Plan

# Shares of a handle's lease: it is sent only within the first, and must have been read within the second.
SEND_SHARE, READ_SHARE = 1 / 3, 2 / 3
_TICKS_PER_LEASE = 30
# Simultaneous legs get the stall timeout, and this many times the predicted time to the first token.
_PREDICTIONS_ALLOWED = 4
# A decode engine whose last answer is this much older than the other's is why a handle went unread.
_TICKS_BEHIND = 5
# A sidecar's reading of an engine's counts is at most about this old.
_READING_AGE_S = 2.0


class LegError(Exception):
    """A split attempt has failed. `answer` is the engine's own error, if it gave one."""

    def __init__(self, failure: AttemptFailure, answer: StreamError | None = None) -> None:
        super().__init__(failure.message)
        self.failure, self.answer = failure, answer


class Legs:
    """One split attempt. Call `open` before the decode leg is sent, and always `close`."""

    def __init__(
        self, attempt: Attempt, caller: Caller, decode: Call, client: EngineClient, doubts: Doubts
    ) -> None:
        assert attempt.prefill_member is not None
        self._attempt, self._client, self._doubts, self._placer = attempt, client, doubts, doubts.placer
        self._prefill, self._decode = Call(client, attempt.prefill_member), decode
        self._caller, card = caller, attempt.prefill_member.card
        self._engine = ENGINES[card.engine]
        assert self._engine.handshake is not None
        self._handshake = self._engine.handshake
        self._lease_s, self._tick_s = card.kv_lease_s, min(1.0, card.kv_lease_s / _TICKS_PER_LEASE)
        self._loop = asyncio.get_running_loop()
        self._opened_at_s = self._loop.time()
        # The handle was not made before this, and may have been made at any time since.
        self._made_after_s = self._answered_at_s = self._opened_at_s
        self._handed_at_s: float | None = None
        self._old_progress: int | None = None
        # The requests that the decode engine had been sent, at each tick within the age of a reading.
        self._sent: deque[set[Booking]] = deque(maxlen=1 + math.ceil(_READING_AGE_S / self._tick_s))
        self._indexed_before = 0
        # Whether the decode leg's first token will be seen as soon as it is made.
        self._shows_tokens = False
        # True until the decode engine is known to have the blocks, or to have given up on them.
        self.are_open = True
        self.error: LegError | None = None
        self._task: asyncio.Task[Json | None] | None = None
        self._timer = self._loop.call_later(self._tick_s, self._tick)

    async def open(self, plan: Plan, edits: Json, model: str) -> Json:
        """Send the prefill leg, and return the decode leg's edits once that may follow. Raises LegError."""
        prefill, decode = self._prefill.member, self._decode.member
        if OTHER_TOKENS in (prefill.token_doubt, decode.token_doubt):
            leg: Leg = "prefill" if prefill.token_doubt == OTHER_TOKENS else "decode"
            self._fail("refused", "The two engines may not make the same tokens of the prompt.", leg)
            self.check()
        invitation = self._handshake.invitation(prefill.card, self._client.rng)
        own = plan.edits | self._engine.address_edits(plan.api, prefill.card, model)
        request = self._handshake.prefill_request(plan.api, plan.body.fields | _merged(plan, own, invitation))
        sending = self._send_prefill(plan, msgspec.json.encode(request))
        if self._handshake.is_simultaneous:
            self._task = asyncio.create_task(sending)
            return _merged(plan, edits, invitation)
        handle = await sending
        if self._loop.time() > self._made_after_s + SEND_SHARE * self._lease_s:
            self._fail("handoff", "Its blocks' lease may be near its end.")
        self.check()
        assert handle is not None
        self._handed_at_s = self._loop.time()
        self._indexed_before = indexed_tokens(self._placer, self._attempt.booking)
        self._shows_tokens = self._caller.is_streamed and plan.method is None
        return _merged(plan, edits, handle)

    def check(self) -> None:
        """Raise LegError if a leg has failed. Call it before anything of the decode leg's reply is used."""
        self._check_deadline()
        if self.error is not None:
            raise self.error

    def settle(self) -> None:
        """Note that the decode engine has the blocks, or has answered that it will not take them."""
        self.are_open = False
        self._timer.cancel()

    def close(self) -> None:
        """End the prefill leg, which frees its blocks if it is still running."""
        self.error = self.error or LegError(AttemptFailure("gone", "The attempt is over."))
        is_abandoned = self.are_open and self._handed_at_s is not None
        self.settle()
        if self._task is not None:
            self._task.cancel()
        self._prefill.close()
        if is_abandoned:
            expires_at_s = self._made_after_s + self._lease_s
            self._doubts.on_abandoned(self._decode.member, self._attempt.booking, expires_at_s)

    async def _send_prefill(self, plan: Plan, request: bytes) -> Json | None:
        """Run the prefill leg, and return its handle if it has one. A failure is noted, and not raised."""
        call, api, caller = self._prefill, plan.api, self._caller
        try:
            headers = to_engine(caller, call.member, self._client.key)
            await call.send("POST", caller.target(api.path), headers, request)
            reply = await call.read()
        except EngineLostError as error:
            self._fail(error.kind, f"Its prefill engine failed. {error}")
            return None
        finally:
            call.close()
        answer, usage = error_in_reply(call.status, reply) if call.status != 200 else None, None
        with suppress(*MISSHAPEN):
            summary = api.summary_of(reply)
            answer, usage = answer or api.failure_in(summary), api.usage_in(summary)
        handle = None if answer or self._handshake.is_simultaneous else self._handshake.handle_in(reply)
        if answer is not None:
            message = f"Its prefill engine answered {answer.status}."
            self._fail(kind_of_status(answer.status) or "refused", message, answer=answer)
        elif handle is None and not self._handshake.is_simultaneous:
            self._fail("handoff", "Its prefill engine gave no blocks. It may lack a connector.")
        elif self.error is None:
            self._attempt.on_prefilled(usage.cached_tokens if usage else None, 0, sends_again=False)
            if self._handshake.is_simultaneous:
                # The prefill server answers only once the other has taken its blocks.
                self._timer.cancel()
        return handle

    def _fail(
        self, kind: FailureKind, message: str, leg: Leg = "prefill", answer: StreamError | None = None
    ) -> None:
        """Note the first failure, and wake whoever waits for a leg."""
        if not self.are_open:
            self._attempt.on_prefilled(None, 0, sends_again=False)
        elif self.error is None:
            self.error = LegError(AttemptFailure(kind, message, leg=leg), answer)
            self._timer.cancel()
            self._prefill.abort()
            self._decode.abort()

    def _check_deadline(self) -> None:
        """Fail the attempt if the decode engine has not read the blocks early enough in their lease."""
        is_late = self._loop.time() > self._made_after_s + READ_SHARE * self._lease_s
        if not (is_late and self.are_open and self._handed_at_s is not None):
            return
        decode, prefill = self._watch("decode", self._decode), self._watch("prefill", self._prefill)
        if decode.not_silent_at_s < prefill.not_silent_at_s - _TICKS_BEHIND * self._tick_s:
            self._fail("gone", "Its decode engine stopped answering.", "decode")
        else:
            # Where no token would show it, the read may well have happened, so nobody is blamed.
            self._fail("handoff" if self._shows_tokens else "refused", "Its blocks were not read in time.")

    def _tick(self) -> None:
        """Check on both engines and on the lease, and settle the legs once the blocks have moved."""
        self._timer = self._loop.call_later(self._tick_s, self._tick)
        self._check_deadline()
        decode, prefill = self._watch("decode", self._decode), self._watch("prefill", self._prefill)
        if self._handshake.is_simultaneous:
            self._check_meeting()
        elif self._handed_at_s is None:
            # Had the handle been there when the server answered, it would have come by now, a tick later.
            self._made_after_s = self._answered_at_s
            self._answered_at_s = max(self._answered_at_s, prefill.answered_at_s)
        elif self.error is None and (self._has_blocks() or self._has_none_waiting(decode, self._handed_at_s)):
            self.settle()

    def _check_meeting(self) -> None:
        """Give up on simultaneous legs that are long overdue, though both engines answer."""
        allowed_s = (
            self._client.stall_timeout_s + _PREDICTIONS_ALLOWED * self._attempt.decision.predicted_ttft_s
        )
        if self.error is not None or self._loop.time() < self._opened_at_s + allowed_s:
            return
        self._fail("handoff", "Its two legs did not meet in time.")
        prefill, decode, client = self._prefill.member.card, self._decode.member.card, self._client
        if lone := self._handshake.lone_leg(decode.model.name):
            body = msgspec.json.encode(lone[1] | self._handshake.invitation(prefill, client.rng))
            headers = to_engine(self._caller, self._decode.member, client.key)
            pair = self._prefill.member.id, self._decode.member.id
            client.post_unattended(pair, decode.engine_url + lone[0], headers, body)

    def _watch(self, leg: Leg, call: Call) -> Signs:
        """Return the signs that a leg's engine is alive, and fail the attempt if there are none."""
        signs = self._client.liveness.watch(call.member, self._tick_s)
        if self._loop.time() - max(signs.not_silent_at_s, self._opened_at_s + self._tick_s) > SILENCE_S:
            self._fail("gone", f"Its {leg} engine stopped answering.", leg)
        return signs

    def _has_blocks(self) -> bool:
        """Return whether the decode engine's events show the blocks that it was to read."""
        booking, size = self._attempt.booking, self._decode.member.card.block_size
        whole_tokens = reusable_blocks(booking.prompt.num_tokens, size) * size
        return self._indexed_before < whole_tokens <= indexed_tokens(self._placer, booking)

    def _has_none_waiting(self, signs: Signs, handed_at_s: float) -> bool:
        """Return whether the decode engine's counts show the read. A request waits until its blocks come."""
        heartbeat, before = self._decode.member.heartbeat, self._old_progress
        bookings = self._placer.ledger.bookings.get(self._attempt.booking.worker.row, ())
        self._sent.append({each for each in bookings if not each.prefill_leg or each.prefill_leg.released})
        if self._shows_tokens or before is None or signs.answered_at_s < handed_at_s + _READING_AGE_S:
            # Its server may not have the request yet, and a heartbeat repeats the last counts that it gave.
            self._old_progress = heartbeat.progress
            return False
        # A request that its server is still preparing is counted nowhere, so every one must be running,
        # with all those that have ended since the reading.
        load, num_sent = heartbeat.load, max(1, len(set().union(*self._sent)))
        return heartbeat.progress != before and not load.waiting and load.running >= num_sent


def _merged(plan: Plan, edits: Json, fields: Json) -> Json:
    """Return the edits with the handshake's fields, each joined to any object that the request has there."""
    merged = edits | fields
    for name, value in fields.items():
        if isinstance(value, dict):
            merged[name] = (edits.get(name) or plan.body.get(name, Json) or {}) | value
    return merged
