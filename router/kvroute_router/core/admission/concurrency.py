"""How many requests may run at once on a worker, learned from clients that leave before their replies end.

A worker that prefills in every step makes its replies crawl. If their clients do not wait that long, it is
fully busy and serves no one. With fewer requests at once, each is quicker, at little cost in throughput.
"""

import math
import statistics

from kvroute_router.core.load.booking import Booking
from kvroute_router.core.load.workers import WorkerTable

# A client that leaves sooner than this was not short of patience.
LEAST_PATIENCE_S = 5.0
# The limit is halved when, of this many requests that end, more than this share were given up.
SAMPLE_REQUESTS = 16
GIVEN_UP_SHARE = 0.25
LEAST_LIMIT = 8
MAX_WATCHED = 256
# It grows back, since the traffic may have changed.
DOUBLING_S = 180.0
_FORGOTTEN_S = 10 * DOUBLING_S


class ConcurrencyLimit:
    """Halves the requests on a worker while many clients give up, and lets the number grow back."""

    def __init__(self, table: WorkerTable) -> None:
        self._table = table
        self._limit, self._cut_at_s = math.inf, -math.inf
        # Only requests placed since the last cut can tell whether it was enough.
        self._watched: list[Booking] = []
        self._finished = self._given_up = 0

    def at(self, now: float) -> float:
        since_s = now - self._cut_at_s
        return self._limit * math.exp2(since_s / DOUBLING_S) if since_s < _FORGOTTEN_S else math.inf

    def on_booked(self, booking: Booking, waited_s: float) -> None:
        # One that had waited long may leave for that reason.
        if waited_s < LEAST_PATIENCE_S and len(self._watched) < MAX_WATCHED:
            self._watched.append(booking)

    def on_tick(self, now: float) -> None:
        """Count how the watched requests ended, and halve the limit if too many were given up on."""
        for booking in self._watched:
            if booking.is_finished:
                self._finished += 1
            elif booking.is_cancelled:
                self._given_up += booking.released_at_s - booking.booked_at_s >= LEAST_PATIENCE_S
        self._watched = [each for each in self._watched if not each.released]
        if (ended := self._finished + self._given_up) >= SAMPLE_REQUESTS:
            if self._given_up > GIVEN_UP_SHARE * ended and self._watched:
                self._halve(now)
            self._finished = self._given_up = 0

    def _halve(self, now: float) -> None:
        rows = {booking.worker.row for booking in self._watched}
        at_once = statistics.fmean(self._table.requests.item(row) for row in rows)
        self._limit, self._cut_at_s = max(LEAST_LIMIT, min(self.at(now), at_once) / 2), now
        self._watched.clear()
