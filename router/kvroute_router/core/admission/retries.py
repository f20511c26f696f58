"""Lets a request that is sent again keep the place in line of the one that its client gave up on."""

from kvroute_protocols.blocks import ID_BYTES
from kvroute_router.core.admission.line import Waiter

# Clients back off for up to about a minute.
REMEMBERED_S = 120.0
MAX_REMEMBERED = 4096


class VacatedPlaces:
    """Remembers since when the requests that left the line had waited, by their tenant and prompt."""

    def __init__(self) -> None:
        # Oldest first: when it began to wait, and when it left.
        self._places: dict[tuple[object, ...], tuple[float, float]] = {}

    def add(self, waiter: Waiter, now: float) -> None:
        # Prompts that are shorter than a block cannot be told apart.
        if any(waiter.prompt.chains.values()):
            self._places[_key(waiter)] = waiter.since_s, now
            if len(self._places) > MAX_REMEMBERED:
                del self._places[next(iter(self._places))]

    def take(self, waiter: Waiter) -> float:
        """Return the time from which a new request counts as waiting."""
        now = waiter.arrived_at_s
        since_s, left_at_s = self._places.pop(_key(waiter), (now, now))
        return since_s if now - left_at_s <= REMEMBERED_S else now


def _key(waiter: Waiter) -> tuple[object, ...]:
    prompt = waiter.prompt
    last_ids = (ids[-ID_BYTES:] for ids in prompt.chains.values())
    return waiter.tenant, prompt.priority, prompt.model, prompt.num_tokens, *last_ids
