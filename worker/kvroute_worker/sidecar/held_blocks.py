"""The blocks that an engine's pages and chunks amount to, and the changes that routers have yet to hear."""

from collections import Counter

from kvroute_protocols.blocks import Run, Tier
from kvroute_protocols.messages import BlockEvent
from kvroute_worker.blocks.changes import ChangeLog, chain_runs


class HeldBlocks:
    """A counted set of (tier, block) pairs, from which events and snapshots are made."""

    def __init__(self) -> None:
        # By tier: how many pages or chunks give each id, and its parent.
        self._copies: list[Counter[bytes]] = [Counter() for _ in Tier]
        self._parents: list[dict[bytes, bytes]] = [{} for _ in Tier]
        self._changes = ChangeLog()

    def has(self, tier: Tier, block_id: bytes) -> bool:
        return block_id in self._parents[tier]

    def count(self, tier: Tier, block_id: bytes, parent: bytes, change: int) -> None:
        copies = self._copies[tier]
        copies[block_id] += change
        if not copies[block_id]:
            del copies[block_id]
            self._changes.remove(tier, block_id, self._parents[tier].pop(block_id))
        elif block_id not in self._parents[tier]:
            self._parents[tier][block_id] = parent
            self._changes.store(tier, block_id, parent)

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
