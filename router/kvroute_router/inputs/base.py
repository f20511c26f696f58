"""The base class of the inputs, and the HTTP input."""

import asyncio

from kvroute_router.api.app import App
from kvroute_router.api.shared_port import SharedPort
from kvroute_router.api.uvicorn_server import HttpServer
from kvroute_router.settings.http import HttpSettings


class Input:
    """A source of requests. Its constructor binds or checks, so that mistakes show before a model loads."""

    # Where it listens, and where the HTTP routes are, if anywhere.
    url: str | None = None
    http_url: str | None = None

    async def start(self) -> None:
        """Begin to take requests."""

    async def run(self) -> None:
        """Return when there are no more requests, which for a server is never."""
        await asyncio.Event().wait()

    async def stop(self, grace_s: float = 0.0) -> None:
        """Stop, giving open requests `grace_s` to finish. It may be called twice, or without `start`."""


class HttpInput(Input):
    """Serves the application over HTTP or HTTPS."""

    def __init__(self, settings: HttpSettings, app: App, port: SharedPort | None) -> None:
        self._app = app
        self._server = HttpServer(settings, port)
        self.url = self.http_url = self._server.url

    async def start(self) -> None:
        await self._server.start(self._app, self._app.count_refusal)

    async def stop(self, grace_s: float = 0.0) -> None:
        await self._server.stop(grace_s)
