"""Keeps what was worked out for a conversation's last turn, so that its next turn pays only for what is new.

A turn is found by its content alone: it is the one whose data has the longest prefix in common with the new
data. Only that common prefix is ever reused, and it is compared in full, so a wrong match cannot happen.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable
from operator import attrgetter
from typing import Any, AnyStr, NamedTuple

# Shorter data is quicker to work through again than to look up.
MIN_LENGTH = 4096
# How long a turn is kept for a next one: if it continued an earlier turn, and if it did not.
CONTINUED_TTL_S, FIRST_TTL_S = 600.0, 120.0
# In a full cache, a conversation keeps its place for this long. If the least recently used always went,
# agents that take turns would each push out the one whose turn is next, and all of them would miss.
PROTECTED_S = 60.0
# New data replaces a turn if it repeats all of it but for this share, which clients and templates rewrite.
_REWRITTEN_SHARE = 1 / 8
_ENTRY_BYTES = 512
# Small enough that a slice is still in the CPU's cache when it is compared.
_SLICE_LENGTH = 32 * 1024
_data_of = attrgetter("data")


class _Entry:
    """One turn's data, and what was worked out from it."""

    __slots__ = ("data", "kept_at_s", "scope", "size_bytes", "value")

    def __init__(self, scope: Hashable, data: Any, value: Any, size_bytes: int, kept_at_s: float) -> None:
        self.scope, self.data, self.value = scope, data, value
        self.size_bytes, self.kept_at_s = size_bytes, kept_at_s


class Match(NamedTuple):
    """The kept turn that is most like some new data, and the length of the prefix that they share."""

    entry: _Entry | None = None
    length: int = 0

    @property
    def value(self) -> Any:
        return self.entry.value if self.entry else None

    @property
    def is_continued(self) -> bool:
        """Whether the new data is this turn's next, and not just another conversation that begins alike."""
        return self.entry is not None and self.length >= (1 - _REWRITTEN_SHARE) * len(self.entry.data)


NO_MATCH = Match()


class TurnCache:
    """Holds turns apart for each scope, which names their tenant, since a shared hit would show in timing."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.size_bytes = 0
        # In the order of their data, so the longest common prefix is with a neighbour.
        self._sorted: dict[Hashable, list[_Entry]] = {}
        # Dictionaries as sets, oldest first.
        self._continued: dict[_Entry, None] = {}
        self._first: dict[_Entry, None] = {}
        self._now_s = 0.0

    def find(self, scope: Hashable, data: AnyStr) -> Match:
        """Return the turn in this scope that has the longest prefix in common with `data`."""
        if len(data) < MIN_LENGTH or not (entries := self._sorted.get(scope)):
            return NO_MATCH
        at, best = bisect_left(entries, data, key=_data_of), NO_MATCH
        for entry in entries[max(0, at - 1) : at + 1]:
            if (length := common_length(entry.data, data)) > best.length:
                best = Match(entry, length)
        return best

    def may_keep(self, size_bytes: int) -> bool:
        """Return whether a turn of this size is allowed. One conversation must not push out everyone's."""
        return size_bytes <= self.capacity_bytes // 8

    def keep(self, scope: Hashable, data: AnyStr, value: object, size_bytes: int, match: Match) -> None:
        """Keep a turn that takes this much memory in all, in place of the `match` if it continues that."""
        if len(data) < MIN_LENGTH or not self.may_keep(size_bytes):
            return
        ages = self._first
        if match.entry and match.is_continued:
            ages = self._continued
            self._remove(match.entry)
        entry = _Entry(scope, data, value, size_bytes + _ENTRY_BYTES, self._now_s)
        insort(self._sorted.setdefault(scope, []), entry, key=_data_of)
        ages[entry] = None
        self.size_bytes += entry.size_bytes
        while self.size_bytes > self.capacity_bytes:
            idle = self._oldest(self._continued, PROTECTED_S)
            self._remove(idle or next(reversed(self._first or self._continued)))

    def on_tick(self, now: float) -> None:
        """Forget the turns that have not been continued in time."""
        self._now_s = now
        while entry := self._oldest(self._first, FIRST_TTL_S) or self._oldest(
            self._continued, CONTINUED_TTL_S
        ):
            self._remove(entry)

    def _oldest(self, ages: dict[_Entry, None], min_age_s: float) -> _Entry | None:
        entry = next(iter(ages), None)
        return entry if entry and self._now_s - entry.kept_at_s >= min_age_s else None

    def _remove(self, entry: _Entry) -> None:
        """Drop a turn from the cache, if it is still there."""
        ages = self._first if entry in self._first else self._continued
        # Two requests at once may both continue the same turn.
        if entry in ages:
            entries = self._sorted[entry.scope]
            del ages[entry], entries[entries.index(entry, bisect_left(entries, entry.data, key=_data_of))]
            self.size_bytes -= entry.size_bytes
            if not entries:
                del self._sorted[entry.scope]


def common_length(a: AnyStr, b: AnyStr) -> int:
    """Return the length of the longest prefix that two texts, or two byte strings, have in common."""
    same, most = 0, min(len(a), len(b))
    while same < most:
        end = min(same + _SLICE_LENGTH, most)
        if a[same:end] != b[same:end]:
            break
        same = end
    else:
        return most
    while end - same > 1:
        middle = (same + end) // 2
        same, end = (middle, end) if a[same:middle] == b[same:middle] else (same, middle)
    return same
