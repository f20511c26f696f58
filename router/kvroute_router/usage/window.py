"""The tokens that one tenant has spent in the last minute. It is told the time, and does no I/O."""

import msgspec

WINDOW_S = 60.0
# Tokens that are spent within this long of each other leave the window together.
SLOT_S = 0.25


class Slot(msgspec.Struct, array_like=True, gc=False):
    """Some tokens, and when they leave the window."""

    ends_at_s: float
    tokens: int


class Window:
    """A sliding window, in which a tenant that stays within its rate is never refused.

    It holds at most `limit` tokens. Any more are a debt, which takes their place as they leave. So requests
    that are larger than the limit, or than was predicted, are paid for in full.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.slots: list[Slot] = []
        self._tokens = self.debt = 0

    def spent(self, now: float) -> int:
        """Return the tokens that count against the limit, the debt included."""
        while self.slots and self.slots[0].ends_at_s <= now:
            ended = self.slots.pop(0)
            self._tokens -= ended.tokens
            self._admit_debt(ended.ends_at_s)
        return self._tokens + self.debt

    def add(self, tokens: int, now: float) -> None:
        """Spend tokens. A negative number gives back some that were reserved and not used."""
        self.spent(now)
        self.debt += tokens
        while self.debt < 0 and self.slots:
            newest = self.slots[-1]
            returned = min(newest.tokens, -self.debt)
            newest.tokens -= returned
            self._tokens -= returned
            self.debt += returned
            if not newest.tokens:
                self.slots.pop()
        self.debt = max(0, self.debt)
        self._admit_debt(now)

    def seconds_until(self, most: int, now: float) -> float:
        """Return how long it takes until no more than `most` tokens count, if none are added."""
        if (excess := self.spent(now) - most) <= 0:
            return 0.0
        # While there is a debt, the slots fill again and repeat each minute.
        minutes, rest = divmod(excess - 1, self._tokens)
        for slot in self.slots:
            if (rest := rest - slot.tokens) < 0:
                break
        return slot.ends_at_s - now + minutes * WINDOW_S

    def _admit_debt(self, now: float) -> None:
        """Move as much of the debt into the window as the limit has room for."""
        if (tokens := min(self.debt, self.limit - self._tokens)) <= 0:
            return
        self.debt -= tokens
        self._tokens += tokens
        if self.slots and now + WINDOW_S - self.slots[-1].ends_at_s < SLOT_S:
            self.slots[-1].tokens += tokens
        else:
            self.slots.append(Slot(now + WINDOW_S, tokens))
