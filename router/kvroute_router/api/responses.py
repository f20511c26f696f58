"""JSON replies, and errors in OpenAI's shape."""

import msgspec
from starlette.responses import Response

from kvroute_router.errors import RequestError
from kvroute_router.pipeline.forward.continuation.events import encode_event
from kvroute_router.pipeline.request import paths

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


def error_json(error: RequestError) -> bytes:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return msgspec.json.encode(ErrorReply(ErrorDetail(error.message, kind, error.param, error.code)))


def error_event(error: RequestError, path: str) -> bytes:
    """The last event of a stream that has failed, as that route's clients know it."""
    event = msgspec.json.decode(error_json(error))
    if path.startswith(paths.MESSAGES):
        event["type"] = "error"
        if error.status >= 500:
            event["error"]["type"] = "overloaded_error" if error.status == 503 else "api_error"
    elif path.startswith(paths.RESPONSES):
        # The API has the fields at the top, but its client raises only if it finds them under `error`.
        event |= event["error"] | {"type": "error"}
    return encode_event(event)


def error_response(error: RequestError, request_id: str) -> Response:
    headers = {"x-request-id": request_id}
    if error.retry_after_s is not None:
        headers["retry-after"] = str(error.retry_after_s)
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return Response(error_json(error), error.status, headers, media_type="application/json")


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
