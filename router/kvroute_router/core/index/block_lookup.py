"""Finds the node that has a given block, with no Python object for each block.

An extent is a stretch of one chain that was stored in order, as the nodes that it has since been cut into. A
table leads from a block's id to its extent's number. It keeps no keys and is never told of a removal: what it
says is checked against the extent. When it fills up, the extents move to a new one, a few with each store.
"""

import mmap
import random
from collections.abc import Container, Iterator

import msgspec
import numpy as np

from kvroute_protocols.blocks import ID_BYTES

# Bounds the search within an extent, and the work of moving one.
MAX_EXTENT_BYTES = 1024 * ID_BYTES
# A new table has this many places for each block, and is left once a quarter of them are taken.
_PLACES_PER_BLOCK = 12
_FULL_SHARE = 1 / 4
_MIN_BLOCKS = 1024
# Blocks moved to the new table for each one stored, so that the move ends well before that fills up.
_MOVED_PER_STORED = 2
# Up to this many, a Python loop beats the calls into NumPy.
_FEW_BLOCKS = 12
_MAX_NUMBER = 2**32 - 1


# Without `gc=False` every full collection would walk them all.
class Node(msgspec.Struct, gc=False, eq=False):
    """Consecutive blocks with the same holders, which are a bit mask of slots for each tier."""

    ids: bytes
    parent: bytes
    device: int
    host: int
    ends: int
    extent: int


class _Table:
    """Open addressing with linear probing, where 0 is an empty place."""

    def __init__(self, num_blocks: int) -> None:
        # Random, so that nobody can craft prompts whose ids crowd together. No result depends on it.
        self._size = int(max(num_blocks, _MIN_BLOCKS) * _PLACES_PER_BLOCK * random.uniform(0.9, 1.1)) | 1
        self.room = int(self._size * _FULL_SHARE)
        # NumPy's own zeros would come as huge pages, and the first store would wait for all of them.
        self._array = np.frombuffer(mmap.mmap(-1, 4 * self._size, mmap.MAP_PRIVATE), np.uint32)
        self._places = self._array.data

    def numbers_for(self, block: bytes) -> Iterator[int]:
        at = int.from_bytes(block[:8], "little") % self._size
        while number := self._places[at]:
            yield number
            at = (at + 1) % self._size

    def add(self, ids: bytes, number: int, live: Container[int]) -> None:
        """Note by linear probing that the extent with this number has these blocks."""
        self.room -= len(ids) // ID_BYTES
        if len(ids) <= _FEW_BLOCKS * ID_BYTES:
            left = [word % self._size for word in memoryview(ids).cast("Q")[::2]]
        else:
            homes = (np.frombuffer(ids, np.uint64)[::2] % self._size).view(np.int64)
            found = self._array.take(homes)
            self._array.put(homes, np.where(found, found, number))
            left = homes.compress(found).tolist()
        places, size = self._places, self._size
        for at in left:
            # A dead extent's place is reused, or a block that comes and goes would lengthen its own search.
            while (other := places[at]) != number and other in live:
                at = (at + 1) % size
            places[at] = number


class BlockLookup:
    """Owns the nodes by extent, and the tables that lead from a block to its extent."""

    def __init__(self) -> None:
        # In chain order. An extent ends with its last node.
        self.nodes: dict[int, list[Node]] = {}
        self.num_blocks = 0
        self._last_number = 0
        # The newest first. The other is there until the extents in `_unmoved` have left it.
        self._tables = [_Table(0)]
        self._unmoved: list[int] = []
        self._owed_bytes = 0

    def find(self, block: bytes) -> tuple[Node | None, int]:
        """Return the block's node, or None, and its offset there."""
        for table in self._tables:
            for number in table.numbers_for(block):
                # Chains grow and are evicted at their ends.
                for node in reversed(self.nodes.get(number, ())):
                    if (offset := node.ids.rfind(block)) >= 0:
                        return node, offset
        return None, 0

    def append(self, parent: bytes, ids: bytes, device: int, host: int, ends: int) -> Node:
        """Add a node of at most MAX_EXTENT_BYTES, in its parent's extent if that ends with the parent."""
        number = self._ending_with(parent, len(ids)) or self._new_number()
        node = Node(ids, parent, device, host, ends, number)
        self.nodes.setdefault(number, []).append(node)
        self.num_blocks += len(ids) // ID_BYTES
        self._tables[0].add(ids, number, self.nodes)
        self._renew(len(ids))
        return node

    def drop(self, node: Node, start: int) -> None:
        """Forget a node's blocks from this offset on."""
        self.num_blocks -= (len(node.ids) - start) // ID_BYTES
        node.ids = node.ids[:start]
        if not start:
            self.nodes[node.extent].remove(node)
            if not self.nodes[node.extent]:
                del self.nodes[node.extent]

    def _ending_with(self, parent: bytes, added_bytes: int) -> int | None:
        for table in self._tables:
            for number in table.numbers_for(parent) if parent else ():
                if (nodes := self.nodes.get(number)) and nodes[-1].ids.endswith(parent):
                    fits = sum([len(node.ids) for node in nodes]) + added_bytes <= MAX_EXTENT_BYTES
                    return number if fits else None
        return None

    def _new_number(self) -> int:
        while True:
            self._last_number = self._last_number % _MAX_NUMBER + 1
            if self._last_number not in self.nodes:
                return self._last_number

    def _renew(self, stored_bytes: int) -> None:
        """Replace a full table a little with each store, so that no store pays for the whole move."""
        if len(self._tables) == 1:
            if self._tables[0].room > 0:
                return
            self._tables.insert(0, _Table(self.num_blocks))
            self._unmoved = list(self.nodes)
        self._owed_bytes += _MOVED_PER_STORED * stored_bytes
        while self._unmoved and self._owed_bytes > 0:
            number = self._unmoved.pop()
            ids = b"".join([node.ids for node in self.nodes.get(number, ())])
            self._tables[0].add(ids, number, self.nodes)
            self._owed_bytes -= max(len(ids), 1)
        if not self._unmoved:
            self._owed_bytes = 0
            self._tables.pop()
