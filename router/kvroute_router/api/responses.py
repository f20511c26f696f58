"""JSON replies and errors."""

import msgspec
from starlette.responses import Response

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.chat import CHAT
from kvroute_router.errors import RequestError


class ErrorDetail(msgspec.Struct):
    """An error in OpenAI's shape."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(msgspec.Struct):
    """An error in OpenAI's shape, for /docs."""

    error: ErrorDetail


def error_json(error: RequestError, path: str = "") -> bytes:
    """Return an error as the API at this path words it. All other routes use OpenAI's shape."""
    return msgspec.json.encode(APIS.get(path, CHAT).error_reply(error))


def error_response(error: RequestError, request_id: str, path: str = "") -> Response:
    """Return an error with its status and headers."""
    headers = {"x-request-id": request_id}
    if error.retry_after_s is not None:
        headers["retry-after"] = str(error.retry_after_s)
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return Response(error_json(error, path), error.status, headers, media_type="application/json")


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
