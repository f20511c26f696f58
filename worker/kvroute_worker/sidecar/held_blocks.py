"""The blocks that an engine's pages and chunks amount to, and the changes that routers have yet to hear."""

from kvroute_protocols.blocks import Run, Tier
from kvroute_protocols.messages import BlockEvent
from kvroute_worker.blocks.changes import ChangeLog, chain_runs


class HeldBlocks:
    """A counted set of (tier, block) pairs, from which events and snapshots are made."""

    def __init__(self) -> None:
        # By tier: how many pages or chunks give each id, and its parent.
        self._copies: list[dict[bytes, int]] = [{} for _ in Tier]
        self._parents: list[dict[bytes, bytes]] = [{} for _ in Tier]
        self._ends = self._parents[Tier.HIT_END]
        self._changes = ChangeLog()

    def has(self, tier: Tier, block_id: bytes) -> bool:
        return block_id in self._parents[tier]

    def count(self, tier: Tier, block_id: bytes, parent: bytes, change: int) -> None:
        copies = self._copies[tier]
        copies[block_id] = count = copies.get(block_id, 0) + change
        if not count:
            del copies[block_id]
            self._changes.remove(tier, block_id, self._parents[tier].pop(block_id))
            if block_id in self._ends and not any(block_id in each for each in self._copies):
                self.mark_end(block_id, False)
        elif block_id not in self._parents[tier]:
            self._parents[tier][block_id] = parent
            self._changes.store(tier, block_id, parent)

    def mark_end(self, block_id: bytes, is_end: bool) -> None:
        """Say whether a hit can end with a block that is held. The mark goes when the block does."""
        if not is_end and block_id in self._ends:
            self._changes.remove(Tier.HIT_END, block_id, self._ends.pop(block_id))
        elif is_end and block_id not in self._ends:
            parent = self._parents[Tier.DEVICE].get(block_id, self._parents[Tier.HOST].get(block_id))
            if parent is not None:
                self._ends[block_id] = parent
                self._changes.store(Tier.HIT_END, block_id, parent)

    def clear(self) -> None:
        for tier in Tier:
            self._copies[tier].clear()
            self._parents[tier].clear()
        self._changes.clear()

    def take_events(self) -> list[BlockEvent]:
        return self._changes.take_events()

    def snapshot(self) -> list[Run]:
        return [run for tier in Tier for run in chain_runs(self._parents[tier].copy(), tier)]

    def restate(self) -> None:
        """Make the next events describe everything, for a listener that starts from nothing."""
        self._changes = ChangeLog()
        for tier in Tier:
            for block_id, parent in self._parents[tier].items():
                self._changes.store(tier, block_id, parent)
