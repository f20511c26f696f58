"""Cutting a message to fit the server's payload limit, and putting it together again."""

import os
import struct
from collections.abc import Iterator

from kvroute_protocols.bus import MAX_MESSAGE_BYTES

# No whole message starts with this, since it is not a protocol version.
_MARK = b"\xff"
# Mark, a random name for the message, this part's index, the number of parts.
_HEADER = struct.Struct("<c8sII")
# So that empty parts count too.
_PART_OVERHEAD_BYTES = 48
MAX_PARTIAL_MESSAGES = 1024
MAX_PARTIAL_BYTES = 2 * MAX_MESSAGE_BYTES


def split(payload: bytes, max_bytes: int) -> Iterator[bytes]:
    """Yield a payload as it is if it fits `max_bytes`, and otherwise in numbered parts."""
    if len(payload) <= max_bytes and not payload.startswith(_MARK):
        yield payload
        return
    name = os.urandom(8)
    room = max_bytes - _HEADER.size
    starts = range(0, len(payload), room)
    for index, start in enumerate(starts):
        yield _HEADER.pack(_MARK, name, index, len(starts)) + payload[start : start + room]


class Joiner:
    """Parts of one message arrive in order, so a missing one loses the message. The oldest is shed first."""

    def __init__(self) -> None:
        self._partial: dict[bytes, list[bytes]] = {}
        self._partial_bytes = 0

    def add(self, data: bytes) -> bytes | None:
        """Take a part, and return the whole message if `data` completes one."""
        if not data.startswith(_MARK) or len(data) < _HEADER.size:
            return data
        _, name, index, count = _HEADER.unpack_from(data)
        if index != len(self._partial.get(name, ())):
            self._take(name)
            return None
        self._partial.setdefault(name, []).append(data[_HEADER.size :])
        self._partial_bytes += len(data) - _HEADER.size + _PART_OVERHEAD_BYTES
        if index + 1 == count:
            return b"".join(self._take(name))
        while len(self._partial) > MAX_PARTIAL_MESSAGES or self._partial_bytes > MAX_PARTIAL_BYTES:
            self._take(next(iter(self._partial)))
        return None

    def _take(self, name: bytes) -> list[bytes]:
        parts = self._partial.pop(name, [])
        self._partial_bytes -= sum(map(len, parts)) + len(parts) * _PART_OVERHEAD_BYTES
        return parts
