"""Keeps the part of a routing decision that is needed to explain it later."""

import msgspec
import numpy as np

from kvroute_protocols.blocks import ID_BYTES, reusable_blocks
from kvroute_protocols.engines import ENGINES
from kvroute_router.core.index.chains import Flags, Floats, Ints, spans_at
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Decision
from kvroute_router.fleet.catalog import Catalog
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership
from kvroute_router.observe.past_blocks import PastBlocks
from kvroute_router.pipeline.request.token_request import TokenRequest

MAX_SHOWN_WORKERS = 8


class Candidate(msgspec.Struct, gc=False):
    """A worker that was costed for a request, with its cache overlap, its load and its cost's terms."""

    worker: int | None
    cost: float
    busy: bool
    cached_tokens: int
    # The part of the overlap that events have confirmed, and the part that is in host memory.
    indexed_tokens: int
    host_tokens: int
    # The load booked there before this request.
    requests: int
    prefill_tokens: int
    active_blocks: int
    terms: dict[str, float]


class PassedOver(msgspec.Struct, gc=False):
    """A worker that was not chosen, how much of the prompt it had cached, and why it was not."""

    worker: int | None
    cached_tokens: int
    reason: str


class Placement(msgspec.Struct, kw_only=True, gc=False):
    """A compact copy of a decision, which refers to no prompt and to no live worker."""

    worker: int
    block_size: int
    policy: str
    cost_unit: str
    predicted_cached_tokens: int
    predicted_ttft_s: float
    pulled_from: int | None
    num_candidates: int
    # For the candidates that are shown. Most records are never read, so their objects are made later.
    workers: list[int | None]
    costs: Floats
    busy: Flags | None
    # A row for each of Candidate's whole numbers, and for each term.
    counts: Ints
    term_names: tuple[str, ...]
    terms: Floats
    num_filtered: int
    filtered: list[PassedOver]
    # The worker with the longest prefix, if that is longer than the prediction.
    elsewhere: PassedOver | None
    # Lengths of the prompt's prefix: what was ever cached, and what could be.
    once_cached_tokens: int
    cacheable_tokens: int
    # The longest prefix that a hybrid model holds in full attention, whether or not a hit can end there.
    unusable_until: int = 0
    hybrid_remedy: str | None = None
    prefix_caching: bool = True

    @property
    def new_tokens(self) -> range:
        """The positions of the tokens that a cache could serve, and that no worker is known to have had."""
        return range(self.once_cached_tokens, self.cacheable_tokens)

    def candidates(self) -> list[Candidate]:
        busy = [False] * len(self.workers) if self.busy is None else self.busy.tolist()
        terms = [dict(zip(self.term_names, values, strict=True)) for values in self.terms.T.tolist()]
        shown = map(Candidate, self.workers, self.costs.tolist(), busy, *self.counts.tolist(), terms)
        return sorted(shown, key=lambda each: each.cost)


