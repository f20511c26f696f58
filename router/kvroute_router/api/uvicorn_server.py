"""uvicorn on a socket that is bound early, inside a loop whose signals belong to someone else."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import ssl
from collections.abc import Iterator

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvroute_protocols.errors import UserError
from kvroute_router.api.connection import ClientConnection
from kvroute_router.settings.http import HttpSettings

logger = logging.getLogger(__name__)

_BACKLOG = 4096
# Longer than the idle timeouts of common clients and proxies, so that they close first and never race us.
_KEEP_ALIVE_S = 75
# How long requests that are cut off get to tell their clients.
_LAST_WORDS_S = 1.0


class ConnectionProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = ClientConnection(transport)
        self.app_state = {"connection": self._connection}

    def data_received(self, data: bytes) -> None:
        """uvicorn's own drops the body of a request that offers an upgrade, as Java's do with h2c."""
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :] if self._offers_upgrade() else b""

    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _decline_upgrade(self) -> bytes:
        """The request's head without the offer, for a fresh parser: this one has skipped the body."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))

    def on_headers_complete(self) -> None:
        if not self._offers_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self._offers_upgrade():
            return
        super().on_message_complete()
        self._connection.received = self.scope  # type: ignore[assignment]
        # A large body pauses reading, and then nobody would see the client leave.
        if not self.pipeline:
            self.flow.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._connection.lose()


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second. A tick renews the Date header."""
        while not self.stopping.done():
            await self.on_tick(0)
            await asyncio.wait([self.stopping], timeout=1)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HttpServer:
    """Binds when built, so that a port in use is reported before any model loads."""

    def __init__(self, settings: HttpSettings, listener: socket.socket | None = None) -> None:
        """`listener` is a socket that the supervisor has bound."""
        self._settings = settings
        self._server: _Uvicorn | None = None
        self._serving: asyncio.Task[None] | None = None
        self._check_tls()
        self.listener = listener or self._bind()
        host, port = self.listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        if not address.is_loopback and settings.api_keys is None and listener is None:
            logger.warning("Listening on %s with no --api-keys: anyone who can reach it can use it.", host)
        if address.is_unspecified:
            host = "127.0.0.1" if address.version == 4 else "::1"
        scheme = "https" if settings.tls_cert_path else "http"
        self.port: int = port
        self.url = f"{scheme}://[{host}]:{port}" if address.version == 6 else f"{scheme}://{host}:{port}"

    async def start(self, app: ASGIApp) -> None:
        """Connections made since binding are answered from now on."""
        config = uvicorn.Config(
            app,
            http=ConnectionProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level=logging.WARNING,
            access_log=False,
            # The admin routes trust the peer's address, so no header may replace it.
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            ssl_certfile=self._settings.tls_cert_path,
            ssl_keyfile=self._settings.tls_key_path,
        )
        config.load()
        self._server = _Uvicorn(config)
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
        host, port = self._settings.http_host, self._settings.http_port
        try:
            # IPv4 first: "localhost" should mean the address that most clients try.
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            listener = socket.create_server(address, family=family, backlog=_BACKLOG)
        except (OSError, UnicodeError) as error:
            reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
            raise UserError(
                f"Cannot listen on {host}:{port}: {reason}. Choose another --http-port or --http-host."
            ) from None
        # Accepted sockets inherit this. Without it a token can wait 40 ms for the last one's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def _check_tls(self) -> None:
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
