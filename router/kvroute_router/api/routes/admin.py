"""Routes for operators. Who may call them is decided in access.py."""

import msgspec
from fastapi import APIRouter, Response

from kvroute_router.api.exchange import Exchange
from kvroute_router.api.openai_format import Json
from kvroute_router.api.responses import json_response
from kvroute_router.router import Router
from kvroute_router.settings.placement import BusyThresholds


class ThresholdChange(BusyThresholds, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str


def admin_routes(router: Router) -> APIRouter:
    routes = APIRouter(tags=["admin"])

    @routes.get("/admin/workers")
    async def list_workers() -> Response:
        return json_response({"workers": router.workers()})

    @routes.post("/admin/audit")
    async def audit_index() -> Response:
        """Compare the index with every worker's pool, block by block."""
        return json_response(await router.indexer.audit())

    @routes.get("/busy_threshold")
    async def list_busy_thresholds() -> Response:
        limited = [model for model in router.catalog.served() if model.queue.thresholds != BusyThresholds()]
        return json_response(
            {"thresholds": [_describe(model.name, model.queue.thresholds) for model in limited]}
        )

    return routes


async def set_busy_threshold(router: Router, exchange: Exchange, body: bytes) -> None:
    """Change a model's busy thresholds on this router. Those left out or null stay as they are."""
    # Errors here have Dynamo's shape and statuses, since the route is Dynamo's.
    try:
        change = msgspec.json.decode(body, type=ThresholdChange)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        is_out_of_range = " >= " in str(error) or " <= " in str(error)
        await exchange.reply_json({"error": str(error)[:300]}, status=400 if is_out_of_range else 422)
        return
    given = {name: getattr(change, name) for name in BusyThresholds.__struct_fields__}
    given = {name: value for name, value in given.items() if value is not None}
    groups = [model for model in router.catalog.all_groups() if model.name == change.model]
    if given and not groups:
        await exchange.reply_json({"error": f"The model {change.model[:200]!r} does not exist."}, status=404)
        return
    for model in groups:
        model.queue.thresholds = msgspec.structs.replace(model.queue.thresholds, **given)
    await exchange.reply_json(
        _describe(change.model, groups[0].queue.thresholds if groups else BusyThresholds())
    )


def _describe(model: str, thresholds: BusyThresholds) -> Json:
    return {"model": model, **msgspec.structs.asdict(thresholds)}
