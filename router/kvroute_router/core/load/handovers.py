"""Learns how long a prompt's blocks take to get from a prefill worker to the worker that decodes it."""

from collections import deque

from kvroute_router.core.load.booking import Booking
from kvroute_router.core.load.speeds import Speeds
from kvroute_router.core.load.workers import Worker, WorkerTable

# The quickest of a worker's latest transfers counts, once there are a few. The rest of a sample is a
# handshake or a wait for a step, which does not grow with the prompt.
LATEST_SAMPLES, LEAST_SAMPLES = 5, 3
# A smaller transfer is mostly overhead.
LEAST_TOKENS = 1024
# A link that looked slow is no longer used, and so no longer timed. It is tried again after this time.
BELIEVED_S = 60.0


class Handovers:
    """Times transfers from the end of the prefill leg to the first token, for workers that report none."""

    def __init__(self, table: WorkerTable, speeds: Speeds) -> None:
        self._table, self._speeds = table, speeds
        self._samples: dict[Worker, deque[float]] = {}

    def token_s(self, row: int, now: float) -> float:
        """Return the seconds that a worker takes to fetch one token's KV, or 0 if that is unknown."""
        table = self._table
        timed_s = table.handover_token_s.item(row) if now < table.handover_until_s.item(row) else 0.0
        return float(table.copy_token_s.item(row) or timed_s)

    def left_s(self, booking: Booking, now: float) -> float:
        """Return the seconds until the blocks of a request that has just been split will have come."""
        if (leg := booking.prefill_leg) is None:
            return 0.0
        transfer_s = (booking.prompt.num_tokens - booking.cached_tokens) * self.token_s(
            booking.worker.row, now
        )
        return transfer_s + (0.0 if leg.released else self._speeds.prefill_left_s(leg.worker.row, now))

    def on_first_token(self, booking: Booking, now: float) -> None:
        """Learn from a split request, unless it may have waited for a prefill where it decodes."""
        table, worker, leg = self._table, booking.worker, booking.prefill_leg
        row, moved_tokens = worker.row, booking.prompt.num_tokens - booking.cached_tokens
        was_stalled = table.prefill_tokens.item(row) or table.prefill_since_s.item(row) > booking.sent_at_s
        if leg is None or not leg.released or moved_tokens < LEAST_TOKENS or was_stalled:
            return
        steps_s = self._speeds.predict_ttft_s(row, 0, now)
        samples = self._samples.setdefault(worker, deque(maxlen=LATEST_SAMPLES))
        samples.append(max(0.0, now - booking.sent_at_s - steps_s) / moved_tokens)
        if len(samples) >= LEAST_SAMPLES:
            table.handover_token_s[row] = min(samples)
            table.handover_until_s[row] = now + BELIEVED_S

    def remove_worker(self, worker: Worker) -> None:
        self._samples.pop(worker, None)
