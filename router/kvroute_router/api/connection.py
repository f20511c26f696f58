"""What a request knows of its connection beyond ASGI, which would cost it a task and a wake-up per token."""

import asyncio
from collections.abc import Callable

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class ClientConnection:
    """Whoever calls the application puts one in the scope's state."""

    def __init__(self, transport: asyncio.Transport | None = None) -> None:
        self.transport = transport
        self.is_lost = False
        self.on_lost: Callable[[], None] | None = None
        # The latest request that has arrived in full.
        self.received: Scope | None = None

    def lose(self) -> None:
        self.is_lost, self.received = True, None
        if self.on_lost is not None:
            self.on_lost()


class ConnectionProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = ClientConnection(transport)
        self.app_state = {"connection": self._connection}

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._connection.received = self.scope  # type: ignore[assignment]
        # A large body pauses reading, and then nobody would see the client leave.
        if not self.pipeline:
            self.flow.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._connection.lose()
