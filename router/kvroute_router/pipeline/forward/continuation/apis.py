"""What the events of each streaming API mean."""

import abc
import enum
from collections.abc import Iterator
from typing import ClassVar

import msgspec

from kvroute_router.pipeline.forward.continuation.events import MISSHAPEN, Json
from kvroute_router.pipeline.request import paths

# The choice's index, and then whatever else tells this part of the reply from the others.
Key = tuple[object, ...]


class Stage(enum.Enum):
    # It opens or closes something. Engines close what is open when they fail too, so it waits for more.
    FRAMING = enum.auto()
    OUTPUT = enum.auto()
    LAST = enum.auto()
    KEEP_ALIVE = enum.auto()


class StreamError(msgspec.Struct, frozen=True):
    """A failure inside a 200, with the status that it stands for."""

    status: int
    message: str


class Part(msgspec.Struct, frozen=True):
    """`holder[name]`: text that adds to what went before under its key, or a list that does, or a mark."""

    key: Key
    holder: Json
    name: str
    # It comes only once, and may be another on another engine.
    is_mark: bool = False


_ABORTED = StreamError(500, "It aborted the request.")


class Api(abc.ABC):
    # One of these is in each event that is nothing but output, and in no other.
    output_signs: ClassVar[tuple[bytes, ...]]
    # Where the text is in a reply that has nothing else.
    content_key: ClassVar[Key]

    @abc.abstractmethod
    def stage_of(self, event: Json) -> Stage | StreamError: ...

    @abc.abstractmethod
    def parts_of(self, event: Json) -> Iterator[Part]: ...

    @abc.abstractmethod
    def restore_ids(self, event: Json, first: Json, marks: dict[Key, Json]) -> None:
        """Give a later engine's event the ids and the time of the events that the client has had."""


class Choices(Api):
    """Chats and completions."""

    output_signs = (b'"finish_reason":null', b'"finish_reason": null')
    content_key = (0, "content")

    def stage_of(self, event: Json) -> Stage | StreamError:
        if error := event.get("error"):
            return _error_in(error)
        choices = event.get("choices")
        finishes = [choice.get("finish_reason") for choice in choices or ()]
        if "abort" in finishes or "error" in finishes:
            return _ABORTED
        if choices == [] or any(finishes):
            return Stage.FRAMING
        if choices and (choices[0].get("delta") or {}).get("content"):
            return Stage.OUTPUT
        parts = list(self.parts_of(event))
        return Stage.FRAMING if parts and all(part.is_mark for part in parts) else Stage.OUTPUT

    def parts_of(self, event: Json) -> Iterator[Part]:
        for choice in event.get("choices") or ():
            index, delta = choice.get("index", 0), choice.get("delta") or {}
            yield from _given((index,), delta, "role", is_mark=True)
            yield from _given((index,), delta, "reasoning", "reasoning_content", "content", "refusal")
            if choice.get("text"):
                yield Part((index, "content"), choice, "text")
            for call in delta.get("tool_calls") or ():
                yield from _given((index, call.get("index")), call, "id", is_mark=True)
                yield from _given((index, call.get("index")), call.get("function") or {}, "name", "arguments")
            if logprobs := choice.get("logprobs"):
                yield from _given((index, "logprobs"), logprobs, *logprobs)
            yield from _given((index,), choice, "finish_reason", is_mark=True)

    def restore_ids(self, event: Json, first: Json, marks: dict[Key, Json]) -> None:
        _copy(first, event, "id", "created")


