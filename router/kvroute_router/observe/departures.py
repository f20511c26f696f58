"""Remembers the workers that have left, so that a fleet that has lost half of them does not look whole."""

import asyncio
import time
from collections import deque

import msgspec

from kvroute_router.fleet.member import Member
from kvroute_router.fleet.missing import went_silent
from kvroute_router.fleet.status import FleetStatus

REMEMBER_LOST_S = 300.0
MAX_LOST = 1024
# This long after its last worker was stopped in good order, a model is taken to be unwanted.
RETIRED_AFTER_S = 900.0


class LostWorker(msgspec.Struct, frozen=True, kw_only=True):
    """A worker that stopped sending heartbeats without draining first."""

    id: int
    model: str
    # In Unix seconds.
    since: float


class Departures:
    """Follows the workers that leave, and tells those that were lost from those that were stopped."""

    def __init__(self, fleet: FleetStatus) -> None:
        self._fleet = fleet
        self._now = asyncio.get_running_loop().time
        self._lost: deque[tuple[LostWorker, float]] = deque(maxlen=MAX_LOST)
        # By model: when a worker last left, or None if that one went silent.
        self._stopped_at_s: dict[str, float | None] = {}
        fleet.membership.on_leave.append(self._on_leave)

    def lost(self) -> list[LostWorker]:
        """Return our own workers that went silent lately. Outside engines are listed as down instead."""
        members, since_s = self._fleet.membership.members, self._now() - REMEMBER_LOST_S
        return list({w.id: w for w, at_s in self._lost if at_s > since_s and w.id not in members}.values())

    def is_retired(self, model: str) -> bool:
        """Return whether a model that has no workers was stopped on purpose, long enough ago."""
        stopped_at_s = self._stopped_at_s.get(model)
        return stopped_at_s is not None and self._now() - stopped_at_s > RETIRED_AFTER_S

    def _on_leave(self, member: Member) -> None:
        fleet, now, model = self._fleet, self._now(), member.card.model.name
        is_lost = went_silent(fleet.membership, member, now)
        if is_lost and not member.card.engine_url:
            self._lost.append((LostWorker(id=member.id, model=model, since=time.time()), now))
        self._stopped_at_s = {name: at for name, at in self._stopped_at_s.items() if fleet.catalog.find(name)}
        self._stopped_at_s[model] = None if is_lost else now
