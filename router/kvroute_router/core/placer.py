"""Picks a worker for a prompt: surveys what each has of it, asks the policy, and takes the cheapest."""

import functools
import itertools
import random

import numpy as np

from kvroute_protocols.blocks import ID_BYTES
from kvroute_router.core.index.chains import Flags, Floats, Ints, Spans, spans_at
from kvroute_router.core.index.tree import PrefixIndex
from kvroute_router.core.index.unconfirmed import UnconfirmedPrefixes
from kvroute_router.core.load.booking import Booking, Prompt
from kvroute_router.core.load.ledger import Ledger
from kvroute_router.core.load.workers import Worker, WorkerTable
from kvroute_router.core.policy.base import Policy
from kvroute_router.core.policy.baselines import Affinity, Dynamo, LeastLoaded, LMetric, Random, RoundRobin
from kvroute_router.core.policy.decision import COPY_COST, Candidates, Decision, Refusal
from kvroute_router.core.policy.latency import Latency
from kvroute_router.core.policy.peer_pull import offer_peer
from kvroute_router.core.policy.split import Splitter
from kvroute_router.core.policy.split_costs import SplitCosts
from kvroute_router.core.policy.weights import FITTED, Weights
from kvroute_router.settings.placement import NO_THRESHOLDS, BusyThresholds, PlacementSettings

POLICIES: dict[str, type[Policy]] = {
    "latency": Latency,
    "dynamo": Dynamo,
    "affinity": Affinity,
    "lmetric": LMetric,
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
    "random": Random,
}


