"""Keeps one worker's part of the index equal to its pool, and notices when it is not.

    exact ──(a batch stays missing, a digest differs, an audit fails)──▶ resyncing
    resyncing ──(a snapshot has filled a spare slot, which takes the old one's place)──▶ exact

Messages are only taken in; `advance` does the work, a bounded amount at a time.
"""

from collections import deque
from collections.abc import Callable, Iterator

import msgspec

from kvroute_protocols.blocks import ID_BYTES, Run, Tier
from kvroute_protocols.messages import BlockEvent, Removed, Snapshot, Stored
from kvroute_router.core.index.tree import PrefixIndex

# How long a batch may be late before it counts as lost.
GAP_GRACE_S = 0.25
SNAPSHOT_RETRY_S = 2.0
MAX_SNAPSHOT_RETRY_S = 30.0
# Between one repair and the next, so that a worker that cannot be followed does not flood the bus.
MIN_RESYNC_INTERVAL_S = 0.5
MAX_WAITING_BATCHES = 4096
DIGEST_HISTORY_BATCHES = 256
_SLICE_BYTES = 1024 * ID_BYTES


class Audit(msgspec.Struct):
    """A comparison in progress. It is done once `missing` is set."""

    nonce: int
    snapshot: Snapshot | None = None
    compare_by_s: float = float("inf")
    # Pairs in the pool and not the index, and the other way round.
    missing: int | None = None
    extra: int = 0


