"""Hands out the numbers of a pool's blocks. It knows nothing of their contents."""

import operator
from collections.abc import Sequence


class OutOfBlocksError(RuntimeError):
    """A pool has fewer free blocks than were asked for."""


class Allocator:
    """A free list of block numbers. A call that fails changes nothing."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A stack with the lowest number on top, so that a fresh pool gives out neighbours.
        self._free = list(range(num_blocks - 1, -1, -1))
        self._in_use: set[int] = set()

    @property
    def num_free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        """Return the numbers of `count` free blocks, or raise an error and take none."""
        if operator.index(count) < 0:
            raise ValueError(f"Cannot allocate {count} blocks.")
        if count > len(self._free):
            raise OutOfBlocksError(
                f"Asked for {count} blocks; {len(self._free)} of {self.num_blocks} are free."
            )
        blocks = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - count :]
        self._in_use.update(blocks)
        return blocks

    def free(self, blocks: Sequence[int]) -> None:
        if len(self._in_use.intersection(blocks)) != len(blocks):
            raise ValueError(f"Cannot free blocks {list(blocks)}: each must be in use and named once.")
        self._in_use.difference_update(blocks)
        self._free.extend(reversed(blocks))
