"""The byte streams over which workers transfer KV blocks."""

import asyncio
import logging
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol

from kvroute_protocols.errors import UserError
from kvroute_protocols.listening import listen_on

# From this size on, a thread moves the bytes: one core cannot fill a fast link, and the loop has other work.
BULK_BYTES = 256 * 2**10
# Made as needed. A thread waits for its peer, so too few would let receivers starve senders.
_MAX_THREADS = 512
# Only a backstop: closing a connection wakes its thread.
_THREAD_TIMEOUT_S = 60.0
_ACCEPT_RETRY_S = 0.1

logger = logging.getLogger(__name__)


class Connection(Protocol):
    """One byte stream to a peer."""

    async def send(self, data: bytes | memoryview) -> None: ...

    async def receive_into(self, buffer: memoryview) -> None:
        """Fill the buffer, or raise EOFError."""

    def close(self) -> None: ...


Accept = Callable[[Connection], None]


class Network(Protocol):
    """Makes connections between workers. The tests have one that needs no sockets."""

    async def listen(self, accept: Accept) -> tuple[str, Callable[[], object]]:
        """Return the address that peers can connect to, and a function that stops listening."""

    async def connect(self, address: str) -> Connection: ...


class TcpNetwork:
    """Listens on a free port of `host`, and on no other interface.

    It uses bare sockets, since asyncio's streams copy every byte several times, on the loop.
    """

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._host = host
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "kvroute-transfer")

    async def listen(self, accept: Accept) -> tuple[str, Callable[[], object]]:
        """Listen on a free port, and return its address and the function that closes it."""
        try:
            listener = await asyncio.to_thread(listen_on, self._host, 0)
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"Cannot listen for KV transfers on {self._host!r} ({error}). "
                "Set --advertise-host to an address of this machine."
            ) from None
        listener.setblocking(False)
        accepting = asyncio.create_task(self._accept_all(listener, accept))
        accepting.add_done_callback(lambda _: listener.close())
        return f"{self._host}:{listener.getsockname()[1]}", accepting.cancel

    async def connect(self, address: str) -> Connection:
        loop, (host, _, port) = asyncio.get_running_loop(), address.rpartition(":")
        *others, last = await loop.getaddrinfo(host, int(port), type=socket.SOCK_STREAM)
        for family, *_, place in others:
            with suppress(OSError):
                return await self._connect(family, place)
        return await self._connect(last[0], last[4])

    async def _connect(self, family: int, place: tuple[object, ...]) -> Connection:
        """Return a connection to one address, and leave no socket open if that fails."""
        link = socket.socket(family)
        try:
            connection = _TcpConnection(link, self._threads)
            await asyncio.get_running_loop().sock_connect(link, place)
        except BaseException:
            link.close()
            raise
        return connection

    async def _accept_all(self, listener: socket.socket, accept: Accept) -> None:
        """Give each new connection to `accept`, for ever."""
        while True:
            try:
                link, _ = await asyncio.get_running_loop().sock_accept(listener)
                accept(_TcpConnection(link, self._threads))
            except OSError as error:
                # Out of descriptors, or the peer has already left.
                logger.warning("A connection for a KV transfer could not be accepted: %s.", error.strerror)
                await asyncio.sleep(_ACCEPT_RETRY_S)


class _TcpConnection:
    """Moves small messages on the event loop, and large ones on a thread."""

    def __init__(self, link: socket.socket, threads: ThreadPoolExecutor) -> None:
        link.setblocking(False)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._link = link
        self._threads = threads

    async def send(self, data: bytes | memoryview) -> None:
        if len(data) >= BULK_BYTES:
            await self._in_thread(lambda link: link.sendall(data))
        else:
            await asyncio.get_running_loop().sock_sendall(self._link, data)

    async def receive_into(self, buffer: memoryview) -> None:
        if len(buffer) >= BULK_BYTES:
            await self._in_thread(lambda link: _fill(link, buffer))
            return
        while buffer:
            buffer = _rest(buffer, await asyncio.get_running_loop().sock_recv_into(self._link, buffer))

    def close(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        self._link.close()

    async def _in_thread(self, work: Callable[[socket.socket], None]) -> None:
        # A descriptor of its own, whose number cannot go to another socket while the thread uses it. With a
        # timeout, Python waits for it and still leaves the socket non-blocking for the loop.
        link = self._link.dup()
        link.settimeout(_THREAD_TIMEOUT_S)
        done = self._threads.submit(work, link)
        done.add_done_callback(lambda _: link.close())
        await asyncio.wrap_future(done)


def _fill(link: socket.socket, buffer: memoryview) -> None:
    while buffer:
        buffer = _rest(buffer, link.recv_into(buffer))


def _rest(buffer: memoryview, received: int) -> memoryview:
    if not received:
        raise EOFError
    return buffer[received:]
