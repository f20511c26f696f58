"""`/docs` and `/openapi.json`: the routes in a user's words, with examples that can be sent as they are."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

from kvroute_router.api.openai_format import Json
from kvroute_router.api.responses import ErrorReply
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.pipeline.request import paths

_INTRODUCTION = (
    "Open a route and choose **Execute** to send its example to this router. If the router has API keys, "
    "give one under **Authorize** first, and add a `model` to the example if more than one is served."
)
# By section, each route's title. A route without a method is a POST.
TITLES = {
    "Generate text": {
        paths.CHAT: "Continue a chat",
        paths.COMPLETIONS: "Continue a prompt",
    },
    "Models and tokens": {
        "GET /v1/models": "List the models",
        "GET /v1/models/{model}": "Describe a model",
        paths.TOKENIZE: "Turn text into token ids",
        paths.DETOKENIZE: "Turn token ids into text",
    },
    "Only in front of vLLM or SGLang": {
        paths.MESSAGES: "Continue a chat, in Anthropic's format",
        paths.COUNT_TOKENS: "Count a chat's tokens, in Anthropic's format",
        paths.RESPONSES: "Create a response",
        "GET /v1/responses/{response_id}": "Fetch a stored response",
        "/v1/responses/{response_id}/cancel": "Cancel a background response",
        paths.GENERATE: "Continue a prompt, in SGLang's format",
        "/v1/embeddings": "Embed text",
        "/v2/embed": "Embed text, in Cohere's format",
        "/pooling": "Get a model's pooled output",
        **dict.fromkeys(("/classify", "/v1/classify"), "Classify text"),
        **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), "Rank documents for a query"),
        **dict.fromkeys(("/score", "/v1/score"), "Score pairs of texts"),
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

_TEXT, _MAX_TOKENS = "The capital of France is", 16
_MESSAGES = [{"role": "user", "content": "Say hello in five words."}]
_EXAMPLES: dict[tuple[str, ...], Json] = {
    (paths.CHAT, paths.MESSAGES, "/admin/route"): {"messages": _MESSAGES, "max_tokens": _MAX_TOKENS},
    (paths.COMPLETIONS,): {"prompt": _TEXT, "max_tokens": _MAX_TOKENS},
    (paths.TOKENIZE,): {"prompt": _TEXT},
    (paths.DETOKENIZE,): {"tokens": [72, 105]},
    (paths.COUNT_TOKENS,): {"messages": _MESSAGES},
    (paths.RESPONSES,): {"input": _MESSAGES, "max_output_tokens": _MAX_TOKENS},
    (paths.GENERATE,): {"text": _TEXT, "sampling_params": {"max_new_tokens": _MAX_TOKENS}},
    ("/v1/embeddings", "/pooling", "/classify", "/v1/classify"): {"input": _TEXT},
    ("/v2/embed",): {"texts": [_TEXT]},
    ("/rerank", "/v1/rerank", "/v2/rerank"): {"query": _TEXT, "documents": ["Paris", "Rome"]},
    ("/score", "/v1/score"): {"text_1": _TEXT, "text_2": "Paris"},
    ("/busy_threshold",): {"model": "MODEL"},
}
# Swagger UI sets styles and draws icons inline. Nothing may come from another host.
_POLICY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"


def docs_routes() -> APIRouter:
    """Swagger UI, from an installed package instead of the network."""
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
    """Completes FastAPI's page. Anyone may read it, so behind keys it names no model."""
    (error, *bodies), schemas = msgspec.json.schema_components(
        [ErrorReply, *body_types.values()], ref_template="#/components/schemas/{name}"
    )
    page["info"]["description"] = _INTRODUCTION
    page.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    page["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    page["security"] = [{"key": []}, {}]
    served = fleet.catalog.served()
    named = {"model": served[0].name} if served and not has_keys else {}
    examples = {path: example | named for routes, example in _EXAMPLES.items() for path in routes}
    # So that trying it changes nothing.
    examples["/admin/policy"] = {"policy": fleet.placer.policy_name}
    for path, schema in zip(body_types, bodies, strict=True):
        operation, content = (
            page["paths"][path]["post"],
            {"schema": schema, "example": examples.get(path, {})},
        )
        operation["requestBody"] = {"required": True, "content": {"application/json": content}}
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
