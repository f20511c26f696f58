"""Passing a request on to vLLM or SGLang, and its reply back."""

import re
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from kvroute_router.api.exchange import Exchange
from kvroute_router.api.responses import as_request_error
from kvroute_router.api.routes.inference import trace_headers
from kvroute_router.errors import RequestError, unavailable
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.forward.carrier import Forward, Headers, for_rank
from kvroute_router.pipeline.forward.client import Call, EngineLostError
from kvroute_router.pipeline.forward.request import RESPONSES_PATH, read_request
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.router import Router

# They describe one connection, and each side's server or client writes its own.
_HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade x-request-id".split()
)
_NOT_TO_ENGINE = _HOP_HEADERS | set(
    b"host content-length content-type expect accept-encoding x-data-parallel-rank".split()
)
_NOT_TO_CLIENT = _HOP_HEADERS | {b"date", b"server"}
_KEY_HEADERS = frozenset({b"authorization", b"x-api-key"})
# It becomes part of the engine's URL, where dots could lead to another route.
_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,256}")


async def forward(
    router: Router, exchange: Exchange, caller: Caller, model: ServedModel, body: bytes
) -> None:
    path = exchange.scope["path"]
    forwarded = await read_request(router, model, path, body, caller)
    run = Forward(router, model, path, forwarded)
    try:
        piece = await run.start(_target(exchange, path), _engine_headers(router, exchange))
        await _relay(exchange, run.call, trace_headers(run.trace), piece, run.read)
    except BaseException as error:
        run.close(error)
        raise


def stored_response_routes(router: Router) -> APIRouter:
    routes = APIRouter()

    @routes.get(RESPONSES_PATH + "/{response_id}")
    async def get_response(response_id: str) -> Response:
        """A stored response, from the vLLM or SGLang server that has it."""
        return _StoredResponse(router, response_id, "")

    @routes.post(RESPONSES_PATH + "/{response_id}/cancel")
    async def cancel_response(response_id: str) -> Response:
        """Stop a response that vLLM or SGLang is making in the background."""
        return _StoredResponse(router, response_id, "/cancel")

    return routes


class _StoredResponse(Response):
    def __init__(self, router: Router, response_id: str, action: str) -> None:
        super().__init__()
        self._router = router
        self._id = response_id
        self._path = f"{RESPONSES_PATH}/{response_id}{action}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["kvroute.exchange"]
        try:
            await exchange.while_connected(self._answer(exchange))
        except Exception as error:
            await exchange.fail(as_request_error(error, exchange.request_id))

    async def _answer(self, exchange: Exchange) -> None:
        members, was_lost = self._candidates(exchange), False
        for member in members:
            call = Call(self._router.engines.client, member.card.engine_url)
            headers = for_rank(_engine_headers(self._router, exchange), member)
            try:
                try:
                    await call.send(exchange.scope["method"], _target(exchange, self._path), headers, b"")
                    piece = await call.read()
                except EngineLostError:
                    was_lost = True
                    continue
                if call.status != 404 or (member is members[-1] and not was_lost):
                    await _relay(exchange, call, [(b"x-kvroute-worker", b"%d" % member.id)], piece, call.read)
                    return
            except EngineLostError as error:
                raise RequestError(
                    502, f"The engine failed in mid-reply. {error}", code="worker_gone"
                ) from None
            finally:
                call.close()
        if was_lost:
            raise unavailable("An engine that may have this response is down.", "worker_gone")
        raise RequestError(404, f"There is no response {self._id[:200]!r}.", code="not_found")

    def _candidates(self, exchange: Exchange) -> list[Member]:
        if not _PLAIN_ID.fullmatch(self._id):
            return []
        if holder := self._router.engines.holder_of(self._id, exchange.key.tenant if exchange.key else ""):
            return [holder]
        members = self._router.membership.members.values()
        return list({member.card.engine_url: member for member in members if member.card.engine_url}.values())


async def _relay(
    exchange: Exchange,
    call: Call,
    own_headers: list[tuple[bytes, bytes]],
    piece: bytes,
    read: Callable[[], Awaitable[bytes]],
) -> None:
    # A stream may yet get an error event of ours, so it cannot promise a length.
    dropped = _NOT_TO_CLIENT | {b"content-length"} if call.is_event_stream else _NOT_TO_CLIENT
    headers = [(name.lower(), value) for name, value in call.headers if name.lower() not in dropped]
    await exchange.start(call.status, headers + own_headers)
    while not call.ended:
        if exchange.can_write_now():
            exchange.write_now(piece)
        else:
            await exchange.write(piece)
        piece = await read()
    await exchange.end(piece)


def _target(exchange: Exchange, path: str) -> str:
    query = exchange.scope["query_string"].decode("ascii", "ignore")
    return f"{path}?{query}" if query else path


def _engine_headers(router: Router, exchange: Exchange) -> Headers:
    """A client's key is passed on only if it is neither one of ours nor replaced by the engines' own."""
    key = router.settings.engines.engine_api_key
    dropped = _NOT_TO_ENGINE | _KEY_HEADERS if key or exchange.key else _NOT_TO_ENGINE
    headers = [
        (name.decode("latin-1"), value.decode(errors="replace"))
        for name, value in exchange.scope["headers"]
        if name not in dropped
    ]
    headers += [("content-type", "application/json"), ("x-request-id", exchange.request_id)]
    return [*headers, ("authorization", f"Bearer {key}")] if key else headers
