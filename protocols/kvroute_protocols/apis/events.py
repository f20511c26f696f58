"""The terms in which every API describes the events of its streams."""

import enum
import re
from collections import Counter

import msgspec

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.sse import MISSHAPEN, decode_event
from kvroute_protocols.errors import RequestError

# Names one part of a reply: the choice's index, and then whatever tells that part from the others.
Key = tuple[object, ...]
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
# The words in which vLLM, SGLang and llama.cpp refuse a request that is too long. They give it no code.
_TOO_LONG = re.compile(
    r"maximum context length|longer than the m\w+(?:'s)? (?:context|model) length"
    r"|exceeds the (?:maximum allowed length|available context size)"
)


class Stage(enum.Enum):
    """What an event does in its stream."""

    # It opens or closes something. Engines close what is open when they fail too, so it proves nothing.
    FRAMING = enum.auto()
    OUTPUT = enum.auto()
    LAST = enum.auto()
    KEEP_ALIVE = enum.auto()


class StreamError(msgspec.Struct, frozen=True):
    """A failure that an engine reports, with the HTTP status that it stands for."""

    status: int
    message: str
    code: str | None = None

    @property
    def is_too_long(self) -> bool:
        """Whether it refuses a request for being beyond the context."""
        return self.status == 400 and _TOO_LONG.search(self.message) is not None

    def for_client(self) -> RequestError:
        """Return it as our own error, with the code by which clients know to shorten their request."""
        code = CONTEXT_LENGTH_EXCEEDED if self.is_too_long else "engine_error"
        return RequestError(self.status, self.message, code=code)


ABORTED = StreamError(500, "It aborted the request.", "abort")


class Part(msgspec.Struct, frozen=True):
    """Points to `holder[name]`, a text or list in an event that adds to the earlier ones under `key`."""

    key: Key
    holder: Json
    name: str
    # A marker, such as a call's id, adds to nothing. It comes once, and may be another on another engine.
    is_marker: bool = False


class Transcript(msgspec.Struct):
    """All that a client has been sent of a stream, gathered by the keys of its parts."""

    first_event: Json = {}
    texts: dict[Key, str] = {}
    list_lengths: Counter[Key] = msgspec.field(default_factory=Counter)
    # Each marker has the event that it came in.
    markers: dict[Key, Json] = {}
    # The ids that the engine sent with those events, if it was asked for them.
    token_ids: list[int] = []
    next_sequence_number: int = 0


def parts_in(key: Key, holder: Json, *names: str, is_marker: bool = False) -> list[Part]:
    """Return a Part for each of these fields that `holder` has, and that is not empty."""
    return [Part((*key, name), holder, name, is_marker) for name in names if holder.get(name)]


def copy_fields(source: Json, target: Json, *names: str) -> None:
    """Overwrite those of these fields that both objects have."""
    target.update({name: source[name] for name in names if name in source and name in target})


def error_in(error: object) -> StreamError:
    """Read an engine's error object, which may have any shape."""
    fields = error if isinstance(error, dict) else {"message": error}
    code = fields.get("code")
    status = code if isinstance(code, int) and 400 <= code < 600 else 500
    message = str(fields.get("message") or "It reported an error.")[:1000]
    return StreamError(status, message, code if isinstance(code, str) else None)


def error_in_reply(status: int, body: bytes) -> StreamError:
    """Read a reply that should have been a stream. Its error is at the top, under `error`, or a page."""
    try:
        fields = decode_event(body)
    except MISSHAPEN:
        fields = {"message": body.decode(errors="replace")}
    error = error_in(fields.get("error") or fields)
    return StreamError(status if status >= 400 else 502, error.message, error.code)
