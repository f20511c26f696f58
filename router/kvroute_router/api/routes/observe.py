"""Routes for watching a router, asking it why, and steering it. Who may call them is decided in access.py."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import msgspec
from fastapi import APIRouter, Query, Response
from msgspec.structs import replace
from starlette.datastructures import QueryParams

from kvroute_router.api.dashboard import load_page
from kvroute_router.api.exchange import Exchange
from kvroute_router.api.responses import json_response
from kvroute_router.api.routes.inference import Inference
from kvroute_router.errors import RequestError
from kvroute_router.fleet.status import describe_worker
from kvroute_router.observe.overview import take_overview
from kvroute_router.pipeline.forward.request import read_request
from kvroute_router.pipeline.request.openai_schema import ChatRequest, CompletionRequest, decode_request
from kvroute_router.pipeline.tokens.prepare import prepare
from kvroute_router.router import Router
from kvroute_router.settings.placement import PolicyName

if TYPE_CHECKING:
    from kvroute_router.api.app import App

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_NOT_TRAFFIC = ("/admin/", "/busy_threshold")


class PolicyChange(msgspec.Struct, forbid_unknown_fields=True):
    policy: PolicyName


class _Messages(msgspec.Struct):
    messages: msgspec.Raw = msgspec.Raw()


def add_observe_routes(app: "App", router: Router, inference: Inference) -> None:
    app.add_json_post("/admin/route", partial(explain_route, router, inference), ChatRequest)
    app.add_json_post("/admin/policy", partial(switch_policy, router), PolicyChange)
    app.include_router(metrics_routes(router))
    app.include_router(_admin_routes(router))
    app.on_answered = partial(_count, router)


def metrics_routes(router: Router) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics")
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(await router.monitor.render_metrics(), media_type=_PROMETHEUS_TEXT)

    return routes


def _admin_routes(router: Router) -> APIRouter:
    routes = APIRouter(tags=["admin"])

    @routes.get("/dashboard")
    async def dashboard() -> Response:
        """The live page. It holds no data, and asks for the admin key if there is one."""
        page, headers = load_page()
        return Response(page, headers=headers, media_type="text/html")

    @routes.get("/admin/overview")
    async def overview() -> Response:
        """All that the dashboard shows."""
        return json_response(take_overview(router))

    @routes.get("/admin/requests")
    async def list_requests(limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> Response:
        """The requests that ended last on this router, newest first."""
        return json_response({"requests": router.monitor.recent(limit)})

    @routes.get("/admin/requests/{request_id}")
    async def explain_request(request_id: str) -> Response:
        """Why a recent request went where it did, and why each uncached token was not cached."""
        if (found := await router.monitor.find(request_id[:256])) is None:
            message = (
                f"No router has a record of the request {request_id[:256]!r}. Each keeps its last "
                f"{router.settings.observe.explained_requests} (--explained-requests), by x-request-id."
            )
            raise RequestError(404, message, code="request_not_found")
        return Response(found, media_type="application/json")

    def set_cordon(worker_id: int, cordoned: bool) -> Response:
        if (member := router.membership.members.get(worker_id)) is None:
            message = "No worker has that id. /admin/workers lists them."
            raise RequestError(404, message, code="worker_not_found")
        router.monitor.peers.cordon(worker_id, cordoned)
        return json_response(describe_worker(member, router.placer, router.catalog))

    @routes.post("/admin/workers/{worker_id}/cordon")
    async def cordon_worker(worker_id: int) -> Response:
        """Every router stops choosing this worker. Its running requests finish, and its cache stays."""
        return set_cordon(worker_id, True)

    @routes.post("/admin/workers/{worker_id}/release")
    async def release_worker(worker_id: int) -> Response:
        """Undo a cordon."""
        return set_cordon(worker_id, False)

    return routes


async def switch_policy(router: Router, exchange: Exchange, body: bytes) -> None:
    """Switch the policy of every running router. One that starts later uses its own --policy."""
    change = decode_request(body, PolicyChange)
    if router.settings.placement.router_mode == "direct":
        message = "This router is in direct mode, where no policy applies. Restart it with --router-mode kv."
        raise RequestError(400, message, param="policy")
    router.monitor.peers.switch_policy(change.policy)
    await exchange.reply_json(change)


async def explain_route(router: Router, inference: Inference, exchange: Exchange, body: bytes) -> None:
    """Where a chat or completion would go now, and why. Nothing is sent or booked. Takes ?tenant=NAME."""
    caller = inference.caller(exchange)
    caller = replace(caller, tenant=QueryParams(exchange.scope["query_string"]).get("tenant", caller.tenant))
    model = inference.model_named_in(body)
    is_chat = bool(decode_request(body, _Messages).messages)
    if model.outside:
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        token_request = (await read_request(router, model, path, body, caller)).request
    else:
        request = decode_request(body, ChatRequest) if is_chat else decode_request(body, CompletionRequest)
        token_request = (await prepare(router, model, request, caller)).choices[0].request
    await exchange.reply_json(await router.monitor.dry_run(model, token_request))


def _count(router: Router, exchange: Exchange) -> None:
    # Only paths in the route table get here, so the label is bounded.
    path: str = exchange.scope["path"]
    if not path.startswith(_NOT_TRAFFIC):
        endpoint = path.removeprefix("/v1").strip("/").replace("/", "_")
        router.monitor.metrics.count_request(
            exchange.model, endpoint, exchange.is_event_stream, exchange.status
        )
