"""The gRPC server, and beside it an HTTP server for the routes that are not inference."""

from pathlib import Path

import grpc  # type: ignore[import-untyped]
from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from kvroute_protocols.errors import UserError
from kvroute_router.api.app import App
from kvroute_router.api.exchange import Exchange
from kvroute_router.api.uvicorn_server import HttpServer
from kvroute_router.errors import RequestError
from kvroute_router.inputs.base import Input
from kvroute_router.inputs.grpc.kserve import KServe
from kvroute_router.settings.http import HttpSettings
from kvroute_router.settings.router import RouterSettings

MAX_OPEN_CALLS = 16384
# Each carries many calls, so clients need few.
MAX_CONNECTIONS = 1024
MAX_METADATA_BYTES = 32 * 2**10
HANDSHAKE_TIMEOUT_S = 20
# With no call open. A client's channel connects again by itself.
IDLE_TIMEOUT_S = 75


class GrpcInput(Input):
    """Serves KServe's gRPC calls, and the HTTP routes on a port of their own if one is set."""

    def __init__(self, settings: RouterSettings, app: App, kserve: KServe) -> None:
        self._app, self._kserve = app, kserve
        http, metrics_port = settings.http, settings.inputs.grpc_metrics_port
        self._server = grpc.aio.server(
            maximum_concurrent_rpcs=MAX_OPEN_CALLS,
            options=[
                # Or a port in use would be shared with its owner, in silence.
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", http.http_body_limit_mb << 20),
                # Between these two, gRPC would refuse calls at random.
                ("grpc.max_metadata_size", MAX_METADATA_BYTES),
                ("grpc.absolute_max_metadata_size", MAX_METADATA_BYTES),
                ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
                ("grpc.server_handshake_timeout_ms", round(1000 * HANDSHAKE_TIMEOUT_S)),
                ("grpc.max_connection_idle_ms", round(1000 * IDLE_TIMEOUT_S)),
            ],
        )
        self._metrics: HttpServer | None = None
        self._address = self._bind(http)
        self.url = f"grpc{'s' if http.tls_cert_path else ''}://{self._address}"
        if metrics_port is not None:
            try:
                self._metrics = HttpServer(replace(http, http_port=metrics_port))
            except UserError as error:
                raise UserError(str(error).replace("--http-port", "--grpc-metrics-port")) from None
            self.http_url = self._metrics.url

    async def start(self) -> None:
        """Start the gRPC server, and the HTTP one if it has a port."""

        async def without_inference(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["method"] == "POST" and not scope["path"].startswith(("/admin/", "/busy_threshold")):
                error = RequestError(404, f"This router takes inference over gRPC, at {self._address}.")
                await Exchange(scope, receive, send).fail(error)
            else:
                await self._app(scope, receive, send)

        self._server.add_generic_rpc_handlers([self._kserve.handler()])
        await self._server.start()
        if self._metrics is not None:
            await self._metrics.start(without_inference, self._app.count_refusal)

    async def stop(self, grace_s: float = 0.0) -> None:
        await self._server.stop(grace_s)
        if self._metrics is not None:
            await self._metrics.stop()

    def _bind(self, http: HttpSettings) -> str:
        """Bind the gRPC port, with TLS if there is a certificate, and return the address."""
        host = f"[{http.http_host}]" if ":" in http.http_host else http.http_host
        address = f"{host}:{http.http_port}"
        try:
            if http.tls_cert_path is None or http.tls_key_path is None:
                return f"{host}:{self._server.add_insecure_port(address)}"
            pair = Path(http.tls_key_path).read_bytes(), Path(http.tls_cert_path).read_bytes()
            return f"{host}:{self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))}"
        except (OSError, RuntimeError):
            files = ", and check --tls-cert-path and --tls-key-path" if http.tls_cert_path else ""
            raise UserError(
                f"Cannot serve gRPC on {address}. Choose another --http-port or --http-host{files}."
            ) from None
