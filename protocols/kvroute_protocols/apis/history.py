"""The words of a conversation's messages, on whichever API, without what clients change between turns."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice
from typing import Any, Literal, NamedTuple

from kvroute_protocols.apis.body import Body
from kvroute_protocols.apis.parsed_list import ParsedList

Speaker = Literal["system", "user", "model"]
# Clients move cache marks to the newest message, and write one text now as a string and now as a part.
_NOT_WORDS = frozenset({"cache_control", "type", "role", "id", "status", "signature"})
_SPEAKERS: dict[str, Speaker] = {"system": "system", "developer": "system", "assistant": "model"}


class Said(NamedTuple):
    """One message or item, with a digest of its words. A tool's result counts as the user's."""

    speaker: Speaker
    digest: bytes


def history_in(body: Body, max_messages: int) -> list[Said]:
    """Return the system prompt and the first messages. A bad one raises RequestError or MISSHAPEN."""
    said = [_said("system", body.get(name)) for name in ("system", "instructions") if body.is_set(name)]
    given = body.values([name := "messages" if "messages" in body.fields else "input"]).get(name)
    if isinstance(given, str):
        return [*said, _said("user", given)]
    if not isinstance(given, list):
        return said
    # A slice would lose what earlier turns have worked out.
    messages = given.map(_said_in) if isinstance(given, ParsedList) else map(_said_in, given)
    return [*said, *islice(messages, max_messages)]


def _said_in(message: dict[str, Any]) -> Said:
    return _said(speaker_of(message), message)


def _said(speaker: Speaker, value: object) -> Said:
    hasher = blake2b(digest_size=16, person=speaker.encode())
    for words in words_of(value):
        hasher.update(words)
    return Said(speaker, hasher.digest())


def speaker_of(message: dict[str, Any]) -> Speaker:
    """Return who wrote a message or an item."""
    kind = message.get("type") or ""
    is_output_item = kind == "reasoning" or kind.endswith("_call")
    return "model" if is_output_item else _SPEAKERS.get(message.get("role", ""), "user")


def words_of(value: object) -> Iterator[bytes]:
    """Yield the strings in a JSON value, in an order that does not depend on that of its keys.

    They come one at a time, since joining them would copy all of a message's images twice.
    """
    if isinstance(value, str):
        yield value.encode()
    elif isinstance(value, list):
        for each in value:
            yield from words_of(each)
    elif isinstance(value, dict):
        for name in sorted(value.keys() - _NOT_WORDS):
            yield from words_of(value[name])