class DecisionCapture:
    """Makes a `Placement` of a decision. That reads the fleet's state, so it must follow promptly."""

    def __init__(self, placer: Placer, membership: Membership, catalog: Catalog, past: PastBlocks) -> None:
        self._placer = placer
        self._members = membership.members
        self._catalog = catalog
        self._past = past
        self._rows_by_model: dict[str, tuple[int, Flags]] = {}
        for listeners in (membership.on_join, membership.on_change, membership.on_leave):
            listeners.append(lambda _: self._rows_by_model.clear())

    def take(self, decision: Decision, request: TokenRequest) -> Placement:
        """Return a copy of the decision's figures, with what is needed to give each miss a cause."""
        c, worker, policy = decision.candidates, decision.worker, self._placer.policy
        prompt, block_size = c.prompt, worker.card.block_size
        longest = int(c.cached_tokens.argmax())
        rows, costs, busy = c.rows, decision.costs, decision.busy
        counts = np.array(
            (c.cached_tokens, c.indexed_tokens, c.host_tokens, c.requests, c.prefill_tokens, c.active_blocks)
        )
        terms = np.array(tuple(decision.terms.values()))
        if len(rows) > MAX_SHOWN_WORKERS:
            shown = _cheapest(decision, longest)
            rows, costs, busy = rows[shown], costs[shown], None if busy is None else busy[shown]
            counts, terms = counts.take(shown, axis=1), terms.take(shown, axis=1)

        num_filtered, filtered = self._filtered(decision, request)
        elsewhere, most = None, max(decision.cached_tokens, c.cached_tokens.item(longest))
        if filtered and filtered[0].cached_tokens > most:
            elsewhere = filtered[0]
        elif most > decision.cached_tokens:
            elsewhere = PassedOver(self._id_at(c.rows[longest]), most, _why_it_lost(decision, longest))

        cacheable = max(0, reusable_blocks(prompt.num_tokens, block_size) - worker.card.dropped_blocks)
        unusable_until, remedy = 0, None
        if worker.card.is_hybrid:
            engine = ENGINES.get(worker.card.engine)
            unusable_until = int(c.indexed_tokens.max())
            remedy = engine.events.hybrid_remedy if engine and engine.events else None
        known = elsewhere.cached_tokens if elsewhere else decision.cached_tokens
        known = max(known, min(unusable_until, cacheable * block_size)) // block_size
        unexplained = prompt.ids_for(worker)[known * ID_BYTES : cacheable * ID_BYTES]
        return Placement(
            worker=worker.id,
            block_size=block_size,
            policy=self._placer.policy_name,
            cost_unit=policy.unit,
            predicted_cached_tokens=decision.cached_tokens,
            predicted_ttft_s=decision.predicted_ttft_s,
            pulled_from=decision.pull_from.id if decision.pull_from else None,
            num_candidates=len(c.rows),
            workers=list(map(self._id_at, rows.tolist())),
            costs=costs,
            busy=busy,
            counts=counts,
            term_names=tuple(decision.terms),
            terms=terms,
            num_filtered=num_filtered,
            filtered=filtered,
            elsewhere=elsewhere,
            once_cached_tokens=(known + self._past.depth(unexplained)) * block_size,
            cacheable_tokens=cacheable * block_size,
            unusable_until=unusable_until,
            hybrid_remedy=remedy,
            prefix_caching=worker.card.prefix_caching,
        )

    def _id_at(self, row: int) -> int | None:
        """Return the id of the worker in a row of the load table, or None if it has just left."""
        worker = self._placer.table.by_row[row]
        return None if worker is None else worker.id

    def _filtered(self, decision: Decision, request: TokenRequest) -> tuple[int, list[PassedOver]]:
        """Return how many of the model's workers were not costed, and those with the longest prefixes."""
        prompt, table, index = decision.candidates.prompt, self._placer.table, self._placer.index
        count, serves_model = self._rows_of(prompt.model)
        if count == len(decision.candidates.rows):
            return 0, []
        left_out = serves_model.copy()
        left_out[decision.candidates.rows] = False
        (rows,) = left_out.nonzero()
        # Confirmed blocks only: this very prompt may be in flight on one of them, for its decoding.
        spans = [span for ids in prompt.chains.values() for span in index.match(ids)[0]]
        held = spans_at(spans, len(index.digests), table.index_slot[rows])
        if table.has_shortened_hits:
            held = np.minimum(held, (prompt.num_tokens - 1) // table.block_size[rows])
            held = self._placer.shorten_hits(prompt, rows, held, only_confirmed=True)
        first = (-held).argsort(kind="stable")[:MAX_SHOWN_WORKERS]
        shown = []
        for row, blocks in zip(rows[first].tolist(), held[first].tolist(), strict=True):
            member = self._members[table[row].id]
            size = member.card.block_size
            tokens = min(blocks, reusable_blocks(prompt.num_tokens, size)) * size
            shown.append(PassedOver(member.id, tokens, self._why_filtered(member, decision, request)))
        return len(rows), shown

    def _why_filtered(self, member: Member, decision: Decision, request: TokenRequest) -> str:
        """Return the code of the reason why a worker was not a candidate for this request."""
        prompt = decision.candidates.prompt
        if not any(decision.worker.id in model.members for model in self._catalog.models_of(member)):
            return "kept_apart"
        if member.state != "serving":
            return member.state
        prefills = decision.worker.card.role == "prefill"
        if (member.card.role == "prefill") != prefills:
            return "role"
        if (request.prefill_worker_id if prefills else request.worker_id) is not None:
            return "not_named"
        needed_tokens = prompt.num_tokens + (prompt.max_output_tokens or 1)
        if self._placer.table.max_tokens[member.worker.row] < needed_tokens:
            return "too_small"
        return "tried_or_unreachable" if prefills else "tried"

    def _rows_of(self, name: str) -> tuple[int, Flags]:
        """Return how many workers serve a model of this name, and a mask of their rows."""
        if name not in self._rows_by_model:
            groups = [group for group in self._catalog.all_groups() if group.name == name]
            rows = [member.worker.row for group in groups for member in group.members.values()]
            flags = np.zeros(len(self._placer.table.by_row), np.bool_)
            flags[rows] = True
            self._rows_by_model[name] = len(rows), flags
        return self._rows_by_model[name]


def _cheapest(decision: Decision, longest: int) -> Ints:
    """Return the positions of the cheapest candidates, always with the winner and the longest prefix."""
    ranks = decision.costs.copy()
    ranks[decision.position] = ranks[longest] = -np.inf
    return ranks.argpartition(MAX_SHOWN_WORKERS)[:MAX_SHOWN_WORKERS]


def _why_it_lost(decision: Decision, position: int) -> str:
    if decision.busy is not None and decision.busy[position]:
        return "busy"
    # A tie, or a draw at a temperature above 0.
    return "cost" if decision.costs[position] > decision.costs[decision.position] else "chance"
