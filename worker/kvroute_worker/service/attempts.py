"""Tracks attempts. An attempt is one try of a request on one worker, numbered by its router."""

from collections import OrderedDict
from dataclasses import dataclass, field

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.messages import Generate, RouterHeartbeat
from kvroute_worker.recent_keys import RecentKeys
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.tokens import Prompt

# Until a router's first RouterHeartbeat states its own.
DEFAULT_ROUTER_TIMEOUT_S = 10.0
# A shorter prompt costs the bus little more than the rest of its message does.
MIN_KEPT_TOKENS = 8192
# Conversations that share a beginning take room for it once in the pool, and once each here.
_POOLS_KEPT = 4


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


class KeptPrompts:
    """Holds each long prompt until the conversation's next turn, which then brings only what is new."""

    def __init__(self, pool_tokens: int) -> None:
        self._capacity_bytes = _POOLS_KEPT * pool_tokens * TOKEN_BYTES
        self._size_bytes = 0
        # By router and attempt, oldest first.
        self._prompts: OrderedDict[tuple[int, int], bytes] = OrderedDict()

    def complete(self, request: Generate) -> bool:
        """Give the request its whole prompt, and keep that. Return False if its beginning has gone."""
        if (beginning := request.prompt_beginning) is not None:
            earlier = self._prompts.pop((request.router, beginning.attempt), b"")
            self._size_bytes -= len(earlier)
            if len(earlier) < beginning.num_tokens * TOKEN_BYTES:
                return False
            request.prompt = earlier[: beginning.num_tokens * TOKEN_BYTES] + request.prompt
        if request.keeps_prompt:
            self._prompts[request.router, request.attempt] = request.prompt
            self._size_bytes += len(request.prompt)
            while self._size_bytes > self._capacity_bytes:
                self._size_bytes -= len(self._prompts.popitem(last=False)[1])
        return True
