"""The prefix cache: which block holds which prefix, who uses it, and what is evicted next.

A device block is free, in use (it has references) or idle (cached, with none). An id names at most one block,
in one tier. A chain is always released from its end, so a block is never older than its children, and plain
LRU order evicts leaves first. Evicted blocks move to the host tier in that same order.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from kvroute_protocols.blocks import NO_PARENT, Run, Tier
from kvroute_protocols.messages import BlockEvent
from kvroute_worker.blocks.allocator import Allocator, OutOfBlocksError
from kvroute_worker.blocks.changes import ChangeLog, chain_runs

Swaps = list[tuple[int, int]]


class BlockCache:
    """A block counts as cached once it is scheduled. After the step, call `commit` or `roll_back`."""

    def __init__(self, num_blocks: int, num_host_blocks: int = 0) -> None:
        self.num_blocks = num_blocks
        self.evicted_blocks = self.offloaded_blocks = self.restored_blocks = 0
        self._allocator = Allocator(num_blocks)
        self._host_allocator = Allocator(num_host_blocks)
        self._references = [0] * num_blocks
        self._ids: list[bytes | None] = [None] * num_blocks
        self._parents: dict[bytes, bytes] = {}
        self._device: dict[bytes, int] = {}
        # These three are in order of eviction. Pinned idle blocks go only when no others are left.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_pinned: OrderedDict[int, None] = OrderedDict()
        self._host: OrderedDict[bytes, int] = OrderedDict()
        self._pins: Counter[bytes] = Counter()
        self._changes = ChangeLog()
        # What the coming step must write. Swaps map a host block to a device block.
        self._unwritten: list[bytes] = []
        self._swap_out: dict[int, int] = {}
        self._swap_in: dict[int, int] = {}

    @property
    def num_active(self) -> int:
        return self.num_blocks - self.num_available(take_pinned=True)

    @property
    def num_cached(self) -> int:
        return len(self._parents)

    @property
    def num_pinned(self) -> int:
        return len(self._pins)

    def num_available(self, *, take_pinned: bool) -> int:
        """Return how many blocks `allocate` could give, with or without evicting pinned ones."""
        return self._allocator.num_free + len(self._idle) + (len(self._idle_pinned) if take_pinned else 0)

    def match(self, ids: Sequence[bytes]) -> int:
        """Return how many of the leading blocks are cached, in either tier."""
        for index, block_id in enumerate(ids):
            if block_id not in self._parents:
                return index
        return len(ids)

    def locate(self, block_id: bytes) -> tuple[Tier, int]:
        if block_id in self._device:
            return Tier.DEVICE, self._device[block_id]
        return Tier.HOST, self._host[block_id]

    def num_needed(self, hits: Sequence[bytes], *, take_pinned: bool) -> int:
        """Return by how much `num_available` would fall if these cached blocks were acquired."""
        blocks = map(self._device.get, hits)
        return sum(
            block is None or block in self._idle or (take_pinned and block in self._idle_pinned)
            for block in blocks
        )

    def acquire(self, hits: Sequence[bytes]) -> list[int]:
        """Take a reference to each of these cached blocks, bringing back those in the host tier."""
        if self.num_needed(hits, take_pinned=True) > self.num_available(take_pinned=True):
            raise OutOfBlocksError(f"There is no room to use {len(hits)} cached blocks.")
        # Every hit is made safe from eviction before any room is made.
        offloaded = {}
        for block_id in hits:
            if block_id in self._device:
                self._reference(self._device[block_id])
            else:
                offloaded[block_id] = self._host.pop(block_id)
        for block_id, block in zip(offloaded, self.allocate(len(offloaded)), strict=True):
            self._swap_in[offloaded[block_id]] = block
            self._changes.remove(Tier.HOST, block_id, self._parents[block_id])
            self._store(block, block_id, self._parents[block_id])
        self.restored_blocks += len(offloaded)
        return [self._device[block_id] for block_id in hits]

    def allocate(self, count: int) -> list[int]:
        """Return empty blocks with one reference each, evicting cached ones as needed."""
        if count > self.num_available(take_pinned=True):
            raise OutOfBlocksError(
                f"Asked for {count} blocks; {self.num_active} of {self.num_blocks} are in use."
            )
        blocks = self._allocator.allocate(min(count, self._allocator.num_free))
        blocks += [self._evict() for _ in range(count - len(blocks))]
        for block in blocks:
            self._references[block] = 1
        return blocks

    def register(self, block: int, ids: Sequence[bytes], index: int) -> int:
        """Record that the coming step writes `ids[index]` to `block`, and return the block.

        If another block has that id, that one is returned with a new reference, and `block` stays uncached.
        """
        block_id = ids[index]
        if block_id in self._device:
            self._reference(self._device[block_id])
            return self._device[block_id]
        if block_id in self._host:
            self._drop(block_id)
        self._store(block, block_id, ids[index - 1] if index else NO_PARENT)
        return block

    def release(self, blocks: Sequence[int]) -> None:
        """Give up one reference to each block of a chain."""
        uncached = []
        for block in reversed(blocks):
            self._references[block] -= 1
            if not self._references[block]:
                block_id = self._ids[block]
                if block_id is None:
                    uncached.append(block)
                else:
                    (self._idle_pinned if block_id in self._pins else self._idle)[block] = None
        if uncached:
            self._allocator.free(uncached)

    def swaps(self) -> tuple[Swaps, Swaps]:
        """Return the (device, host) pairs to swap out, and then in, before anything else is written."""
        if not (self._swap_out or self._swap_in):
            return [], []
        return (
            [(block, host_block) for host_block, block in self._swap_out.items()],
            [(block, host_block) for host_block, block in self._swap_in.items()],
        )

    def commit(self) -> None:
        """Record that the step has written its blocks and made its swaps."""
        if self._unwritten:
            # Only now, since a swap out into one of these would have run before it was read.
            self._host_allocator.free(list(self._swap_in))
            self._swap_in.clear()
            self._swap_out.clear()
            self._unwritten.clear()

    def roll_back(self) -> None:
        """Forget every block that should have been written since the last commit."""
        for block_id in self._unwritten:
            if block_id in self._parents:
                self._drop(block_id)
        self.commit()

    def pin(self, ids: Sequence[bytes]) -> None:
        """Evict the blocks of this prefix last, whether they are cached now or later."""
        self._pins.update(ids)
        self._requeue(ids)

    def unpin(self, ids: Sequence[bytes]) -> None:
        for block_id in ids:
            self._pins[block_id] -= 1
            if not self._pins[block_id]:
                del self._pins[block_id]
        self._requeue(ids)

    def clear(self) -> None:
        """Forget every block that no request is using."""
        for block_id in list(self._parents):
            if block_id in self._host or not self._references[self._device[block_id]]:
                self._drop(block_id)
        if not self._parents:
            self._changes.clear()

    def take_events(self) -> list[BlockEvent]:
        return self._changes.take_events()

    def snapshot(self) -> list[Run]:
        return [
            run
            for tier, held in ((Tier.DEVICE, self._device), (Tier.HOST, self._host))
            for run in chain_runs({block_id: self._parents[block_id] for block_id in held}, tier)
        ]

    def contents(self) -> set[tuple[Tier, bytes]]:
        on_device = {(Tier.DEVICE, block_id) for block_id in self._ids if block_id is not None}
        return on_device | {(Tier.HOST, block_id) for block_id in self._host}

    def leaks(self) -> dict[str, int]:
        """Return counts that must all be zero when no request is present."""
        device, host = self._allocator, self._host_allocator
        return {
            "block references": sum(map(abs, self._references)),
            "device blocks neither free nor cached": device.num_blocks - device.num_free - len(self._device),
            "host blocks neither free nor cached": host.num_blocks - host.num_free - len(self._host),
            "active blocks": self.num_active,
            "unwritten blocks": len(self._unwritten),
        }

    def _reference(self, block: int) -> None:
        if not self._references[block]:
            self._dequeue(block)
        self._references[block] += 1

    def _dequeue(self, block: int) -> None:
        del (self._idle if block in self._idle else self._idle_pinned)[block]

    def _requeue(self, ids: Sequence[bytes]) -> None:
        blocks = [self._device[block_id] for block_id in ids if block_id in self._device]
        for block in blocks:
            self._reference(block)
        self.release(blocks)

    def _store(self, block: int, block_id: bytes, parent: bytes) -> None:
        self._ids[block] = block_id
        self._device[block_id] = block
        self._parents[block_id] = parent
        self._unwritten.append(block_id)
        self._changes.store(Tier.DEVICE, block_id, parent)

    def _drop(self, block_id: bytes) -> None:
        """Remove a block from the cache, in whichever tier it is."""
        tier, block = self.locate(block_id)
        self._changes.remove(tier, block_id, self._parents.pop(block_id))
        if tier is Tier.HOST:
            del self._host[block_id]
            self._swap_out.pop(block, None)
            self._host_allocator.free([block])
            return
        del self._device[block_id]
        self._ids[block] = None
        if not self._references[block]:
            self._dequeue(block)
            self._allocator.free([block])

    def _evict(self) -> int:
        """Free and return the longest idle block, and move its contents to the host tier if possible."""
        block, _ = (self._idle or self._idle_pinned).popitem(last=False)
        block_id, self._ids[block] = self._ids[block], None
        assert block_id is not None
        del self._device[block_id]
        self._changes.remove(Tier.DEVICE, block_id, self._parents[block_id])
        self.evicted_blocks += 1
        if self._host and not self._host_allocator.num_free:
            self._drop(next(iter(self._host)))
        if self._host_allocator.num_free:
            (self._host[block_id],) = self._host_allocator.allocate(1)
            self._swap_out[self._host[block_id]] = block
            self._unwritten.append(block_id)
            self._changes.store(Tier.HOST, block_id, self._parents[block_id])
            self.offloaded_blocks += 1
        else:
            del self._parents[block_id]
        return block
