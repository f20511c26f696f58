"""Which of a model's workers may get a request now."""

from functools import cached_property

import numpy as np

from kvroute_protocols.cards import WorkerCard
from kvroute_router.core.index.chains import Ints
from kvroute_router.core.load.booking import ChainKey, chain_key, weights_key
from kvroute_router.fleet.member import Member


class EligibleWorkers:
    """What placement needs to know of a model's workers. Made anew after any of them changes."""

    def __init__(self, name: str, members: list[Member]) -> None:
        self._name = name
        self._members = members
        self._rows: dict[tuple[object, ...], Ints] = {}

    @cached_property
    def chain_keys(self) -> list[ChainKey]:
        return sorted({chain_key(member.card, self._name) for member in self._members})

    @cached_property
    def decode_rows(self) -> Ints:
        return self.rows()

    def rows(self, like: WorkerCard | None = None, *, unaided: bool = False, spares: bool = False) -> Ints:
        """Return the workers that may write a reply, or go on with one that was begun under the card `like`.

        With `unaided`, those that need a prefill worker are left out. With `spares`, prefill engines that can
        serve whole requests stand in while no other worker is as well as they are.
        """
        weights = like and weights_key(like, self._name)
        if (key := (weights, unaided, spares)) not in self._rows:
            alike = self._alike(like)
            decoders = [
                each
                for each in alike
                if each.card.role != "prefill" and not (unaided and each.card.cannot_prefill)
            ]
            self._rows[key] = _usable_rows(decoders, list(filter(_is_spare, alike)) if spares else [])
        return self._rows[key]

    def spare_rows(self, like: WorkerCard | None = None) -> Ints:
        """Return the prefill engines that can also serve a whole request."""
        return _usable_rows(list(filter(_is_spare, self._alike(like))))

    @cached_property
    def prefill_rows(self) -> Ints:
        return _usable_rows([member for member in self._members if member.card.role == "prefill"])

    @cached_property
    def serving_prefill_rows(self) -> Ints:
        """The prefill workers that are worth using when a request can do without."""
        serving = [member for member in self._members if member.state == "serving"]
        return _usable_rows([member for member in serving if member.card.role == "prefill"])

    @cached_property
    def has_roles(self) -> bool:
        """Whether any worker is set apart to prefill, or needs one that is."""
        return any(each.card.role == "prefill" or each.card.cannot_prefill for each in self._members)

    @cached_property
    def all_need_a_partner(self) -> bool:
        """Whether no worker, in any state, could serve a request by itself."""
        cards = [member.card for member in self._members]
        return bool(cards) and all(card.cannot_prefill or card.cannot_decode for card in cards)

    @cached_property
    def can_serve(self) -> bool:
        """Whether a worker, or a pair of them, could take a request."""
        has_pair = len(self.decode_rows) > 0 and len(self.prefill_rows) > 0
        return has_pair or len(self.rows(unaided=True, spares=True)) > 0

    @cached_property
    def context_length(self) -> int:
        return max((member.card.model.context_length for member in self._members), default=0)

    def _alike(self, card: WorkerCard | None) -> list[Member]:
        if card is None:
            return self._members
        key = weights_key(card, self._name)
        return [each for each in self._members if weights_key(each.card, self._name) == key]


def _is_spare(member: Member) -> bool:
    card = member.card
    return card.role == "prefill" and bool(card.engine_url) and not card.cannot_decode


def _usable_rows(*groups: list[Member]) -> Ints:
    """Return the workers in the best state that any has, from the first group that has some in that state."""
    # A plain proxy would still try an outside engine that only looks hung.
    is_outside = any(member.card.engine_url for members in groups for member in members)
    for state in ("serving", "sidelined", "paused", "stalled") if is_outside else ("serving", "sidelined"):
        for members in groups:
            if rows := sorted(member.worker.row for member in members if member.state == state):
                return np.array(rows, np.int64)
    return np.zeros(0, np.int64)
