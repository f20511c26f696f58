"""Server-sent events as bytes, and the token ids that we ask engines to add to them."""

import re
from typing import Any

import msgspec

from kvroute_protocols.codec import UNREADABLE

Json = dict[str, Any]

DONE = b"[DONE]"
# What comes of reading JSON that does not have the shape of its API.
MISSHAPEN = (*UNREADABLE, AttributeError, LookupError)
_BLANK_LINE = re.compile(rb"(\r\n\r\n|\n\r?\n|\r\r)")
# A quote inside a JSON string is escaped, so no text can look like these.
_TOKEN_IDS = re.compile(rb', ?"(?:prompt_)?token_ids": ?(?:\[[^\]]*\]|null)')
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?(?=\[)')

decode_event = msgspec.json.Decoder(Json).decode


def split_events(piece: bytes) -> list[bytes]:
    """Each with its blank line, but for a last one that has none."""
    if b"\r" not in piece:
        # Many times quicker than the pattern.
        *whole, rest = piece.split(b"\n\n")
        return [*[each + b"\n\n" for each in whole], *[rest] * bool(rest)]
    *whole, rest = _BLANK_LINE.split(piece)
    return [*map(bytes.__add__, whole[::2], whole[1::2]), *[rest] * bool(rest)]


def data_of(event: bytes) -> bytes | None:
    """None for a comment."""
    lines = [line[5:].strip() for line in event.splitlines() if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None


def encode_event(value: Json) -> bytes:
    """An event that has a type is named after it, as on /v1/messages and /v1/responses."""
    name = b"event: %b\n" % value["type"].encode() if "type" in value else b""
    return on_one_line(b"%bdata: %b\n\n" % (name, msgspec.json.encode(value)))


def on_one_line(data: bytes) -> bytes:
    # Valid in JSON and in an event, but clients that use Python's splitlines would cut there.
    if not data.isascii():
        data = data.replace(b"\xc2\x85", rb"\u0085")
        data = data.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    return data


def without_ids(piece: bytes) -> bytes:
    return _TOKEN_IDS.sub(b"", piece)


def take_prompt_ids(piece: bytes) -> tuple[bytes, bytes | None]:
    """The piece without them, and their JSON, which is long and seldom needed."""
    if not (found := _PROMPT_IDS.search(piece)) or not (end := piece.find(b"]", found.end()) + 1):
        return piece, None
    return b"%bnull%b" % (piece[: found.end()], piece[end:]), piece[found.end() : end]