class Placer:
    """Owns the index, the ledger and the policy, and chooses workers with them."""

    def __init__(self, settings: PlacementSettings, rng: random.Random, weights: Weights = FITTED) -> None:
        self.settings, self._weights, self._rng = settings, weights, rng
        self.index = PrefixIndex()
        self.table = WorkerTable(self.index)
        self.unconfirmed = UnconfirmedPrefixes(
            settings.router_max_tree_size, settings.router_prune_target_ratio
        )
        self.ledger = Ledger(settings, self.table, self.unconfirmed)
        latency = Latency(settings, weights, self.table, self.ledger.deadlines, rng)
        self.splitter = Splitter(self, self.ledger, SplitCosts(self.ledger, latency))
        self.set_policy(settings.router_mode if settings.router_mode in POLICIES else settings.policy)

    def set_policy(self, name: str) -> None:
        self.policy = POLICIES[name](
            self.settings, self._weights, self.table, self.ledger.deadlines, self._rng
        )
        self.policy_name = name
        admission = self.settings.admission
        self.admits = name == "latency" if admission == "auto" else admission == "on"
        self.ledger.tracks_sessions = self.admits

    def advance_index(self, worker: Worker, budget_blocks: int) -> int:
        """Apply what the worker's IndexSync has taken in, and return what is left of the budget."""
        left = worker.sync.advance(budget_blocks)
        self.unconfirmed.on_indexed(worker.row, worker.sync.seq)
        if not worker.approximate:
            held = self.index.block_counts.item(worker.sync.slot)
            self.unconfirmed.on_evicted(worker.row, worker.sync.evicted_blocks, held)
        return left

    def survey(self, prompt: Prompt, rows: Ints, now: float) -> Candidates:
        """Return what each of these workers has of the prompt."""
        self.unconfirmed.expire(now)
        table = self.table
        held: Spans = []
        hosted: Spans = []
        in_flight: Spans = []
        guessed: Spans = []
        # Chains of different block sizes share no id, so each worker is found by its own chain alone.
        for ids in prompt.chains.values():
            in_any_tier, host_only = self.index.match(ids)
            held += in_any_tier
            hosted += host_only
            in_flight += self.ledger.in_flight.match(ids)
            guessed += self.unconfirmed.trie.match(ids)
        slots, block_size = table.index_slot[rows], table.block_size[rows]
        num_slots, num_rows = len(self.index.digests), len(table.by_row)
        added = prompt.num_tokens // block_size
        # The last token is always computed.
        reusable = (prompt.num_tokens - 1) // block_size * table.caches_prefixes[rows]
        cached = indexed = np.minimum(spans_at(held, num_slots, slots), reusable)
        running = spans_at(in_flight, num_rows, rows)
        if in_flight or guessed:
            believed = np.maximum(running, spans_at(guessed, num_rows, rows)) if guessed else running
            cached = np.maximum(indexed, np.minimum(believed, reusable))
        if table.has_shortened_hits:
            cached = self.shorten_hits(prompt, rows, cached)
        if not self.settings.router_track_active_blocks:
            added[:] = 0
        elif self.settings.router_assume_kv_reuse:
            added -= running
        cached_tokens, host_tokens = cached * block_size, spans_at(hosted, num_slots, slots)
        work_tokens = (prompt.num_tokens - cached_tokens).astype(np.float64)
        if hosted:
            host_tokens = np.minimum(host_tokens, cached) * block_size
            work_tokens += COPY_COST * host_tokens
        return Candidates(
            prompt=prompt,
            now_s=now,
            rows=rows,
            block_size=block_size,
            cached_tokens=cached_tokens,
            indexed_tokens=indexed * block_size,
            host_tokens=host_tokens,
            work_tokens=work_tokens,
            requests=(table.requests + table.outside_requests)[rows],
            prefill_tokens=table.prefill_tokens[rows],
            active_blocks=table.active_blocks(rows),
            added_blocks=added,
            sharing_prompts=self._count_sharers(prompt, rows, cached),
        )

    def shorten_hits(
        self, prompt: Prompt, rows: Ints, matched: Ints, *, only_confirmed: bool = False
    ) -> Ints:
        """Return the blocks of each match that the worker can use.

        A hybrid model's hit ends only where it has kept its windows and states: where its events say, and at
        the end of a prompt that it has been sent since, unless `only_confirmed`.
        """
        table = self.table
        indexed: Spans = []
        in_flight: Spans = []
        guessed: Spans = []
        for (_, block_size, _), ids in prompt.chains.items():
            indexed += self.index.match_ends(ids[: (prompt.num_tokens - 1) // block_size * ID_BYTES])
            if not only_confirmed:
                in_flight += self.ledger.in_flight.match_ends(ids)
                guessed += self.unconfirmed.trie.match_ends(ids)
        ends = spans_at(indexed, len(self.index.digests), table.index_slot[rows])
        for spans in (in_flight, guessed):
            ends = np.maximum(ends, spans_at(spans, len(table.by_row), rows))
        usable = np.maximum(matched - table.dropped_blocks[rows], 0)
        hits: Ints = np.where(table.is_hybrid[rows], np.minimum(usable, ends), usable)
        return hits

    def _count_sharers(self, prompt: Prompt, rows: Ints, cached_blocks: Ints) -> int:
        if not len(rows) or not (blocks := cached_blocks.item(holder := int(cached_blocks.argmax()))):
            return 0
        start = (blocks - 1) * ID_BYTES
        last = prompt.ids_for(self.table[rows[holder]])[start : start + ID_BYTES]
        return sum(
            map(bytes.startswith, self.ledger.latest_ids, itertools.repeat(last), itertools.repeat(start))
        )

    def choose(
        self,
        prompt: Prompt,
        rows: Ints,
        now: float,
        thresholds: BusyThresholds = NO_THRESHOLDS,
        saturated: Flags | None = None,
    ) -> Decision | Refusal:
        """Pick a worker, and book nothing. A `saturated` one must have more of the prompt than the rest."""
        self.ledger.end_unseen_prefills(now)
        if not len(rows):
            return Refusal("no_workers")
        if saturated is None:
            # Otherwise the queue has done so.
            rows = self.splitter.usable(prompt, rows)
        busy = None if thresholds == NO_THRESHOLDS else self.busy(rows, thresholds)
        if busy is not None and busy.all():
            return Refusal("busy")
        candidates = self.survey(prompt, rows, now)
        if saturated is not None:
            busy = np.zeros_like(saturated) if busy is None else busy
            most_cached = candidates.cached_tokens.max(where=~(saturated | busy), initial=-1)
            busy |= saturated & (candidates.cached_tokens <= most_cached)
        if prompt.split is not None:
            return self.splitter.decide(candidates, busy, prompt.split)
        return self.cheapest(candidates, busy, may_pull=True)

    def book(self, decision: Decision, now: float) -> Booking:
        """Book a request where it was placed, and with it the prefill leg if it was split."""
        prefill = decision.split.prefill if decision.split else None
        booking = self.ledger.book(
            decision.worker,
            decision.candidates.prompt,
            decision.cached_tokens,
            now,
            is_split=prefill is not None,
            prefill_leg=self.book(prefill, now) if prefill else None,
        )
        booking.is_overflow = decision.split is not None and decision.split.reason == "prefill_queue"
        return booking

    def cheapest(self, candidates: Candidates, busy: Flags | None, *, may_pull: bool = False) -> Decision:
        """Return the policy's choice among the candidates that are not busy. There must be one."""
        rows, now = candidates.rows, candidates.now_s
        peer = offer_peer(candidates, self.table) if may_pull and self.settings.router_peer_pull else None
        terms = self.policy.terms(candidates)
        costs = functools.reduce(np.add, terms.values())
        if busy is None:
            position = self._pick(costs, rows)
        else:
            free = np.flatnonzero(~busy)
            position = int(free[self._pick(costs[free], rows[free])])
        row, cached_tokens = rows.item(position), candidates.cached_tokens.item(position)
        pulled_tokens = 0 if candidates.peer_tokens is None else candidates.peer_tokens.item(position)
        computed_tokens = candidates.work_tokens.item(position)
        return Decision(
            worker=self.table[row],
            candidates=candidates,
            costs=costs,
            terms=terms,
            position=position,
            busy=busy,
            cached_tokens=cached_tokens + pulled_tokens,
            predicted_ttft_s=self.ledger.speeds.predict_ttft_s(row, computed_tokens, now),
            pull_from=peer if pulled_tokens else None,
        )

    def busy(self, rows: Ints, thresholds: BusyThresholds) -> Flags:
        """Return which of these workers are above any of the thresholds."""
        table = self.table
        busy = np.zeros(len(rows), np.bool_)
        if (share := thresholds.active_decode_blocks_threshold) is not None:
            busy |= table.active_blocks(rows) / table.num_blocks[rows] > share
        if (tokens := thresholds.active_prefill_tokens_threshold) is not None:
            busy |= table.prefill_tokens[rows] > tokens
        if (steps := thresholds.active_prefill_tokens_threshold_frac) is not None:
            busy |= table.prefill_tokens[rows] > steps * table.token_budget[rows]
        return busy

    def _pick(self, costs: Floats, rows: Ints) -> int:
        """Return the position of the lowest cost, or of a random one if there is a temperature."""
        lowest = costs.item(costs.argmin())
        if self.settings.router_temperature and self.policy.has_temperature:
            scale = (costs.max() - lowest) * self.settings.router_temperature or 1.0
            weights = np.exp((lowest - costs) / scale).cumsum()
            return int(np.searchsorted(weights, self._rng.random() * weights[-1]))
        ties = (costs == lowest).nonzero()[0]
        if len(ties) > 1:
            # The emptiest cache has the least to lose.
            held = self.index.block_counts[self.table.index_slot[rows[ties]]]
            ties = ties[held == held.min()]
        return int(ties[self._rng.randrange(len(ties))])
