"""Feeds events and snapshots to each worker's IndexSync, a slice at a time, and audits the result."""

import asyncio
from contextlib import suppress

import msgspec

from kvroute_protocols.messages import EventBatch, Snapshot, SnapshotRequest
from kvroute_router.core.placer import Placer
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership

# About half a millisecond of work, after which the event loop gets a turn.
SLICE_BLOCKS = 1024
# Spreads out the replies when a router starts beside a large, warm fleet.
MAX_SNAPSHOT_REQUESTS_PER_TICK = 32
AUDIT_TIMEOUT_S = 5.0
MAX_CONCURRENT_AUDITS = 16
_AUDIT_POLL_S = 0.005


class WorkerAudit(msgspec.Struct, kw_only=True):
    """How the index differs from one worker's cache."""

    id: int
    # Blocks in the pool but not the index, and the other way round. None if they could not be compared.
    missing: int | None = None
    extra: int | None = None
    # What the comparison could not see.
    note: str | None = None


class AuditReport(msgspec.Struct, kw_only=True):
    """The result of comparing the index with every worker's cache."""

    ok: bool
    workers: list[WorkerAudit]
    # Indexed runs whose parent block is on no worker. They are harmless, and match again if it returns.
    orphan_runs: int


class Indexer:
    """Applies events from several queues in turn, so that one worker's flood delays only its own queue."""

    def __init__(self, router_id: int, membership: Membership, placer: Placer, num_queues: int) -> None:
        self._router_id = router_id
        self._members = membership.members
        self._placer = placer
        self._follows_events = placer.settings.follows_events
        self._queues: list[dict[Member, None]] = [{} for _ in range(num_queues)]
        self._next_queue = 0
        self._pumping = False
        self._audits = asyncio.Semaphore(MAX_CONCURRENT_AUDITS)
        membership.on_leave.append(self._on_leave)
        if self._follows_events:
            membership.on_join.append(self._on_join)
            membership.on_beat.append(self._on_beat)

    @property
    def idle(self) -> bool:
        return not self._pumping

    def on_batch(self, batch: EventBatch) -> None:
        if member := self._current(batch.worker, batch.epoch):
            member.worker.sync.on_batch(batch.seq, batch.events)
            self._schedule(member)

    def on_snapshot(self, snapshot: Snapshot, now: float) -> None:
        if member := self._current(snapshot.worker, snapshot.epoch):
            member.worker.sync.on_snapshot(snapshot, now)
            self._schedule(member)

    def on_tick(self, now: float) -> None:
        requests = 0
        for member in self._members.values():
            sync = member.worker.sync
            sync.on_tick(now)
            if requests < MAX_SNAPSHOT_REQUESTS_PER_TICK and (nonce := sync.take_snapshot_request(now)):
                member.send(SnapshotRequest(router=self._router_id, nonce=nonce))
                requests += 1

    async def audit(self) -> AuditReport:
        workers = await asyncio.gather(*map(self._audit_worker, list(self._members.values())))
        ok = all(each.missing == each.extra == 0 for each in workers)
        return AuditReport(ok=ok, workers=workers, orphan_runs=self._placer.index.count_orphans())

    async def _audit_worker(self, member: Member) -> WorkerAudit:
        """Compare a worker's snapshot with the index, and return the counts or why there are none."""
        if not self._follows_events:
            return WorkerAudit(id=member.id, note="This router does not follow block events.")
        sync, audit = member.worker.sync, None
        async with self._audits:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(AUDIT_TIMEOUT_S):
                        while not member.worker.gone and (audit is None or audit.missing is None):
                            if audit is None and (audit := sync.begin_audit()):
                                member.send(SnapshotRequest(router=self._router_id, nonce=audit.nonce))
                            self._schedule(member)
                            await asyncio.sleep(_AUDIT_POLL_S)
            finally:
                if audit is not None:
                    sync.end_audit(audit)
                    self._schedule(member)
        if audit is None or audit.missing is None:
            return WorkerAudit(
                id=member.id, note=f"The worker sent no snapshot within {AUDIT_TIMEOUT_S:g} s."
            )
        note = None
        if member.card.engine_url:
            note = "The engine's pool cannot be read; this compares the index with what its events have said."
            note += f" {member.approximate[0]}" if member.approximate else ""
        return WorkerAudit(id=member.id, missing=audit.missing, extra=audit.extra, note=note)

    def _current(self, worker_id: int, epoch: int) -> Member | None:
        member = self._members.get(worker_id)
        return member if member is not None and member.heartbeat.epoch == epoch else None

    def _on_join(self, member: Member) -> None:
        member.worker.sync.on_first_heartbeat(member.heartbeat.seq, member.heartbeat.digest)

    def _on_beat(self, member: Member) -> None:
        member.worker.sync.on_heartbeat(member.heartbeat.seq, member.heartbeat.digest)

    def _on_leave(self, member: Member) -> None:
        self._queue_of(member).pop(member, None)
        self._start_pump()

    def _queue_of(self, member: Member) -> dict[Member, None]:
        return self._queues[member.id % len(self._queues)]

    def _schedule(self, member: Member) -> None:
        if not member.worker.gone:
            self._queue_of(member)[member] = None
            self._start_pump()

    def _start_pump(self) -> None:
        if not self._pumping:
            self._pumping = True
            asyncio.get_running_loop().call_soon(self._pump)

    def _pump(self) -> None:
        """Give queues their turns until one has used a whole slice, then let the loop run."""
        self._pumping = False
        for _ in self._queues:
            self._next_queue = (self._next_queue + 1) % len(self._queues)
            if self._run_queue(self._queues[self._next_queue]):
                break
        if self._placer.index.sweep(SLICE_BLOCKS) or any(self._queues):
            self._start_pump()

    def _run_queue(self, queue: dict[Member, None]) -> bool:
        """Work on a queue's members, and return whether that used up the slice."""
        budget = SLICE_BLOCKS
        while queue and budget > 0:
            member = next(iter(queue))
            budget = self._placer.advance_index(member.worker, budget)
            if budget > 0:
                del queue[member]
        return budget <= 0
