"""uvicorn on a socket that is bound early, inside a loop whose signals belong to someone else."""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
import socket
import ssl
from collections.abc import Iterator
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from kvroute_protocols.errors import UserError
from kvroute_protocols.listening import listen_on
from kvroute_router.api.listener import Listener, OnRefusal
from kvroute_router.api.shared_port import SharedPort
from kvroute_router.api.uvicorn_protocol import IDLE_TIMEOUT_S, ConnectionProtocol
from kvroute_router.settings.http import HttpSettings
from kvroute_router.text.heap import trim_heap

logger = logging.getLogger(__name__)

_BACKLOG = 4096
# A client that takes nothing of its reply for this long is cut off, since its request holds memory.
REPLY_TIMEOUT_S = 300
_TRIM_EVERY_S = 10
# How long requests that are cut off get to tell their clients.
_LAST_WORDS_S = 1.0


class _Uvicorn(uvicorn.Server):
    """uvicorn's server, with our own listener and without its signal handlers."""

    def __init__(self, config: uvicorn.Config, listener: Listener, header_limit_bytes: int) -> None:
        super().__init__(config)
        self.stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._listener = listener
        self._new_protocol = partial(
            ConnectionProtocol,
            listener,
            header_limit_bytes,
            config=config,
            server_state=self.server_state,
            app_state={},
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start uvicorn with no socket, since our own Listener accepts the connections."""
        await super().startup([])
        self._listener.start(self._new_protocol, self.config.ssl)

    async def main_loop(self) -> None:
        """Tick once a second, where uvicorn's own loop would ten times. A tick renews the Date header."""
        loop = asyncio.get_running_loop()
        for second in itertools.count(1):
            await self.on_tick(0)
            self._listener.on_tick()
            if second % _TRIM_EVERY_S == 0:
                loop.run_in_executor(None, trim_heap)
            await asyncio.wait([self.stopping], timeout=1)
            if self.stopping.done():
                break
        await self._listener.stop()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HttpServer:
    """Serves HTTP. It binds when it is built, so that a port in use is reported before a model loads."""

    def __init__(self, settings: HttpSettings, shared: SharedPort | None = None) -> None:
        """`shared` is a port that the supervisor has bound."""
        self._settings = settings
        self._shared = shared
        self._server: _Uvicorn | None = None
        self._serving: asyncio.Task[None] | None = None
        self._check_tls()
        self.listener = shared.listener if shared else self._bind()
        host, port = self.listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        if not address.is_loopback and settings.api_keys is None and shared is None:
            logger.warning("Listening on %s with no --api-keys: anyone who can reach it can use it.", host)
        if address.is_unspecified:
            host = "127.0.0.1"
        scheme = "https" if settings.tls_cert_path else "http"
        self.port: int = port
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    async def start(self, app: ASGIApp, on_refusal: OnRefusal = lambda _: None) -> None:
        """Answer connections, also those that are waiting. `on_refusal` hears of those the app never sees."""
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            # The admin routes trust the peer's address, so no header may replace it.
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_TIMEOUT_S,
            ssl_certfile=self._settings.tls_cert_path,
            ssl_keyfile=self._settings.tls_key_path,
        )
        config.load()
        listener = Listener(self.listener, self._settings.http_max_connections, on_refusal, self._shared)
        self._server = _Uvicorn(config, listener, self._settings.http_header_limit_kb << 10)
        self._serving = asyncio.create_task(self._server.serve([self.listener]))
        while not self._server.started and not self._serving.done():
            await asyncio.sleep(0)
        if self._serving.done():
            self._serving.result()

    async def stop(self, grace_s: float = 0.0) -> None:
        """Take no more connections, and give open requests `grace_s`. The rest end with an error."""
        if self._server and self._serving:
            if not self._server.stopping.done():
                self._server.stopping.set_result(None)
            state = self._server.server_state
            await asyncio.wait([self._serving], timeout=grace_s)
            for request in state.tasks:
                request.cancel()
            await asyncio.wait([self._serving], timeout=_LAST_WORDS_S)
            for connection in list(state.connections):
                connection.transport.abort()
            self._server.force_exit = True
            await self._serving
        self.listener.close()

    def _bind(self) -> socket.socket:
        """Return the listening socket, or raise an error that names the flags to change."""
        host, port = self._settings.http_host, self._settings.http_port
        try:
            listener = listen_on(host, port, _BACKLOG)
        except (OSError, UnicodeError) as error:
            reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
            raise UserError(
                f"Cannot listen on {host}:{port}: {reason}. Choose another --http-port or --http-host."
            ) from None
        # Accepted sockets inherit this. Without it a token can wait 40 ms for the last one's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * REPLY_TIMEOUT_S)
        return listener

    def _check_tls(self) -> None:
        """Raise an error now if the certificate or its key cannot be used."""
        certificate, key = self._settings.tls_cert_path, self._settings.tls_key_path
        if certificate is None:
            return
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise UserError(
                f"Cannot serve HTTPS with {certificate} and {key}: {error.strerror}. --tls-cert-path and "
                "--tls-key-path must name a PEM certificate and its unencrypted key."
            ) from None
