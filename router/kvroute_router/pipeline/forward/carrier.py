"""Carries the client's own body to an outside engine, and the engine's reply back."""

import asyncio
import logging
import re

from kvroute_router.core.retry import AttemptFailure, FailureKind
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.forward.client import Call, EngineClient, EngineLostError, usage_in
from kvroute_router.pipeline.forward.confirmations import Confirmations
from kvroute_router.pipeline.forward.headers import to_client, to_engine
from kvroute_router.pipeline.forward.relearn import help_relearn
from kvroute_router.pipeline.forward.request import ForwardedRequest
from kvroute_router.pipeline.forward.stored_responses import StoredResponses
from kvroute_router.pipeline.lifecycle.carrier import Attempt
from kvroute_router.pipeline.lifecycle.lifecycle import NewLifecycle
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.caller import HeaderList
from kvroute_router.pipeline.request.trace import RequestTrace, placement_headers

# Another engine may do better. If none does, the client gets the last one's answer as it is.
_FAILURES: dict[int, FailureKind] = {
    **dict.fromkeys((429, 503), "overloaded"),
    **dict.fromkeys((500, 502, 504), "engine"),
}
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([!#-\[\]-~]{1,256})"')
# Clients hang up on seeing these, without waiting for the end of the body.
_LAST_EVENTS = re.compile(rb'^data: ?\[DONE]|"(message_stop|response\.(in)?completed?)"', re.MULTILINE)

logger = logging.getLogger(__name__)


class ForwardCarrier:
    """A Relay. Whoever reads it does the talking to the engine, so it needs no task of its own."""

    def __init__(
        self,
        model: ServedModel,
        forwarded: ForwardedRequest,
        new_lifecycle: NewLifecycle,
        client: EngineClient,
        responses: StoredResponses,
        confirmations: Confirmations,
    ) -> None:
        self._forwarded = forwarded
        self._client = client
        self._responses = responses
        self._confirmations = confirmations
        self.lifecycle = new_lifecycle(model, forwarded.request, self)
        self.status = 0
        self.headers: HeaderList = []
        self.ended = False
        self._attempt: Attempt | None = None
        self._call: Call | None = None
        self._woken = asyncio.Event()
        # In an event with text, and in none of those that come before the prefill.
        self._token_mark = b'"text"' if forwarded.path in (paths.COMPLETIONS, paths.GENERATE) else b'"delta"'
        # The first and the latest piece that may hold usage, and the latest of all.
        self._first_usage = self._last_usage = self._last_piece = b""

    async def __aenter__(self) -> "ForwardCarrier":
        await self.lifecycle.start()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._close(RequestError(500, str(error), code=getattr(error, "code", "internal_error")))
        elif not self.ended:
            self._close(is_whole=bool(_LAST_EVENTS.search(self._last_piece)))

    async def read(self) -> bytes:
        while True:
            attempt = self._attempt or await self._next_attempt()
            try:
                piece = await (self._call.read() if self._call else self._first_piece(attempt))
            except EngineLostError as error:
                request_id, url = self._forwarded.request.request_id, attempt.member.card.engine_url
                logger.info("Request %s failed on %s. %s", request_id, url, error)
                attempt.on_failed(AttemptFailure("gone", str(error)))
                continue
            if piece is not None:
                return self._pass_on(attempt, piece)

    def send(self, attempt: Attempt) -> None:
        self._attempt = attempt
        if not self._forwarded.is_timed:
            attempt.expect_no_tokens()
        self._woken.set()

    def abort(self) -> None:
        call, self._call, self._attempt = self._call, None, None
        if call is not None:
            call.close()

    def output_so_far(self) -> bytes | None:
        return None if self.status else b""

    def on_ended(self, trace: RequestTrace, attempt: Attempt | None) -> None:
        self._woken.set()
        if attempt is not None and trace.was_prefilled:
            self._confirmations.expect(attempt.booking)

    async def _next_attempt(self) -> Attempt:
        while self._attempt is None:
            if self.lifecycle.error is not None:
                raise self.lifecycle.error
            self._woken.clear()
            await self._woken.wait()
        return self._attempt

    async def _first_piece(self, attempt: Attempt) -> bytes | None:
        """None if the engine's answer has made the request move."""
        forwarded, member, trace = self._forwarded, attempt.member, self.lifecycle.trace
        call = self._call = Call(self._client, member.card.engine_url)
        headers = to_engine(forwarded.caller, member, self._client.key)
        body = help_relearn(member, forwarded.request, forwarded.path, forwarded.body)
        await call.send("POST", forwarded.caller.target(forwarded.path), headers, body)
        piece = await call.read()
        kind = "missing" if call.status == 404 and forwarded.may_be_elsewhere else _FAILURES.get(call.status)
        if kind and attempt.on_failed(AttemptFailure(kind, f"It answered {call.status}.", has_answer=True)):
            return None
        if not call.is_event_stream:
            attempt.expect_no_tokens()
        if forwarded.is_stored and call.status == 200 and (found := _RESPONSE_ID.search(piece)):
            self._responses.add(found[1].decode(), member.id, trace.request.tenant)
        self.status = call.status
        self.headers = to_client(call) + placement_headers(member.id, trace.predicted_cached_tokens)
        return piece

    def _pass_on(self, attempt: Attempt, piece: bytes) -> bytes:
        """On the path of every token, so nothing is parsed."""
        assert self._call is not None
        self._last_piece = piece
        if b'_tokens"' in piece or b'"cache_n"' in piece:
            self._first_usage, self._last_usage = self._first_usage or piece, piece
        if self._call.is_event_stream and (count := piece.count(self._token_mark)):
            attempt.on_tokens(count)
        if self._call.ended:
            # Before the client has the end, so that its next request finds the books up to date.
            self.ended = True
            self._close(is_whole=True)
        return piece

    def _close(self, error: RequestError | None = None, *, is_whole: bool = False) -> None:
        if self._attempt is not None:
            self._attempt.on_usage(*usage_in((self._first_usage, self._last_usage)))
        if is_whole and self.status >= 300:
            error = RequestError(self.status, "The engine refused the request.", code="engine_error")
        self.lifecycle.close("error" if error else "ok" if is_whole else "cancelled", error)
