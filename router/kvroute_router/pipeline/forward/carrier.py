"""One request on an outside engine, from placement to release. Until its first byte it may move."""

import asyncio
import logging
import re
from typing import Literal

from msgspec.structs import replace

from kvroute_router.errors import RequestError, unavailable
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.forward.client import Call, EngineLostError, usage_in
from kvroute_router.pipeline.forward.request import COMPLETIONS_PATH, ForwardedRequest
from kvroute_router.pipeline.lifecycle.leases import Lease
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.router import Router

Headers = list[tuple[str, str]]

# Another engine may do better. If none does, the client gets the last one's answer as it is.
_BUSY_STATUSES = (429, 503)
_FAILED_STATUSES = (500, 502, 504)
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([!#-\[\]-~]{1,256})"')
# Clients hang up on seeing these, without waiting for the end of the body.
_LAST_EVENTS = re.compile(rb'^data: ?\[DONE]|"(message_stop|response\.(in)?completed?)"', re.MULTILINE)

logger = logging.getLogger(__name__)


class Forward:
    """`start` it, `read` until `call.ended`, and always `close` it."""

    call: Call

    def __init__(self, router: Router, model: ServedModel, path: str, forwarded: ForwardedRequest) -> None:
        self._router = router
        self._engines = router.engines
        self._model = model
        self._forwarded = forwarded
        self._loop = asyncio.get_running_loop()
        self.trace = RequestTrace(
            request=forwarded.request, model=model.name, received_at_s=self._loop.time()
        )
        # In an event with text, and in none of those that come before the prefill.
        self._token_mark = b'"text"' if path in (COMPLETIONS_PATH, "/generate") else b'"delta"'
        self._lease: Lease | None = None
        self._tried: list[int] = []
        # They answered with an error, which is theirs only if another engine then succeeds.
        self._suspects: list[Member] = []
        # The first and the latest piece that may hold usage, and the latest of all.
        self._first_usage = self._last_usage = self._last_piece = b""

    async def start(self, target: str, headers: Headers) -> bytes:
        """Returns the first piece of the reply that the client is to get."""
        trace, previous = self.trace, self._forwarded.previous_response_id
        holder = self._engines.holder_of(previous, trace.request.tenant) if previous else None
        if holder is not None:
            trace.request = replace(trace.request, worker_id=holder.id)
        lease = await self._router.leases.place(self._model, trace)
        while True:
            self._begin(lease)
            try:
                await self.call.send("POST", target, for_rank(headers, lease.member), self._forwarded.body)
                piece = await self.call.read()
            except EngineLostError as error:
                self._blame(lease.member, error)
                if (following := self._move(lease, "gone")) is None:
                    message = f"The engine failed, and the request may not move again. {error}"
                    raise unavailable(message, "worker_gone") from None
            else:
                lease.booking.timed &= self.call.is_event_stream
                kind = self._kind_of_refusal(may_be_elsewhere=bool(previous) and holder is None)
                if kind is None or (following := self._move(lease, kind)) is None:
                    self._on_first_piece(lease, piece)
                    return piece
            lease = following

    async def read(self) -> bytes:
        try:
            piece = await self.call.read()
        except EngineLostError as error:
            assert self._lease is not None
            self._blame(self._lease.member, error)
            raise RequestError(502, f"The engine failed in mid-reply. {error}", code="worker_gone") from None
        self._on_piece(piece)
        return piece

    def close(self, error: BaseException | None = None) -> None:
        """Only the first call counts. `error` is whatever has ended the request early."""
        trace, lease = self.trace, self._lease
        if trace.outcome is not None:
            return
        trace.outcome = self._outcome(error)
        try:
            if lease is not None:
                self._let_go(lease)
                trace.cached_tokens, output_tokens = usage_in((self._first_usage, self._last_usage))
                trace.output_tokens = output_tokens or lease.booking.output_tokens
                if trace.outcome == "ok":
                    lease.member.on_success()
                    for suspect in self._suspects:
                        self._router.membership.blame(suspect, self._loop.time())
                if trace.was_prefilled:
                    self._engines.confirmations.expect(lease.booking)
        finally:
            self._router.report(trace)

    def _outcome(self, error: BaseException | None) -> Literal["ok", "cancelled", "error"]:
        if isinstance(error, Exception):
            self.trace.error_code = getattr(error, "code", "internal_error")
            return "error"
        if error is not None and not _LAST_EVENTS.search(self._last_piece):
            return "cancelled"
        if self.call.status >= 300:
            self.trace.error_code = "engine_error"
            return "error"
        return "ok"

    def _begin(self, lease: Lease) -> None:
        trace, member = self.trace, lease.member
        self._lease, self.call = lease, Call(self._engines.client, member.card.engine_url)
        if not self._forwarded.is_timed:
            self._router.placer.ledger.expect_no_tokens(lease.booking, self._loop.time())
        trace.placed_at_s = trace.placed_at_s or self._loop.time()
        trace.decision, trace.predicted_cached_tokens = lease.decision, lease.decision.cached_tokens
        trace.worker_id = trace.prefill_worker_id = member.id
        self._router.monitor.on_placed(trace)

    def _kind_of_refusal(self, may_be_elsewhere: bool) -> str | None:
        status = self.call.status
        if status == 404 and may_be_elsewhere:
            return "missing"
        return "busy" if status in _BUSY_STATUSES else "engine" if status in _FAILED_STATUSES else None

    def _move(self, lease: Lease, kind: str) -> Lease | None:
        """The lease for another try. Without one, the present attempt is left as it is."""
        trace, leases, member = self.trace, self._router.leases, lease.member
        self._tried.append(member.id)
        if kind != "missing" and len(trace.migrations) >= self._router.settings.migration_limit:
            return None
        try:
            decision = leases.decide(self._model, trace.request, lease.booking.prompt, tried=self._tried)
        except RequestError:
            return None
        # A broken connection may have been only a stale one, but an answer would be the same again.
        if decision.worker.id in self._tried and kind != "gone":
            return None
        if kind == "missing":
            trace.retries += 1
        else:
            trace.migrations.append((member.id, kind, 0))
        if kind == "engine":
            self._suspects.append(member)
        self._let_go(lease)
        return leases.take(decision)

    def _let_go(self, lease: Lease) -> None:
        lease.release()
        self._lease = None
        self.call.close()

    def _blame(self, member: Member, error: EngineLostError) -> None:
        logger.info(
            "Request %s failed on %s. %s", self.trace.request.request_id, member.card.engine_url, error
        )
        if not member.worker.gone:
            self._router.membership.blame(member, self._loop.time())

    def _on_first_piece(self, lease: Lease, piece: bytes) -> None:
        if self._forwarded.is_stored and self.call.status == 200 and (found := _RESPONSE_ID.search(piece)):
            self._engines.responses.add(found[1].decode(), lease.member.id, self.trace.request.tenant)
        self._on_piece(piece)

    def _on_piece(self, piece: bytes) -> None:
        """On the path of every token, so nothing is parsed."""
        self._last_piece = piece
        if b'_tokens"' in piece:
            self._first_usage, self._last_usage = self._first_usage or piece, piece
        if self.call.is_event_stream and (count := piece.count(self._token_mark)):
            assert self._lease is not None
            now = self._loop.time()
            self.trace.first_token_at_s = self.trace.first_token_at_s or now
            self._lease.on_tokens(count, now)
        if self.call.ended:
            # Before the client has the end, so that its next request finds the books up to date.
            self.close()


def for_rank(headers: Headers, member: Member) -> Headers:
    rank = member.card.data_parallel_rank
    return headers if rank is None else [*headers, ("x-data-parallel-rank", str(rank))]
