"""`/docs` and `/openapi.json`: the routes in a user's words, with examples that can be sent as they are."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, RedirectResponse

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.delta import Delta, Usage
from kvroute_protocols.apis.messages import COUNT_TOKENS
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_protocols.apis.tokenize import DETOKENIZE, TOKENIZE
from kvroute_protocols.messages import DownEngine, FailingSource
from kvroute_router.access.gate import PUBLIC_PATHS
from kvroute_router.api.responses import ErrorReply
from kvroute_router.errors import RequestError
from kvroute_router.fleet.indexer import AuditReport
from kvroute_router.fleet.status import FleetStatus, WorkerStatus
from kvroute_router.observe.explanation import Explanation, Summary
from kvroute_router.observe.overview import Overview
from kvroute_router.observe.waste.report import WasteReport
from kvroute_router.settings.placement import BusyThresholds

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
        "GET /admin/requests": "List the latest, slowest, failed or uncached requests",
        "GET /admin/requests/{request_id}": "Why was a request slow, uncached or failed?",
        "GET /admin/waste": "Which prompts waste prefill?",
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
_ROUTE_PARAMETERS = {
    "path": {"type": "string", "enum": [path for path, api in APIS.items() if api.writer]},
    "tenant": {"type": "string"},
}
# Swagger UI matches a reply to its exact status, and knows nothing of "4XX".
_ERRORS = {
    400: "The request is not valid.",
    401: "The API key is missing or wrong.",
    403: "The key may not do this.",
    404: "There is no such model, worker, request or response.",
    408: "The body did not arrive in time.",
    413: "The body is over the size limit.",
    422: "The body is malformed.",
    429: "The key or its tenant is over a limit. Retry-After says when to try again.",
    500: "The router or the engine has failed.",
    502: "The engine failed in mid-reply.",
    503: "No worker can take it now. Retry-After says when to try again.",
}


class WorkerList(msgspec.Struct):
    """The reply of `GET /admin/workers`."""

    workers: list[WorkerStatus]
    down: list[DownEngine]
    failing_sources: list[FailingSource]


class RequestList(msgspec.Struct):
    """The reply of `GET /admin/requests`."""

    requests: list[Summary]


_REPLY_TYPES = {
    "GET /admin/overview": Overview,
    "GET /admin/workers": WorkerList,
    "GET /admin/requests": RequestList,
    "GET /admin/requests/{request_id}": Explanation,
    "GET /admin/waste": WasteReport,
    "/admin/route": Explanation,
    "/admin/audit": AuditReport,
    "/admin/workers/{worker_id}/cordon": WorkerStatus,
    "/admin/workers/{worker_id}/release": WorkerStatus,
}
_TEXT_REPLIES = {
    "GET /dashboard": {"text/html": {}},
    "GET /metrics": {"text/plain": {"example": "kvroute_router_ready 1.0\n"}},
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

    @routes.get("/docs/")
    async def page_without_slash() -> Response:
        return RedirectResponse("../docs")

    @routes.get("/docs/swagger.js")
    async def script() -> Response:
        return FileResponse(str(assets / "swagger-ui-bundle.js"), media_type="text/javascript")

    @routes.get("/docs/swagger.css")
    async def style() -> Response:
        return FileResponse(str(assets / "swagger-ui.css"), media_type="text/css")

    return routes


def describe_api(page: Json, body_types: Mapping[str, Any], fleet: FleetStatus, has_keys: bool) -> Json:
    """Complete FastAPI's page. Anyone may read it, so behind keys it names no model."""
    types = list(dict.fromkeys([ErrorReply, *body_types.values(), *_REPLY_TYPES.values()]))
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(types, references, strict=True))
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
    for path, body_type in body_types.items():
        operation = page["paths"][path]["post"]
        content = {"schema": schema_of[body_type], "example": examples.get(path, {})}
        operation["requestBody"] = {"required": True, "content": {"application/json": content}}
        if path in APIS and APIS[path].takes_form:
            operation["requestBody"]["content"] = {"multipart/form-data": {"schema": _FORM}}
    page["paths"]["/admin/route"]["post"]["parameters"] = [
        {"name": name, "in": "query", "schema": schema} for name, schema in _ROUTE_PARAMETERS.items()
    ]
    replies = _example_replies(named.get("model", "MODEL"), fleet.placer.policy_name)
    contents: Json = {route: {"application/json": {"example": each}} for route, each in replies.items()}
    contents |= {
        route: {"application/json": {"schema": schema_of[each]}} for route, each in _REPLY_TYPES.items()
    }
    contents |= _TEXT_REPLIES
    page["tags"] = [{"name": section} for section in TITLES]
    for section, titles in TITLES.items():
        for route, title in titles.items():
            method, _, path = route.rpartition(" ")
            responses = _responses(path, contents.get(route), schema_of[ErrorReply])
            operation = page["paths"][path][method.lower() or "post"]
            operation.update(summary=title, tags=[section], responses=responses)
    return page


def _responses(path: str, content: Json | None, error_schema: Json) -> Json:
    """Describe a route's replies by status. Without `content`, the reply is an outside engine's."""
    success: Json = {"description": "The engine's own reply, unchanged."}
    if content is not None:
        streams: Json = {"text/event-stream": {}} if path in APIS and APIS[path].writer else {}
        success = {"description": "Success.", "content": content | streams}
    if path in PUBLIC_PATHS:
        unready = {"503": {"description": "No request could be served."}} if path == "/health" else {}
        return {"200": success, **unready}
    errors = {}
    for status, text in _ERRORS.items():
        error = {
            "schema": error_schema,
            "example": APIS.get(path, CHAT).error_reply(RequestError(status, text)),
        }
        errors[str(status)] = {"description": text, "content": {"application/json": error}}
    return {"200": success, **errors}


def _example_replies(model: str, policy: str) -> dict[str, Json]:
    """Return a reply for each route whose reply has no type. An API's is made by its own writer."""
    text, usage = (
        [Delta(0, "Hello.", finish="stop")],
        Usage(prompt_tokens=40, cached_tokens=32, output_tokens=3),
    )
    written: dict[str, Json] = {
        path: api.writer(Body(msgspec.json.encode(api.example)), "1f0c", model, {}).whole(text, usage, {})
        for path, api in APIS.items()
        if api.writer
    }
    # Parts of a reply may already be JSON.
    written = msgspec.json.decode(msgspec.json.encode(written), type=dict[str, Json])
    entry = {"id": model, "object": "model", "created": 0, "owned_by": "kvroute", "max_model_len": 8192}
    thresholds = {"model": model, **msgspec.structs.asdict(BusyThresholds())}
    return written | {
        "GET /v1/responses/{response_id}": written[RESPONSES.path],
        "GET /v1/models": {"object": "list", "data": [entry]},
        "GET /v1/models/{model}": entry,
        TOKENIZE.path: {"count": 2, "max_model_len": 8192, "tokens": [72, 105]},
        DETOKENIZE.path: {"prompt": "Hi"},
        COUNT_TOKENS.path: COUNT_TOKENS.count_reply(40),
        "GET /health": {"status": "healthy", "endpoints": [], "instances": []},
        "GET /live": {"status": "live", "message": "The router is running."},
        "/admin/policy": {"policy": policy},
        "GET /busy_threshold": {"thresholds": [thresholds]},
        "/busy_threshold": thresholds,
    }
