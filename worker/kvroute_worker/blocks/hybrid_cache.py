"""A prefix cache that behaves like a hybrid model's on vLLM, for the mock engine and the simulator.

A hit can end only at a point where the windows and states were kept: at the end of an earlier prompt, or
where one matched further than it could hit. Each point takes blocks of the same pool, and is evicted as the
prompt's own blocks are. Windows that overlap share no blocks here, as they do on vLLM.
"""

from collections.abc import Sequence
from itertools import takewhile

from kvroute_protocols.blocks import ID_BYTES, NO_PARENT, Run, Tier, split_ids
from kvroute_worker.blocks.block_cache import BlockCache
from kvroute_worker.blocks.changes import ChangeLog, chain_runs

# A point's blocks are named by the id of the block that it follows, a number, and that block's parent.
_NUMBER_BYTES = 4


class _PointLog(ChangeLog):
    """Reports a point as a mark on the block that it follows, and not as blocks."""

    def __init__(self) -> None:
        super().__init__()
        # The block that each point follows, with that block's parent. The least recently used is first.
        self.points: dict[bytes, bytes] = {}
        # Those from which a conversation has gone on.
        self.passed: set[bytes] = set()
        self.num_point_blocks = 0

    def store(self, tier: Tier, block_id: bytes, parent: bytes) -> None:
        """Log a stored block. The first block of a window or state is logged as a hit's end."""
        if len(block_id) == ID_BYTES:
            super().store(tier, block_id, parent)
            return
        self.num_point_blocks += 1
        end, number, parent = _split(block_id)
        if not number:
            self.points[end] = parent
            super().store(Tier.HIT_END, end, parent)

    def remove(self, tier: Tier, block_id: bytes, parent: bytes) -> None:
        """Log a removed block. Losing the first block of a window or state removes its hit's end."""
        if len(block_id) == ID_BYTES:
            super().remove(tier, block_id, parent)
            return
        self.num_point_blocks -= 1
        end, number, _ = _split(block_id)
        if not number:
            super().remove(Tier.HIT_END, end, self.points.pop(end))
            self.passed.discard(end)


class HybridCache(BlockCache):
    """`point_blocks` is what one point takes."""

    def __init__(self, num_blocks: int, num_host_blocks: int, point_blocks: int) -> None:
        super().__init__(num_blocks, num_host_blocks)
        self._changes = self._log = _PointLog()
        self._point_blocks = point_blocks
        self._pool_blocks = num_blocks + num_host_blocks

    @property
    def usable_blocks(self) -> int:
        """How many blocks of prompts the pool can keep, beside the points that present conversations use.

        Points that are older than every conversation's last one are evicted first, so they do not count.
        """
        log = self._log
        num_old = sum(1 for _ in takewhile(log.passed.__contains__, log.points))
        prompt_blocks = self.num_cached - log.num_point_blocks
        in_use = prompt_blocks + (len(log.points) - num_old) * self._point_blocks
        return self._pool_blocks * prompt_blocks // max(1, in_use)

    def longest_hit(self, ids: Sequence[bytes]) -> int:
        return next(
            (count for count in range(self.match(ids), 0, -1) if ids[count - 1] in self._log.points), 0
        )

    def keep_points(self, ids: Sequence[bytes], hit: int, matched: int) -> list[int]:
        """Keep a new request's points as far as there is room, and return the blocks that it must release.

        `ids` are its blocks that could have been hits, of which `matched` were cached and `hit` were used.
        """
        if hit:
            self.release(self._keep(ids, hit))
        if 0 < hit < len(ids) and (end := ids[hit - 1]) in self._log.points:
            self._log.points[end] = self._log.points.pop(end)
            self._log.passed.add(end)
        return [block for count in sorted({matched, len(ids)} - {0}) for block in self._keep(ids, count)]

    def snapshot(self) -> list[Run]:
        runs = chain_runs(self._log.points.copy(), Tier.HIT_END)
        for tier, held in ((Tier.DEVICE, self._device), (Tier.HOST, self._host)):
            runs += chain_runs({each: self._parents[each] for each in held if len(each) == ID_BYTES}, tier)
        return runs

    def contents(self) -> set[tuple[Tier, bytes]]:
        return {(run.tier, block) for run in self.snapshot() for block in split_ids(run.ids)}

    def _keep(self, ids: Sequence[bytes], count: int) -> list[int]:
        """Take a reference to the point after `count` blocks, storing what is missing of it."""
        parent = ids[count - 2] if count > 1 else NO_PARENT
        # Number 0 stands for the point. It comes last, so that it is the first to be evicted.
        names = [
            ids[count - 1] + n.to_bytes(_NUMBER_BYTES) + parent for n in reversed(range(self._point_blocks))
        ]
        held = self.match(names)
        if self.num_needed(names[:held], take_pinned=False) + len(names) - held > self.num_available(
            take_pinned=False
        ):
            return []
        blocks = self.acquire(names[:held]) + self.allocate(len(names) - held)
        for index in range(held, len(names)):
            if (holder := self.register(blocks[index], names, index)) != blocks[index]:
                self.release([blocks[index]])
                blocks[index] = holder
        return blocks


def _split(name: bytes) -> tuple[bytes, int, bytes]:
    return (
        name[:ID_BYTES],
        int.from_bytes(name[ID_BYTES : ID_BYTES + _NUMBER_BYTES]),
        name[ID_BYTES + _NUMBER_BYTES :],
    )
