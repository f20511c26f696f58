"""Carries the client's own body to an outside engine, and the engine's reply back."""

import asyncio
import logging
import re
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.delta import Usage
from kvroute_protocols.apis.events import ABORTED, StreamError, error_in_reply
from kvroute_protocols.apis.sse import MISSHAPEN
from kvroute_protocols.apis.stream_usage import without_usage
from kvroute_protocols.blocks import pack_tokens
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.messages import PromptSent
from kvroute_router.core.retry import AttemptFailure, FailureKind, Leg, kind_of_status
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.engine_client.client import Call, EngineClient, EngineLostError
from kvroute_router.pipeline.engine_client.headers import to_client, to_engine
from kvroute_router.pipeline.forward.confirmations import Confirmations
from kvroute_router.pipeline.forward.doubts import Doubts
from kvroute_router.pipeline.forward.legs import LegError, Legs
from kvroute_router.pipeline.forward.request import ForwardedRequest
from kvroute_router.pipeline.forward.stored_responses import StoredResponses
from kvroute_router.pipeline.lifecycle.carrier import Attempt, Unmovable
from kvroute_router.pipeline.lifecycle.lifecycle import NewLifecycle
from kvroute_router.pipeline.request.relay import Outlet, Relay
from kvroute_router.pipeline.request.trace import RequestTrace, placement_headers
from kvroute_router.pipeline.resume.planner import Plan, Planner
from kvroute_router.pipeline.resume.restart import DivergedError
from kvroute_router.pipeline.resume.stream import ClientStream

