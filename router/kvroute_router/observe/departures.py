"""Tells a model that was stopped on purpose from one that has lost its workers."""

import asyncio

from kvroute_router.fleet.losses import went_silent
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.status import FleetStatus

# This long after its last worker was stopped in good order, a model is taken to be unwanted.
RETIRED_AFTER_S = 900.0


class Departures:
    """Follows how each model's workers leave."""

    def __init__(self, fleet: FleetStatus) -> None:
        self._fleet = fleet
        self._now = asyncio.get_running_loop().time
        # By model: when a worker last left, or None if that one went silent.
        self._stopped_at_s: dict[str, float | None] = {}
        fleet.membership.on_leave.append(self._on_leave)

    def is_retired(self, model: str) -> bool:
        """Return whether a model that has no workers was stopped on purpose, long enough ago."""
        stopped_at_s = self._stopped_at_s.get(model)
        return stopped_at_s is not None and self._now() - stopped_at_s > RETIRED_AFTER_S

    def _on_leave(self, member: Member) -> None:
        fleet, now, model = self._fleet, self._now(), member.card.model.name
        self._stopped_at_s = {name: at for name, at in self._stopped_at_s.items() if fleet.catalog.find(name)}
        self._stopped_at_s[model] = None if went_silent(fleet.membership, member, now) else now
