"""The words of a conversation's messages, on whichever API, without what clients change between turns."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from kvroute_protocols.apis.body import Body

Speaker = Literal["system", "user", "model"]
# Clients move cache marks to the newest message, and write one text now as a string and now as a part.
_NOT_WORDS = frozenset({"cache_control", "type", "role", "id", "status", "signature"})
_SPEAKERS: dict[str, Speaker] = {"system": "system", "developer": "system", "assistant": "model"}


class Said(NamedTuple):
    """One message or item. A tool's result counts as the user's."""

    speaker: Speaker
    words: bytes


def history_in(body: Body, max_messages: int) -> list[Said]:
    """Return the system prompt and the first messages. A malformed request raises one of MISSHAPEN."""
    said = [
        Said("system", words_of(body.get(name))) for name in ("system", "instructions") if body.is_set(name)
    ]
    given = body.get("messages" if "messages" in body.fields else "input", str | list[msgspec.Raw]) or []
    if isinstance(given, str):
        return [*said, Said("user", words_of(given))]
    messages = map(msgspec.json.decode, given[:max_messages])
    return said + [Said(speaker_of(message), words_of(message)) for message in messages]


def speaker_of(message: dict[str, Any]) -> Speaker:
    """Return who wrote a message or an item."""
    kind = message.get("type") or ""
    is_output_item = kind == "reasoning" or kind.endswith("_call")
    return "model" if is_output_item else _SPEAKERS.get(message.get("role", ""), "user")


def words_of(value: object) -> bytes:
    """Return the strings in a JSON value, joined in an order that does not depend on that of its keys."""
    return "".join(_strings(value)).encode()


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each)
    elif isinstance(value, dict):
        for name in sorted(value.keys() - _NOT_WORDS):
            yield from _strings(value[name])