_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([!#-\[\]-~]{1,256})"')
_PARTLY_SENT = Unmovable("unreadable", "It is not a stream, and part of it has been sent.")

logger = logging.getLogger(__name__)


class ForwardCarrier(Relay):
    """Takes one request to outside engines. Its reader does the talking, so it needs no task of its own."""

    def __init__(
        self,
        model: ServedModel,
        forwarded: ForwardedRequest,
        new_lifecycle: NewLifecycle,
        client: EngineClient,
        responses: StoredResponses,
        confirmations: Confirmations,
        doubts: Doubts,
    ) -> None:
        self._model = model
        self._forwarded = forwarded
        self._client = client
        self._responses = responses
        self._confirmations = confirmations
        self._doubts = doubts
        self.lifecycle = new_lifecycle(model, forwarded.request, self)
        self._attempt: Attempt | None = None
        self._call: Call | None = None
        # Set while the attempt is a split one.
        self._legs: Legs | None = None
        # The attempt has a salt of its own, so its events say nothing of the prompt's tokens.
        self._is_resalted = False
        self._woken = asyncio.Event()
        self._stream = ClientStream(forwarded.api)
        self._planner = Planner(forwarded.api, forwarded.body, forwarded.prompt, model.text, client.seeds)
        # The plan of this attempt, and the worker that was sent the last one.
        self._member: Member | None = None
        self._plan: Plan | None = None
        # Whether this attempt continues the reply, and has yet to add to it.
        self._is_behind = False
        self._is_stream = False
        self._response_id: str | None = None
        self._stored_on: Member | None = None

    @property
    def usage(self) -> Usage:
        """The counts that the engines have stated so far, as the client is told them."""
        return self._stream.usage

    async def __aenter__(self) -> "ForwardCarrier":
        await self.lifecycle.start()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._close(RequestError(500, str(error), code=getattr(error, "code", "internal_error")))
        else:
            self._close(is_whole=self.is_whole)

    async def read(self, outlet: Outlet | None = None) -> bytes:
        """Return the next bytes for the client, from whichever attempt is serving the request by then."""
        stream = self._stream
        while True:
            attempt, call = self._attempt or await self._next_attempt(), self._call
            if call is not None and stream.failure is not None:
                self._on_stream_failure(attempt, stream.failure)
                continue
            try:
                if call is None and (call := await self._open(attempt)) is None:
                    continue
                pass_now = self._shortcut(attempt, outlet) if outlet else None
                piece, is_last = await call.read(pass_now), call.ended
                if self._legs is not None:
                    self._legs.check()
            except (EngineLostError, LegError) as error:
                if not stream.is_whole:
                    self._on_lost(attempt, error)
                    continue
                piece, is_last = b"", True
            if call is None or (call.is_event_stream and call.status == 200):
                piece = stream.feed(piece, is_last)
                if stream.is_end_in_doubt:
                    piece += stream.settle_end(was_aborted=await self._has_aborted(attempt.member))
                if self._forwarded.caller.hides_usage:
                    piece = without_usage(piece)
                self.is_whole = stream.is_whole
                if self._legs is not None and (stream.num_tokens or stream.is_whole):
                    self._legs.settle()
                if stream.num_tokens or self._is_behind:
                    self._on_tokens(attempt)
                if not piece and (stream.failure or not is_last):
                    if self._forwarded.is_stored and not self._forwarded.caller.reply_id:
                        # A sign of life must name the response as this engine will store it.
                        found = _RESPONSE_ID.search(msgspec.json.encode(stream.last_event))
                        self._forwarded.caller.reply_id = found[1].decode() if found else ""
                    continue
            elif not await self._is_passed_on(attempt, call, piece):
                continue
            if not self.status or self._forwarded.is_stored:
                self._before_passing_on(attempt, piece)
            if is_last and stream.failure is None:
                # Before the client has the end, so that its next request finds the books up to date.
                self.ended = True
                self._close(is_whole=True)
            return piece

    def send(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._member = attempt.member
        if not self._forwarded.is_timed:
            attempt.expect_no_tokens()
        self._woken.set()

    def shrink(self) -> None:
        prompt = self._forwarded.prompt
        # It holds the decoded conversation. Other requests will show it if our tokens are wrong.
        prompt.recheck = prompt.recheck and (lambda is_certain: None)

    def abort(self) -> None:
        call, legs, self._call, self._legs, self._attempt = self._call, self._legs, None, None, None
        if call is not None:
            call.close()
        if legs is not None:
            legs.close()

    def output_so_far(self) -> bytes | Unmovable:
        if self.status and not self._is_stream:
            return _PARTLY_SENT
        if not self._stream.has_output:
            return b""
        if isinstance(plan := self._next_plan(), Unmovable):
            return plan
        return b"" if self._forwarded.request.opaque else pack_tokens(plan.output)

    def on_ended(self, trace: RequestTrace, attempt: Attempt | None) -> None:
        self._woken.set()
        forwarded = self._forwarded
        if forwarded.is_stored and forwarded.earlier is not None and trace.outcome == "ok":
            reply = forwarded.api.stored_part(self._stream.last_event)
            self._responses.keep_turn(trace.request.tenant, forwarded.earlier, forwarded.body, reply)
        if attempt is not None and trace.was_prefilled and not self._is_resalted:
            self._confirmations.on_served(forwarded.prompt, trace, attempt)

    async def _next_attempt(self) -> Attempt:
        while self._attempt is None:
            if self.lifecycle.error is not None:
                raise self.lifecycle.error
            self._woken.clear()
            await self._woken.wait()
        return self._attempt

    def _next_plan(self) -> Plan | Unmovable:
        assert self._member is not None
        return self._planner.next(self._member.card, self._stream)

    async def _open(self, attempt: Attempt) -> Call | None:
        """Send the attempt, and return its call once the engine's headers are here; None if it is over."""
        forwarded, member, stream = self._forwarded, attempt.member, self._stream
        if not stream.has_output:
            plan = self._planner.first(member.card, self._client.rng)
        elif isinstance(following := self._next_plan(), Unmovable):
            attempt.on_failed(
                AttemptFailure("diverged", "The next engine is set up in another way.", leg="decode")
            )
            return None
        else:
            self._planner.adopt(plan := following, stream)
        self._plan, self._is_behind = plan, plan.method is not None
        card, engine = member.card, ENGINES[member.card.engine]
        stream.begin(
            plan.splice, hides_ids=plan.hides_ids, hides_aborts=engine.abilities(plan.api, card).hides_aborts
        )
        edits = plan.edits | engine.address_edits(plan.api, card, self._model.name)
        if member.heartbeat.has_gap:
            edits |= self._help_relearn(member, plan)
        salt = self._doubts.salt_for(member, attempt.booking, forwarded.request.salt)
        self._is_resalted = salt is not None
        if salt is not None:
            edits["cache_salt"] = salt
        call = self._call = Call(self._client, member)
        if attempt.prefill_member is not None:
            self._legs = Legs(attempt, forwarded.caller, call, self._client, self._doubts)
            edits = await self._legs.open(plan, edits, self._model.name)
        headers = to_engine(forwarded.caller, member, self._client.key, plan.body.content_type)
        await call.send("POST", forwarded.caller.target(plan.api.path), headers, plan.body.encode(edits))
        return call

    def _help_relearn(self, member: Member, plan: Plan) -> Json:
        """Help a sidecar that has missed events to learn this prompt's blocks. Return the fields for that."""
        request, engine = self._forwarded.request, ENGINES[member.card.engine]
        edits = engine.report_hits_edits(plan.api, plan.body, member.card)
        if edits is None and not request.opaque:
            member.send(PromptSent(prompt=request.prompt, salt=request.salt))
        return edits or {}

    async def _has_aborted(self, member: Member) -> bool:
        return await ENGINES[member.card.engine].has_aborted(partial(self._client.get, member))

    def _shortcut(self, attempt: Attempt, outlet: Outlet) -> Callable[[bytes], bool] | None:
        """Return what writes plain output straight to the client, if this stream needs no more than that."""
        is_noted = not self._forwarded.is_stored or self._stored_on is attempt.member
        if not (self._is_stream and is_noted) or self._stream.splice is not None:
            return None
        stream = self._stream

        def pass_now(piece: bytes) -> bool:
            if not outlet.can_write_now() or not (output := stream.feed_output(piece)):
                return False
            attempt.on_tokens(stream.num_tokens)
            outlet.write_now(output)
            return True

        return pass_now

    def _on_tokens(self, attempt: Attempt) -> None:
        """Report new tokens. The count is 0 while a restart replays text that was already sent."""
        attempt.on_tokens(count := self._stream.num_tokens)
        if self._is_behind and (count or self._stream.is_whole):
            assert self._plan is not None and self._plan.method is not None
            attempt.on_continued(self._plan.method)
            self._is_behind = False

    async def _is_passed_on(self, attempt: Attempt, call: Call, piece: bytes) -> bool:
        """Return whether the client gets this piece of an unstreamed reply. If not, the attempt is over."""
        if self._is_stream:
            self._on_stream_failure(attempt, error_in_reply(call.status, piece))
            return False
        if call.status == 200 and call.ended and (failure := await self._read_whole(attempt.member, piece)):
            self._on_stream_failure(attempt, failure)
            return False
        if not self.status:
            is_missing = call.status == 404 and self._forwarded.may_be_elsewhere
            kind = "missing" if is_missing else kind_of_status(call.status)
            if self._on_answer(attempt, kind, f"It answered {call.status}.", has_answer=True):
                return False
            is_reworded = call.status == 400 and self._forwarded.api.rewords_too_long
            if is_reworded and (refusal := error_in_reply(call.status, piece)).is_too_long:
                self._close(refusal.for_client())
                return False
            attempt.expect_no_tokens()
        return True

    async def _read_whole(self, member: Member, piece: bytes) -> StreamError | None:
        """Note a whole reply's usage, and return the failure that hides in it, if one does."""
        api, stream = self._forwarded.api, self._stream
        stream.last_event = summary = api.summary_of(piece)
        try:
            stream.usage = api.usage_in(summary) or stream.usage
            is_in_doubt = ENGINES[member.card.engine].abilities(api, member.card).hides_aborts
            if is_in_doubt and api.may_be_aborted(summary) and await self._has_aborted(member):
                return ABORTED
            return api.failure_in(summary)
        except MISSHAPEN:
            return None

    def _before_passing_on(self, attempt: Attempt, piece: bytes) -> None:
        """Fix the reply's status and headers, and note which engine stores it if it is stored."""
        assert self._call is not None
        call, member, trace = self._call, attempt.member, self.lifecycle.trace
        if not self.status:
            self.status, self._is_stream = call.status, call.is_event_stream and call.status == 200
            self.headers = to_client(call) + placement_headers(member.id, trace.predicted_cached_tokens)
        if self._forwarded.is_stored and self.status == 200 and member is not self._stored_on:
            if self._response_id is None and (found := _RESPONSE_ID.search(piece)):
                self._response_id = found[1].decode()
            if self._response_id is not None:
                self._stored_on = member
                self._responses.add(self._response_id, member.id, trace.request.tenant)

    def _on_lost(self, attempt: Attempt, error: EngineLostError | LegError) -> None:
        """Handle a broken connection, or the failure of a leg, which breaks the other's connection."""
        if self._legs is not None and self._legs.error is not None:
            error = self._legs.error
        if isinstance(error, EngineLostError):
            failure, answer = AttemptFailure(error.kind, str(error), leg="decode"), None
        else:
            answer = None if self._stream.has_output else error.answer
            failure = replace(error.failure, has_answer=answer is not None)
        request_id, url = self._forwarded.request.request_id, attempt.member.card.engine_url
        logger.info("Request %s failed on %s. %s", request_id, url, error)
        if not attempt.on_failed(failure) and answer is not None:
            self._close(answer.for_client())

    def _on_stream_failure(self, attempt: Attempt, error: StreamError | DivergedError) -> None:
        """Handle a failure for which it is too late to pass on the engine's own status, or there is none."""
        if isinstance(error, DivergedError) or (
            self._is_behind and error.status < 500 and error.status != 429
        ):
            assert self._plan is not None and self._plan.method is not None
            self._planner.rule_out(self._plan.method)
            attempt.on_failed(
                AttemptFailure(
                    "diverged", str(error) if isinstance(error, Exception) else error.message, leg="decode"
                )
            )
            return
        kind = kind_of_status(error.status) or ("engine" if error.status >= 500 else None)
        if not self._on_answer(attempt, kind, error.message, has_answer=not self._stream.has_output):
            self._close(error.for_client())

    def _on_answer(
        self, attempt: Attempt, kind: FailureKind | None, message: str, *, has_answer: bool
    ) -> bool:
        """Report the engine's answer if it is a failure, and return whether the attempt is then over."""
        leg: Leg = "decode"
        if self._legs is not None and self._legs.are_open:
            self._legs.settle()
            if kind == "engine":
                # This is all that a decode engine says when it cannot get the blocks.
                kind, leg = "handoff", "prefill"
        return kind is not None and attempt.on_failed(AttemptFailure(kind, message, has_answer, leg))

    def _close(self, error: RequestError | None = None, *, is_whole: bool = False) -> None:
        """Record the engine's counts, and end the request as served, failed or cancelled."""
        if self._attempt is not None:
            usage = self._stream.usage
            # A later engine's hits say nothing of the placement that is on record.
            cached_tokens = None if self._stream.splice else usage.cached_tokens
            self._attempt.on_usage(cached_tokens, usage.output_tokens, usage.prompt_tokens)
        if is_whole and self.status >= 300:
            error = RequestError(self.status, "The engine refused the request.", code="engine_error")
        self.lifecycle.close("error" if error else "ok" if is_whole else "cancelled", error)
