"""Routes for watching a router and asking it why. Who may call them is decided in access/gate.py."""

import re
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import QueryParams

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.body import decode_request
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_router.api.dashboard import load_page
from kvroute_router.api.exchange import Exchange
from kvroute_router.api.responses import json_response
from kvroute_router.api.siblings import ProcessGroup
from kvroute_router.errors import RequestError
from kvroute_router.observe.monitor import Monitor
from kvroute_router.observe.request_lists import Listing, RequestQuery
from kvroute_router.observe.worker_page import PAGE_SIZE, Order, WorkerQuery
from kvroute_router.pipeline.entry import Pipeline
from kvroute_router.settings.observe import ObserveSettings

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_WORKER_IDS = rf"^([0-9]{{1,16}}(,[0-9]{{1,16}}){{0,{PAGE_SIZE - 1}}})?$"
_REPLY_ID = re.compile(r"(?:chatcmpl-|cmpl-|msg_|resp_)(.+)")


class _Messages(msgspec.Struct):
    """Shows whether a body is a chat, without decoding its messages."""

    messages: msgspec.Raw = msgspec.Raw()


def observe_routes(settings: ObserveSettings, processes: ProcessGroup, monitor: Monitor) -> APIRouter:
    """Return the routes for metrics, the dashboard and the records of requests."""
    routes = APIRouter()

    @routes.get("/metrics")
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(await processes.metrics(), media_type=_PROMETHEUS_TEXT)

    @routes.get("/dashboard")
    async def dashboard() -> Response:
        """The live page. It holds no data, and asks for the admin key if there is one."""
        page, headers = load_page()
        return Response(page, headers=headers, media_type="text/html")

    @routes.get("/dashboard/", include_in_schema=False)
    async def dashboard_without_slash() -> Response:
        return RedirectResponse("../dashboard")

    @routes.get("/admin/overview")
    async def overview(
        model: Annotated[str, Query(max_length=1024)] = "",
        search: Annotated[str, Query(max_length=256)] = "",
        sort: Order = "state",
        descending: bool = False,
        offset: Annotated[int, Query(ge=0)] = 0,
        keep: Annotated[str, Query(pattern=_WORKER_IDS)] = "",
    ) -> Response:
        """All that the dashboard shows. The parameters choose which 64 workers are described, and `keep`
        adds those with the given ids, as in 7,12.
        """
        ids = tuple(int(each) for each in keep.split(",") if each)
        query = WorkerQuery(
            model=model, search=search, sort=sort, descending=descending, offset=offset, keep=ids
        )
        return json_response(await processes.overview(query))

    @routes.get("/admin/waste")
    async def wasted_prefill() -> Response:
        """Prompts that repeat earlier content after a point where they differ, and what to change."""
        return json_response((await processes.overview(WorkerQuery())).waste)

    @routes.get("/admin/requests")
    async def list_requests(
        show: Listing = "recent",
        tenant: Annotated[str, Query(max_length=1024)] = "",
        model: Annotated[str, Query(max_length=1024)] = "",
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    ) -> Response:
        """Of the ended requests that this router keeps: the latest, those `slowest` to their first token,
        the `longest`, those that `failed` or were given up, or those with the most `uncached` tokens.
        """
        query = RequestQuery(show=show, tenant=tenant, model=model, limit=limit)
        return json_response({"requests": await processes.requests(query)})

    @routes.get("/admin/requests/{request_id}")
    async def explain_request(request_id: str) -> Response:
        """Why a recent request went where it did, and why each uncached token was not cached. Give its
        x-request-id, or its reply's own id.
        """
        found = await monitor.find(request_id[:256])
        # A reply's id is noted when it ends. Until then, ours and vLLM's give the request's away.
        if found is None and (named := _REPLY_ID.fullmatch(request_id[:256])):
            found = await monitor.find(named[1])
        if found is None:
            message = (
                f"No router has a record of the request {request_id[:256]!r}. Each keeps its last "
                f"{settings.explained_requests} (--explained-requests), by x-request-id or reply id."
            )
            raise RequestError(404, message, code="request_not_found")
        return Response(found, media_type="application/json")

    return routes


async def explain_route(pipeline: Pipeline, monitor: Monitor, exchange: Exchange, body: bytes) -> None:
    """Where a request would go now, and why. Nothing is booked. Takes ?tenant=NAME and ?path=/v1/messages."""
    caller = exchange.caller
    query = QueryParams(caller.query)
    caller.tenant = query.get("tenant", caller.tenant)
    path = query.get("path") or (CHAT.path if decode_request(body, _Messages).messages else COMPLETIONS.path)
    if path not in (known := [path for path, api in APIS.items() if api.writer]):
        raise RequestError(400, f"`path` must be one of {', '.join(known)}.", param="path")
    await exchange.reply_json(monitor.explain_dry_run(*await pipeline.dry_run(APIS[path], body, caller)))
