"""Hears of a connection's data as soon as aiohttp has parsed it. Waking a task for each token costs more."""

import asyncio
from collections.abc import Callable


class Tap(asyncio.Protocol):
    """Stands between a transport and aiohttp's protocol, for as long as the connection lasts."""

    def __init__(self, inner: asyncio.Protocol) -> None:
        self._inner = inner
        # Called after data, and after the connection's end.
        self.on_change: Callable[[], None] | None = None

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)
        if self.on_change is not None:
            self.on_change()

    def connection_lost(self, error: Exception | None) -> None:
        self._inner.connection_lost(error)
        if self.on_change is not None:
            self.on_change()

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


def tap_of(transport: asyncio.Transport) -> Tap:
    if not isinstance(protocol := transport.get_protocol(), Tap):
        assert isinstance(protocol, asyncio.Protocol)
        transport.set_protocol(protocol := Tap(protocol))
    return protocol
