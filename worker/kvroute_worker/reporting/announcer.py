"""Publishes a worker's state on the bus: heartbeats, block events, snapshots and tokenizer files."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Literal, Protocol

from kvroute_protocols.blocks import Run, update_digest
from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import TextFiles, WorkerCard
from kvroute_protocols.codec import encode
from kvroute_protocols.messages import (
    MAX_PROCESS_ID,
    BlockEvent,
    Cleared,
    EventBatch,
    Files,
    FilesRequest,
    Heartbeat,
    Snapshot,
    SnapshotRequest,
    Stored,
)
from kvroute_protocols.subjects import Subjects

State = Literal["serving", "draining", "gone"]
_LEAP = 2**30


class BlockSource(Protocol):
    """The cache whose contents are published."""

    def take_events(self) -> list[BlockEvent]:
        """Return the changes to the set of distinct (tier, block) pairs since the last call."""

    def snapshot(self) -> list[Run]: ...


class Announcer:
    """Publishes for one worker. `report` fills in each heartbeat's load, progress and the like."""

    def __init__(
        self,
        bus: Bus,
        card: WorkerCard,
        files: TextFiles | None,
        blocks: BlockSource,
        report: Callable[[Heartbeat], None],
        *,
        worker_id: int | None = None,
        epoch: int | None = None,
        interval_s: float = 0.5,
    ) -> None:
        self.card = card
        self.subjects = Subjects(card.namespace)
        self.worker_id = secrets.randbelow(MAX_PROCESS_ID) if worker_id is None else worker_id
        self.epoch = time.time_ns() // 1000 if epoch is None else epoch
        self.state: State = "serving"
        self.seq = 0
        self._bus = bus
        self._files = files
        self._blocks = blocks
        self._report = report
        self._interval_s = interval_s
        self._digest = 0
        self._beats = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def age(self) -> tuple[int, int]:
        return self.epoch, self._beats

    def take_over(self, latest: Heartbeat) -> None:
        """Continue another process's heartbeats. Routers keep its load, and ask for a new snapshot."""
        # Jump past whatever the other may yet send, by a random amount so that two successors cannot tie.
        leap = _LEAP + secrets.randbelow(_LEAP)
        self.epoch, self._beats, self.seq = latest.epoch, latest.beat + leap, latest.seq + leap
        # What is held so far comes in that snapshot, and not in events.
        self._blocks.take_events()
        for run in self._blocks.snapshot():
            self._digest = update_digest(self._digest, run.ids, run.tier, 1)

    def announce(self, state: State) -> None:
        """Send a heartbeat now, and more at every interval unless the worker is gone."""
        self.silence()
        self.state = state
        if state != "gone":
            self._timer = asyncio.get_running_loop().call_later(self._interval_s, self.announce, state)
        self._beats += 1
        heartbeat = Heartbeat(
            worker=self.worker_id,
            epoch=self.epoch,
            beat=self._beats,
            interval_s=self._interval_s,
            card=self.card,
            state=state,
            seq=self.seq,
            digest=self._digest,
        )
        self._report(heartbeat)
        self._bus.publish(self.subjects.heartbeats, encode(heartbeat))

    def silence(self) -> None:
        if self._timer:
            self._timer.cancel()

    def publish_events(self) -> None:
        """Publish one batch of block events, if anything has changed."""
        events = self._blocks.take_events()
        if not events or self.state == "gone":
            return
        for event in events:
            if isinstance(event, Cleared):
                self._digest = 0
            else:
                sign = 1 if isinstance(event, Stored) else -1
                self._digest = update_digest(self._digest, event.run.ids, event.run.tier, sign)
        self.seq += 1
        batch = EventBatch(worker=self.worker_id, epoch=self.epoch, seq=self.seq, events=events)
        self._bus.publish(self.subjects.events, encode(batch))

    def answer(self, request: SnapshotRequest | FilesRequest) -> None:
        """Send a router the snapshot or the tokenizer's files that it has asked for."""
        subject = self.subjects.router_bulk(request.router)
        if isinstance(request, SnapshotRequest):
            # The snapshot must show the pool at exactly `seq`.
            self.publish_events()
            runs = self._blocks.snapshot()
            snapshot = Snapshot(
                worker=self.worker_id, epoch=self.epoch, nonce=request.nonce, seq=self.seq, runs=runs
            )
            self._bus.publish(subject, encode(snapshot))
        elif self._files is not None:
            self._bus.publish(subject, encode(Files(files=self._files)))
