"""The HTTP application: one gate in front of every route, and a short way round FastAPI for the busy ones."""

import re
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.schema import ChatRequest
from kvroute_protocols.errors import UserError
from kvroute_router.access.gate import Access
from kvroute_router.api.docs import describe_api, docs_routes
from kvroute_router.api.exchange import Exchange
from kvroute_router.api.responses import error_response
from kvroute_router.api.routes.admin import (
    PolicyChange,
    ThresholdChange,
    admin_routes,
    set_busy_threshold,
    switch_policy,
)
from kvroute_router.api.routes.inference import infer
from kvroute_router.api.routes.observe import explain_route, observe_routes
from kvroute_router.api.routes.relay import stored_response_routes
from kvroute_router.api.routes.status import status_routes
from kvroute_router.api.siblings import ProcessGroup
from kvroute_router.errors import RequestError, as_request_error
from kvroute_router.fleet.controls import Controls
from kvroute_router.fleet.indexer import Indexer
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.observe.calls import Call
from kvroute_router.observe.monitor import Monitor
from kvroute_router.pipeline.entry import Pipeline
from kvroute_router.pipeline.request.memory import Share
from kvroute_router.settings.router import RouterSettings

# Gets the body within its limits, may raise RequestError, and is cancelled if the client leaves.
Handler = Callable[[Exchange, bytes], Awaitable[None]]


class App(FastAPI):
    """All of a router's routes, behind the check of keys."""

    def __init__(
        self,
        settings: RouterSettings,
        pipeline: Pipeline,
        access: Access,
        monitor: Monitor,
        fleet: FleetStatus,
        controls: Controls,
        indexer: Indexer,
        whole: ProcessGroup,
    ) -> None:
        super().__init__(
            title="kvroute",
            version=version("kvroute"),
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            responses={status: {"description": "An error"} for status in ("4XX", "5XX")},
            exception_handlers=dict.fromkeys(
                (RequestError, HTTPException, RequestValidationError, 500), _on_error
            ),
        )
        self._access, self._memory = access, pipeline.memory
        self._monitor, self._rates = monitor, pipeline.metering.rates
        self._fleet, self._has_keys = fleet, settings.http.api_keys is not None
        self._body_limit_bytes = settings.http.http_body_limit_mb << 20
        self._handlers: dict[str, Handler] = {}
        self._body_types: dict[str, Any] = {}

        # A new route is an admin route unless access/gate.py says otherwise.
        for path, api in APIS.items():
            self._add_json_post(path, partial(infer, pipeline, api), "infer", type(api).__doc__, api.schema)
        for path, handler, body_type in (
            ("/busy_threshold", partial(set_busy_threshold, fleet, whole), ThresholdChange),
            ("/admin/route", partial(explain_route, pipeline, monitor), ChatRequest),
            ("/admin/policy", partial(switch_policy, fleet, controls), PolicyChange),
        ):
            self._add_json_post(path, handler, handler.func.__name__, handler.func.__doc__, body_type)
        self.include_router(docs_routes())
        self.include_router(status_routes(fleet, pipeline.names, whole))
        self.include_router(admin_routes(fleet, controls, indexer))
        self.include_router(stored_response_routes(pipeline))
        self.include_router(observe_routes(settings.observe, whole, monitor))

        self._prefix = prefix = settings.http.root_path.rstrip("/")
        if prefix and any(f"{path}/".startswith(f"{prefix}/") for path in self.openapi()["paths"]):
            raise UserError(f"--root-path {prefix} is the start of the router's own routes. Choose another.")
        self._entry: ASGIApp = self._serve
        if origins := list(map(_as_browsers_send, settings.http.cors_origin)):
            self._entry = CORSMiddleware(
                self._serve, origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=["*"]
            )

    def _add_json_post(
        self, path: str, handler: Handler, name: str, description: str | None, body_type: Any
    ) -> None:
        """Add a route that FastAPI lists and documents, but whose POSTs go straight to `handler`."""
        self._handlers[path], self._body_types[path] = handler, body_type
        self.post(path, name=name, description=description)(lambda: None)

    def openapi(self) -> dict[str, Any]:
        return describe_api(super().openapi(), self._body_types, self._fleet, self._has_keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
        else:
            await self._entry(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Check a request's key, and give it to its inference handler or else to FastAPI."""
        # Some proxies strip the prefix, and probes never send it.
        if self._prefix and scope["path"].startswith(f"{self._prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._prefix)
        if self._has_keys:
            send = partial(self._send_with_rate, send, scope)
        exchange, path, caller = Exchange(scope, receive, send), scope["path"], None
        handler = self._handlers.get(path) if scope["method"] == "POST" else None
        try:
            key = self._access.check(scope, exchange.headers)
            caller = self._access.caller(key, exchange.request_id, scope["headers"], scope["query_string"])
            exchange.caller = caller
            if key is not None and key.tokens_per_minute is not None:
                scope["kvroute.rate"] = key.tenant, key.tokens_per_minute
            if handler:
                with self._access.open_request(key), Share(self._memory.held) as share:
                    caller.memory = share
                    if (body := await exchange.read_body(self._body_limit_bytes, share)) is not None:
                        await exchange.while_connected(handler(exchange, body))
                return
        except Exception as error:
            await exchange.fail(as_request_error(error, exchange.request_id))
            # Its frames hold the body, and may be part of a cycle that only a rare collection would free.
            traceback.clear_frames(error.__traceback__)
            return
        finally:
            if handler and path in APIS:
                call = Call(
                    request_id=exchange.request_id,
                    path=path,
                    status=exchange.status,
                    code=exchange.error_code,
                    streamed=exchange.is_event_stream,
                    caller=caller,
                    opening=exchange.first_piece,
                )
                self._monitor.on_answered(call)
        # FastAPI takes the prefix off again, and puts it in the links of /docs.
        scope = {
            **scope,
            "root_path": self._prefix,
            "path": self._prefix + path,
            "kvroute.exchange": exchange,
        }
        await super().__call__(scope, receive, send)

    def _send_with_rate(self, send: Send, scope: Scope, message: Message) -> Awaitable[None]:
        """Add the tenant's rate to a reply's headers, in place of any that an engine has sent."""
        if message["type"] == "http.response.start" and "kvroute.rate" in scope:
            others = [each for each in message["headers"] if not each[0].startswith(b"x-ratelimit-")]
            message["headers"] = others + self._rates.headers(*scope["kvroute.rate"])
        return send(message)

    def count_refusal(self, refusal: RequestError) -> None:
        """Count a refusal that the server has made before there was a request."""
        self._monitor.on_answered(Call(request_id="", path="", status=refusal.status, code=refusal.code))


def _as_browsers_send(origin: str) -> str:
    return re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", origin.lower().rstrip("/"))


async def _on_error(request: Request, error: Any) -> Response:
    """Return any error from FastAPI's routes in our own format."""
    exchange: Exchange = request.scope["kvroute.exchange"]
    request_id, path, allowed = exchange.request_id, exchange.scope["path"], {}
    if isinstance(error, HTTPException):
        docs = request.scope["root_path"] + "/docs"
        message = f"{request.method} {path[:200]!r}: {error.detail}. {docs} lists the routes."
        error, allowed = RequestError(error.status_code, message), dict(error.headers or {})
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"][1:]))[:200] or None
        error = RequestError(400, f"Invalid `{param or 'body'}`: {first['msg']}.", param=param)
    response = error_response(as_request_error(error, request_id), request_id)
    response.headers.update(allowed)
    return response
