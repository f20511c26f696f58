"""The parts of a request that make up its prompt, under the names that its client knows them by."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple
from zlib import crc32

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body
from kvroute_protocols.apis.conversion import Turn
from kvroute_protocols.apis.history import Speaker, speaker_of, words_of
from kvroute_protocols.errors import RequestError

# The place of a prompt that is one text, and that of the turns which the server has stored.
PLAIN_PLACE, STORED_PLACE = "prompt", "previous_response_id"
NEEDLE_BYTES = 32
MAX_PARTS, MAX_BODY_BYTES = 8192, 16 * 2**20
_LARGE_BODY_BYTES, _MAX_OBJECTS = 2**20, 50_000
_NO_BODY, _KEPT_BYTES = Body(b"{}"), 64 * 1024
_TEXT_KEYS = ("content", "text", "output", "refusal")
# An image counts for this much, however long its encoding is.
_MAX_OTHER_BYTES = 4096


class Part(NamedTuple):
    """What is needed to compare a message or a tool with another, and to find it in a rendered prompt."""

    speaker: Speaker | Literal["tool"]
    digest: int
    # It is found by how its text begins and ends. A call with no text has its name for both, and a tool has
    # the start of its description and its name.
    opening: bytes = b""
    ending: bytes = b""
    # The size of that text, and of what follows it: calls, or the rest of a tool.
    text_bytes: int = 0
    later_bytes: int = 0
    # What it has besides, such as images or reasoning, which a template may or may not show.
    other_bytes: int = 0
    # A tool's digest that changes with the order of its keys, as `digest` does not.
    spelling: int = 0

    @property
    def size_bytes(self) -> int:
        return self.text_bytes + self.later_bytes


class Outline:
    """Lists a prompt's parts in the usual order: the system prompt, the tools, and the other messages."""

    def __init__(self, api: Api, body: Body, earlier: Sequence[Turn] = ()) -> None:
        """Read a request that follows the `earlier` stored turns."""
        self.is_plain = api.converter is None
        self._body, self._field = body, "messages" if "messages" in body.fields else "input"
        self._system_field = "system" if self._field == "messages" else "instructions"
        self._has_system = body.is_set(self._system_field)
        messages = body.map_items(self._field, _message_part)
        self._is_one_text = not messages and body.is_set(self._field)
        if self._is_one_text:
            messages = [_message_part({"content": body.get(self._field, str)})]
        # The length of the client's own list.
        self.num_messages = len(messages)

        self._earlier = earlier
        if self._has_system or earlier:
            messages = [*map(_message_part, self._unlisted()), *messages]
        self._num_unlisted = len(messages) - self.num_messages

        tools = body.map_items("tools", _tool_part) if "tools" in body.fields else []
        before = next((n for n, part in enumerate(messages) if part.speaker != "system"), len(messages))
        # This may be the list that other turns of the conversation have, and must not be changed.
        self.parts = messages[:before] + tools + messages[before:] if tools else messages
        # The indexes of the tools among the parts.
        self.tools = range(before, before + len(tools))
        # The index of the first part that the model wrote, or else the number of parts.
        replies = (index for index, part in enumerate(self.parts) if part.speaker == "model")
        self.first_reply = next(replies, len(self.parts))
        self._opening: list[Any] | None = None
        if self.first_reply < len(self.parts) and not earlier:
            self._keep_only_opening()

    def message_number(self, index: int) -> int | None:
        """Return where a part is in the client's list of messages, or None if it is not in that list."""
        number = self._position(index) - self._num_unlisted
        return None if index in self.tools or number < 0 else number

    def place(self, index: int) -> str:
        """Return the client's name for a part, such as `system`, `tools[2]` or `messages[5]`."""
        if index in self.tools:
            return f"tools[{index - self.tools.start}]"
        if (number := self.message_number(index)) is not None:
            return self._field if self._is_one_text else f"{self._field}[{number}]"
        return self._system_field if self._has_system and index == 0 else STORED_PLACE

    def text(self, index: int) -> bytes:
        """Return the text of a message before the model's first reply. This may read the whole body."""
        if self._opening is not None:
            return _text_of(self._opening[self._position(index)])
        if (number := self.message_number(index)) is None:
            return _text_of(next(islice(self._unlisted(), self._position(index), None)))
        if self._is_one_text:
            return _text_of(self._body.get(self._field))
        return _text_of(msgspec.json.decode(self._raw_messages[number]))

    def _keep_only_opening(self) -> None:
        """Let go of a conversation's body, if the messages before the model's first reply are small.

        An outline outlives its request a little, and long bodies that linger make the next ones cost more.
        """
        opening = self.parts[: self.tools.start] + self.parts[self.tools.stop : self.first_reply]
        has_media = any(part.other_bytes == _MAX_OTHER_BYTES for part in opening)
        if not has_media and sum(part.size_bytes for part in opening) <= _KEPT_BYTES:
            listed = self._body.values([self._field])[self._field][: len(opening) - self._num_unlisted]
            self._opening, self._body = [*self._unlisted(), *listed], _NO_BODY

    def _unlisted(self) -> Iterator[Any]:
        """Yield the messages that come before the client's list: a system prompt, and stored turns."""
        if self._has_system:
            yield {"role": "system", "content": self._body.get(self._system_field)}
        for turn in self._earlier:
            for items in map(msgspec.json.decode, (turn.input, turn.output)):
                yield from items if isinstance(items, list) else [{"content": items}]

    def _position(self, index: int) -> int:
        return index if index < self.tools.start else index - len(self.tools)

    @cached_property
    def _raw_messages(self) -> list[msgspec.Raw]:
        return self._body.get(self._field, list[msgspec.Raw]) or []


