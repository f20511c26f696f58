"""Learns how many requests an outside engine runs at once, from its counts of running and waiting ones.

vLLM does not state its `max_num_seqs`, and in any engine the KV pool may be the lower limit. An engine has
no free slot if requests wait there while the number that run stands still, and prefill is not the cause.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable

from kvroute_protocols.messages import Load
from kvroute_router.core.load.booking import Booking

# The limit is the most that ran in this many reports, so that it follows a pool that holds fewer and fewer.
RECENT_REPORTS = 16
# Two counts are the same if they differ by at most this share.
STEADY_SHARE = 1 / 8
# With this many tokens of prefill under way, requests may be waiting for a step and not for a slot.
BUSY_PREFILL_TOKENS = 2048
# Batch work never fills an engine, and so cannot show that a limit is too low. It tries after this long.
RECHECK_S = 60.0
# Until a limit is found, batch work starts with this many requests, which doubles while none of them waits.
FIRST_BATCH_SLOTS = 16


class SlotEstimate:
    """One engine's limit, which is infinite until it has been seen."""

    def __init__(self) -> None:
        self.limit = math.inf
        self.batch_slots = FIRST_BATCH_SLOTS
        self.has_finished_a_request = False
        self._seen_at_s = -math.inf
        self._recent: deque[int] = deque(maxlen=RECENT_REPORTS)
        self._was_queueing = False

    def is_confirmed(self, now: float) -> bool:
        """Return whether the engine has lately been seen at its limit."""
        return now - self._seen_at_s < RECHECK_S

    def on_report(self, load: Load, bookings: Iterable[Booking], now: float) -> None:
        """Take in a new reading of the engine's counts. The bookings are in the order of their sending."""
        running, was_queueing = load.running, self._was_queueing
        self._was_queueing = bool(running and load.waiting)
        if running > self.limit:
            # With nobody waiting, there is no telling how many more it could run.
            self.limit, self._seen_at_s = (running, now) if load.waiting else (2 * running, -math.inf)
        is_steady = was_queueing and abs(running - self._recent[-1]) <= STEADY_SHARE * running
        if running:
            self._recent.append(running)
        if self._was_queueing and (
            running == self.limit or (is_steady and self._lacks_slots(running, bookings))
        ):
            self.limit, self._seen_at_s = max(self._recent), now
        self.has_finished_a_request = False

    def on_none_waiting(self, booked: int) -> None:
        """Note that the engine has taken all of this many requests."""
        self.batch_slots = max(self.batch_slots, 2 * booked)

    def _lacks_slots(self, running: int, bookings: Iterable[Booking]) -> bool:
        """Return whether requests wait for want of slots, and not because of a long prefill."""
        oldest = list(itertools.islice(bookings, running))
        if (
            sum(each.prefill_tokens for each in oldest if each.first_token_at_s is None)
            >= BUSY_PREFILL_TOKENS
        ):
            return False
        # The end of an unstreamed prefill is only predicted. But an engine that finishes requests is not
        # stuck in one.
        return self.has_finished_a_request or all(each.output_tokens for each in oldest)
