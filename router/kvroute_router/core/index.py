"""Which workers hold which blocks: a path-compressed radix tree over block ids.

A node is a run of blocks with the same holders, kept as bit masks of slots. There are no child pointers: an
id stands for its whole prefix, so one table from id to node finds every edge. That also lets an event name a
block in the middle of a run, and keeps a run whose parent is gone until the parent returns.
"""

from collections import deque
from itertools import repeat

import msgspec
import numpy as np

from kvroute_protocols.blocks import ID_BYTES, NO_PARENT, Run, Tier, split_ids, update_digest
from kvroute_router.core.chains import Ints, Spans, common_bytes


# Without `gc=False` every full collection would walk one table entry per block.
class _Node(msgspec.Struct, gc=False, eq=False):
    ids: bytearray
    parent: bytes
    device: int
    host: int
    # The first id of the run that was last split off this one's end, to join them again.
    sequel: bytes = b""


class PrefixIndex:
    def __init__(self) -> None:
        self._node_of: dict[bytes, _Node] = {}
        self._nodes: set[_Node] = set()
        # By slot, over the distinct (tier, block) pairs that it holds.
        self.digests: list[int] = []
        self.block_counts: Ints = np.zeros(0, np.int64)
        self._free_slots: list[int] = []
        self._retired = 0
        self._sweeping = 0
        self._unswept: list[_Node] = []

    @property
    def num_nodes(self) -> int:
        return len(self._nodes)

    @property
    def num_blocks(self) -> int:
        return len(self._node_of)

    def open_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self.digests.append(0)
        self.block_counts = np.append(self.block_counts, 0)
        return len(self.digests) - 1

    def retire_slot(self, slot: int) -> None:
        """Give up a slot. `sweep` erases its blocks, and until then matches may still name it."""
        self._retired |= 1 << slot
        self.digests[slot] = self.block_counts[slot] = 0

    def match(self, ids: bytes) -> tuple[Spans, Spans]:
        """How many leading blocks of a prompt each slot holds, and how many of those only in host memory."""
        held: Spans = []
        hosted: Spans = []
        alive, position, find = -1, 0, self._node_of.get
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

    def store(self, slot: int, run: Run) -> None:
        device, host = _masks(slot, run.tier)
        ids, position = run.ids, 0
        while position < len(ids):
            node, start, length = self._locate(ids, position)
            if node is None:
                parent = ids[position - ID_BYTES : position] if position else run.parent
                length = self._insert(parent, ids[position:], device, host)
            elif node.device & device or node.host & host:
                position += length
                continue
            else:
                self._assign(node, start, start + length, node.device | device, node.host | host)
            self._account(slot, ids[position : position + length], run.tier, 1)
            position += length

    def remove(self, slot: int, run: Run) -> None:
        device, host = _masks(slot, run.tier)
        ids, position = run.ids, 0
        while position < len(ids):
            node, start, length = self._locate(ids, position)
            if node is not None and (node.device & device or node.host & host):
                self._assign(node, start, start + length, node.device & ~device, node.host & ~host)
                self._account(slot, ids[position : position + length], run.tier, -1)
            position += length

    def count_held(self, slot: int, run: Run) -> int:
        device, host = _masks(slot, run.tier)
        held = position = 0
        while position < len(run.ids):
            node, _, length = self._locate(run.ids, position)
            if node is not None and (node.device & device or node.host & host):
                held += length
            position += length
        return held // ID_BYTES

    def sweep(self, budget: int) -> bool:
        """Erase retired slots from about `budget` nodes and blocks. True while there is more to do."""
        if not self._sweeping and self._retired:
            self._sweeping, self._retired = self._retired, 0
            self._unswept = list(self._nodes)
        dead = self._sweeping
        while self._unswept and budget > 0:
            node = self._unswept.pop()
            budget -= 1
            if (node.device & dead or node.host & dead) and node.ids:
                budget -= len(node.ids) // ID_BYTES
                self._assign(node, 0, len(node.ids), node.device & ~dead, node.host & ~dead)
        if dead and not self._unswept:
            self._free_slots += [slot for slot in range(dead.bit_length()) if dead >> slot & 1]
            self._sweeping = 0
        return bool(self._sweeping or self._retired)

    def runs_of(self, slot: int) -> list[Run]:
        """Read from the whole tree, so slow."""
        bit = 1 << slot
        runs = [Run(node.parent, bytes(node.ids)) for node in self._nodes if node.device & bit]
        return runs + [
            Run(node.parent, bytes(node.ids), Tier.HOST) for node in self._nodes if node.host & bit
        ]

    def blocks_of(self, slot: int) -> set[tuple[Tier, bytes]]:
        return {(run.tier, block) for run in self.runs_of(slot) for block in split_ids(run.ids)}

    def count_orphans(self) -> int:
        """Runs that no prompt can reach until their parent is stored again."""
        return sum(node.parent != NO_PARENT and node.parent not in self._node_of for node in self._nodes)

    def _account(self, slot: int, ids: bytes, tier: Tier, sign: int) -> None:
        self.digests[slot] = update_digest(self.digests[slot], ids, tier, sign)
        self.block_counts[slot] += sign * (len(ids) // ID_BYTES)

    def _locate(self, ids: bytes, position: int) -> tuple[_Node | None, int, int]:
        """The node with the block at `position`, its offset there, and the bytes that match from there."""
        block = ids[position : position + ID_BYTES]
        node = self._node_of.get(block)
        if node is None:
            return None, 0, ID_BYTES
        # Eviction takes leaves first, so a block that does not open its node is usually near the end.
        start = 0 if node.ids.startswith(block) else node.ids.rfind(block)
        return node, start, common_bytes(node.ids, start, ids, position)

    def _insert(self, parent: bytes, ids: bytes, device: int, host: int) -> int:
        """Add the leading blocks of `ids` that are not in the tree, and return their length in bytes."""
        blocks = split_ids(ids)
        if not self._node_of.keys().isdisjoint(blocks):
            del blocks[next(at for at, block in enumerate(blocks) if block in self._node_of) :]
            ids = ids[: len(blocks) * ID_BYTES]
        node = self._node_of.get(parent)
        if node is not None and node.device == device and node.host == host and node.ids.endswith(parent):
            node.ids += ids
        else:
            node = _Node(bytearray(ids), parent, device, host)
            self._nodes.add(node)
        self._node_of.update(zip(blocks, repeat(node)))
        return len(ids)

    def _assign(self, node: _Node, start: int, end: int, device: int, host: int) -> None:
        """Set the holders of a part of a node."""
        if end < len(node.ids):
            node, _ = self._split(node, end)
        if not device and not host:
            deque(map(self._node_of.pop, split_ids(node.ids[start:]), repeat(None)), maxlen=0)
            del node.ids[start:]
            if not start:
                self._nodes.remove(node)
            return
        if start:
            _, node = self._split(node, start)
        node.device, node.host = device, host
        if upper := self._node_of.get(node.parent):
            node = self._join(upper, node) or node
        if lower := self._node_of.get(node.sequel):
            self._join(node, lower)

    def _split(self, node: _Node, at: int) -> tuple[_Node, _Node]:
        """The upper and lower halves. The shorter one moves, since each of its blocks is a table write."""
        last, first = bytes(node.ids[at - ID_BYTES : at]), bytes(node.ids[at : at + ID_BYTES])
        if 2 * at < len(node.ids):
            moved = _Node(node.ids[:at], node.parent, node.device, node.host, first)
            del node.ids[:at]
            node.parent = last
            halves = moved, node
        else:
            moved = _Node(node.ids[at:], last, node.device, node.host, node.sequel)
            del node.ids[at:]
            node.sequel = first
            halves = node, moved
        self._nodes.add(moved)
        self._node_of.update(zip(split_ids(moved.ids), repeat(moved)))
        if self._sweeping:
            self._unswept.append(moved)
        return halves

    def _join(self, upper: _Node, lower: _Node) -> _Node | None:
        """One node for both, if they are neighbours with the same holders."""
        if upper.device != lower.device or upper.host != lower.host or upper is lower:
            return None
        if upper.ids[-ID_BYTES:] != lower.parent:
            return None
        if len(upper.ids) < len(lower.ids):
            kept, moved = lower, upper
            lower.ids[:0] = upper.ids
            lower.parent = upper.parent
        else:
            kept, moved = upper, lower
            upper.ids += lower.ids
            upper.sequel = lower.sequel
        self._node_of.update(zip(split_ids(moved.ids), repeat(kept)))
        self._nodes.remove(moved)
        moved.ids.clear()
        return kept


def _masks(slot: int, tier: Tier) -> tuple[int, int]:
    return (1 << slot, 0) if tier == Tier.DEVICE else (0, 1 << slot)
