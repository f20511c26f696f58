"""A reply that is already in its API's format, and how the inputs that are not HTTP read one."""

from collections.abc import AsyncIterator
from typing import Any, Protocol

import msgspec

from kvroute_router.errors import RequestError
from kvroute_router.pipeline.forward.continuation.events import MISSHAPEN
from kvroute_router.pipeline.request.caller import HeaderList
from kvroute_router.pipeline.request.delta import Delta

MAX_UNREAD_BYTES = 16 * 2**20
EVENT_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Or nginx collects the stream before passing it on.
    (b"x-accel-buffering", b"no"),
)


def json_headers(body: bytes) -> HeaderList:
    return [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]


class Outlet(Protocol):
    """A client's socket, to which a token can go without waking the request's task."""

    def can_write_now(self) -> bool: ...

    def write_now(self, data: bytes) -> None: ...


class Relay(Protocol):
    # These two are known once the first `read` has returned.
    status: int
    headers: HeaderList
    ended: bool

    async def read(self, outlet: Outlet | None = None) -> bytes:
        """Whole events, or the whole body. With the last piece, which may be empty, `ended` is set.

        Meanwhile, earlier events may go straight to `outlet`.
        """


class _Content(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    index: int = 0
    text: str | None = None
    delta: _Content | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    error: Any = None


async def deltas_in(relay: Relay) -> AsyncIterator[Delta]:
    """Of a streamed chat or completion. Any failure is a RequestError."""
    unread = b""
    while not relay.ended:
        unread += await relay.read()
        if len(unread) > MAX_UNREAD_BYTES:
            raise RequestError(502, f"The engine sent an event of over {MAX_UNREAD_BYTES >> 20} MiB.")
        if relay.status != 200:
            continue
        *lines, unread = unread.split(b"\n")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                return
            try:
                chunk = msgspec.json.decode(data, type=_Chunk)
            except MISSHAPEN:
                raise RequestError(502, "The engine sent an event that cannot be read.") from None
            if chunk.error:
                raise _error(502, data)
            for choice in chunk.choices or ():
                text = choice.text or (choice.delta and choice.delta.content) or ""
                yield Delta(choice.index, text, finish=choice.finish_reason)
    raise (
        _error(relay.status, unread) if relay.status != 200 else RequestError(502, "The reply was cut short.")
    )


def _error(status: int, body: bytes) -> RequestError:
    try:
        detail = msgspec.json.decode(body)
        detail = detail.get("error", detail)
        return RequestError(status, str(detail["message"]), code=detail.get("code"))
    except MISSHAPEN:
        # An outside engine's errors may have any shape.
        return RequestError(status, body[:500].decode(errors="replace"))
