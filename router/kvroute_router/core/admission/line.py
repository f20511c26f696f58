"""A waiting line that is fair between tenants, and between a tenant's short and long prompts."""

import bisect
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Literal

import msgspec

from kvroute_router.core.index.chains import Ints
from kvroute_router.core.load.booking import Booking, Prompt, Session
from kvroute_router.core.policy.decision import Decision, Refusal

# A lane that has been quiet may go ahead of the others by this much, and no more.
CREDIT_TOKENS = 8192

WaitReason = Literal["cache", "compute"]
# A tenant, and a class of sizes.
Lane = tuple[str, int]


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
    # Counts as having arrived this much earlier, in its own lane.
    head_start_s: float = 0.0
    # The rest is the queue's: what it last waited for, the conversation that it continues, and its prefill.
    reason: WaitReason | None = None
    session: Session | None = None
    uncached_tokens: int = 0
    lane: Lane = ("", 0)


class Line:
    """Orders waiters by start-time fair queueing: the lane that has been granted the least goes next."""

    def __init__(self) -> None:
        # Each in order of arrival, and never empty.
        self.lanes: dict[Lane, list[Waiter]] = {}
        self._granted_tokens: dict[Lane, float] = {}
        # What the lane that was served last had been granted before.
        self._level_tokens = 0.0
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Waiter]:
        for lane in sorted(self.lanes, key=self._granted_tokens.__getitem__):
            yield from self.lanes[lane]

    def next_lane(self, passed_over: Container[Lane]) -> list[Waiter] | None:
        lanes = [lane for lane in self.lanes if lane not in passed_over]
        return self.lanes[min(lanes, key=self._granted_tokens.__getitem__)] if lanes else None

    def is_owed(self, waiter: Waiter) -> bool:
        """Return whether its lane has had less than its share."""
        return self._granted_tokens[waiter.lane] < self._level_tokens

    def add(self, waiter: Waiter) -> None:
        lane = waiter.lane
        if lane not in self.lanes:
            least = self._level_tokens - CREDIT_TOKENS
            self._granted_tokens[lane] = max(self._granted_tokens.get(lane, least), least)
        waiters = self.lanes.setdefault(lane, [])
        bisect.insort(waiters, waiter, key=lambda each: each.arrived_at_s - max(0.0, each.head_start_s))
        self._length += 1

    def remove(self, waiter: Waiter) -> bool:
        if waiter not in (waiters := self.lanes.get(waiter.lane, [])):
            return False
        waiters.remove(waiter)
        self._length -= 1
        if not waiters:
            del self.lanes[waiter.lane]
        return True

    def grant(self, waiter: Waiter, tokens: int) -> None:
        """Take a waiter out, and charge its lane. A tenant's lanes split its share."""
        self._level_tokens = max(self._level_tokens, self._granted_tokens[waiter.lane])
        self._granted_tokens[waiter.lane] += tokens * sum(tenant == waiter.tenant for tenant, _ in self.lanes)
        self.remove(waiter)

    def last_of_longest(self) -> Waiter:
        """Return whom to refuse when the line is full, so that a flood cannot push other tenants out."""
        counts: Counter[str] = Counter()
        for (tenant, _), waiters in self.lanes.items():
            counts[tenant] += len(waiters)
        longest = max(reversed(self.lanes), key=lambda lane: (counts[lane[0]], len(self.lanes[lane])))
        return self.lanes[longest][-1]
