"""Hears of a connection's data as soon as aiohttp has parsed it. Waking a task for each token costs more."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import aiohttp
from aiohttp.client_proto import ResponseHandler


class Tap(ResponseHandler):
    """aiohttp's protocol for one connection, with a callback."""

    # Called after data, and after the connection's end.
    on_change: Callable[[], None] | None = None
    _has_paused = False

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # With no data, it is a reader that has resumed the parser.
        if data and self.on_change is not None:
            self.on_change()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        if self.on_change is not None:
            self.on_change()

    def pause_reading(self) -> None:
        self._has_paused = True
        super().pause_reading()

    def resume_reading(self, *args: Any, **options: Any) -> None:
        # aiohttp calls this for every chunk that is read, and runs its parser again for nothing.
        if self._has_paused:
            super().resume_reading(*args, **options)


class TappedConnector(aiohttp.TCPConnector):
    """Makes connections whose protocol is a Tap."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # aiohttp has no public way to choose this, so its version has an upper bound.
        self._factory = cast("partial[ResponseHandler]", partial(Tap, loop=self._loop))
