"""One life of one worker, as a router knows it."""

from operator import attrgetter
from typing import cast

from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import WorkerCard, engine_name
from kvroute_protocols.codec import encode
from kvroute_protocols.messages import Heartbeat, ToWorker
from kvroute_protocols.subjects import Subjects
from kvroute_router.core.load.workers import Worker

FAILURES_TO_SIDELINE = 3
FIRST_SIDELINE_S = 2.0
LONGEST_SIDELINE_S = 60.0
# How long a good reply outweighs an outside engine's silence towards its sidecar.
REPLY_VOUCHES_S = 10.0


class Member:
    """A worker's latest heartbeat, and this router's own opinion of its health."""

    def __init__(self, worker: Worker, heartbeat: Heartbeat, bus: Bus, now: float) -> None:
        self.worker = worker
        self.id = worker.id
        self.heartbeat = heartbeat
        self.heard_at_s = self.progressed_at_s = now
        self.stalled = False
        # An outside engine has finished a reply since its last heartbeat, and when it last gave us anything.
        self.has_replied, self.replied_at_s = False, float("-inf")
        self.cordoned = False
        # Why its cache cannot be known and what would help, if so.
        self.approximate: tuple[str, str] | None = None
        # The same, where it is an outside engine's tokens that cannot be known.
        self.token_doubt: tuple[str, str] | None = None
        self.sidelined_until_s: float | None = None
        self._failures = 0
        self._sideline_s = FIRST_SIDELINE_S
        self._bus = bus
        self._inbox = Subjects(heartbeat.card.namespace).worker(worker.id)

    # A request reads this a dozen times, and such a getter costs no Python call.
    card = cast(WorkerCard, property(attrgetter("worker.card")))

    @property
    def name(self) -> str:
        """How logs name this worker."""
        card = self.card
        return f"{self.id} at {engine_name(card.engine_url, card.pod)}" if card.engine_url else str(self.id)

    @property
    def state(self) -> str:
        """Only a "serving" worker gets new requests, or a "sidelined" one when there is no other."""
        if self.heartbeat.state != "serving":
            return self.heartbeat.state
        if self.cordoned:
            return "cordoned"
        if self.heartbeat.is_paused:
            return "paused"
        if self.stalled:
            return "stalled"
        return "serving" if self.sidelined_until_s is None and not self.problem else "sidelined"

    @property
    def problem(self) -> str:
        """Why an outside engine's sidecar takes it for unwell. It is empty if all is well."""
        is_refuted = self.heartbeat.is_silent and self.heard_at_s - self.replied_at_s < REPLY_VOUCHES_S
        return "" if is_refuted else self.heartbeat.problem

    @property
    def index_state(self) -> str:
        if self.approximate:
            return "approximate"
        return "resyncing" if self.worker.sync.resyncing else "exact"

    def send(self, message: ToWorker) -> None:
        self._bus.publish(self._inbox, encode(message))

    def on_failure(self, now: float, count: int = 1) -> None:
        """Count failures that are the worker's own. After a rest, one more is enough for a longer one."""
        self._failures += count
        if self._failures >= FAILURES_TO_SIDELINE and self.sidelined_until_s is None:
            self.sidelined_until_s = now + self._sideline_s
            self._sideline_s = min(2 * self._sideline_s, LONGEST_SIDELINE_S)

    def on_success(self) -> None:
        self.has_replied = True
        self._failures = 0
        self._sideline_s = FIRST_SIDELINE_S
