"""How many of a worker's slots batch work may take, so that the next interactive request finds one.

Batch work leaves a share of the slots alone. When interactive requests take those, it gives up as many more,
unless its replies end so often that a slot is about to come free anyway.
"""

import math

from kvroute_router.core.index.chains import Flags, Ints
from kvroute_router.core.load.booking import Booking
from kvroute_router.core.load.workers import WorkerTable

# A slot that comes free within this time, on average, is as good as a free one.
SOON_S = 0.25
# The weight of the newest reply in the usual time of a reply.
_NEWEST_WEIGHT = 1 / 4


class BatchSlots:
    """Times batch requests, one at a time, and says which workers have a slot for another."""

    def __init__(self, table: WorkerTable) -> None:
        self._table = table
        self._timed: Booking | None = None
        self._usual_s = math.inf

    def on_booked(self, booking: Booking) -> None:
        """Time one batch request after another, to learn how long a reply usually takes."""
        if (last := self._timed) is not None:
            if not last.released:
                return
            if last.is_finished:
                took_s = last.released_at_s - last.booked_at_s
                # A longer reply counts at once, and a shorter one only in time.
                before_s = took_s if self._usual_s == math.inf else max(self._usual_s, took_s)
                self._usual_s = before_s + _NEWEST_WEIGHT * (took_s - before_s)
        self._timed = booking

    def has_slot(self, rows: Ints, now: float) -> Flags:
        """Return which workers can take a batch request: those with a slot to spare, or one free soon."""
        table, reply_s = self._table, self._usual_s
        if self._timed is not None and not self._timed.released:
            reply_s = max(reply_s, now - self._timed.booked_at_s)
        requests, batch = table.requests[rows], table.batch_requests[rows]
        limit = table.max_requests_for_batch[rows]
        frees_soon = (reply_s <= SOON_S * batch) & (batch < limit) & (requests < table.max_num_seqs[rows])
        has_slot: Flags = (requests < limit) | frees_soon
        return has_slot
