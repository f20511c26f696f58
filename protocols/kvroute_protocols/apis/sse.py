"""Server-sent events as bytes: cutting a stream into them, reading them and writing them."""

import re

import msgspec

from kvroute_protocols.apis.body import Json
from kvroute_protocols.codec import UNREADABLE

DONE = b"[DONE]"
DONE_EVENT = b"data: [DONE]\n\n"
# What comes of reading JSON that does not have the shape of its API.
MISSHAPEN = (*UNREADABLE, AttributeError, LookupError)
_BLANK_LINE = re.compile(rb"(\r\n\r\n|\n\r?\n|\r\r)")
EVENT_ENDINGS = (b"\n\n", b"\n\r\n", b"\r\r")

decode_event = msgspec.json.Decoder(Json).decode


class EventBuffer:
    """Collects bytes as they arrive, and gives them out in whole events."""

    def __init__(self) -> None:
        self.held = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Return the events that are now whole, and hold the rest."""
        held = self.held
        if not held and data.endswith(b"\n\n"):
            return data
        searched = max(0, len(held) - 2)
        held += data
        # An event with a prompt's ids is long, and a search for one byte is many times quicker than for two.
        endings = [each for each in EVENT_ENDINGS if all(held.find(byte, searched) >= 0 for byte in each)]
        found = ((held.rfind(ending, searched), len(ending)) for ending in endings)
        end = max((at + length for at, length in found if at >= 0), default=0)
        events = bytes(held[:end])
        del held[:end]
        return events

    def flush(self) -> bytes:
        """Return all that is held, whole or not."""
        rest, self.held = bytes(self.held), bytearray()
        return rest


def split_events(piece: bytes) -> list[bytes]:
    """Return each event with the blank line that ends it. The last one may have none."""
    if b"\r" not in piece:
        # This is many times quicker than the pattern.
        *whole, rest = piece.split(b"\n\n")
        return [*[each + b"\n\n" for each in whole], *[rest] * bool(rest)]
    *whole, rest = _BLANK_LINE.split(piece)
    return [*map(bytes.__add__, whole[::2], whole[1::2]), *[rest] * bool(rest)]


def data_of(event: bytes) -> bytes | None:
    """Return an event's data, or None if it is only a comment."""
    if event.startswith(b"data:") and event.find(b"\n") == len(event) - 2 and b"\r" not in event:
        # It is one line, as nearly all are.
        return event[5:].strip()
    lines = [line[5:].strip() for line in event.splitlines() if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None


def encode_event(value: Json) -> bytes:
    """Write one event. If it has a `type`, it is named after that, as messages and responses require."""
    name = b"event: %b\n" % value["type"].encode() if "type" in value else b""
    return on_one_line(b"%bdata: %b\n\n" % (name, msgspec.json.encode(value)))


def on_one_line(data: bytes) -> bytes:
    """Escape Unicode's line breaks, at which clients that use Python's `splitlines` would cut an event."""
    if not data.isascii():
        data = data.replace(b"\xc2\x85", rb"\u0085")
        data = data.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
    return data
