"""Remembers workers that went silent until others replace them, so that half a fleet does not look whole."""

import asyncio
import time
from collections import Counter
from itertools import takewhile

import msgspec

from kvroute_protocols.cards import WorkerCard
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership

REMEMBER_OWN_S = 300.0
# No sidecar is left to say whether such an engine should still exist.
REMEMBER_ENGINE_S = 900.0
MAX_LOSSES = 1024


class Loss(msgspec.Struct, frozen=True, kw_only=True):
    """A worker that stopped sending heartbeats without draining first."""

    id: int
    card: WorkerCard
    # In Unix seconds, and by the loop's clock.
    since: float
    until_s: float


class _Life(msgspec.Struct):
    """The order, among all heartbeats, of a worker's first and latest."""

    first_beat: int
    last_beat: int
    has_replaced: bool = False


def went_silent(membership: Membership, member: Member, now: float) -> bool:
    """Return whether a worker that is leaving timed out while it served, as opposed to being stopped."""
    return member.heartbeat.state == "serving" and now - member.heard_at_s > membership.timeout_s(member)


class Losses:
    """Each worker that joins takes the place of one that has left, with the same model and role."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._now = asyncio.get_running_loop().time
        self._beats = 0
        # Both are in the order of their beginnings.
        self._lives: dict[Member, _Life] = {}
        self._losses: dict[int, Loss] = {}
        # Workers that were stopped while a loss stood. Their successors, as in a rollout, mend nothing.
        self._stopped: Counter[tuple[str, bool]] = Counter()
        membership.on_join.append(self._on_join)
        membership.on_beat.append(self._on_beat)
        membership.on_leave.append(self._on_leave)

    def standing(self) -> list[Loss]:
        now = self._now()
        self._losses = {worker: each for worker, each in self._losses.items() if each.until_s > now}
        if not self._losses:
            self._stopped.clear()
        return list(self._losses.values())

    def forget_engines(self, urls: set[str]) -> None:
        self._losses = {
            worker: each for worker, each in self._losses.items() if each.card.engine_url not in urls
        }

    def _on_join(self, member: Member) -> None:
        """Count a new worker as the replacement of one that was stopped or lost, if there is one."""
        life = self._lives[member] = _Life(self._beats + 1, self._beats + 1)
        kind, url = _kind(member.card), member.card.engine_url
        alike = [each for each in self.standing() if each.id == member.id or _kind(each.card) == kind]
        itself = [each for each in alike if each.id == member.id or (url and each.card.engine_url == url)]
        life.has_replaced = bool(alike or self._stopped[kind])
        if self._stopped[kind] and not itself:
            self._stopped[kind] -= 1
        elif alike:
            del self._losses[(itself or alike)[0].id]

    def _on_beat(self, member: Member) -> None:
        self._beats += 1
        self._lives[member].last_beat = self._beats

    def _on_leave(self, member: Member) -> None:
        """Remember a worker as lost if it went silent and none of its kind has joined since."""
        life, now, card = self._lives.pop(member), self._now(), member.card
        if not went_silent(self._membership, member, now):
            if any(_kind(each.card) == _kind(card) for each in self.standing()):
                self._stopped[_kind(card)] += 1
            return
        # A quick replacement joins before the silence is noticed.
        later = takewhile(lambda each: each[1].first_beat > life.last_beat, reversed(self._lives.items()))
        for other, its_life in later:
            if not its_life.has_replaced and _kind(other.card) == _kind(card):
                its_life.has_replaced = True
                return
        until_s = now + (REMEMBER_ENGINE_S if card.engine_url else REMEMBER_OWN_S)
        self._losses[member.id] = Loss(id=member.id, card=card, since=time.time(), until_s=until_s)
        if len(self._losses) > MAX_LOSSES:
            del self._losses[next(iter(self._losses))]


def _kind(card: WorkerCard) -> tuple[str, bool]:
    return card.model.name, card.role == "prefill"
