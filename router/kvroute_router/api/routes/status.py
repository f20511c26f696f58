"""Routes that say what is served, and whether it can be."""

import time
from itertools import starmap

from fastapi import APIRouter, HTTPException, Request, Response

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_router.aliases.names import ModelNames
from kvroute_router.api.responses import json_response
from kvroute_router.api.siblings import ProcessGroup
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.status import FleetStatus


def status_routes(fleet: FleetStatus, names: ModelNames, processes: ProcessGroup) -> APIRouter:
    """Return the routes that list the models, and those for probes."""
    routes = APIRouter()
    started_at = int(time.time())

    def describe(name: str, models: list[ServedModel]) -> Json:
        """Describe a served model, or an alias with its targets, whose shortest context is the safe one."""
        cards = (member.card for member in models[0].members.values())
        return {
            # Tools read fields such as `root`, which tells them where to find the tokenizer.
            **next(filter(None, (card.model_entries.get(models[0].name) for card in cards)), {}),
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "kvroute",
            "max_model_len": min(filter(None, (each.known_context_length for each in models)), default=None),
        }

    @routes.get("/v1/models")
    async def list_models(request: Request) -> Response:
        """The served models and the aliases that the caller's key may use."""
        listed = names.listed(request.scope["kvroute.exchange"].caller.models)
        return json_response({"object": "list", "data": list(starmap(describe, listed.items()))})

    @routes.get("/v1/models/{model:path}")
    async def retrieve_model(request: Request, model: str) -> Response:
        allowed = request.scope["kvroute.exchange"].caller.models
        return json_response(describe(model, names.listed(allowed).get(model) or [names.get(model, allowed)]))

    @routes.get(RESPONSES.path, include_in_schema=False)
    async def refuse_websocket(request: Request) -> Response:
        """Codex tries a WebSocket first. On a 426 it turns to HTTP at once, where others make it retry."""
        # The server declines every upgrade, and takes out the header that names the protocol.
        if (
            "upgrade" not in request.headers
            and "upgrade" not in request.headers.get("connection", "").lower()
        ):
            raise HTTPException(405, headers={"allow": "POST"})
        raise RequestError(
            426, "There is no WebSocket here. POST to this path.", code="websocket_unsupported"
        )

    @routes.get("/live")
    async def live() -> Response:
        """200 for as long as the process answers, so that nothing kills a router that is draining."""
        return json_response({"status": "live", "message": "The router is running."})

    @routes.get("/health")
    async def health() -> Response:
        """200 only when a request could be served."""
        cards = {member.id: member.card for member in fleet.membership.members.values()}
        instances = [
            {"instance_id": id_, "namespace": c.namespace, "component": c.component, "endpoint": c.endpoint}
            for id_, c in cards.items()
        ]
        endpoints = sorted({f"dyn://{c.namespace}.{c.component}.{c.endpoint}" for c in cards.values()})
        status = (
            "healthy" if await processes.is_ready() else "shutting_down" if fleet.draining else "not_ready"
        )
        body = {"status": status, "endpoints": endpoints, "instances": instances}
        if fleet.bus.refusal:
            body["nats"] = fleet.bus.refusal
        return json_response(body, 200 if status == "healthy" else 503)

    return routes
