"""Each worker's hit rate in the last minute, from the running totals in its heartbeats."""

from collections import deque
from typing import NamedTuple

from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership

WINDOW_S = 60.0
READING_INTERVAL_S = 5.0


class _Reading(NamedTuple):
    """A worker's running totals at one moment."""

    at_s: float
    queried_tokens: int
    hit_tokens: int


class RecentHitRates:
    """Keeps a minute of readings for each worker."""

    def __init__(self, membership: Membership) -> None:
        self._readings: dict[Member, deque[_Reading]] = {}
        membership.on_beat.append(self._on_beat)
        membership.on_leave.append(self._on_leave)

    def of(self, member: Member) -> float | None:
        """Return the share of prompt tokens that it found in its cache, or None if it looked none up."""
        load, readings = member.heartbeat.load, self._readings.get(member)
        if not readings or load.queried_tokens <= readings[0].queried_tokens:
            return None
        hit_tokens = max(0, load.hit_tokens - readings[0].hit_tokens)
        return min(1.0, hit_tokens / (load.queried_tokens - readings[0].queried_tokens))

    def _on_beat(self, member: Member) -> None:
        readings, now = self._readings.setdefault(member, deque()), member.heard_at_s
        if not readings or now - readings[-1].at_s >= READING_INTERVAL_S:
            load = member.heartbeat.load
            readings.append(_Reading(now, load.queried_tokens, load.hit_tokens))
        while now - readings[0].at_s > WINDOW_S:
            readings.popleft()

    def _on_leave(self, member: Member) -> None:
        self._readings.pop(member, None)
