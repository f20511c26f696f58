"""Gives a request direct access to its connection. ASGI's way costs a task, and a wake-up per token."""

import asyncio
from collections.abc import Callable

from starlette.types import Scope


class ClientConnection:
    """A client's transport, and whether it is lost. The server puts one in each scope's state."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.is_lost = False
        self.on_lost: Callable[[], None] | None = None
        # The latest request that has arrived in full.
        self.received: Scope | None = None

    def on_connection_lost(self) -> None:
        self.is_lost, self.received = True, None
        if self.on_lost is not None:
            self.on_lost()
