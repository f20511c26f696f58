"""Which workers hold which blocks: a path-compressed radix tree over block ids.

There are no child pointers: an id stands for its whole prefix, so one table of nodes by their first ids finds
every edge. That also keeps a run whose parent is gone until the parent returns. An event may name a block in
the middle of a node, which `BlockLookup` finds.
"""

import numpy as np

from kvroute_protocols.blocks import ID_BYTES, NO_PARENT, Run, Tier, split_ids, update_digest
from kvroute_router.core.index.block_lookup import MAX_EXTENT_BYTES, BlockLookup, Node
from kvroute_router.core.index.chains import Ints, Spans, common_bytes, deepest_spans

# Looking a member up on its enum takes as long as a small function call.
_DEVICE, _HOST, _HIT_END = Tier


class PrefixIndex:
    """The blocks of all workers. Each worker has a slot, which is its bit in every node's masks."""

    def __init__(self) -> None:
        # By first id.
        self._nodes: dict[bytes, Node] = {}
        self._lookup = BlockLookup()
        # By slot, over the distinct (tier, block) pairs that it holds.
        self.digests: list[int] = []
        self.block_counts: Ints = np.zeros(0, np.int64)
        # The pairs in Tier.HIT_END are counted apart, since they take no room.
        self.end_counts: list[int] = []
        self._free_slots: list[int] = []
        self._retired = 0
        self._sweeping = 0
        self._unswept: list[Node] = []

    @property
    def num_nodes(self) -> int:
        return len(self._nodes)

    @property
    def num_blocks(self) -> int:
        return self._lookup.num_blocks

    def open_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self.digests.append(0)
        self.end_counts.append(0)
        self.block_counts = np.append(self.block_counts, 0)
        return len(self.digests) - 1

    def retire_slot(self, slot: int) -> None:
        """Give up a slot. `sweep` erases its blocks, and until then matches may still name it."""
        self._retired |= 1 << slot
        self.digests[slot] = self.block_counts[slot] = self.end_counts[slot] = 0

    def match(self, ids: bytes) -> tuple[Spans, Spans]:
        """Return how many leading blocks of a prompt each slot holds, and how many only in host memory."""
        held: Spans = []
        hosted: Spans = []
        alive, position, find = -1, 0, self._nodes.get
        while node := find(ids[position : position + ID_BYTES]):
            holders = alive & (node.device | node.host if node.host else node.device)
            length = len(node.ids)
            if not ids.startswith(node.ids[-ID_BYTES:], position + length - ID_BYTES):
                length = common_bytes(node.ids, 0, ids, position)
            if not holders or not length:
                break
            if position and holders != alive:
                held.append((alive ^ holders, position // ID_BYTES))
            if node.host and (host_only := holders & ~node.device):
                hosted.append((host_only, length // ID_BYTES))
            alive = holders
            position += length
        if position:
            held.append((alive, position // ID_BYTES))
        return held, hosted

    def match_ends(self, ids: bytes) -> Spans:
        """Return, for each slot, the longest prefix that it holds and at whose end a hit can end."""
        found: Spans = []
        alive, position = -1, 0
        while alive and (node := self._nodes.get(ids[position : position + ID_BYTES])):
            alive &= node.device | node.host
            position += common_bytes(node.ids, 0, ids, position)
            if slots := alive & node.ends:
                found.append((slots, position // ID_BYTES))
        return deepest_spans(found)

    def store(self, slot: int, run: Run) -> None:
        """Record that the worker in this slot holds a run of blocks. Those it already has are skipped."""
        device, host, ends = _masks(slot, run.tier)
        ids, position = run.ids, 0
        while position < len(ids):
            node, start, length = self._locate(ids, position)
            if node is None:
                parent = ids[position - ID_BYTES : position] if position else run.parent
                length = self._insert(parent, ids[position : position + MAX_EXTENT_BYTES], device, host, ends)
            elif node.device & device or node.host & host or node.ends & ends:
                position += length
                continue
            else:
                self._assign(
                    node, start, start + length, node.device | device, node.host | host, node.ends | ends
                )
            self._account(slot, ids[position : position + length], run.tier, 1)
            position += length

    def remove(self, slot: int, run: Run) -> None:
        """Record that the worker in this slot no longer holds a run of blocks."""
        device, host, ends = _masks(slot, run.tier)
        ids, position = run.ids, 0
        while position < len(ids):
            node, start, length = self._locate(ids, position)
            if node is not None and (node.device & device or node.host & host or node.ends & ends):
                self._assign(
                    node, start, start + length, node.device & ~device, node.host & ~host, node.ends & ~ends
                )
                self._account(slot, ids[position : position + length], run.tier, -1)
            position += length

    def count_held(self, slot: int, run: Run) -> int:
        """Return how many of a run's blocks the worker in this slot is credited with."""
        device, host, ends = _masks(slot, run.tier)
        held = position = 0
        while position < len(run.ids):
            node, _, length = self._locate(run.ids, position)
            if node is not None and (node.device & device or node.host & host or node.ends & ends):
                held += length
            position += length
        return held // ID_BYTES

    def sweep(self, budget: int) -> bool:
        """Erase retired slots from about `budget` nodes and blocks. True while there is more to do."""
        if not self._sweeping and self._retired:
            self._sweeping, self._retired = self._retired, 0
            self._unswept = list(self._nodes.values())
        dead = self._sweeping
        while self._unswept and budget > 0:
            node = self._unswept.pop()
            budget -= 1
            if (node.device & dead or node.host & dead or node.ends & dead) and node.ids:
                budget -= len(node.ids) // ID_BYTES
                self._assign(
                    node, 0, len(node.ids), node.device & ~dead, node.host & ~dead, node.ends & ~dead
                )
        if dead and not self._unswept:
            self._free_slots += [slot for slot in range(dead.bit_length()) if dead >> slot & 1]
            self._sweeping = 0
        return bool(self._sweeping or self._retired)

    def runs_of(self, slot: int) -> list[Run]:
        """Return all that a slot holds. This reads the whole tree, so it is slow."""
        bit, nodes = 1 << slot, self._nodes.values()
        runs = [Run(node.parent, node.ids) for node in nodes if node.device & bit]
        runs += [Run(node.parent, node.ids, Tier.HOST) for node in nodes if node.host & bit]
        return runs + [Run(node.parent, node.ids, Tier.HIT_END) for node in nodes if node.ends & bit]

    def blocks_of(self, slot: int) -> set[tuple[int, bytes]]:
        return {(run.tier, block) for run in self.runs_of(slot) for block in split_ids(run.ids)}

    def count_orphans(self) -> int:
        """Count the runs that no prompt can reach until their parent is stored again."""
        parents = [node.parent for node in self._nodes.values() if node.parent != NO_PARENT]
        return sum(self._lookup.find(parent)[0] is None for parent in parents)

    def _account(self, slot: int, ids: bytes, tier: Tier, sign: int) -> None:
        self.digests[slot] = update_digest(self.digests[slot], ids, tier, sign)
        counts = self.end_counts if tier is _HIT_END else self.block_counts
        counts[slot] += sign * (len(ids) // ID_BYTES)

    def _locate(self, ids: bytes, position: int) -> tuple[Node | None, int, int]:
        """Return the node with the block at `position`, its offset, and the bytes that match from there."""
        block = ids[position : position + ID_BYTES]
        node, start = self._nodes.get(block), 0
        if node is None:
            node, start = self._lookup.find(block)
            if node is None:
                return None, 0, ID_BYTES
        return node, start, common_bytes(node.ids, start, ids, position)

    def _insert(self, parent: bytes, ids: bytes, device: int, host: int, ends: int) -> int:
        """Add the leading blocks of `ids` that are not in the tree, and return their length in bytes."""
        # The first block is new, so any other that is not must be the first of its node.
        blocks = split_ids(ids)
        if not self._nodes.keys().isdisjoint(blocks):
            ids = ids[: next(at for at, block in enumerate(blocks) if block in self._nodes) * ID_BYTES]
        node = self._nodes[blocks[0]] = self._lookup.append(parent, ids, device, host, ends)
        self._join_neighbours(node)
        return len(ids)

    def _assign(self, node: Node, start: int, end: int, device: int, host: int, ends: int) -> None:
        """Set the holders of a part of a node."""
        if end < len(node.ids):
            self._split(node, end)
        if device or host or ends:
            node = self._split(node, start) if start else node
            node.device, node.host, node.ends = device, host, ends
            self._join_neighbours(node)
            return
        if not start:
            del self._nodes[node.ids[:ID_BYTES]]
        self._lookup.drop(node, start)

    def _split(self, node: Node, at: int) -> Node:
        """Cut off the blocks from this offset on, and return their node."""
        lower = Node(
            node.ids[at:], node.ids[at - ID_BYTES : at], node.device, node.host, node.ends, node.extent
        )
        node.ids = node.ids[:at]
        extent = self._lookup.nodes[node.extent]
        extent.insert(extent.index(node) + 1, lower)
        self._nodes[lower.ids[:ID_BYTES]] = lower
        if self._sweeping:
            self._unswept.append(lower)
        return lower

    def _join_neighbours(self, node: Node) -> None:
        """Merge a node with the one before or after it, where the same workers hold both."""
        extent = self._lookup.nodes[node.extent]
        position = extent.index(node)
        for at in (position + 1, position):
            if 0 < at < len(extent):
                upper, lower = extent[at - 1], extent[at]
                is_alike = (
                    upper.device == lower.device and upper.host == lower.host and upper.ends == lower.ends
                )
                if is_alike and upper.ids.endswith(lower.parent):
                    del extent[at], self._nodes[lower.ids[:ID_BYTES]]
                    upper.ids, lower.ids = upper.ids + lower.ids, b""


def _masks(slot: int, tier: Tier) -> tuple[int, int, int]:
    bit = 1 << slot
    return (bit, 0, 0) if tier is _DEVICE else (0, bit, 0) if tier is _HOST else (0, 0, bit)
