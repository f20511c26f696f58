"""Tracks attempts. An attempt is one try of a request on one worker, numbered by its router."""

from dataclasses import dataclass, field

from kvroute_protocols.messages import RouterHeartbeat
from kvroute_worker.recent_keys import RecentKeys
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.tokens import Prompt

# Until a router's first RouterHeartbeat states its own.
DEFAULT_ROUTER_TIMEOUT_S = 10.0


@dataclass(slots=True, eq=False)
class Attempt:
    """One try of a request on this worker."""

    router: int
    number: int
    sequence: Sequence
    prompt: Prompt
    # What it holds besides the prompt, in tokens.
    own_tokens: int
    # The length of the output when it arrived, and as far as the router has been told.
    first_offset: int
    offset: int
    pulling: bool = False
    # Pulled blocks, pinned until the request is using them.
    pinned: list[bytes] = field(default_factory=list)


@dataclass(slots=True)
class _Router:
    """When a router was last heard from, and its attempts by number."""

    heard_at: float
    timeout_s: float = DEFAULT_ROUTER_TIMEOUT_S
    attempts: dict[int, Attempt] = field(default_factory=dict)


class Attempts:
    """Knows which attempts each router has here, and which must never run again. It reads no clock."""

    def __init__(self) -> None:
        self.live: dict[Sequence, Attempt] = {}
        self._routers: dict[int, _Router] = {}
        self._seen = RecentKeys()

    @property
    def routers(self) -> list[int]:
        return [router_id for router_id, router in self._routers.items() if router.attempts]

    def get(self, router_id: int, number: int) -> Attempt | None:
        router = self._routers.get(router_id)
        return router.attempts.get(number) if router else None

    def claim(self, router_id: int, number: int, now: float) -> bool:
        """Return True the first time that an attempt is named. A later Generate is a repeat, or late."""
        if (router_id, number) in self._seen or self.get(router_id, number):
            return False
        self._seen.add((router_id, number), now)
        return True

    def add(self, attempt: Attempt, now: float) -> None:
        router = self._routers.setdefault(attempt.router, _Router(now))
        router.heard_at = now
        router.attempts[attempt.number] = self.live[attempt.sequence] = attempt

    def remove(self, attempt: Attempt) -> None:
        del self.live[attempt.sequence], self._routers[attempt.router].attempts[attempt.number]

    def compare(self, heartbeat: RouterHeartbeat, now: float) -> tuple[list[Attempt], list[int]]:
        """Return the attempts that the router has given up, and the numbers it lists that are not here."""
        router = self._routers.setdefault(heartbeat.router, _Router(now))
        router.heard_at, router.timeout_s = now, heartbeat.timeout_s
        listed = set(heartbeat.attempts)
        abandoned = [
            attempt
            for number, attempt in router.attempts.items()
            if number < heartbeat.next_attempt and number not in listed
        ]
        return abandoned, sorted(listed - router.attempts.keys())

    def orphans(self, now: float) -> list[Attempt]:
        """Return the attempts of routers that have fallen silent. Those with none are forgotten."""
        orphans: list[Attempt] = []
        for router_id, router in list(self._routers.items()):
            if now - router.heard_at > router.timeout_s:
                orphans += router.attempts.values()
                if not router.attempts:
                    del self._routers[router_id]
        return orphans
