"""How far along each worker's newest requests are, to tell which of them a stall would make miss a target."""

from typing import Any

import numpy as np

from kvroute_router.core.index.chains import Floats, Ints
from kvroute_router.core.load.booking import Booking

# Per worker. Older requests have had time to get ahead, and so have the least at risk.
WATCHED_REQUESTS = 64
# Half of all replies are taken to go on for more than this many tokens, however far they have come.
MEDIAN_REMAINING_TOKENS = 70
# A worker that is slower than the target is taken to gain this share of it per token, to keep risks apart.
_LEAST_GAIN = 0.04
_ONES = np.ones(WATCHED_REQUESTS)


class TokenDeadlines:
    """Keeps, for each worker's newest requests, when their latest token was due."""

    def __init__(self, target_s: float) -> None:
        self._target_s = target_s
        # By row and place: when the request's latest token was due, at the target's pace from its first.
        self._due_s = np.zeros((0, WATCHED_REQUESTS))
        # The same memory, which is quicker to write this way, once for every token.
        self._cells: Any = None
        self._owners: dict[int, Booking] = {}
        self._watched: list[int] = []

    def add_row(self, row: int) -> None:
        if row == len(self._watched):
            self._watched.append(0)
            self._due_s = np.vstack([self._due_s, np.full(WATCHED_REQUESTS, np.inf)])
            self._cells = self._due_s.ravel().data

    def watch(self, booking: Booking, first_token_at_s: float) -> None:
        """Start to follow a request. Its first token's time is a prediction until `on_tokens`."""
        row = booking.worker.row
        self._watched[row] += 1
        cell = row * WATCHED_REQUESTS + self._watched[row] % WATCHED_REQUESTS
        if (oldest := self._owners.get(cell)) is not None:
            oldest.deadline_cell = None
        self._owners[cell], booking.deadline_cell = booking, cell
        self._cells[cell] = first_token_at_s

    def on_tokens(self, booking: Booking, first_token_at_s: float) -> None:
        if booking.deadline_cell is not None:
            self._cells[booking.deadline_cell] = first_token_at_s + self._target_s * (
                booking.output_tokens - 1
            )

    def forget(self, booking: Booking) -> None:
        if booking.deadline_cell is not None:
            self._cells[booking.deadline_cell] = np.inf
            del self._owners[booking.deadline_cell]
            booking.deadline_cell = None

    def added_misses(self, rows: Ints, resume_at_s: Floats, step_s: Floats) -> Floats:
        """Return how many more of each row's requests would miss the target if it took a new one.

        `resume_at_s` is when its prefills will be done, and `step_s` its step then: [without, with] by row.
        A request that then needs n tokens to catch up ends too soon with the chance n / (n + median).
        """
        gain_s = np.maximum(self._target_s - step_s, _LEAST_GAIN * self._target_s)
        late_s = np.maximum(resume_at_s[:, :, None] - self._due_s.take(rows, axis=0), 0.0)
        late_s /= late_s + (MEDIAN_REMAINING_TOKENS * gain_s)[:, :, None]
        # A product adds up so few numbers several times faster than `sum` does.
        added: Floats = (late_s[1] - late_s[0]).dot(_ONES)
        return added
