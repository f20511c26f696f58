"""Measure a JSON body as it arrives, because decoding a hostile one would hold the event loop for seconds."""

import numpy as np

from kvroute_router.errors import RequestError

MAX_DEPTH = 64
MAX_CONTAINERS_AND_KEYS = 300_000
# Room for a prompt of a million token ids, and to spare.
MAX_ELEMENTS = 1_200_000
# About what each takes as a Python object.
_CONTAINER_BYTES, _ELEMENT_BYTES = 128, 64

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{}:,"))
_QUOTE, _BACKSLASH = b'"\\'
# A longer run of them is not counted one by one.
_MAX_BACKSLASHES = 9
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def is_plainly_small(body: bytes) -> bool:
    """Return True only if the body cannot exceed the limits, whatever is inside its strings."""
    return len(body) <= MAX_CONTAINERS_AND_KEYS and body.count(b"[") + body.count(b"{") <= MAX_DEPTH


class JsonLimits:
    """Counts a body's nesting and elements piece by piece, and raises RequestError beyond a limit."""

    def __init__(self) -> None:
        self.fed_bytes = 0
        self._in_string = self._escaped = False
        self._depth = self._containers_and_keys = self._elements = 0

    @property
    def parsed_bytes(self) -> int:
        """An estimate of the memory that the structure takes once it is decoded, without the text in it."""
        return _CONTAINER_BYTES * self._containers_and_keys + _ELEMENT_BYTES * self._elements

    def feed(self, chunk: bytes) -> None:
        """Count the next piece of the body, and refuse the request once it passes a limit."""
        if not chunk:
            return
        self.fed_bytes += len(chunk)
        structure = self._outside_strings(chunk[self._escaped :]).translate(None, _NOT_STRUCTURE)
        opened, closed = (sum(map(structure.count, marks)) for marks in (b"[{", b"]}"))
        room = MAX_DEPTH - self._depth
        self._depth += opened - closed
        self._containers_and_keys += opened + structure.count(b":")
        self._elements += structure.count(b",")
        if opened > room and _DEPTH_CHANGE[np.frombuffer(structure, np.uint8)].cumsum().max() > room:
            raise RequestError(
                400, f"The request body is nested over {MAX_DEPTH} deep.", code="body_too_deep"
            )
        if self._containers_and_keys > MAX_CONTAINERS_AND_KEYS or self._elements > MAX_ELEMENTS:
            raise RequestError(
                413,
                f"The request body has over {MAX_CONTAINERS_AND_KEYS:,} objects, arrays and keys, "
                f"or over {MAX_ELEMENTS:,} elements.",
                code="body_too_large",
            )

    def _outside_strings(self, chunk: bytes) -> bytes:
        """Return what is not inside a string. Text is passed over at the speed of a search for quotes."""
        codes = np.frombuffer(chunk, np.uint8)
        quotes = np.flatnonzero(codes == _QUOTE)
        # A quote is escaped if an odd number of backslashes come before it.
        escaped, in_run = np.zeros(len(quotes), np.bool_), np.arange(len(quotes))
        for back in range(1, _MAX_BACKSLASHES):
            before = quotes[in_run] - back
            if not len(in_run := in_run[(codes.take(before, mode="clip") == _BACKSLASH) & (before >= 0)]):
                break
            escaped[in_run] ^= True
        else:
            return self._outside_strings(chunk.replace(b"\\\\", b""))
        self._escaped = (len(chunk) - len(chunk.rstrip(b"\\"))) % 2 == 1
        edges = np.concatenate(([0], quotes[~escaped], [len(chunk)]))
        starts, ends = edges[self._in_string : -1 : 2], edges[self._in_string + 1 :: 2]
        self._in_string ^= len(edges) % 2 == 1
        lengths = ends - starts
        offsets = (ends - lengths.cumsum()).astype(np.int32).repeat(lengths)
        offsets += np.arange(len(offsets), dtype=np.int32)
        return bytes(codes[offsets])
