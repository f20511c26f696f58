"""Remembers which blocks were once cached, so that an evicted prefix can be told from a new one."""

import numpy as np

from kvroute_protocols.blocks import ID_BYTES

_WORDS = ID_BYTES // 4
_FIRST_SIZE = 2**18
# Until it has its full size, the table doubles whenever it has fewer slots than this for each block added.
_SLOTS_PER_BLOCK = 16


class PastBlocks:
    """A lossy hash set of block ids, of bounded size.

    One word of an id picks its slot, and another word is stored there until some other id needs the slot. An
    id stands for its whole prefix, so the deepest one that is left also vouches for those before it.
    """

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._size = max_size >> max(0, max_size.bit_length() - _FIRST_SIZE.bit_length())
        self._array = np.zeros(self._size, np.uint32)
        self._added = 0

    def add(self, ids: bytes) -> None:
        self._added += len(ids) // ID_BYTES
        if self._added * _SLOTS_PER_BLOCK > self._size and 2 * self._size <= self._max_size:
            # Each word's new slot is its old one, or that plus the old size.
            self._array = np.tile(self._array, 2)
            self._size *= 2
        words = np.frombuffer(ids, np.uint32)
        self._array[words[::_WORDS] % self._size] = words[1::_WORDS]

    def depth(self, ids: bytes) -> int:
        """Return the number of blocks in a chain, up to and including the last one that is remembered."""
        words = np.frombuffer(ids, np.uint32)
        found: bytes = (self._array.take(words[::_WORDS] % self._size) == words[1::_WORDS]).tobytes()
        return found.rfind(1) + 1