class Messages(Api):
    output_signs = (b"block_delta\n",)
    content_key = (0, 0, "text")
    _STAGES = {"content_block_delta": Stage.OUTPUT, "message_stop": Stage.LAST, "ping": Stage.KEEP_ALIVE}
    _STATUSES = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 503}

    def stage_of(self, event: Json) -> Stage | StreamError:
        kind, delta = event["type"], event.get("delta") or {}
        if kind == "error":
            error = event["error"]
            return _error_in({**error, "code": self._STATUSES.get(error.get("type"), 500)})
        if kind == "message_delta" and not delta.get("stop_reason"):
            return _ABORTED
        # A thinking block's signature is part of closing it.
        return Stage.FRAMING if "signature" in delta else self._STAGES.get(kind, Stage.FRAMING)

    def parts_of(self, event: Json) -> Iterator[Part]:
        block, delta = (0, event.get("index")), event.get("delta") or {}
        if event["type"] == "content_block_delta":
            yield from _given(block, delta, "text", "thinking", "partial_json")
            yield from _given(block, delta, "signature", is_mark=True)
        else:
            yield Part((*block, event["type"]), event, "type", is_mark=True)
            yield from _given(block, event.get("content_block") or {}, "name")

    def restore_ids(self, event: Json, first: Json, marks: dict[Key, Json]) -> None:
        """They are only in the events that open something, which a client gets once."""


class Responses(Api):
    output_signs = (b".delta\n",)
    content_key = (0, "response.output_text.delta", 0, 0, None)
    _ITEM_ADDED = "response.output_item.added"

    def stage_of(self, event: Json) -> Stage | StreamError:
        kind, response = event["type"], event.get("response") or {}
        if kind in ("error", "response.failed"):
            return _error_in(response.get("error") or event.get("error") or event)
        if response.get("status") in ("cancelled", "failed"):
            return _ABORTED
        if kind in ("response.completed", "response.incomplete"):
            return Stage.LAST
        is_framing = kind.endswith((".added", ".done")) or kind in (
            "response.created",
            "response.in_progress",
        )
        return Stage.FRAMING if is_framing else Stage.OUTPUT

    def parts_of(self, event: Json) -> Iterator[Part]:
        key = (0, event["type"], *map(event.get, ("output_index", "content_index", "summary_index")))
        if "delta" in event:
            if event["delta"]:
                yield Part(key, event, "delta")
            return
        yield Part(key, event, "type", is_mark=True)
        if event["type"] == self._ITEM_ADDED:
            yield from _given(key, event["item"], "name")

    def restore_ids(self, event: Json, first: Json, marks: dict[Key, Json]) -> None:
        response, index = event.get("response", {}), event.get("output_index")
        _copy(first.get("response", {}), response, "id", "created_at")
        for number, item in [*enumerate(response.get("output") or ()), (index, event.get("item", {}))]:
            if sent := self.item_at(number, marks):
                _copy(sent, item, "id", "call_id")
        if "item_id" in event and (sent := self.item_at(index, marks)):
            event["item_id"] = sent["id"]

    def item_at(self, index: int | None, marks: dict[Key, Json]) -> Json | None:
        added = marks.get((0, self._ITEM_ADDED, index, None, None))
        return added["item"] if added else None


_APIS: dict[str, Api] = {paths.MESSAGES: Messages(), paths.RESPONSES: Responses()}
_CHOICES = Choices()


def api_of(path: str) -> Api:
    """Other routes that stream, such as SGLang's /generate, fail and end as completions do."""
    return _APIS.get(path, _CHOICES)


def _given(key: Key, holder: Json, *names: str, is_mark: bool = False) -> list[Part]:
    return [Part((*key, name), holder, name, is_mark) for name in names if holder.get(name)]


def _copy(source: Json, target: Json, *names: str) -> None:
    target.update({name: source[name] for name in names if name in source and name in target})


def _error_in(error: object) -> StreamError:
    fields = error if isinstance(error, dict) else {"message": error}
    code = fields.get("code")
    status = code if isinstance(code, int) and 400 <= code < 600 else 500
    return StreamError(status, str(fields.get("message") or "It reported an error.")[:1000])


def error_in_answer(status: int, body: bytes) -> StreamError:
    """An outside engine's errors may have any shape."""
    try:
        fields = msgspec.json.decode(body, type=Json)
    except MISSHAPEN:
        fields = {"message": body.decode(errors="replace")}
    return StreamError(status if status >= 400 else 502, _error_in(fields.get("error") or fields).message)
