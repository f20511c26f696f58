"""The shape of a chat: all that decides how an engine writes its prompt, but not its texts or length."""

from itertools import pairwise
from operator import itemgetter

import msgspec

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.prompt_format import refuse_media

# Their schemas and names vary without end, and it is their type that decides what the engine does.
_KNOWN_BY_TYPE = ("response_format", "tool_choice")


def shape_of(chat: Json) -> int:
    """Return a number that is the same for chats of one shape. Media raises ContentError."""
    roles = [None, *map(itemgetter("role"), chat["messages"])]
    features: set[object] = {*pairwise(roles), (roles[-1],)}
    for message in chat["messages"]:
        if isinstance(content := message.get("content"), list):
            kinds = {part["type"] for part in content}
            for kind in kinds - {"text"}:
                refuse_media(kind)
            # A template may trim each part, which agreement on parts without padding would not show.
            is_padded = any(map(_is_padded, content))
            features.add((message["role"], len(content) > 1, is_padded, *sorted(kinds), *message))
            features.update(("part", *part) for part in content if len(part) > 2)
        elif len(message) > 2 or not content:
            features.add((message["role"], content is None, bool(content), *message))
    for name, value in chat.items():
        if name == "tools":
            features.update(("tool", *tool, *tool["function"]) for tool in value or ())
        elif name in _KNOWN_BY_TYPE and isinstance(value, dict):
            features.add((name, value.get("type")))
        elif name != "messages":
            features.add((name, msgspec.json.encode(value)))
    return hash(frozenset(features))


def _is_padded(part: Json) -> bool:
    text: str = part.get("text") or ""
    return text[:1].isspace() or text[-1:].isspace()
