"""Accepts connections, and keeps their number, their descriptors and their waiting within limits.

The event loop's own server would reset clients in silence when descriptors run out, and would not tell of a
connection until its TLS handshake is over.
"""

import asyncio
import errno
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from typing import Protocol

from kvroute_router.api.shared_port import SharedPort
from kvroute_router.errors import RequestError, unavailable
from kvroute_router.pipeline.request.memory import SMALL_BODY_BYTES
from kvroute_router.pipeline.request.turnstile import Turnstile

logger = logging.getLogger(__name__)

# Connections beyond the limit, so that probes are answered and others are told why they are not.
PROBE_ROOM = 16
HANDSHAKE_TIMEOUT_S = 20.0
# When the router is full, an upload gives up its place: after this long, or at once to a small body.
SLOW_UPLOAD_S = 1.0
# For the bus, files, and the sidecars that may share the process.
_MIN_OTHER_FILES = 64
# Few, so that a full router reads a new connection before later ones push it out.
_ACCEPTS_AT_ONCE = 4
# Only a TLS handshake takes longer than a few passes of the loop.
_OPENING_GRACE_S = 0.1
_PAUSE_S = 0.05
# How long a process with more than its share of connections leaves a new one to the others.
_DEFER_S = 0.01
_WARNING_INTERVAL_S = 60.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

OnRefusal = Callable[[RequestError], None]


class Connection(Protocol):
    """What the listener needs of a connection in order to close it."""

    def evict(self, reason: RequestError) -> None:
        """Close at once."""

    def expire(self) -> None:
        """Close, because the connection has been idle until its deadline."""


class Served(asyncio.Protocol):
    """The protocol of an accepted connection."""

    def on_opening_failed(self) -> None:
        """Clean up after a connection that was closed before it was handed over."""
        raise NotImplementedError


class _Opening:
    """Holds a connection's place until it has a transport, which with TLS takes a handshake."""

    def __init__(self, task: "asyncio.Task[object]") -> None:
        self._task = task

    def evict(self, reason: RequestError) -> None:
        self._task.cancel()

    def expire(self) -> None:
        self._task.cancel()


