"""Remembers which requests and tickets have been seen, in bounded memory."""

from collections import OrderedDict
from collections.abc import Hashable

MAX_REMEMBERED = 32_768
# Longer than any message is on its way, and than any ticket holds.
REMEMBER_S = 120.0


class RecentKeys:
    """A set that forgets its members after REMEMBER_S, and all but the newest MAX_REMEMBERED."""

    def __init__(self) -> None:
        self._added_at_s: OrderedDict[Hashable, float] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._added_at_s

    def add(self, key: Hashable, now: float) -> None:
        keys = self._added_at_s
        keys.setdefault(key, now)
        while keys and (len(keys) > MAX_REMEMBERED or next(iter(keys.values())) < now - REMEMBER_S):
            keys.popitem(last=False)
