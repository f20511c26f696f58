"""What a request knows of its connection beyond ASGI, which would cost it a task and a wake-up per token."""

import asyncio
from collections.abc import Callable

from starlette.types import Scope


class ClientConnection:
    """The server puts one in the scope's state."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.is_lost = False
        self.on_lost: Callable[[], None] | None = None
        # The latest request that has arrived in full.
        self.received: Scope | None = None

    def lose(self) -> None:
        self.is_lost, self.received = True, None
        if self.on_lost is not None:
            self.on_lost()
