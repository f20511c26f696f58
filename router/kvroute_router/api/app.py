"""The HTTP application: one gate in front of every route, and a short way round FastAPI for the busy ones."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from kvroute_router.access.gate import Access
from kvroute_router.api.exchange import Exchange
from kvroute_router.api.responses import ErrorReply, as_request_error, error_response
from kvroute_router.api.routes.admin import ThresholdChange, admin_routes, set_busy_threshold
from kvroute_router.api.routes.inference import Forwarder, Inference
from kvroute_router.api.routes.observe import add_observe_routes
from kvroute_router.api.routes.relay import forward, stored_response_routes
from kvroute_router.api.routes.status import status_routes
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.forward.request import OUTSIDE_ONLY_PATHS
from kvroute_router.pipeline.request.openai_schema import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from kvroute_router.router import Router
from kvroute_router.settings.http import HttpSettings

# Gets the body within its limits, may raise RequestError, and is cancelled if the client leaves.
Handler = Callable[[Exchange, bytes], Awaitable[None]]

# A new route is an admin route unless access.py says otherwise.
ROUTE_GROUPS: list[Callable[[Router], APIRouter]] = [status_routes, admin_routes, stored_response_routes]

logger = logging.getLogger(__name__)


def create_app(router: Router, settings: HttpSettings, *, answer_chat: Forwarder | None = None) -> "App":
    """Reads the keys and the request template, so it may raise UserError."""
    app = App(settings)
    if settings.api_keys is not None and router.settings.placement.router_queue_threshold is None:
        logger.info(
            "Tenants take turns only in the queue, which is off. --router-queue-threshold turns it on."
        )
    inference = Inference(router, settings, partial(forward, router), answer_chat)
    app.add_json_post("/v1/chat/completions", inference.chat, ChatRequest)
    app.add_json_post("/v1/completions", inference.completions, CompletionRequest)
    app.add_json_post("/tokenize", inference.tokenize, TokenizeRequest)
    app.add_json_post("/detokenize", inference.detokenize, DetokenizeRequest)
    for path in OUTSIDE_ONLY_PATHS:
        app.add_json_post(path, inference.outside_only, dict[str, Any])
    app.add_json_post("/busy_threshold", partial(set_busy_threshold, router), ThresholdChange)
    for group in ROUTE_GROUPS:
        app.include_router(group(router))
    add_observe_routes(app, router, inference)
    return app


class App(FastAPI):
    def __init__(self, settings: HttpSettings) -> None:
        super().__init__(
            title="kvroute",
            version=version("kvroute"),
            redoc_url=None,
            swagger_ui_oauth2_redirect_url=None,
            redirect_slashes=False,
            responses={status: {"description": "An error"} for status in ("4XX", "5XX")},
            exception_handlers=dict.fromkeys(
                (RequestError, HTTPException, RequestValidationError, 500), _on_error
            ),
        )
        self.access = Access(settings.api_keys)
        # Called once for each POST to a route of `add_json_post`, however it ended.
        self.on_answered: Callable[[Exchange], None] | None = None
        self._body_limit_bytes = settings.http_body_limit_mb << 20
        self._handlers: dict[str, Handler] = {}
        self._body_types: dict[str, Any] = {}

    def add_json_post(self, path: str, handler: Handler, body_type: Any) -> None:
        """FastAPI lists and documents the route, but a POST to it never gets that far."""
        self._handlers[path] = handler
        self._body_types[path] = body_type
        function = getattr(handler, "func", handler)
        self.post(path, name=function.__name__, description=function.__doc__)(lambda: None)

    def openapi(self) -> dict[str, Any]:
        page = super().openapi()
        (error, *bodies), schemas = msgspec.json.schema_components(
            [ErrorReply, *self._body_types.values()], ref_template="#/components/schemas/{name}"
        )
        page.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        page["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        page["security"] = [{"key": []}, {}]
        for path, schema in zip(self._body_types, bodies, strict=True):
            operation = page["paths"][path]["post"]
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
            if path.startswith("/v1/"):
                operation["responses"]["200"]["content"]["text/event-stream"] = {}
                for status in ("4XX", "5XX"):
                    operation["responses"][status]["content"] = {"application/json": {"schema": error}}
        return page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
            return
        exchange = Exchange(scope, receive, send)
        handler = self._handlers.get(scope["path"]) if scope["method"] == "POST" else None
        try:
            exchange.key = self.access.check(scope, exchange.headers)
            if handler:
                await self._run(handler, exchange)
                return
        except Exception as error:
            await exchange.fail(as_request_error(error, exchange.request_id))
            return
        finally:
            if handler and self.on_answered:
                self.on_answered(exchange)
        await super().__call__({**scope, "kvroute.exchange": exchange}, receive, send)

    async def _run(self, handler: Handler, exchange: Exchange) -> None:
        if key := exchange.key:
            self.access.enter(key)
        try:
            body = await exchange.read_body(self._body_limit_bytes)
            if body is not None:
                await exchange.while_connected(handler(exchange, body))
        finally:
            if key:
                self.access.leave(key)


async def _on_error(request: Request, error: Any) -> Response:
    request_id, allowed = request.scope["kvroute.exchange"].request_id, {}
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:200]!r}: {error.detail}. /docs lists the routes."
        error, allowed = RequestError(error.status_code, message), dict(error.headers or {})
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"][1:]))[:200] or None
        error = RequestError(400, f"Invalid `{param or 'body'}`: {first['msg']}.", param=param)
    response = error_response(as_request_error(error, request_id), request_id)
    response.headers.update(allowed)
    return response
