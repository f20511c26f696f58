"""A waiting line: by priority first, and then fair between tenants, model names and sizes of prompt."""

import bisect
import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import msgspec

from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.index.chains import Ints
from kvroute_router.core.load.booking import Booking, Prompt, Session
from kvroute_router.core.policy.decision import Decision, Refusal
from kvroute_router.settings.placement import NO_THRESHOLDS, BusyThresholds

# A lane that has been quiet may go ahead of the others by this much, and no more.
CREDIT_TOKENS = 8192
# Beyond this many lanes, those in which nobody waits lose their history.
MAX_REMEMBERED_LANES = 65_536
# The lowest goes first.
RANKS: dict[PriorityClass, int] = {"high": 0, "normal": 1, "batch": 2}

WaitReason = Literal["cache", "compute"]


class Lane(NamedTuple):
    """What the waiters have in common that are served first come, first served."""

    priority: PriorityClass = "normal"
    tenant: str = ""
    model: str = ""
    size_class: int = 0
    # For the turns of admitted conversations, the row of the worker that they wait for. Otherwise -1.
    home: int = -1


class Placed(msgspec.Struct):
    """A request that has been given a worker, and booked there."""

    decision: Decision
    booking: Booking


class Waiter(msgspec.Struct, kw_only=True, eq=False):
    """A request that may have to wait."""

    prompt: Prompt
    # Asked again at each try, since workers come and go meanwhile.
    rows: Callable[[], Ints]
    # Called exactly once, unless the waiter is withdrawn first. It must not call back into the queue.
    deliver: Callable[[Placed | Refusal], None]
    arrived_at_s: float
    tenant: str = ""
    thresholds: BusyThresholds = NO_THRESHOLDS
    # Counts as having arrived this much earlier, in its own lane.
    head_start_s: float = 0.0
    # The rest is the queue's. This is its arrival, or that of the request whose place it has inherited.
    since_s: float = 0.0
    # What it last waited for, the conversation that it continues, and its prefill.
    reason: WaitReason | None = None
    session: Session | None = None
    uncached_tokens: int = 0
    lane: Lane = Lane()


class Line:
    """Orders a priority's lanes by start-time fair queueing: the one that was granted least goes next."""

    def __init__(self) -> None:
        # Each in order of arrival, and never empty.
        self.lanes: dict[Lane, list[Waiter]] = {}
        self.counts: Counter[PriorityClass] = Counter()
        self._lanes_of: Counter[tuple[PriorityClass, str]] = Counter()
        self._granted_tokens: dict[Lane, float] = {}
        # By priority: what the lane that was served last had been granted before.
        self._level_tokens = dict.fromkeys(RANKS, 0.0)

    def __len__(self) -> int:
        return self.counts.total()

    def __iter__(self) -> Iterator[Waiter]:
        for lane in sorted(self.lanes, key=lambda lane: (RANKS[lane.priority], self._granted_tokens[lane])):
            yield from self.lanes[lane]

    def take_turns(self, *, newest_first: bool) -> Iterator[Lane]:
        """Yield the lane whose turn it is. One from which the caller takes no waiter is passed over."""

        def place_of(lane: Lane) -> tuple[int, float, float, Lane]:
            waiters = self.lanes[lane]
            tie = -waiters[-1].arrived_at_s if newest_first else waiters[0].since_s
            return RANKS[lane.priority], self._granted_tokens[lane], tie, lane

        heap = list(map(place_of, self.lanes))
        heapq.heapify(heap)
        while heap:
            lane = heapq.heappop(heap)[-1]
            length = len(waiters := self.lanes[lane])
            yield lane
            if 0 < len(waiters) < length:
                heapq.heappush(heap, place_of(lane))

    def has_any_before(self, priority: PriorityClass) -> bool:
        """Return whether a new request of this priority would have others ahead of it."""
        return any(count and RANKS[each] <= RANKS[priority] for each, count in self.counts.items())

    def is_owed(self, lane: Lane) -> bool:
        """Return whether a lane has had less than its share, or those of a lower priority wait too."""
        outranks = any(count and RANKS[each] > RANKS[lane.priority] for each, count in self.counts.items())
        return outranks or self._granted_tokens[lane] < self._level_tokens[lane.priority]

    def add(self, waiter: Waiter) -> None:
        """Put a waiter in its lane by age. A lane that was empty gets only a limited credit."""
        lane = waiter.lane
        if lane not in self.lanes:
            if len(self._granted_tokens) > MAX_REMEMBERED_LANES:
                self._granted_tokens = {each: self._granted_tokens[each] for each in self.lanes}
            least = self._level_tokens[lane.priority] - CREDIT_TOKENS
            self._granted_tokens[lane] = max(self._granted_tokens.get(lane, least), least)
            self._lanes_of[lane.priority, lane.tenant] += 1
        waiters = self.lanes.setdefault(lane, [])
        bisect.insort(waiters, waiter, key=lambda each: each.since_s - max(0.0, each.head_start_s))
        self.counts[lane.priority] += 1

    def remove(self, waiter: Waiter) -> bool:
        """Take a waiter out, and return whether it was in this line."""
        lane = waiter.lane
        if waiter not in (waiters := self.lanes.get(lane, [])):
            return False
        waiters.remove(waiter)
        self.counts[lane.priority] -= 1
        if not waiters:
            del self.lanes[lane]
            self._lanes_of[lane.priority, lane.tenant] -= 1
        return True

    def charge(self, lane: Lane, tokens: int) -> None:
        """Count what a lane has been granted. A tenant's lanes split its share."""
        priority, granted = lane.priority, self._granted_tokens[lane]
        self._level_tokens[priority] = max(self._level_tokens[priority], granted)
        self._granted_tokens[lane] += tokens * self._lanes_of[priority, lane.tenant]

    def last_of_longest(self) -> Waiter:
        """Return whom to refuse when the line is full: the newest of the lowest priority's largest tenant."""
        counts: Counter[tuple[PriorityClass, str]] = Counter()
        for lane, waiters in self.lanes.items():
            counts[lane.priority, lane.tenant] += len(waiters)
        longest = max(
            reversed(self.lanes),
            key=lambda lane: (
                RANKS[lane.priority],
                counts[lane.priority, lane.tenant],
                len(self.lanes[lane]),
            ),
        )
        return self.lanes[longest][-1]
