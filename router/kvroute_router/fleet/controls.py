"""Spreads an operator's cordons and choice of policy from one router to all of them.

A worker repeats its own cordon in its heartbeats, so that the cordon outlives every router.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import get_args

from kvroute_protocols.messages import Cordon, KeepCordon, Message
from kvroute_protocols.peer_messages import Cordons, PolicySwitch
from kvroute_router.core.placer import Placer
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership
from kvroute_router.settings.placement import PolicyName

MAX_CORDONS = 1024
# Repeated, for routers that missed them or started later.
CORDONS_INTERVAL_S = 1.0

logger = logging.getLogger(__name__)


class Controls:
    """Applies and publishes those orders. Of two orders about one worker, the later one wins."""

    def __init__(
        self, router_id: int, publish: Callable[[Message], None], membership: Membership, placer: Placer
    ) -> None:
        self._router_id = router_id
        self._publish = publish
        self._membership = membership
        self._placer = placer
        self._cordons: dict[int, Cordon] = {}
        self._timer: asyncio.TimerHandle | None = None
        membership.on_join.append(self._apply_cordon)
        membership.on_beat.append(self._apply_cordon)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def cordon(self, worker_id: int, cordoned: bool) -> None:
        # Later than the order that it replaces, even if that came from a machine whose clock is ahead.
        after = latest.time + 0.001 if (latest := self._latest(worker_id)) else 0.0
        self._merge({worker_id: Cordon(max(time.time(), after), cordoned)})
        self._repeat_cordons()

    def switch_policy(self, policy: str) -> None:
        """Switch every running router. One that starts later keeps its own `--policy`."""
        self._set_policy(policy)
        self._publish(PolicySwitch(router=self._router_id, policy=policy))

    def on_message(self, message: Cordons | PolicySwitch) -> None:
        if isinstance(message, Cordons):
            self._merge(message.workers)
            if self._timer is None:
                self._repeat_cordons()
        elif message.router != self._router_id and message.policy in get_args(PolicyName):
            self._set_policy(message.policy)

    def _set_policy(self, policy: str) -> None:
        if policy != self._placer.policy_name:
            self._placer.set_policy(policy)
            logger.info("The policy is now %s.", policy)

    def _merge(self, cordons: dict[int, Cordon]) -> None:
        """Take in cordons from another router. For each worker, the newest one holds."""
        members = self._membership.members
        for worker_id, cordon in cordons.items():
            if worker_id not in self._cordons or cordon > self._cordons[worker_id]:
                self._cordons[worker_id] = cordon
                if worker_id in members:
                    self._apply_cordon(members[worker_id])
        if len(self._cordons) > MAX_CORDONS:
            self._cordons = dict(sorted(self._cordons.items(), key=lambda each: each[1])[-MAX_CORDONS:])

    def _latest(self, worker_id: int) -> Cordon | None:
        """Return the latest order about a worker, of those that this router and the worker know."""
        member = self._membership.members.get(worker_id)
        kept = member.heartbeat.cordon if member else None
        return max(filter(None, (self._cordons.get(worker_id), kept)), default=None)

    def _apply_cordon(self, member: Member) -> None:
        """Cordon or release a worker by its newest cordon, and have the worker keep that too."""
        if (cordon := self._latest(member.id)) is None:
            return
        if len(self._cordons) < MAX_CORDONS:
            # The worker forgets it if it restarts.
            self._cordons[member.id] = cordon
        if cordon != member.heartbeat.cordon:
            member.send(KeepCordon(cordon=cordon))
        if cordon.cordoned != member.cordoned:
            self._membership.cordon(member, cordon.cordoned)
            logger.info("Worker %s is %s.", member.name, "cordoned" if cordon.cordoned else "released")

    def _repeat_cordons(self) -> None:
        self.close()
        self._timer = asyncio.get_running_loop().call_later(CORDONS_INTERVAL_S, self._repeat_cordons)
        self._publish(Cordons(workers=self._cordons))
