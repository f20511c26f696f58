"""Claude Code starts its system prompt with a line that changes in every request, and so defeats any cache.

It is meant for Anthropic's accounts and not for the model, so it is removed whichever API carries it.
"""

import re
from contextlib import suppress

import msgspec
from msgspec import Raw

from kvroute_protocols.apis.body import Body

_MARK = b"x-anthropic-billing-header:"
# Only its `name=value;` pairs, since a gateway may have joined it to the next text without a line break.
_LINE = re.compile(_MARK.decode() + r"(?:[ \t]*[\w.-]+=[^;\s]*;?)*[ \t]*[\r\n]*")
# In a prompt that a gateway has put through the chat template, it comes after the template's opening.
_MAX_OPENING_CHARS = 256
_SYSTEM_ROLES = (b'"system"', b'"developer"')
_EMPTY = (b'""', b"[]")

_Object = dict[str, Raw]


def remove_billing_line(body: Body) -> None:
    """Remove the line from the system prompt. A user's or a tool's mention of it stays."""
    if _MARK not in body.encode():
        return
    for names, clean in (
        (("system", "instructions"), _clean_content),
        (("messages", "input"), _clean_messages),
        (("prompt", "text"), _clean_prompt),
    ):
        for name in body.fields.keys() & names:
            if _MARK not in bytes(body.fields[name]):
                continue
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                if (cleaned := clean(body.fields[name])) != body.fields[name]:
                    body.set(name, cleaned)


def _clean_messages(raw: Raw) -> Raw:
    """Return the messages without the billing line, or `raw` itself if they have none."""
    kept, is_changed = [], False
    for message in msgspec.json.decode(raw, type=list[_Object]):
        if "content" in message and bytes(message.get("role", b"")) in _SYSTEM_ROLES:
            content = _clean_content(message["content"])
            if content is not message["content"]:
                message["content"], is_changed = content, True
                if bytes(content) in _EMPTY:
                    continue
        kept.append(message)
    return _raw(kept) if is_changed and kept else raw


def _clean_content(raw: Raw) -> Raw:
    """Return a text or a list of parts without the billing line, or `raw` itself if it has none."""
    content = msgspec.json.decode(raw, type=str | list[_Object] | None)
    if isinstance(content, str):
        return _raw(content[line.end() :]) if (line := _LINE.match(content)) else raw
    kept, is_changed = [], False
    for part in content or ():
        if "text" in part and (text := _clean_content(part["text"])) is not part["text"]:
            part["text"], is_changed = text, True
            if bytes(text) in _EMPTY:
                continue
        kept.append(part)
    return _raw(kept) if is_changed else raw


def _clean_prompt(raw: Raw) -> Raw:
    prompt = msgspec.json.decode(raw, type=str)
    line = _LINE.search(prompt)
    if line is None or line.start() > _MAX_OPENING_CHARS or line[0] == prompt:
        return raw
    return _raw(prompt[: line.start()] + prompt[line.end() :])


def _raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))
