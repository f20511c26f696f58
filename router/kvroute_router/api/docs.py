"""`/docs` and `/openapi.json`: the routes in a user's words, with examples that can be sent as they are."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.messages import COUNT_TOKENS
from kvroute_protocols.apis.tokenize import DETOKENIZE, TOKENIZE
from kvroute_router.api.responses import ErrorReply
from kvroute_router.fleet.status import FleetStatus

_INTRODUCTION = (
    "Open a route and choose **Execute** to send its example to this router. If the router has API keys, "
    "give one under **Authorize** first, and add a `model` to the example if more than one is served."
)
_WITHOUT_WORKERS = (TOKENIZE, DETOKENIZE, COUNT_TOKENS)
# By section, each route's title. A route without a method is a POST.
TITLES = {
    "Generate text": {
        **{path: api.title for path, api in APIS.items() if api.writer},
        "GET /v1/responses/{response_id}": "Fetch a stored response",
    },
    "Models and tokens": {
        "GET /v1/models": "List the models",
        "GET /v1/models/{model}": "Describe a model",
        **{path: api.title for path, api in APIS.items() if api in _WITHOUT_WORKERS},
    },
    "Only in front of vLLM or SGLang": {
        "/v1/responses/{response_id}/cancel": "Cancel a background response",
        **{path: api.title for path, api in APIS.items() if not api.writer and api not in _WITHOUT_WORKERS},
    },
    "Watch the fleet": {
        "GET /health": "Can this router serve a request?",
        "GET /live": "Is this router running?",
        "GET /dashboard": "Open the dashboard",
        "GET /metrics": "Scrape the metrics",
        "GET /admin/overview": "Is anything wrong?",
        "GET /admin/workers": "List the workers",
        "GET /admin/requests": "List recent requests",
        "GET /admin/requests/{request_id}": "Why was a request slow, uncached or failed?",
        "/admin/route": "Where would a request go?",
        "/admin/audit": "Check the index against every worker",
    },
    "Steer the fleet": {
        "/admin/workers/{worker_id}/cordon": "Stop sending requests to a worker",
        "/admin/workers/{worker_id}/release": "Send requests to a worker again",
        "/admin/policy": "Switch the routing policy",
        "GET /busy_threshold": "List the busy thresholds",
        "/busy_threshold": "Read or change a model's busy thresholds",
    },
}

_ADMIN_EXAMPLES: dict[str, Json] = {"/admin/route": CHAT.example, "/busy_threshold": {"model": "MODEL"}}
_FORM = {
    "type": "object",
    "properties": {"file": {"type": "string", "format": "binary"}, "model": {"type": "string"}},
    "required": ["file"],
}
# Swagger UI sets styles and draws icons inline. Nothing may come from another host.
_POLICY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"


def docs_routes() -> APIRouter:
    """Return the routes of Swagger UI, which comes from an installed package instead of the network."""
    routes, assets = APIRouter(include_in_schema=False), files("fastapi_offline") / "static"

    @routes.get("/docs")
    async def page(request: Request) -> Response:
        root = request.scope["root_path"]
        response = get_swagger_ui_html(
            openapi_url=f"{root}/openapi.json",
            title="kvroute's HTTP API",
            swagger_js_url=f"{root}/docs/swagger.js",
            swagger_css_url=f"{root}/docs/swagger.css",
            swagger_favicon_url="data:,",
            swagger_ui_parameters={"tryItOutEnabled": True, "defaultModelsExpandDepth": 0},
        )
        response.headers["content-security-policy"] = _POLICY
        return response

    @routes.get("/docs/swagger.js")
    async def script() -> Response:
        return FileResponse(str(assets / "swagger-ui-bundle.js"), media_type="text/javascript")

    @routes.get("/docs/swagger.css")
    async def style() -> Response:
        return FileResponse(str(assets / "swagger-ui.css"), media_type="text/css")

    return routes


def describe_api(page: Json, body_types: Mapping[str, Any], fleet: FleetStatus, has_keys: bool) -> Json:
    """Complete FastAPI's page. Anyone may read it, so behind keys it names no model."""
    (error, *bodies), schemas = msgspec.json.schema_components(
        [ErrorReply, *body_types.values()], ref_template="#/components/schemas/{name}"
    )
    page["info"]["description"] = _INTRODUCTION
    page.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    page["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    page["security"] = [{"key": []}, {}]
    served = fleet.catalog.served()
    named = {"model": served[0].name} if served and not has_keys else {}
    examples = {path: api.example for path, api in APIS.items()} | _ADMIN_EXAMPLES
    examples = {path: example | named for path, example in examples.items()}
    # So that trying it changes nothing.
    examples["/admin/policy"] = {"policy": fleet.placer.policy_name}
    for path, schema in zip(body_types, bodies, strict=True):
        operation, content = (
            page["paths"][path]["post"],
            {"schema": schema, "example": examples.get(path, {})},
        )
        operation["requestBody"] = {"required": True, "content": {"application/json": content}}
        if path in APIS and APIS[path].takes_form:
            operation["requestBody"]["content"] = {"multipart/form-data": {"schema": _FORM}}
        if path.startswith("/v1/"):
            operation["responses"]["200"]["content"]["text/event-stream"] = {}
            for status in ("4XX", "5XX"):
                operation["responses"][status]["content"] = {"application/json": {"schema": error}}
    page["tags"] = [{"name": section} for section in TITLES]
    for section, titles in TITLES.items():
        for route, title in titles.items():
            method, _, path = route.rpartition(" ")
            page["paths"][path][method.lower() or "post"].update(summary=title, tags=[section])
    return page