class Listener:
    """Accepts connections. At the limit, it closes the longest idle one or the slowest upload."""

    def __init__(
        self, listening: socket.socket, max_connections: int, on_refusal: OnRefusal, shared: SharedPort | None
    ) -> None:
        self._socket = listening
        self._shared = shared
        self._defers_to_siblings = True
        self._loop = asyncio.get_running_loop()
        self.on_refusal = on_refusal
        self.limit, self._limit_source = _connection_limit(max_connections)
        # Connections with no request under way, each with its deadline, the longest idle first.
        self.idle: dict[Connection, float] = {}
        # Connections with a request under way, and those of them whose body is arriving, since when.
        self.busy: set[Connection] = set()
        self.uploading: dict[Connection, float] = {}
        # When a proxy restarts, thousands of clients leave at once, and each has a request to end.
        self.departures = Turnstile(per_turn=64)
        self._new_protocol: Callable[[], Served]
        self._tls: ssl.SSLContext | None = None
        self._opening: set[asyncio.Task[object]] = set()
        self._resuming: asyncio.TimerHandle | None = None
        self._warned_at_s = -_WARNING_INTERVAL_S

    @property
    def _connections(self) -> int:
        return len(self.idle) + len(self.busy)

    def start(self, new_protocol: Callable[[], Served], tls: ssl.SSLContext | None) -> None:
        self._new_protocol, self._tls = new_protocol, tls
        self._socket.setblocking(False)
        self._resume()

    async def stop(self) -> None:
        """Accept no more, and give the connections that have been accepted a moment to open."""
        if self._resuming is not None:
            self._resuming.cancel()
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
        if self._opening:
            await asyncio.wait(self._opening, timeout=_OPENING_GRACE_S)
        for task in self._opening:
            task.cancel()

    def make_room_for_request(self, headers: list[tuple[bytes, bytes]]) -> RequestError | None:
        """Find a place for one more request. Return the error to refuse it with if there is none."""
        if len(self.busy) < self.limit:
            return None
        slowest, since_s = next(iter(self.uploading.items()), (None, 0.0))
        is_small = 0 < int(dict(headers).get(b"content-length", 0)) <= SMALL_BODY_BYTES
        if slowest is None or not (is_small or self._loop.time() - since_s >= SLOW_UPLOAD_S):
            return self._full_error()
        self._evict(slowest, self._full_error())
        return None

    def forget(self, connection: Connection) -> None:
        self.idle.pop(connection, None)
        self.uploading.pop(connection, None)
        self.busy.discard(connection)

    def on_tick(self) -> None:
        now = self._loop.time()
        for connection in [each for each, deadline_s in self.idle.items() if deadline_s <= now]:
            connection.expire()
        if self._shared is not None:
            self._shared.publish(self._connections)

    def _resume(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _pause(self, seconds: float, then: Callable[[], None]) -> None:
        """Stop accepting for a while. New connections wait in the kernel's backlog meanwhile."""
        self._loop.remove_reader(self._socket.fileno())
        self._resuming = self._loop.call_later(seconds, then)

    def _exceeds_share(self) -> bool:
        return self._shared is not None and self._shared.exceeds_share(self._connections)

    def _accept_unclaimed(self) -> None:
        """Accept what the other processes have left waiting, since they may be busy, hung or gone."""
        self._resume()
        self._defers_to_siblings = not self._exceeds_share()
        self._accept(has_client=False)

    def _accept(self, has_client: bool = True) -> None:
        """Accept waiting connections. At the limit, close an idle one to make room, or else pause."""
        for accepts in range(_ACCEPTS_AT_ONCE):
            if self._defers_to_siblings and self._exceeds_share():
                self._pause(_DEFER_S, self._accept_unclaimed)
                return
            is_full = self._connections >= self.limit + PROBE_ROOM
            if is_full and not self.idle:
                self._pause(_PAUSE_S, self._resume)
                return
            try:
                accepted, _address = self._socket.accept()
            except OSError as error:
                if error.errno not in _SHORTAGES:
                    self._defers_to_siblings = True
                # With no descriptor left, accepting fails even if nobody waits. A client wakes us again.
                elif has_client and not accepts:
                    self._on_shortage(error)
                return
            if is_full:
                self._evict(next(iter(self.idle)), self._full_error())
            self._open(accepted)

    def _open(self, accepted: socket.socket) -> None:
        """Start the protocol on an accepted socket, which has a limited time for its TLS handshake."""

        def finish(task: "asyncio.Task[object]") -> None:
            self._opening.discard(task)
            self.forget(opening)
            # A failed handshake is the client's affair.
            if task.cancelled() or task.exception():
                accepted.close()
                protocol.on_opening_failed()

        protocol = self._new_protocol()
        task: asyncio.Task[object] = self._loop.create_task(
            self._loop.connect_accepted_socket(lambda: protocol, accepted, ssl=self._tls)
        )
        opening = _Opening(task)
        self.idle[opening] = self._loop.time() + HANDSHAKE_TIMEOUT_S
        self._opening.add(task)
        task.add_done_callback(finish)

    def _on_shortage(self, error: OSError) -> None:
        """Close some idle connections, after `accept` has failed for lack of descriptors or memory."""
        reason = unavailable(
            f"The router cannot accept a connection: {error.strerror}. Its limit of open files (ulimit -n) "
            f"is {_max_files():,}.",
            "out_of_descriptors",
        )
        self._warn(reason)
        self.on_refusal(reason)
        # The newer half may have only just arrived.
        for connection in list(self.idle)[: min(PROBE_ROOM, (len(self.idle) + 1) // 2)]:
            self._evict(connection, reason)
        self._pause(_PAUSE_S, self._resume)

    def _evict(self, connection: Connection, reason: RequestError) -> None:
        self.forget(connection)
        connection.evict(reason)

    def _full_error(self) -> RequestError:
        message = f"The router is at its limit of {self.limit:,} connections ({self._limit_source})."
        self._warn(reason := unavailable(message, "too_many_connections"))
        return reason

    def _warn(self, reason: RequestError) -> None:
        if (now := self._loop.time()) - self._warned_at_s >= _WARNING_INTERVAL_S:
            self._warned_at_s = now
            logger.warning("%s The longest idle connections are closed to make room.", reason.message)


def _max_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _connection_limit(wanted: int) -> tuple[int, str]:
    """Return the limit, and what sets it. A forwarded request takes a second descriptor."""
    files = _max_files()
    possible = max(1, (files - max(_MIN_OTHER_FILES, files // 8) - PROBE_ROOM) // 2)
    if files == resource.RLIM_INFINITY or wanted <= possible:
        return wanted, "--http-max-connections"
    return possible, f"all that {files:,} open files allow; raise ulimit -n"
