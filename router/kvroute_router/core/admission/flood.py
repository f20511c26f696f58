"""Tells a flood, whose backlog keeps growing, from a burst or a closed loop, whose backlog will be served."""

import math
from collections import Counter

from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.admission.line import Line, Waiter

# A flood is growth in this many periods in a row. A period lasts until it has seen a few requests.
PERIODS = 5
PERIOD_S = 3.0
# The newest go first well before that, which refuses no one and spares the workers requests that go stale.
NEWEST_FIRST_PERIODS = 2
PERIOD_REQUESTS = 4
# Growth is this many times more arrivals than are served, or any more while clients give up.
GROWTH = 1.25
# A tenant with no more arrivals than this for each one served has no part in the flood. That takes a few
# requests to show, or each of a thousand keys that send one would pass for steady.
STEADY = 1.1
STEADY_REQUESTS = 4
# In a flood, a request that has not gone in this time is refused.
FLOOD_WAIT_S = 2.0


class Flood:
    """Compares arrivals in a line with departures from it, period by period."""

    def __init__(self) -> None:
        # Infinite while there is none.
        self.since_s = math.inf
        self._grown_periods = 0
        self._period_began_s = self._active_at_s = -math.inf
        # In this period, and by tenant since the growth began.
        self._arrived = self._served = self._lost = 0
        self._booked_before: int | None = None
        self._arrived_of: Counter[str] = Counter()
        self._served_of: Counter[str] = Counter()

    def on_arrived(self, tenant: str, now: float) -> None:
        if now - self._active_at_s > 2 * PERIOD_S:
            self._end_period(now, has_grown=False)
        self._active_at_s = now
        self._arrived += 1
        self._arrived_of[tenant] += 1

    def on_served(self, tenant: str) -> None:
        self._served += 1
        self._served_of[tenant] += 1

    def on_lost(self) -> None:
        """Note that a client gave up, or was refused."""
        self._lost += 1

    def on_tick(self, now: float, booked: int) -> None:
        """End the period if it is over. Call this while there is a line, with the workers' requests."""
        self._active_at_s = now
        self._booked_before = booked if self._booked_before is None else self._booked_before
        if now - self._period_began_s >= PERIOD_S and self._arrived + self._served >= PERIOD_REQUESTS:
            # A backlog that only moves from the workers into the router has not grown.
            served = self._served + max(0, self._booked_before - booked)
            is_losing = self._lost > 0 and (self._arrived > served or self.since_s <= now)
            self._end_period(now, has_grown=is_losing or self._arrived > GROWTH * served + 1)

    @property
    def is_growing(self) -> bool:
        return self._grown_periods >= NEWEST_FIRST_PERIODS

    def to_shed(self, line: Line, priority: PriorityClass, now: float) -> list[Waiter]:
        """Return whom to refuse. Those who came before the flood stay, as do enough to feed each worker."""
        if self.since_s > now:
            return []
        waiters = [
            waiter
            for lane in line.take_turns(newest_first=True)
            if lane.priority == priority and lane.home < 0 and self.is_from(lane.tenant)
            for waiter in reversed(line.lanes[lane])
        ]
        surplus = waiters[len(waiters[0].rows()) :] if waiters else []
        return [each for each in surplus if self.since_s <= each.arrived_at_s <= now - FLOOD_WAIT_S]

    def is_from(self, tenant: str) -> bool:
        """Return whether the backlog is growing, and this tenant has a part in that."""
        served = self._served_of[tenant]
        return self.is_growing and (
            served < STEADY_REQUESTS or self._arrived_of[tenant] > STEADY * served + 2
        )

    def _end_period(self, now: float, has_grown: bool) -> None:
        """Begin a new period. It is a flood once the backlog has grown for enough periods in a row."""
        self._period_began_s, self._arrived, self._served, self._lost = now, 0, 0, 0
        self._booked_before = None
        self._grown_periods = self._grown_periods + 1 if has_grown else 0
        if self._grown_periods == PERIODS:
            self.since_s = now
        elif not has_grown:
            self.since_s = math.inf
            self._arrived_of.clear()
            self._served_of.clear()
