"""A reply that is already in its API's format, and how the inputs that are not HTTP read one."""

import abc
from collections.abc import AsyncIterator
from typing import Protocol

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.delta import Delta
from kvroute_protocols.apis.events import StreamError, error_in_reply
from kvroute_protocols.apis.sse import DONE, MISSHAPEN, EventBuffer, data_of, decode_event, split_events
from kvroute_protocols.errors import RequestError
from kvroute_router.pipeline.request.caller import HeaderList

MAX_UNREAD_BYTES = 16 * 2**20
EVENT_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without this, nginx collects the stream before passing it on.
    (b"x-accel-buffering", b"no"),
)


def json_headers(body: bytes) -> HeaderList:
    return [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]


class Outlet(Protocol):
    """A client's socket, to which a token can go without waking the request's task."""

    def can_write_now(self) -> bool: ...

    def write_now(self, data: bytes) -> None: ...


class Relay(abc.ABC):
    """A reply that is read as bytes. Its status and headers are known once the first `read` has returned."""

    status = 0
    headers: HeaderList = []
    # The last piece has been read.
    ended = False
    # The stream's last event has been read, at which clients hang up without waiting for the body's end.
    is_whole = False

    @abc.abstractmethod
    async def read(self, outlet: Outlet | None = None) -> bytes:
        """Return whole events, or the whole body. The last piece may be empty.

        Meanwhile, earlier events may go straight to `outlet`.
        """


async def deltas_in(api: Api, relay: Relay) -> AsyncIterator[Delta]:
    """Yield the deltas of a streamed reply. Any failure is a RequestError."""
    buffer = EventBuffer()
    while not relay.ended:
        piece = await relay.read()
        if relay.status != 200:
            error = error_in_reply(relay.status, piece)
            raise RequestError(error.status, error.message, code=error.code)
        for data in filter(None, map(data_of, split_events(buffer.feed(piece)))):
            if data == DONE:
                return
            try:
                if isinstance(stage := api.stage_of(event := decode_event(data)), StreamError):
                    raise RequestError(502, stage.message, code=stage.code)
                delta = api.delta_in(event)
            except MISSHAPEN:
                raise RequestError(502, "The engine sent an event that cannot be read.") from None
            if delta is not None:
                yield delta
        if len(buffer.held) > MAX_UNREAD_BYTES:
            raise RequestError(502, f"The engine sent an event of over {MAX_UNREAD_BYTES >> 20} MiB.")
    raise RequestError(502, "The reply was cut short.")
