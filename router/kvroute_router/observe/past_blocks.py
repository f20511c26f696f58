"""Blocks that some worker once held, in a table of fixed size."""

import numpy as np

from kvroute_protocols.blocks import ID_BYTES

_WORDS = ID_BYTES // 4
# Up to this length, a Python loop beats the calls into NumPy.
_SHORT_BYTES = 32 * ID_BYTES


class PastBlocks:
    """One word of an id picks its place, and another is kept there until some other id needs the place.

    An id stands for its whole prefix, so the deepest one still here speaks for those that were overwritten.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._array = np.zeros(size, np.uint32)
        self._marks = self._array.data

    def add(self, ids: bytes) -> None:
        if len(ids) > _SHORT_BYTES:
            column = np.frombuffer(ids, np.uint32)
            self._array[column[::_WORDS] % self._size] = column[1::_WORDS]
            return
        words = memoryview(ids).cast("I")
        for at in range(0, len(words), _WORDS):
            self._marks[words[at] % self._size] = words[at + 1]

    def depth(self, ids: bytes) -> int:
        """How many blocks of a chain lead up to the last one that is remembered."""
        if len(ids) > _SHORT_BYTES:
            column = np.frombuffer(ids, np.uint32)
            found: bytes = (self._array.take(column[::_WORDS] % self._size) == column[1::_WORDS]).tobytes()
            return found.rfind(1) + 1
        words = memoryview(ids).cast("I")
        for at in range(len(words) - _WORDS, -1, -_WORDS):
            if self._marks[words[at] % self._size] == words[at + 1]:
                return at // _WORDS + 1
        return 0