def outline_of(api: Api, body: Body, earlier: Sequence[Turn] = ()) -> Outline | None:
    """Return a request's outline, or None if it cannot be read, or would hold the event loop for long."""
    if (size_bytes := sum(map(len, body.fields.values()))) > MAX_BODY_BYTES:
        return None
    if size_bytes > _LARGE_BODY_BYTES and api.converter and body.encode().count(b"{") > _MAX_OBJECTS:
        return None
    with suppress(RequestError):
        lists = body.values(("messages", "input", "tools")).values()
        if sum([len(each) for each in lists if isinstance(each, list)]) <= MAX_PARTS:
            return Outline(api, body, earlier)
    return None


def _message_part(message: Any) -> Part:
    """Describe a message or an item of any API. A malformed one, which is the engine's to judge, is empty."""
    try:
        speaker = speaker_of(message)
        if len(message) == 2 and "role" in message and isinstance(content := message.get("content"), str):
            text = content.encode().strip()
            return Part(speaker, crc32(text), text[:NEEDLE_BYTES], text[-NEEDLE_BYTES:], len(text))
        texts, calls = list(_texts_in(message)), list(_calls_in(message))
        digest, word_bytes = _digest_words(message)
    except (AttributeError, TypeError, RecursionError):
        return Part("user", 0)
    # Templates put what they please between two texts, so no needle reaches from one into the next.
    shown = [stripped for each in texts if (stripped := each.strip())] or [name for name, _ in calls]
    text_bytes = len(b"".join(texts).strip())
    call_bytes = sum(len(name) + size for name, size in calls)
    other_bytes = min(max(0, word_bytes - text_bytes - call_bytes), _MAX_OTHER_BYTES)
    if calls and not text_bytes:
        text_bytes, call_bytes = call_bytes - calls[-1][1], calls[-1][1]
    opening, ending = (shown[0][:NEEDLE_BYTES], shown[-1][-NEEDLE_BYTES:]) if shown else (b"", b"")
    return Part(speaker, digest, opening, ending, text_bytes, call_bytes, other_bytes)


def _digest_words(message: Any) -> tuple[int, int]:
    """Return the checksum and the size of all of a message's words, without white space at either end."""
    digest, size_bytes, gap = 0, 0, bytearray()
    for each in words_of(message):
        words = each if size_bytes else each.lstrip()
        if solid := words.rstrip():
            digest = crc32(solid, crc32(gap, digest))
            size_bytes, gap = size_bytes + len(gap) + len(solid), bytearray()
        gap += words[len(solid) :]
    return digest, size_bytes


def _tool_part(tool: Any) -> Part:
    """Return a tool's outline. Its digest ignores the order of keys, and its spelling does not."""
    if not isinstance(tool, dict):
        return Part("tool", 0)
    # Clients move the cache mark to whichever tool is last.
    shown = {key: value for key, value in tool.items() if key != "cache_control"}
    function = tool["function"] if isinstance(tool.get("function"), dict) else tool
    name, written = str(function.get("name", ""))[:64].encode(), msgspec.json.encode(shown)
    digest = crc32(msgspec.json.encode(shown, order="sorted"))
    opening = str(function.get("description") or "").strip()[:NEEDLE_BYTES].encode()
    return Part("tool", digest, opening, name, len(name), len(written) - len(name), spelling=crc32(written))


def _text_of(message: Any) -> bytes:
    return b"".join(_texts_in(message)).strip()


def _texts_in(value: Any) -> Iterator[bytes]:
    """Yield the texts in a message or a part of one, as UTF-8."""
    if isinstance(value, str):
        yield value.encode()
    elif isinstance(value, list):
        for each in value:
            yield from _texts_in(each)
    elif isinstance(value, dict):
        for key in _TEXT_KEYS:
            yield from _texts_in(value.get(key))


def _calls_in(message: dict[str, Any]) -> Iterator[tuple[bytes, int]]:
    """Yield the name of each tool that a message calls, and the size of the call's arguments."""
    blocks = content if isinstance(content := message.get("content"), list) else ()
    for call in (message, *blocks, *(each.get("function") or {} for each in message.get("tool_calls") or ())):
        if "name" in call and (arguments := call.get("arguments", call.get("input"))) is not None:
            written = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments)
            yield call["name"].encode(), len(written)
