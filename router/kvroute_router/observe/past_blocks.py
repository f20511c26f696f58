"""Blocks that some worker once held, in a table of fixed size."""

import numpy as np

from kvroute_protocols.blocks import ID_BYTES

_MAX_PENDING_BYTES = 4096 * ID_BYTES
_WORDS_PER_ID = ID_BYTES // 4


class PastBlocks:
    """One word of an id picks its place, and another is kept there until some other id needs the place.

    An id stands for its whole prefix, so the deepest one still here speaks for those that were overwritten.
    """

    def __init__(self, size: int) -> None:
        self._marks = np.zeros(size, np.uint32)
        self._size = np.uint32(size)
        # Evictions come a block or two at a time, too few to be worth a call into NumPy.
        self._pending = bytearray()

    def add(self, ids: bytes) -> None:
        self._pending += ids
        if len(self._pending) > _MAX_PENDING_BYTES:
            self._flush()

    def depth(self, ids: bytes) -> int:
        """How many blocks of a chain lead up to the last one that is remembered."""
        if not ids:
            return 0
        if self._pending:
            self._flush()
        words = np.frombuffer(ids, np.uint32)
        found = self._marks.take(words[::_WORDS_PER_ID] % self._size) == words[1::_WORDS_PER_ID]
        return found.tobytes().rfind(1) + 1

    def _flush(self) -> None:
        words, self._pending = np.frombuffer(self._pending, np.uint32), bytearray()
        self._marks.put(words[::_WORDS_PER_ID] % self._size, words[1::_WORDS_PER_ID])
