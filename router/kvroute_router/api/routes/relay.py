"""Passing on a reply that is already in its API's format, and the routes for stored responses."""

from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from kvroute_router.api.exchange import Exchange
from kvroute_router.errors import RequestError, as_request_error
from kvroute_router.pipeline.forward.outside_engines import OutsideEngines
from kvroute_router.pipeline.forward.relay import Relay
from kvroute_router.pipeline.request import paths

_MAX_QUOTED_BYTES = 2048


async def pass_on(exchange: Exchange, relay: Relay) -> None:
    piece = await relay.read()
    if exchange.is_event_stream and relay.status >= 300:
        # It was kept alive, so it is too late for the engine's status.
        message = f"The engine answered {relay.status}: {piece[:_MAX_QUOTED_BYTES].decode(errors='replace')}"
        raise RequestError(relay.status, message, code="engine_error")
    await exchange.start(relay.status, relay.headers)
    while not relay.ended:
        if exchange.can_write_now():
            exchange.write_now(piece)
        else:
            await exchange.write(piece)
        piece = await relay.read(exchange)
    await exchange.end(piece)


def stored_response_routes(outside: OutsideEngines) -> APIRouter:
    routes = APIRouter()

    @routes.get(paths.RESPONSES + "/{response_id}")
    async def get_response(response_id: str) -> Response:
        """A stored response, from the vLLM or SGLang server that has it."""
        return _StoredResponse(outside, response_id, cancel=False)

    @routes.post(paths.RESPONSES + "/{response_id}/cancel")
    async def cancel_response(response_id: str) -> Response:
        """Stop a response that vLLM or SGLang is making in the background."""
        return _StoredResponse(outside, response_id, cancel=True)

    return routes


class _StoredResponse(Response):
    def __init__(self, outside: OutsideEngines, response_id: str, *, cancel: bool) -> None:
        super().__init__()
        self._outside, self._id, self._cancel = outside, response_id, cancel

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["kvroute.exchange"]
        try:
            with self._outside.stored_response(self._id, exchange.caller, cancel=self._cancel) as call:
                await exchange.while_connected(pass_on(exchange, call))
        except Exception as error:
            await exchange.fail(as_request_error(error, exchange.request_id))
