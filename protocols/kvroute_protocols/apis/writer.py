"""Writing a reply in an API's format, from deltas."""

import abc
import random
import string
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.delta import Delta, Usage
from kvroute_protocols.apis.events import Transcript
from kvroute_protocols.apis.sse import encode_event

# Each token's text, or its bytes if those are not whole characters.
Pieces = Mapping[int, str | bytes]


class Writer(abc.ABC):
    """Writes one reply: as a stream, with `start` or `resume` and then `write` and `end`; or `whole`."""

    # Whether the client wants the usage so far with every delta.
    wants_running_usage = False

    def __init__(self, request: Body, reply_id: str, model: str, pieces: Pieces) -> None:
        self._request, self._id, self._model, self._pieces = request, reply_id, model, pieces
        # As the client sees it.
        self.reply_id = reply_id

    def start(self, usage: Usage) -> bytes:
        """Return the events that open the stream."""
        return b""

    @abc.abstractmethod
    def resume(self, sent: Transcript) -> None:
        """Take up a stream of which the client has had `sent`, which is only reasoning and plain text."""

    @abc.abstractmethod
    def write(self, delta: Delta, usage: Usage | None = None) -> bytes:
        """Return the events for a delta, which are none if it has nothing to say."""

    @abc.abstractmethod
    def end(self, last: Delta | None, usage: Usage | None, extra: Json) -> bytes:
        """Return the events for the last delta and the end. `extra` has fields of ours for the top level."""

    @abc.abstractmethod
    def whole(self, choices: Sequence[Delta], usage: Usage | None, extra: Json) -> Json:
        """Return the reply to a request that is not streamed."""

    def stored_reply(self) -> Json:
        """Return the finished reply as it is stored, on an API that stores them."""
        raise NotImplementedError


class Block(msgspec.Struct):
    """A run of reasoning, a run of text, or one tool call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    id: str
    name: str = ""
    pieces: list[str] = []


class BlockWriter(Writer):
    """Writes a reply that is a list of blocks, of which a stream has one open at a time."""

    def __init__(self, request: Body, reply_id: str, model: str, pieces: Pieces) -> None:
        super().__init__(request, reply_id, model, pieces)
        self._blocks: list[Block] = []

    def write(self, delta: Delta, usage: Usage | None = None) -> bytes:
        return self._encode(self._events_for(delta))

    def _events_for(self, delta: Delta) -> list[Json]:
        """Return the events that add a delta to the reply, opening new blocks as they are needed."""
        events: list[Json] = []
        calls = list(delta.calls)
        # The end of the open call was written before any text of this delta.
        while calls and calls[0].name is None:
            events += self._add("call", calls.pop(0).arguments)
        events += self._add("reasoning", delta.reasoning) + self._add("text", delta.text)
        for call in calls:
            if call.name is not None:
                events += self._open("call", call.name)
            events += self._add("call", call.arguments)
        return events

    def _add(self, kind: Literal["reasoning", "text", "call"], text: str) -> list[Json]:
        if not text:
            return []
        events = [] if self._blocks and self._blocks[-1].kind == kind else self._open(kind)
        self._blocks[-1].pieces.append(text)
        return [*events, self._delta_event(self._blocks[-1], text)]

    def _open(self, kind: Literal["reasoning", "text", "call"], name: str = "") -> list[Json]:
        closing = self._closing_events(self._blocks[-1]) if self._blocks else []
        self._blocks.append(Block(kind, len(self._blocks), new_call_id(), name))
        return closing + self._opening_events(self._blocks[-1])

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(map(encode_event, events))

    @abc.abstractmethod
    def _opening_events(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def _delta_event(self, block: Block, text: str) -> Json: ...

    @abc.abstractmethod
    def _closing_events(self, block: Block) -> list[Json]: ...


def new_call_id() -> str:
    """Return nine letters and digits, since Mistral's templates refuse any other id when it comes back."""
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))
