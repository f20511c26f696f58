"""A network for KV transfers within one process, which runs on virtual time and can corrupt bytes."""

import asyncio
from collections.abc import Callable

from kvroute_worker.transfer.network import Accept, Connection


class MemoryNetwork:
    """Shared by all the workers of a simulation. Its addresses are never used twice."""

    def __init__(self) -> None:
        # Given the bytes of a write, what arrives instead; None cuts the connection.
        self.faults: Callable[[bytes], bytes | None] | None = None
        self._listeners: list[Accept | None] = []

    async def listen(self, accept: Accept) -> tuple[str, Callable[[], object]]:
        port = len(self._listeners)
        self._listeners.append(accept)
        return f"memory:{port}", lambda: self._listeners.__setitem__(port, None)

    async def connect(self, address: str) -> Connection:
        port = int(address.removeprefix("memory:"))
        accept = self._listeners[port] if port < len(self._listeners) else None
        if accept is None:
            raise ConnectionRefusedError(f"nothing listens on {address}")
        ours, theirs = asyncio.StreamReader(), asyncio.StreamReader()
        accept(_MemoryConnection(self, theirs, ours))
        return _MemoryConnection(self, ours, theirs)


class _MemoryConnection:
    def __init__(
        self, network: MemoryNetwork, inbox: asyncio.StreamReader, peer: asyncio.StreamReader
    ) -> None:
        self._network = network
        self._inbox = inbox
        self._peer = peer
        self._closed = False

    async def send(self, data: bytes | memoryview) -> None:
        arriving = self._network.faults(bytes(data)) if self._network.faults else data
        if arriving is None or self._closed:
            self.close()
            raise ConnectionResetError("the connection was cut")
        self._peer.feed_data(arriving)

    async def receive_into(self, buffer: memoryview) -> None:
        buffer[:] = await self._inbox.readexactly(len(buffer))

    def close(self) -> None:
        self._closed = True
        self._peer.feed_eof()
