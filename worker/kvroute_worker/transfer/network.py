"""Byte streams between workers: over TCP, or within one process for simulations."""

import asyncio
import socket
from collections.abc import Callable
from typing import Protocol

from kvroute_protocols.errors import UserError


class Writer(Protocol):
    def write(self, data: bytes) -> None: ...

    async def drain(self) -> None: ...

    def close(self) -> None: ...


Accept = Callable[[asyncio.StreamReader, Writer], None]


class Network(Protocol):
    async def listen(self, accept: Accept) -> tuple[str, Callable[[], None]]:
        """The address that peers can connect to, and a way to stop listening."""

    async def connect(self, address: str) -> tuple[asyncio.StreamReader, Writer]: ...


class TcpNetwork:
    """Listens on a free port of `host`, and on no other interface."""

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._host = host

    async def listen(self, accept: Accept) -> tuple[str, Callable[[], None]]:
        try:
            # One address, since each address of a name would get a port of its own.
            found = await asyncio.get_running_loop().getaddrinfo(self._host, 0, type=socket.SOCK_STREAM)
            server = await asyncio.start_server(accept, str(found[0][4][0]), 0)
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"Cannot listen for KV transfers on {self._host!r} ({error}). "
                "Set --advertise-host to an address of this machine."
            ) from None
        return f"{self._host}:{server.sockets[0].getsockname()[1]}", server.close

    async def connect(self, address: str) -> tuple[asyncio.StreamReader, Writer]:
        host, _, port = address.rpartition(":")
        return await asyncio.open_connection(host, int(port), limit=2**20)


class MemoryNetwork:
    """Shared by all the workers of a simulation. Its addresses are never used twice."""

    def __init__(self) -> None:
        # Given the bytes of a write, what arrives instead; None cuts the connection.
        self.faults: Callable[[bytes], bytes | None] | None = None
        self._listeners: list[Accept | None] = []

    async def listen(self, accept: Accept) -> tuple[str, Callable[[], None]]:
        port = len(self._listeners)
        self._listeners.append(accept)
        return f"memory:{port}", lambda: self._listeners.__setitem__(port, None)

    async def connect(self, address: str) -> tuple[asyncio.StreamReader, Writer]:
        port = int(address.removeprefix("memory:"))
        accept = self._listeners[port] if port < len(self._listeners) else None
        if accept is None:
            raise ConnectionRefusedError(f"nothing listens on {address}")
        ours, theirs = asyncio.StreamReader(), asyncio.StreamReader()
        accept(theirs, _MemoryWriter(self, ours))
        return ours, _MemoryWriter(self, theirs)


class _MemoryWriter:
    def __init__(self, network: MemoryNetwork, peer: asyncio.StreamReader) -> None:
        self._network = network
        self._peer = peer
        self._closed = False

    def write(self, data: bytes) -> None:
        arriving = self._network.faults(data) if self._network.faults else data
        if arriving is None:
            self.close()
        elif not self._closed:
            self._peer.feed_data(arriving)

    async def drain(self) -> None:
        if self._closed:
            raise ConnectionResetError("the connection was cut")

    def close(self) -> None:
        self._closed = True
        self._peer.feed_eof()
