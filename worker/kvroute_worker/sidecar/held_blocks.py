"""The blocks that an engine's pages and chunks amount to, and the changes that routers have yet to hear."""

from collections import Counter
from collections.abc import Iterator
from itertools import compress, count, islice, pairwise
from operator import eq, ne

import msgspec

from kvroute_protocols.blocks import Run, Tier
from kvroute_protocols.messages import BlockEvent, Cleared, Removed, Stored


class _Change(msgspec.Struct):
    """Blocks that came to a tier, or left it, one after another."""

    is_store: bool
    tier: Tier
    ids: list[bytes]
    parents: list[bytes]


class HeldBlocks:
    """A counted set of (tier, block) pairs, from which events and snapshots are made.

    Blocks are given as a list of ids and a list of their parents, so that a run is handled in a few calls.
    The lists are kept, so the caller must not use them again.
    """

    def __init__(self) -> None:
        # By tier: each id's parent, and how many more pages or chunks than one give that id.
        self._parents: list[dict[bytes, bytes]] = [{} for _ in Tier]
        self._repeats: list[Counter[bytes]] = [Counter() for _ in Tier]
        self._ends = self._parents[Tier.HIT_END]
        self._changes: list[_Change] = []
        self._was_cleared = False

    def has(self, tier: Tier, block_id: bytes) -> bool:
        return block_id in self._parents[tier]

    def add(self, tier: Tier, ids: list[bytes], parents: list[bytes]) -> None:
        held = self._parents[tier]
        before = len(held)
        held.update(zip(ids, parents, strict=True))
        if (num_new := len(held) - before) < len(ids):
            # A dictionary keeps its order, so the new ones are its last.
            new = [*islice(reversed(held), num_new)][::-1]
            self._repeats[tier].update(Counter(ids) - Counter(new))
            ids, parents = new, [held[block_id] for block_id in new]
        self._log(True, tier, ids, parents)

    def remove(self, tier: Tier, ids: list[bytes]) -> None:
        """Take back one `add` of each of these blocks."""
        if self._repeats[tier]:
            ids = [block_id for block_id in ids if not self._drop_repeat(tier, block_id)]
        parents = list(map(self._parents[tier].pop, ids))
        if self._ends:
            other = self._parents[Tier.DEVICE if tier is Tier.HOST else Tier.HOST]
            for block_id in ids:
                if block_id in self._ends and block_id not in other:
                    self.mark_end(block_id, False)
        self._log(False, tier, ids, parents)

    def mark_end(self, block_id: bytes, is_end: bool) -> None:
        """Say whether a hit can end with a block that is held. The mark goes when the block does."""
        if not is_end and block_id in self._ends:
            self._log(False, Tier.HIT_END, [block_id], [self._ends.pop(block_id)])
        elif is_end and block_id not in self._ends:
            parent = self._parents[Tier.DEVICE].get(block_id, self._parents[Tier.HOST].get(block_id))
            if parent is not None:
                self._ends[block_id] = parent
                self._log(True, Tier.HIT_END, [block_id], [parent])

    def clear(self) -> None:
        for tier in Tier:
            self._parents[tier].clear()
            self._repeats[tier].clear()
        self._changes, self._was_cleared = [], True

    def take_events(self) -> list[BlockEvent]:
        """Return the changes since the last call, in their order."""
        events: list[BlockEvent] = [Cleared()] if self._was_cleared else []
        for change in self._changes:
            if change.is_store:
                events += map(Stored, _runs(change.ids, change.parents, change.tier))
            elif any(map(eq, change.parents, change.ids[1:])):
                # vLLM evicts a chain from its end.
                runs = _runs(change.ids[::-1], change.parents[::-1], change.tier)
                events += map(Removed, reversed(runs))
            else:
                events += map(Removed, _runs(change.ids, change.parents, change.tier))
        self.drop_events()
        return events

    def drop_events(self) -> None:
        """Forget the changes so far, which no one needs to hear."""
        self._changes, self._was_cleared = [], False

    def snapshot(self) -> list[Run]:
        return [run for tier in Tier for run in _runs(*self._columns(tier), tier)]

    def restate(self) -> None:
        """Make the next events describe everything, for a listener that starts from nothing."""
        self.drop_events()
        for tier in Tier:
            self._log(True, tier, *self._columns(tier))

    def _columns(self, tier: Tier) -> tuple[list[bytes], list[bytes]]:
        return [*self._parents[tier]], [*self._parents[tier].values()]

    def _drop_repeat(self, tier: Tier, block_id: bytes) -> bool:
        """Count a block once less if it is counted several times, and return whether it was."""
        repeats = self._repeats[tier]
        if (left := repeats.pop(block_id, 0)) > 1:
            repeats[block_id] = left - 1
        return left > 0

    def _log(self, is_store: bool, tier: Tier, ids: list[bytes], parents: list[bytes]) -> None:
        if self._changes and (last := self._changes[-1]).is_store == is_store and last.tier is tier:
            last.ids += ids
            last.parents += parents
        elif ids:
            self._changes.append(_Change(is_store, tier, ids, parents))


def _runs(ids: list[bytes], parents: list[bytes], tier: Tier) -> list[Run]:
    """Join each block to its parent's run if that comes earlier and ends there."""
    if ids and ids[:-1] == parents[1:]:
        return [Run(parents[0], b"".join(ids), tier)]
    chains: list[tuple[bytes, list[bytes]]] = []
    by_last_id: dict[bytes, list[bytes]] = {}
    for start, end in _stretches(ids, parents):
        if (chain := by_last_id.pop(parents[start], None)) is None:
            chains.append((parents[start], chain := []))
        chain += ids[start:end]
        by_last_id[ids[end - 1]] = chain
    return [Run(parent, b"".join(chain), tier) for parent, chain in chains]


def _stretches(ids: list[bytes], parents: list[bytes]) -> Iterator[tuple[int, int]]:
    """Return the bounds of the stretches in which each block is the parent of the next."""
    breaks = compress(count(1), map(ne, ids, parents[1:]))
    return pairwise([0, *breaks, len(ids)] if ids else [])