class IndexSync:
    """Applies one worker's events in order, checks its digests, and repairs from snapshots."""

    def __init__(self, index: PrefixIndex, on_new_slot: Callable[[int], None]) -> None:
        self._index = index
        self._on_new_slot = on_new_slot
        self.slot = index.open_slot()
        on_new_slot(self.slot)
        self.seq = 0
        self.resyncing = False
        self.gaps = self.digest_mismatches = self.snapshots = self.batches_applied = 0
        # How many blocks its events have removed, for estimates that go by how far the pool has turned over.
        self.evicted_blocks = 0
        # Told of every run that leaves the worker's pool.
        self.on_removed: Callable[[Run], None] | None = None
        self._waiting: dict[int, list[BlockEvent]] = {}
        self._highest_seq = 0
        self._missing_since_s: float | None = None
        # The digests after the latest batches, ending with `seq`, and a claim that is still ahead of it.
        self._digests = deque([0], maxlen=DIGEST_HISTORY_BATCHES)
        self._claim: tuple[int, int] | None = None
        self._snapshot: Snapshot | None = None
        self._spare_slot: int | None = None
        self._nonce = self._first_repair_nonce = 0
        self._ask_at_s = float("-inf")
        self._retry_s = SNAPSHOT_RETRY_S
        self._audit: Audit | None = None
        self._work: Iterator[int] | None = None
        self._now = 0.0

    def on_first_heartbeat(self, seq: int, digest: int) -> None:
        if digest == 0:
            self.seq = self._highest_seq = seq
        else:
            self.resync()

    def on_heartbeat(self, seq: int, digest: int) -> None:
        self._highest_seq = max(self._highest_seq, seq)
        if seq <= self.seq:
            self._check(seq, digest)
        elif self._claim is None:
            # Keep the older claim: an index that always lags would never reach the newest.
            self._claim = seq, digest

    def on_batch(self, seq: int, events: list[BlockEvent]) -> None:
        if seq > self.seq:
            self._highest_seq = max(self._highest_seq, seq)
            self._waiting[seq] = events
            if len(self._waiting) > MAX_WAITING_BATCHES:
                del self._waiting[next(iter(self._waiting))]

    def on_snapshot(self, snapshot: Snapshot, now: float) -> None:
        if self._audit is not None and snapshot.nonce == self._audit.nonce:
            self._audit.snapshot = snapshot
            self._audit.compare_by_s = now + GAP_GRACE_S
        # The answer to any request of this repair will do, or a slow worker would never be heard.
        elif self.resyncing and self._snapshot is None and snapshot.nonce >= self._first_repair_nonce:
            self._snapshot = snapshot

    def on_tick(self, now: float) -> None:
        """Start a repair if a batch of events has been missing for longer than its grace."""
        self._now = now
        behind = self._highest_seq > self.seq and self.seq + 1 not in self._waiting and self._work is None
        if not behind or self.resyncing or self._audit is not None:
            self._missing_since_s = None
        elif self._missing_since_s is None:
            self._missing_since_s = now
        elif now - self._missing_since_s >= GAP_GRACE_S:
            self.gaps += 1
            self.resync()

    def resync(self) -> None:
        if not self.resyncing:
            self.resyncing = True
            self._first_repair_nonce = self._nonce + 1

    def take_snapshot_request(self, now: float) -> int | None:
        """Return the nonce of a snapshot to ask for, if it is time to."""
        if not self.resyncing or self._snapshot is not None or now < self._ask_at_s:
            return None
        self._ask_at_s = now + self._retry_s
        self._retry_s = min(2 * self._retry_s, MAX_SNAPSHOT_RETRY_S)
        self._nonce += 1
        return self._nonce

    def begin_audit(self) -> Audit | None:
        """Hold events back until the snapshot with this nonce is here. None if now is not the time."""
        if self.resyncing or self._audit is not None:
            return None
        self._nonce += 1
        self._audit = Audit(self._nonce)
        return self._audit

    def end_audit(self, audit: Audit) -> None:
        if self._audit is audit:
            self._audit = None

    def advance(self, budget_blocks: int) -> int:
        """Work for about this many blocks. Returns the budget left: above 0 only if all is done."""
        if self._work is None:
            self._work = self._run()
        for blocks in self._work:
            budget_blocks -= blocks
            if budget_blocks <= 0:
                return budget_blocks
        self._work = None
        return budget_blocks

    def close(self) -> None:
        self._work = iter(())
        self._waiting.clear()
        self._snapshot = self._audit = None
        for slot in (self.slot, self._spare_slot):
            if slot is not None:
                self._index.retire_slot(slot)

    def _run(self) -> Iterator[int]:
        """Do whatever is due, in order, and yield the cost of each slice of work in blocks."""
        while True:
            audit = self._audit
            if self._snapshot is not None:
                yield from self._load(self._snapshot)
            elif self.resyncing or (audit is not None and audit.snapshot is None):
                return
            elif self.seq + 1 in self._waiting and not (
                audit and audit.snapshot and audit.snapshot.seq <= self.seq
            ):
                yield from self._apply(self._waiting.pop(self.seq + 1))
            elif (
                audit
                and audit.snapshot
                and (audit.snapshot.seq <= self.seq or self._now >= audit.compare_by_s)
            ):
                yield from self._compare(audit, audit.snapshot)
            else:
                return

    def _apply(self, events: list[BlockEvent]) -> Iterator[int]:
        """Apply the next batch of events, and yield the cost of each slice of work in blocks."""
        for event in events:
            if isinstance(event, Stored):
                for run in _slices(event.run):
                    self._index.store(self.slot, run)
                    yield _cost(run)
            elif isinstance(event, Removed):
                for run in _slices(event.run):
                    self._index.remove(self.slot, run)
                    if run.tier is not Tier.HIT_END:
                        self.evicted_blocks += len(run.ids) // ID_BYTES
                        if self.on_removed is not None:
                            self.on_removed(run)
                    yield _cost(run)
            else:
                self.evicted_blocks += self._index.block_counts.item(self.slot)
                self._move_to(self._index.open_slot())
        self.seq += 1
        self.batches_applied += 1
        self._missing_since_s = None
        self._digests.append(self._index.digests[self.slot])
        self._check_claim()

    def _load(self, snapshot: Snapshot) -> Iterator[int]:
        """Fill a spare slot from a snapshot, a slice at a time, and then make it the worker's."""
        self._spare_slot = spare = self._index.open_slot()
        for whole in snapshot.runs:
            for run in _slices(whole):
                self._index.store(spare, run)
                yield _cost(run)
        self._move_to(spare)
        self._spare_slot = self._snapshot = None
        self.seq = snapshot.seq
        self.snapshots += 1
        self.resyncing = False
        self._waiting = {seq: events for seq, events in self._waiting.items() if seq > self.seq}
        self._digests.clear()
        self._digests.append(self._index.digests[spare])
        self._ask_at_s, self._retry_s = self._now + MIN_RESYNC_INTERVAL_S, SNAPSHOT_RETRY_S
        self._check_claim()

    def _compare(self, audit: Audit, snapshot: Snapshot) -> Iterator[int]:
        """Count where the index and a snapshot differ, in slices, and start a repair if they do."""
        in_pool = in_both = 0
        for whole in snapshot.runs:
            for run in _slices(whole):
                in_pool += len(run.ids) // ID_BYTES
                in_both += self._index.count_held(self.slot, run)
                yield _cost(run)
        audit.missing = in_pool - in_both
        audit.extra = int(self._index.block_counts[self.slot]) + self._index.end_counts[self.slot] - in_both
        self.end_audit(audit)
        if audit.missing or audit.extra:
            self.resync()

    def _move_to(self, slot: int) -> None:
        self._index.retire_slot(self.slot)
        self.slot = slot
        self._on_new_slot(slot)

    def _check_claim(self) -> None:
        if self._claim is not None and self._claim[0] <= self.seq:
            claim, self._claim = self._claim, None
            self._check(*claim)

    def _check(self, seq: int, digest: int) -> None:
        age = self.seq - seq
        # During an audit a repair would hide what the audit is there to report.
        if self.resyncing or self._audit is not None or age >= len(self._digests):
            return
        if self._digests[-1 - age] != digest:
            self.digest_mismatches += 1
            self.resync()


def _cost(run: Run) -> int:
    """Return the work of a run in blocks, with its fixed overhead counted as a few."""
    return 8 + len(run.ids) // ID_BYTES


def _slices(run: Run) -> Iterator[Run]:
    yield run if len(run.ids) <= _SLICE_BYTES else Run(run.parent, run.ids[:_SLICE_BYTES], run.tier)
    for start in range(_SLICE_BYTES, len(run.ids), _SLICE_BYTES):
        yield Run(run.ids[start - ID_BYTES : start], run.ids[start : start + _SLICE_BYTES], run.tier)
