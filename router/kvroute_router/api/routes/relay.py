"""Passing on a reply that is already in its API's format, and the routes for stored responses."""

import msgspec
from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from kvroute_protocols.apis.events import error_in_reply
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_router.api.exchange import Exchange
from kvroute_router.errors import RequestError, as_request_error
from kvroute_router.pipeline.entry import Pipeline
from kvroute_router.pipeline.request.relay import Relay


async def pass_on(exchange: Exchange, relay: Relay) -> None:
    """Write the relay's status, headers and pieces to the client."""
    piece = await relay.read()
    if exchange.is_event_stream and relay.status >= 300:
        # It was kept alive, so it is too late for the engine's status.
        raise error_in_reply(relay.status, piece).for_client()
    await exchange.start(relay.status, relay.headers)
    while not relay.ended:
        exchange.is_whole = relay.is_whole
        if exchange.can_write_now():
            exchange.write_now(piece)
        else:
            await exchange.write(piece)
        piece = await relay.read(exchange)
    await exchange.end(piece)


def stored_response_routes(pipeline: Pipeline) -> APIRouter:
    """Return the routes that name a stored response."""
    routes = APIRouter()

    @routes.get(RESPONSES.path + "/{response_id}")
    async def get_response(response_id: str) -> Response:
        """Return a stored response, from the router's memory or the outside engine that has it."""
        return _StoredResponse(pipeline, response_id)

    @routes.post(RESPONSES.path + "/{response_id}/cancel")
    async def cancel_response(response_id: str) -> Response:
        """Stop a response that an outside engine is making in the background."""
        return _StoredResponse(pipeline, response_id)

    return routes


class _StoredResponse(Response):
    """Answers for a stored response from the router's memory, or else from the engine that has it."""

    def __init__(self, pipeline: Pipeline, response_id: str) -> None:
        super().__init__()
        self._pipeline, self._id = pipeline, response_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["kvroute.exchange"]
        try:
            with exchange.kept_alive(lambda: False):
                await exchange.while_connected(self._answer(exchange, scope["method"]))
        except Exception as error:
            await exchange.fail(as_request_error(error, exchange.request_id))

    async def _answer(self, exchange: Exchange, method: str) -> None:
        """Fetch or cancel a stored response, from our own store or from the engine that has it."""
        caller = exchange.caller
        stored = self._pipeline.own.responses.turns.find(self._id, caller.tenant)
        if stored is None or not stored.reply:
            with self._pipeline.outside.stored_response(
                self._id, method, exchange.scope["path"], caller
            ) as call:
                await pass_on(exchange, call)
        elif method == "GET":
            await exchange.reply_json(msgspec.Raw(stored.reply))
        else:
            raise RequestError(400, "The response has already ended, so it cannot be cancelled.")
