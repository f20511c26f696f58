"""Remembering what has been seen, in bounded memory."""

from collections import OrderedDict
from collections.abc import Hashable

MAX_REMEMBERED = 32_768


class RecentKeys:
    """A set that forgets all but its newest MAX_REMEMBERED members."""

    def __init__(self) -> None:
        self._keys: OrderedDict[Hashable, None] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._keys

    def add(self, key: Hashable) -> None:
        self._keys[key] = None
        if len(self._keys) > MAX_REMEMBERED:
            self._keys.popitem(last=False)
