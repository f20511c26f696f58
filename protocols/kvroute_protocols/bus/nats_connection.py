"""One connection in NATS's core protocol: https://docs.nats.io/reference/protocols/client

Every token crosses it, so a message goes from the socket to its handler in one call. nats-py passes each one
through two tasks and a queue on the way in, and as many on the way out.
"""

import asyncio
import itertools
import logging
from collections import deque
from urllib.parse import urlsplit

import msgspec

from kvroute_protocols.bus import MAX_MESSAGE_BYTES, Handler
from kvroute_protocols.bus.nats_access import Access

DEFAULT_PORT = 4222
# A frozen server keeps its socket open, so only silence reveals it.
PING_INTERVAL_S = 0.5
MAX_UNANSWERED_PINGS = 2
# The longest line is INFO, which lists a cluster's addresses.
_MAX_LINE_BYTES = 2**20
_HUNG_UP = "the server closed the connection"

logger = logging.getLogger(__name__)


class _Info(msgspec.Struct):
    max_payload: int
    tls_required: bool = False
    tls_available: bool = False
    nonce: str = ""


class Connection(asyncio.Protocol):
    """Once it has ended, `ended` says why and nothing more is sent."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self.max_payload = 0
        self._transport: asyncio.Transport
        self._greeting: asyncio.Future[_Info] = self._loop.create_future()
        self._handlers: dict[bytes, Handler] = {}
        self._serial = itertools.count(1)
        # What has come of the next message, and the length at which it is worth looking again.
        self._partial = bytearray()
        self._awaited_bytes = 0
        self._outbox = bytearray()
        self._pongs: deque[asyncio.Future[None]] = deque()
        self._silent_intervals = 0
        self._is_open = False
        self._last_error = ""

    async def open(self, url: str, access: Access) -> None:
        """Raises OSError. Call `close` afterwards in any case."""
        address = urlsplit(url)
        await self._loop.create_connection(lambda: self, address.hostname or "", address.port or DEFAULT_PORT)
        await self._until(self._greeting)
        info = self._greeting.result()
        if info.tls_required or access.insists_on_tls(url):
            if not info.tls_required and not info.tls_available:
                raise ConnectionError("the server does not offer TLS")
            # Nothing that came before the handshake may pass for the server's word.
            self._partial.clear()
            self._awaited_bytes = 0
            secured = None
            if not self._transport.is_closing():
                secured = await self._loop.start_tls(
                    self._transport, self, access.tls_context(), server_hostname=address.hostname
                )
            if secured is None:
                raise ConnectionError(self._last_error or _HUNG_UP)
            self._transport = secured
        fields = {"verbose": False, "pedantic": False, "lang": "python3", "protocol": 1}
        self._send(b"CONNECT %b\r\n" % msgspec.json.encode(fields | access.login(url, info.nonce)))
        await self.flush()
        # In protocol 1, an INFO with this user's own payload limit may follow the first PONG.
        await self.flush()
        self._is_open = True
        self._check_pulse()

    def close(self, reason: str = "closed") -> None:
        if not self.ended.done():
            self.ended.set_result(reason)
        if hasattr(self, "_transport"):
            self._transport.abort()

    @property
    def unsent_bytes(self) -> int:
        return len(self._outbox) + self._transport.get_write_buffer_size()

    def publish(self, subject: str, payload: bytes) -> None:
        self._send(b"PUB %b %d\r\n%b\r\n" % (subject.encode(), len(payload), payload))

    def subscribe(self, subject: str, handler: Handler) -> bytes:
        sid = b"%d" % next(self._serial)
        self._handlers[sid] = handler
        self._send(b"SUB %b %b\r\n" % (subject.encode(), sid))
        return sid

    def unsubscribe(self, sid: bytes) -> None:
        del self._handlers[sid]
        self._send(b"UNSUB %b\r\n" % sid)

    async def flush(self) -> None:
        """Returns when the server has dealt with all that was sent, and its earlier messages are handled."""
        await self._until(self._ping())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        said = "" if self._last_error.startswith("Permissions Violation") else self._last_error
        self.close(said or str(error or "") or _HUNG_UP)

    def data_received(self, data: bytes) -> None:
        self._silent_intervals = 0
        if self._partial:
            self._partial += data
            if len(self._partial) < self._awaited_bytes:
                return
            data = bytes(self._partial)
            self._partial.clear()
        try:
            used = self._read(data)
        except ValueError:
            self.close("what answers there does not speak NATS")
        else:
            self._partial += data[used:]

    def _read(self, data: bytes) -> int:
        """Handles the whole messages at the start, and returns their length."""
        start = 0
        while (line_end := data.find(b"\r\n", start)) >= 0:
            if data.startswith(b"MSG ", start):
                _, _, sid, *_, size = data[start:line_end].split()
                if not 0 <= (length := int(size)) <= MAX_MESSAGE_BYTES:
                    raise ValueError
                end = line_end + length + 4
                if end > len(data):
                    self._awaited_bytes = end - start
                    return start
                if handler := self._handlers.get(sid):
                    handler(data[line_end + 2 : end - 2])
                start = end
            else:
                self._on_line(data[start:line_end])
                start = line_end + 2
        if len(data) - start > _MAX_LINE_BYTES:
            raise ValueError
        self._awaited_bytes = 0
        return start

    def _on_line(self, line: bytes) -> None:
        operation, _, rest = line.partition(b" ")
        if operation == b"PING":
            self._send(b"PONG\r\n")
        elif operation == b"PONG":
            if self._pongs:
                self._pongs.popleft().set_result(None)
        elif operation == b"INFO":
            info = msgspec.json.decode(rest, type=_Info)
            self.max_payload = info.max_payload
            if not self._greeting.done():
                self._greeting.set_result(info)
        elif operation == b"-ERR":
            # The server closes the connection after most errors, but not after a refused subject.
            error = rest.decode(errors="replace").strip(" '")[:300]
            if self._is_open and error != self._last_error:
                logger.warning("NATS reports: %r.", error)
            self._last_error = error
        elif operation != b"+OK":
            raise ValueError

    def _send(self, data: bytes) -> None:
        # One write for all that a turn of the loop has to say.
        if not self._outbox:
            self._loop.call_soon(self._write)
        self._outbox += data

    def _write(self) -> None:
        data, self._outbox = self._outbox, bytearray()
        if not self._transport.is_closing():
            self._transport.write(data)

    def _ping(self) -> asyncio.Future[None]:
        self._send(b"PING\r\n")
        self._pongs.append(self._loop.create_future())
        return self._pongs[-1]

    def _check_pulse(self) -> None:
        """Counts intervals and not seconds, so that a pause of this process is not blamed on the server."""
        if self._silent_intervals > MAX_UNANSWERED_PINGS:
            self.close("it has stopped answering")
        elif not self.ended.done():
            if self._silent_intervals:
                self._ping()
            self._silent_intervals += 1
            self._loop.call_later(PING_INTERVAL_S, self._check_pulse)

    async def _until(self, answer: "asyncio.Future[_Info] | asyncio.Future[None]") -> None:
        await asyncio.wait([answer, self.ended], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ConnectionError(self.ended.result())
