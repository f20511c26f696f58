"""Learns how long an idle conversation is worth its room in the cache, from the pauses of earlier ones."""

import math
from collections import deque

import msgspec
import numpy as np

MAX_SAMPLES = 512
REFRESH_S = 0.25
# Beyond the longest pause that was worth waiting for.
_MARGIN = 1.1
_MARGIN_S = 0.05
# Of the cost of computing all the prompts again. Less is not worth narrowing the choice of workers.
_LEAST_GAIN_SHARE = 0.05


class Pause(msgspec.Struct, gc=False):
    """The time from the end of a reply to its conversation's next turn."""

    since_s: float
    # Unknown until the next turn comes, which may be never.
    length_s: float = math.inf


class Pauses:
    """Samples the pauses after one kind of prompt. Until one of them ends, the hold is 0."""

    def __init__(self) -> None:
        self.hold_s = 0.0
        self._samples: deque[Pause] = deque(maxlen=MAX_SAMPLES)
        self._refreshed_at_s = -math.inf

    def begin(self, now: float, refill_s: float) -> Pause:
        """Start a pause. `refill_s` is the time that the worker would take to prefill its whole cache."""
        pause, samples = Pause(now), self._samples
        # Under heavy traffic most are passed over, so that the samples live to see the end of their pauses.
        if len(samples) < MAX_SAMPLES or now - samples[0].since_s > refill_s:
            samples.append(pause)
        if now - self._refreshed_at_s >= REFRESH_S:
            self._refreshed_at_s, self.hold_s = now, self._best_hold_s(now, refill_s)
        return pause

    def _best_hold_s(self, now: float, refill_s: float) -> float:
        """Return the hold that would have gained the most over the sampled pauses.

        Holding a token for `refill_s` costs as much as computing it again. So each pause that ends within
        the hold gains that much, and each pause, ended or not, costs the time for which it is held.
        """
        ended_s = np.sort([each.length_s for each in self._samples if each.length_s < refill_s])
        if not len(ended_s):
            return 0.0
        idle_s = np.sort([min(each.length_s, now - each.since_s) for each in self._samples])
        shorter = idle_s.searchsorted(ended_s)
        held_s = np.append(0.0, idle_s.cumsum())[shorter] + ended_s * (len(idle_s) - shorter)
        gains_s = refill_s * np.arange(1, len(ended_s) + 1) - held_s
        best = gains_s.argmax()
        is_worth_it = gains_s[best] > _LEAST_GAIN_SHARE * refill_s * len(idle_s)
        return _MARGIN * float(ended_s[best]) + _MARGIN_S if is_worth_it else 0.0
