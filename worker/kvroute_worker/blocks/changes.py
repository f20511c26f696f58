"""Turns changes to single blocks into the runs of blocks that events and snapshots carry."""

from kvroute_protocols.blocks import Run, Tier
from kvroute_protocols.messages import BlockEvent, Cleared, Removed, Stored


def chain_runs(parents: dict[bytes, bytes], tier: Tier) -> list[Run]:
    """Cut blocks (id to parent id) into runs, each after the run that holds its parent. Empties `parents`."""
    inner = set(parents.values())
    runs = []
    for block_id in [leaf for leaf in parents if leaf not in inner]:
        chain = []
        while block_id in parents:
            chain.append(block_id)
            block_id = parents.pop(block_id)
        runs.append(Run(block_id, b"".join(reversed(chain)), tier))
    return runs


class ChangeLog:
    """Collects the net change to the cache's blocks. One that came and went leaves no trace."""

    def __init__(self) -> None:
        self._stored: list[dict[bytes, bytes]] = [{} for _ in Tier]
        self._removed: list[dict[bytes, bytes]] = [{} for _ in Tier]
        self._cleared = False
        self._changed = False

    def store(self, tier: Tier, block_id: bytes, parent: bytes) -> None:
        self._changed = True
        if self._removed[tier].pop(block_id, None) is None:
            self._stored[tier][block_id] = parent

    def remove(self, tier: Tier, block_id: bytes, parent: bytes) -> None:
        self._changed = True
        if self._stored[tier].pop(block_id, None) is None:
            self._removed[tier][block_id] = parent

    def clear(self) -> None:
        self._changed = self._cleared = True
        for changes in (*self._stored, *self._removed):
            changes.clear()

    def take_events(self) -> list[BlockEvent]:
        """Return the changes: stores first, then removals from the leaves up, to leave no orphans."""
        if not self._changed:
            return []
        events: list[BlockEvent] = [Cleared()] if self._cleared else []
        self._changed = self._cleared = False
        removed: list[Run] = []
        for tier in Tier:
            if self._stored[tier]:
                events += map(Stored, chain_runs(self._stored[tier], tier))
            if self._removed[tier]:
                removed += chain_runs(self._removed[tier], tier)
        events += map(Removed, reversed(removed))
        return events
