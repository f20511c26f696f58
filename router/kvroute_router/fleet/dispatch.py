"""Sends requests to our own workers over the bus, and passes their output back."""

import asyncio
from collections.abc import Callable

from kvroute_protocols.bus import Bus
from kvroute_protocols.messages import Cancel, Failure, Frame, Generate, Output, RouterHeartbeat
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership

# This is called with each output of an attempt, and the worker's event sequence number at the time.
Listener = Callable[[Output, int], None]

# A router that finds frames this close together may be behind, and catches up by passing them on together.
_BACK_TO_BACK_S = 0.0005


class Dispatch:
    """Tracks attempts, each of which is one request on one worker, and fails those of a lost worker."""

    def __init__(self, router_id: int, membership: Membership, bus: Bus) -> None:
        self._bus = bus
        self._router_id = router_id
        self._membership = membership
        self._next_attempt = 1
        self._attempts: dict[int, dict[int, Listener]] = {}
        # By worker: our oldest attempt there, and since when its heartbeats have not mentioned this router.
        self._unacknowledged: dict[int, tuple[int, float]] = {}
        self._loop = asyncio.get_running_loop()
        self._frame_at_s = 0.0
        self._deferred: dict[Callable[[], None], None] = {}
        membership.on_beat.append(self._answer_heartbeat)
        membership.on_beat.append(self._check_acknowledged)
        membership.on_leave.append(lambda member: self._fail_all(member, "The worker is gone."))
        membership.on_stall.append(lambda member: self._fail_all(member, "The worker has stalled."))

    @property
    def num_attempts(self) -> int:
        return sum(map(len, self._attempts.values()))

    def start(self, member: Member, work: Generate, listener: Listener) -> int:
        """Send `work`, with its router, attempt and epoch filled in. Return the attempt's number."""
        attempt = self._next_attempt
        self._next_attempt += 1
        self._attempts.setdefault(member.id, {})[attempt] = listener
        work.router, work.attempt, work.epoch = self._router_id, attempt, member.heartbeat.epoch
        member.send(work)
        return attempt

    def is_live(self, member: Member, attempt: int) -> bool:
        return attempt in self._attempts.get(member.id, ())

    def end(self, member: Member, attempt: int, *, cancel: bool) -> None:
        """Stop listening. Whatever the worker still sends for this attempt is ignored."""
        attempts = self._attempts.get(member.id, {})
        if attempts.pop(attempt, None) is None:
            return
        if not attempts:
            del self._attempts[member.id]
            self._unacknowledged.pop(member.id, None)
        if cancel:
            member.send(Cancel(router=self._router_id, attempt=attempt))

    def on_frame(self, frame: Frame) -> None:
        """Give each output in a worker's frame to the attempt that it belongs to."""
        if attempts := self._attempts.get(frame.worker):
            for output in frame.outputs:
                if listener := attempts.get(output.attempt):
                    listener(output, frame.seq)
        previous_s, self._frame_at_s = self._frame_at_s, self._loop.time()
        if self._frame_at_s - previous_s > _BACK_TO_BACK_S:
            self._run_deferred()
        elif self._deferred:
            self._loop.call_soon(self._run_deferred)

    def after_frames(self, call: Callable[[], None]) -> None:
        """Have `call` run once, when this frame and any that are right behind it have been read."""
        self._deferred[call] = None

    def _run_deferred(self) -> None:
        deferred, self._deferred = self._deferred, {}
        for call in deferred:
            call()

    def _answer_heartbeat(self, member: Member) -> None:
        """Tell a worker which attempts are still wanted, so that it can drop the others."""
        attempts = self._attempts.get(member.id, ())
        if attempts or self._router_id in member.heartbeat.routers:
            heartbeat = RouterHeartbeat(
                router=self._router_id,
                attempts=list(attempts),
                next_attempt=self._next_attempt,
                timeout_s=self._membership.timeout_s(member),
            )
            member.send(heartbeat)

    def _check_acknowledged(self, member: Member) -> None:
        """Fail a worker's attempts if its heartbeats arrive but show that it gets nothing from us."""
        attempts = self._attempts.get(member.id)
        if not attempts or self._router_id in member.heartbeat.routers:
            self._unacknowledged.pop(member.id, None)
            return
        oldest, now = next(iter(attempts)), member.heard_at_s
        attempt, since_s = self._unacknowledged.get(member.id, (0, now))
        if attempt != oldest:
            self._unacknowledged[member.id] = oldest, now
        elif now - since_s > self._membership.timeout_s(member):
            self._fail_all(member, "The worker does not hear this router.")

    def _fail_all(self, member: Member, why: str) -> None:
        # While the bus is down, silence says nothing of the worker.
        failure = Failure("gone" if self._bus.connected else "lost", why)
        for attempt, listener in list(self._attempts.get(member.id, {}).items()):
            listener(Output(attempt, 0, [], failure=failure), 0)
