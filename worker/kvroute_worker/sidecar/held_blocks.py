"""The blocks that an engine's pages and chunks amount to, and the changes that routers have yet to hear."""

from kvroute_protocols.blocks import ID_BYTES, Run, Tier, split_ids
from kvroute_protocols.messages import BlockEvent, Cleared, Removed, Stored
from kvroute_worker.blocks.changes import ChangeLog, chain_runs

# Each joining copies the run.
_MAX_JOINED_BYTES = 1024 * ID_BYTES


class _DistinctRuns:
    """Runs that have no block in common, with no record of each block. All have the tier DEVICE."""

    def __init__(self) -> None:
        self._by_last: dict[bytes, Run] = {}
        self._firsts: set[bytes] = set()

    def is_surely_new(self, run: Run) -> bool:
        """Whether none of the run's blocks can be here.

        An id stands for its whole prefix. So a run that overlaps another either has the other's first block,
        or begins inside it, and then its parent does not end a run.
        """
        return (not run.parent or run.parent in self._by_last) and self._firsts.isdisjoint(split_ids(run.ids))

    def add(self, run: Run) -> None:
        self._by_last[run.ids[-ID_BYTES:]] = run
        self._firsts.add(run.ids[:ID_BYTES])

    def remove(self, run: Run) -> None:
        del self._by_last[run.ids[-ID_BYTES:]]
        self._firsts.remove(run.ids[:ID_BYTES])

    def cut(self, ids: bytes, at: int) -> None:
        self.add(Run(self._by_last[ids[-ID_BYTES:]].parent, ids[:at]))
        self.add(Run(ids[at - ID_BYTES : at], ids[at:]))

    def joined(self) -> list[Run]:
        """Return the runs in as few as may be, each after the one that holds its parent."""
        # Each run is chained as if it were only its last block.
        chains = chain_runs({last: run.parent for last, run in self._by_last.items()}, Tier.DEVICE)
        return [
            Run(chain.parent, b"".join([self._by_last[last].ids for last in split_ids(chain.ids)]))
            for chain in chains
        ]


class HeldBlocks:
    """A counted set of (tier, block) pairs, from which events and snapshots are made.

    A look-up for each block would take much of a sidecar's time, so the device's are kept as whole runs.
    They are counted one by one, like all others, only once two runs may overlap or a hit's end is marked.
    """

    def __init__(self) -> None:
        self._runs: _DistinctRuns | None = _DistinctRuns()
        self._run_events: list[BlockEvent] = []
        # By tier: how many pages or chunks give each id, and its parent.
        self._copies: list[dict[bytes, int]] = [{} for _ in Tier]
        self._parents: list[dict[bytes, bytes]] = [{} for _ in Tier]
        self._ends = self._parents[Tier.HIT_END]
        self._changes = ChangeLog()

    def is_on_host(self, block_id: bytes) -> bool:
        return block_id in self._parents[Tier.HOST]

    def add(self, run: Run) -> None:
        """Count one more copy of each block in a run. A run that is all new is kept whole."""
        if not run.ids:
            return
        if run.tier is Tier.DEVICE and self._runs is not None:
            if self._runs.is_surely_new(run):
                self._runs.add(run)
                self._log(Stored, run)
                return
            self._count_each_block()
        self._count(run, 1)

    def remove(self, run: Run) -> None:
        """Take back a run that was added, or one of the parts into which it has been cut."""
        if run.ids and run.tier is Tier.DEVICE and self._runs is not None:
            self._runs.remove(run)
            self._log(Removed, run)
        else:
            self._count(run, -1)

    def cut(self, ids: bytes, at: int) -> None:
        """Cut a run on the device in two, after this many bytes of its ids."""
        if self._runs is not None:
            self._runs.cut(ids, at)

    def mark_end(self, block_id: bytes, is_end: bool) -> None:
        """Say whether a hit can end with a block that is held. The mark goes when the block does."""
        self._count_each_block()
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
        self._runs, self._run_events, self._changes = _DistinctRuns(), [Cleared()], ChangeLog()

    def take_events(self) -> list[BlockEvent]:
        events, self._run_events = self._run_events, []
        return events + self._changes.take_events()

    def snapshot(self) -> list[Run]:
        counted = [run for tier in Tier for run in chain_runs(self._parents[tier].copy(), tier)]
        return (self._runs.joined() if self._runs else []) + counted

    def restate(self) -> None:
        """Make the next events describe everything, for a listener that starts from nothing."""
        self._run_events, self._changes = [*map(Stored, self.snapshot())], ChangeLog()

    def _count_each_block(self) -> None:
        runs, self._runs = self._runs, None
        for run in runs.joined() if runs else ():
            ids = split_ids(run.ids)
            self._copies[Tier.DEVICE].update(dict.fromkeys(ids, 1))
            self._parents[Tier.DEVICE].update(zip(ids, [run.parent, *ids], strict=False))

    def _count(self, run: Run, change: int) -> None:
        """Change the count of each block's copies, and log those that appear or disappear."""
        tier, parent = run.tier, run.parent
        copies, parents = self._copies[tier], self._parents[tier]
        for block_id in split_ids(run.ids):
            copies[block_id] = count = copies.get(block_id, 0) + change
            if not count:
                del copies[block_id]
                self._changes.remove(tier, block_id, parents.pop(block_id))
                if block_id in self._ends and not any(block_id in each for each in self._copies):
                    self.mark_end(block_id, False)
            elif block_id not in parents:
                parents[block_id] = parent
                self._changes.store(tier, block_id, parent)
            parent = block_id

    def _log(self, kind: type[Stored | Removed], run: Run) -> None:
        """Note a change, in one event with the last if their runs join."""
        if self._run_events and isinstance(last := self._run_events[-1], kind):
            for first, second in ((last.run, run), (run, last.run)):
                if second.parent == first.ids[-ID_BYTES:] and len(last.run.ids) < _MAX_JOINED_BYTES:
                    self._run_events[-1] = kind(Run(first.parent, first.ids + second.ids))
                    return
        self._run_events.append(kind(run))
