"""One request and its reply on raw ASGI, which costs a fraction of the framework's objects."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager

import msgspec
from starlette.types import Receive, Scope, Send

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.keep_alive import KeepAlive
from kvroute_protocols.apis.sse import EVENT_ENDINGS
from kvroute_router.api.body import BodyReader
from kvroute_router.api.connection import ClientConnection
from kvroute_router.api.responses import error_response
from kvroute_router.errors import CLIENT_LEFT, RequestError, unavailable
from kvroute_router.pipeline.request.caller import Caller, request_id_in
from kvroute_router.pipeline.request.memory import Share
from kvroute_router.pipeline.request.relay import EVENT_STREAM_HEADERS, json_headers

HeaderList = Iterable[tuple[bytes, bytes]]

# Proxies commonly cut a reply that is silent for 60 s. Until it begins, a stream can get a real status.
KEEP_ALIVE_AFTER_S = 50.0
KEEP_ALIVE_EVERY_S = 15.0


class Exchange:
    """Reads one request's body, writes its reply, and notices if its client leaves."""

    # Set once the gate has let the request in.
    caller: Caller

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.request_id = request_id_in(self.headers)
        # For metrics: how the reply ended.
        self.status = CLIENT_LEFT
        self.error_code: str | None = None
        self.is_event_stream = False
        # The stream's last event is on its way, so a client that hangs up now has not given up.
        self.is_whole = False
        self._keep_alive: KeepAlive | None = None
        self._fit: Callable[[bytes], bytes] | None = None
        self.first_piece = self._last_piece = b""
        self._receive = receive
        self._send = send
        self._connection: ClientConnection = scope["state"]["connection"]
        self._started = self._ended = self._client_left = False
        # The socket, once an event stream is under way on it in HTTP's chunked coding.
        self._chunked: asyncio.Transport | None = None

    def read_body(self, limit_bytes: int, share: Share) -> Awaitable[bytes | None]:
        """Return the body, unpacked, or None if the client has left. `share` grows to fit it."""
        reader = BodyReader(self.headers, limit_bytes, share, is_json=not self._api().takes_form)
        return reader.read(self._receive, has_arrived=self._connection.received is self.scope)

    async def while_connected(self, work: Awaitable[None]) -> None:
        """Await `work`, which is cancelled if the client leaves. The body must have been read."""
        task = asyncio.current_task()
        assert task is not None

        def on_lost() -> None:
            if not self._ended:
                self._client_left, self.status = True, self.status if self.is_whole else CLIENT_LEFT
                task.cancel()

        self._connection.on_lost = on_lost
        if self._connection.is_lost:
            on_lost()
        try:
            await work
        except asyncio.CancelledError:
            task.uncancel()
            if not self._client_left:
                raise unavailable("The router is shutting down. Try again.", "shutting_down") from None
        finally:
            # Once a reply is complete, the connection belongs to the next request.
            if self._connection.on_lost is on_lost:
                self._connection.on_lost = None

    @contextmanager
    def kept_alive(self, is_streamed: Callable[[], bool]) -> Iterator[None]:
        """Fill a stream's silences with signs of life, and begin it early if it is long in starting."""
        loop = asyncio.get_running_loop()
        begin_at_s, tasks = loop.time() + KEEP_ALIVE_AFTER_S, []
        timer = loop.call_later(
            KEEP_ALIVE_EVERY_S / 2,
            lambda: tasks.append(loop.create_task(self._watch(is_streamed, begin_at_s))),
        )
        try:
            yield
        finally:
            timer.cancel()
            for task in tasks:
                task.cancel()

    async def _watch(self, is_streamed: Callable[[], bool], begin_at_s: float) -> None:
        """Look twice in every interval whether anything was written, so that a token costs no timer."""
        now, seen = asyncio.get_running_loop().time, None
        while not self._ended:
            if not self._started and now() >= begin_at_s and is_streamed() and self._api().streams_events:
                await self.start(200, EVENT_STREAM_HEADERS)
                seen = self._last_piece
            is_silent, seen = seen is self._last_piece, self._last_piece
            if is_silent and self._is_between_events():
                await self._send(
                    {"type": "http.response.body", "body": self._kept().sign(), "more_body": True}
                )
                seen = None
            until_begin_s = math.inf if self._started or now() >= begin_at_s else begin_at_s - now()
            await asyncio.sleep(min(KEEP_ALIVE_EVERY_S / 2, until_begin_s))

    def _is_between_events(self) -> bool:
        """Return whether this is an unfinished stream that has been read up to an event's end."""
        is_open = self.is_event_stream and not self.is_whole and self.status == 200
        is_read = not self._connection.transport.get_write_buffer_size()
        return is_open and is_read and (self._last_piece or b"\n\n").endswith(EVENT_ENDINGS)

    def _api(self) -> Api:
        return APIS.get(self.scope["path"], CHAT)

    def _kept(self) -> KeepAlive:
        if self._keep_alive is None:
            reply_id, model = self.caller.reply_id or f"resp_{self.request_id}", self.caller.model
            self._keep_alive = self._api().keep_alive(reply_id, model, self.first_piece, self._last_piece)
            self._fit = self._keep_alive.fit
        return self._keep_alive

    def _noted(self, data: bytes) -> bytes:
        """Return a piece of the reply as the client gets it, and note it for `_watch`."""
        if data:
            self.first_piece, self._last_piece = self.first_piece or data, data
        return self._fit(data) if self._fit else data

    async def start(self, status: int, headers: HeaderList) -> None:
        """Send the status and the headers, unless the reply had to begin before they were known."""
        if self._started:
            return
        headers = [*headers, (b"x-request-id", self.request_id.encode())]
        self._started, self.status = True, status
        self.is_event_stream = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
        if self.is_event_stream and self.scope.get("http_version") == "1.1":
            headers.append((b"transfer-encoding", b"chunked"))
            self._chunked = self._connection.transport
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def start_events(self, headers: HeaderList = ()) -> None:
        await self.start(200, [*EVENT_STREAM_HEADERS, *headers])

    def can_write_now(self) -> bool:
        """Return whether this is an event stream whose client has taken all that it was sent."""
        socket = self._chunked
        return socket is not None and not socket.is_closing() and not socket.get_write_buffer_size()

    def write_now(self, data: bytes) -> None:
        """Write straight to the socket, which is allowed only if `can_write_now`."""
        if data and self._chunked is not None:
            # This is `_noted`, without the cost of a call for each token.
            self.first_piece, self._last_piece = self.first_piece or data, data
            if self._fit and not (data := self._fit(data)):
                return
            self._chunked.write(b"%x\r\n%b\r\n" % (len(data), data))

    def write(self, data: bytes) -> Awaitable[None]:
        """Write a piece of the reply, and wait while the client is not reading."""
        return self._send({"type": "http.response.body", "body": self._noted(data), "more_body": True})

    def end(self, data: bytes = b"") -> Awaitable[None]:
        self._ended, self.first_piece = True, self.first_piece or data
        return self._send({"type": "http.response.body", "body": self._fit(data) if self._fit else data})

    async def reply_json(self, value: object, headers: HeaderList = (), status: int = 200) -> None:
        body = msgspec.json.encode(value)
        await self.start(status, [*json_headers(body), *headers])
        await self.end(body)

    async def fail(self, error: RequestError) -> None:
        """Report an error as a status if there is time, else as a last event, else by a cut connection."""
        self.status, self.error_code = error.status, error.code
        if not self._started:
            await error_response(error, self.request_id, self.scope["path"])(
                self.scope, self._receive, self._send
            )
        elif self.is_event_stream and not self._ended:
            events, self._fit = self._kept().failure(self._api().error_reply(error)), None
            await self.end(events)
