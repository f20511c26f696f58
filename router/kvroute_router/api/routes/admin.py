"""Routes for steering a fleet. Who may call them is decided in access/gate.py."""

import msgspec
from fastapi import APIRouter, Response

from kvroute_protocols.apis.body import Json, decode_request
from kvroute_router.api.exchange import Exchange
from kvroute_router.api.responses import json_response
from kvroute_router.api.siblings import ProcessGroup
from kvroute_router.errors import RequestError
from kvroute_router.fleet.controls import Controls
from kvroute_router.fleet.indexer import Indexer
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.settings.placement import BusyThresholds, PolicyName


class ThresholdChange(BusyThresholds, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A request to read or change one model's busy thresholds."""

    model: str


class PolicyChange(msgspec.Struct, forbid_unknown_fields=True):
    """A request to switch the routing policy."""

    policy: PolicyName


def admin_routes(fleet: FleetStatus, controls: Controls, indexer: Indexer) -> APIRouter:
    """Return the routes that list, audit and cordon workers."""
    routes = APIRouter()

    @routes.get("/admin/workers")
    async def list_workers() -> Response:
        """`down` has the engines that are known but left out."""
        down, failing = fleet.missing.down(), fleet.missing.failing_sources()
        return json_response({"workers": fleet.workers(), "down": down, "failing_sources": failing})

    @routes.post("/admin/audit")
    async def audit_index() -> Response:
        """Compare the index with every worker's pool, block by block."""
        return json_response(await indexer.audit())

    @routes.get("/busy_threshold")
    async def list_busy_thresholds() -> Response:
        limited = [model for model in fleet.catalog.served() if model.thresholds != BusyThresholds()]
        return json_response({"thresholds": [_describe(model.name, model.thresholds) for model in limited]})

    def set_cordon(worker_id: int, cordoned: bool) -> Response:
        if (member := fleet.membership.members.get(worker_id)) is None:
            message = "No worker has that id. /admin/workers lists them."
            raise RequestError(404, message, code="worker_not_found")
        controls.cordon(worker_id, cordoned)
        return json_response(fleet.describe(member))

    @routes.post("/admin/workers/{worker_id}/cordon")
    async def cordon_worker(worker_id: int) -> Response:
        """Every router stops choosing this worker. Its running requests finish, and its cache stays."""
        return set_cordon(worker_id, True)

    @routes.post("/admin/workers/{worker_id}/release")
    async def release_worker(worker_id: int) -> Response:
        """Undo a cordon."""
        return set_cordon(worker_id, False)

    return routes


async def switch_policy(fleet: FleetStatus, controls: Controls, exchange: Exchange, body: bytes) -> None:
    """Switch the policy of every running router. One that starts later uses its own --policy."""
    change = decode_request(body, PolicyChange)
    if fleet.placer.settings.router_mode == "direct":
        message = "This router is in direct mode, where no policy applies. Restart it with --router-mode kv."
        raise RequestError(400, message, param="policy")
    controls.switch_policy(change.policy)
    await exchange.reply_json(change)


async def set_busy_threshold(
    fleet: FleetStatus, processes: ProcessGroup, exchange: Exchange, body: bytes
) -> None:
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
    groups = [model for model in fleet.catalog.all_groups() if model.name == change.model]
    if not groups:
        await exchange.reply_json({"error": f"The model {change.model[:200]!r} does not exist."}, status=404)
        return
    thresholds = msgspec.structs.replace(groups[0].thresholds, **given)
    if given:
        await processes.set_thresholds(change.model, thresholds)
    await exchange.reply_json(_describe(change.model, thresholds))


def _describe(model: str, thresholds: BusyThresholds) -> Json:
    return {"model": model, **msgspec.structs.asdict(thresholds)}
