"""uvicorn's HTTP/1.1 on one connection, with limits on what a client can make it hold, and for how long."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvroute_router.api.connection import ClientConnection
from kvroute_router.api.listener import Listener, Served
from kvroute_router.api.responses import error_json
from kvroute_router.errors import RequestError

# Longer than the idle timeouts of common clients and proxies, so that they close first and never race us.
IDLE_TIMEOUT_S = 75
# From a request's first byte to the end of its headers.
HEADER_TIMEOUT_S = 20.0
MAX_HEADER_FIELDS = 200
MAX_PIPELINED = 16
# How long a client that has been refused may go on sending.
LINGER_S = 30.0
_PROBES = (b"/live", b"/health", b"/metrics")


class _StopParsingError(Exception):
    """Is raised in a parser's callback, to make it leave the rest of its input unread."""


class _LingeringTransport:
    """A transport whose `close` lingers. It carries a reply whose request is still arriving."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self.write, self.is_closing, self.close = transport.write, transport.is_closing, close


class ConnectionProtocol(HttpToolsProtocol, Served):
    """Adds limits on headers, pipelining and idle time, and keeps the `Listener` informed."""

    def __init__(self, listener: Listener, header_limit_bytes: int, **options: Any) -> None:
        super().__init__(**options)
        self._listener = listener
        self._header_limit_bytes = header_limit_bytes
        # At least what the parser has been fed since it last passed something on: headers, or trailers.
        self._unparsed_bytes = 0
        self._is_in_head = self._is_in_body = self._discards_input = False
        self._keeps_alive = True
        self._head_began_s = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = ClientConnection(transport)
        self.app_state = {"connection": self._connection}
        self._become_idle(IDLE_TIMEOUT_S)

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._unset_keepalive_if_required()
        self._listener.forget(self)
        self._listener.departures.call(self._connection.on_connection_lost)
        if isinstance(error, TimeoutError):
            self._listener.on_refusal(RequestError(408, "The reply was not read.", code="reply_timeout"))

    def on_opening_failed(self) -> None:
        # uvloop closes a cancelled opening in silence, even if a request has come. A drain would wait for it.
        if self in self.connections:
            self.connection_lost(None)

    def data_received(self, data: bytes) -> None:
        """Parse what has arrived, and refuse a request that is not HTTP or has too large a head."""
        if self._discards_input:
            return
        self._unset_keepalive_if_required()
        self._unparsed_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, RequestError):
                self._refuse(error.__context__)
            elif not isinstance(error.__context__, _StopParsingError):
                self._refuse(RequestError(400, "The request is not valid HTTP.", code="invalid_http"))
            return
        fields = len(self.headers or ())
        if self._unparsed_bytes > self._header_limit_bytes or fields > MAX_HEADER_FIELDS:
            self._refuse(self._headers_too_large())
        elif self._is_in_body and self not in self._listener.uploading:
            self._note_upload()
        elif self._is_in_head and self in self._listener.idle:
            self._listener.idle[self] = self._head_began_s + HEADER_TIMEOUT_S

    def _parse(self, data: bytes) -> None:
        """Feed the parser. uvicorn would drop the body of a request that offers an upgrade to h2c."""
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :] if self._offers_upgrade() else b""

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _decline_upgrade(self) -> bytes:
        """Start a new parser, since this one skipped the body. Return the head without its offer."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED:
            self._stop_taking_requests()
            raise _StopParsingError
        super().on_message_begin()
        self._is_in_head, self._head_began_s = True, self.loop.time()

    def on_headers_complete(self) -> None:
        """Start the request, unless its head is too large or the router has no room for it."""
        listener, limit_bytes = self._listener, self._header_limit_bytes
        if len(self.headers) > MAX_HEADER_FIELDS or (
            self._unparsed_bytes > limit_bytes
            and len(self.url) + sum([len(name) + len(value) for name, value in self.headers]) > limit_bytes
        ):
            raise self._headers_too_large()
        if self._offers_upgrade():
            return
        is_probe = self.url.endswith(_PROBES) and self.parser.get_method() in (b"GET", b"HEAD")
        if (
            not is_probe
            and self not in listener.busy
            and (refusal := listener.make_room_for_request(self.headers))
        ):
            raise refusal
        super().on_headers_complete()
        listener.idle.pop(self, None)
        listener.busy.add(self)
        self._unparsed_bytes, self._is_in_head, self._is_in_body = 0, False, True

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        """Note that the request's body has all arrived, and go on reading."""
        if self._offers_upgrade():
            return
        super().on_message_complete()
        self._unparsed_bytes, self._is_in_body = 0, False
        self._connection.received = self.scope  # type: ignore[assignment]
        if self._listener.uploading.pop(self, None) is not None and not self.cycle.response_started:
            self.cycle.keep_alive, self.cycle.transport = self._keeps_alive, self.transport
        # A large body pauses reading, and then nobody would see the client leave.
        if not self.pipeline:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        is_last = not self.pipeline
        super().on_response_complete()
        if is_last:
            # An idle connection holds on to its last request.
            self.cycle.body = bytearray()
            if not self._discards_input:
                self._become_idle(HEADER_TIMEOUT_S if self._is_in_head else IDLE_TIMEOUT_S)

    def shutdown(self) -> None:
        self._keeps_alive = False
        super().shutdown()

    def evict(self, reason: RequestError) -> None:
        if not self._discards_input:
            self._listener.on_refusal(reason)
            # Between requests, a reply would be taken for that of the next.
            if self.cycle is None or self._is_in_head or not self.cycle.response_started:
                self._write_refusal(reason)
        self._discards_input = True
        self.transport.abort()

    def expire(self) -> None:
        if self._is_in_head and not self._discards_input:
            message = f"The request's headers did not arrive within the limit of {HEADER_TIMEOUT_S:g} s."
            self._refuse(RequestError(408, message, code="header_timeout"))
        elif self._discards_input:
            self.transport.abort()
        else:
            self.transport.close()

    def _become_idle(self, timeout_s: float) -> None:
        self._listener.forget(self)
        self._listener.idle[self] = self.loop.time() + timeout_s

    def _note_upload(self) -> None:
        """Note that a body is arriving. A reply that comes before its end closes the connection."""
        self._listener.uploading[self] = self.loop.time()
        self._keeps_alive = self.cycle.keep_alive
        self._linger_after_reply()

    def _stop_taking_requests(self) -> None:
        """Answer the requests that have arrived, and close the connection after the last of them."""
        self._discards_input = True
        self._linger_after_reply()

    def _linger_after_reply(self) -> None:
        self.cycle.keep_alive = False
        self.cycle.transport = _LingeringTransport(self.transport, self._linger)  # type: ignore[assignment]

    def _refuse(self, reason: RequestError) -> None:
        """Send an error if no reply is in its way, and end the connection."""
        self._listener.on_refusal(reason)
        if self not in self._listener.busy:
            self._write_refusal(reason)
            self._linger()
        elif not self._is_in_body:
            self._stop_taking_requests()
        elif self.pipeline or self.cycle.response_started:
            self.transport.abort()
        else:
            # The fault is in the framing of the body, for which the request's task is waiting.
            self.cycle.disconnected = True
            self.cycle.message_event.set()
            self._write_refusal(reason)
            self._linger()

    def _linger(self) -> None:
        """Half-close, and discard input for a while. A full close would reset, and lose the reply."""
        self._discards_input = True
        self.pipeline.clear()
        if self.transport.is_closing():
            return
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.flow.resume_reading()
        self._become_idle(LINGER_S)
        if self._is_in_head:
            # The parser has its own copy of a header that is not yet whole.
            self.parser, self.headers, self.url = httptools.HttpRequestParser(self), [], b""
            self.scope = None  # type: ignore[assignment]

    def _write_refusal(self, reason: RequestError) -> None:
        """Write an error straight to the connection, for a request that the application never saw."""
        body = error_json(reason)
        lines = [
            f"HTTP/1.1 {reason.status} {HTTPStatus(reason.status).phrase}",
            "content-type: application/json",
            f"content-length: {len(body)}",
            "connection: close",
        ]
        if reason.retry_after_s is not None:
            lines.append(f"retry-after: {reason.retry_after_s}")
        if not self.transport.is_closing():
            self.transport.write("\r\n".join([*lines, "", ""]).encode() + body)

    def _headers_too_large(self) -> RequestError:
        message = (
            f"The request's headers are over the limit of {self._header_limit_bytes >> 10} KiB "
            f"(--http-header-limit-kb), or of {MAX_HEADER_FIELDS} fields."
        )
        return RequestError(431, message, code="headers_too_large")
