"""Picks a worker for a prompt and keeps the books on what each worker was sent."""

import functools
import heapq
import itertools
import random
from collections import deque

import numpy as np

from kvroute_protocols.blocks import ID_BYTES
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.messages import Load
from kvroute_router.core.index.chains import Flags, Floats, Ints, Spans, spans_at
from kvroute_router.core.index.prompt_trie import PromptTrie
from kvroute_router.core.index.tree import PrefixIndex
from kvroute_router.core.index.unconfirmed import UnconfirmedPrefixes
from kvroute_router.core.load.deadlines import TokenDeadlines
from kvroute_router.core.load.speeds import Speeds
from kvroute_router.core.load.workers import Worker, WorkerTable
from kvroute_router.core.policy.baselines import (
    Affinity,
    Dynamo,
    LeastLoaded,
    LMetric,
    Policy,
    Random,
    RoundRobin,
)
from kvroute_router.core.policy.decision import COPY_COST, Booking, Candidates, Decision, Prompt, Refusal
from kvroute_router.core.policy.latency import Latency
from kvroute_router.core.policy.peer_pull import offer_peer
from kvroute_router.settings.placement import BusyThresholds, PlacementSettings

POLICIES: dict[str, type[Policy]] = {
    "latency": Latency,
    "dynamo": Dynamo,
    "affinity": Affinity,
    "lmetric": LMetric,
    "least-loaded": LeastLoaded,
    "round-robin": RoundRobin,
    "random": Random,
}
LATEST_PROMPTS = 64
_GAPS_PER_SAMPLE = 16
_NO_THRESHOLDS = BusyThresholds()


class Placer:
    def __init__(self, settings: PlacementSettings, rng: random.Random) -> None:
        self.settings = settings
        self._rng = rng
        self.index = PrefixIndex()
        self.table = WorkerTable(self.index)
        self.speeds = Speeds(self.table)
        self.deadlines = TokenDeadlines((settings.target_tpot_ms or 0.0) / 1000)
        self.in_flight = PromptTrie()
        self.unconfirmed = UnconfirmedPrefixes(
            settings.router_max_tree_size, settings.router_prune_target_ratio
        )
        # By row. Dictionaries as ordered sets, so that a seeded run repeats.
        self.bookings: dict[int, dict[Booking, None]] = {}
        self._latest_ids: deque[bytes] = deque(maxlen=LATEST_PROMPTS)
        self._untimed: list[tuple[float, int, Booking]] = []
        self._serial = itertools.count(1)
        self.set_policy(settings.router_mode if settings.router_mode in POLICIES else settings.policy)

    def set_policy(self, name: str) -> None:
        self.policy = POLICIES[name](self.settings, self.table, self.deadlines, self._rng)
        self.policy_name = name

    def add_worker(self, worker_id: int, card: WorkerCard) -> Worker:
        worker = self.table.add(worker_id, card)
        worker.approximate = not self.settings.follows_events
        self.bookings[worker.row] = {}
        self.speeds.add_worker(worker)
        self.deadlines.add_row(worker.row)
        return worker

    def remove_worker(self, worker: Worker) -> None:
        """Its bookings are released with it; releasing them again does nothing."""
        for booking in list(self.bookings[worker.row]):
            self.release(booking)
        del self.bookings[worker.row]
        self.unconfirmed.forget(worker.row)
        self.speeds.remove_worker(worker)
        self.table.remove(worker)

    def advance_index(self, worker: Worker, budget_blocks: int) -> int:
        """Apply what the worker's IndexSync has taken in, and return what is left of the budget."""
        left = worker.sync.advance(budget_blocks)
        self.unconfirmed.on_indexed(worker.row, worker.sync.seq)
        return left

    def on_outside_load(self, worker: Worker, load: Load) -> None:
        """Whatever an engine reports beyond our bookings came by another way."""
        table, row = self.table, worker.row
        reported = load.running + load.waiting
        # Against the peak, since the report may predate requests of ours that have just ended.
        outside = max(0, reported - worker.peak_requests)
        share = outside / reported if outside else 0.0
        table.outside_requests[row] = outside
        table.outside_waiting[row] = round(load.waiting * share)
        table.outside_blocks[row] = round(load.active_blocks * share)
        worker.peak_requests = int(table.requests[row])

    def survey(self, prompt: Prompt, rows: Ints, now: float) -> Candidates:
        """What each of these workers has of the prompt."""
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
            in_flight += self.in_flight.match(ids)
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

    def _count_sharers(self, prompt: Prompt, rows: Ints, cached_blocks: Ints) -> int:
        if not len(rows) or not (blocks := cached_blocks.item(holder := int(cached_blocks.argmax()))):
            return 0
        start = (blocks - 1) * ID_BYTES
        last = prompt.ids_for(self.table[rows[holder]])[start : start + ID_BYTES]
        return sum(map(bytes.startswith, self._latest_ids, itertools.repeat(last), itertools.repeat(start)))

    def end_unseen_prefills(self, now: float) -> None:
        while self._untimed and self._untimed[0][0] <= now:
            self.on_tokens(heapq.heappop(self._untimed)[2], 0, now)

    def choose(
        self,
        prompt: Prompt,
        rows: Ints,
        now: float,
        thresholds: BusyThresholds = _NO_THRESHOLDS,
        saturated: Flags | None = None,
    ) -> Decision | Refusal:
        """Books nothing. A `saturated` worker is left out unless it has more of the prompt than the rest."""
        self.end_unseen_prefills(now)
        if not len(rows):
            return Refusal("no_workers")
        busy = None if thresholds == _NO_THRESHOLDS else self.busy(rows, thresholds)
        if busy is not None and busy.all():
            return Refusal("busy")
        candidates = self.survey(prompt, rows, now)
        peer = offer_peer(candidates, self.table) if self.settings.router_peer_pull else None
        terms = self.policy.terms(candidates)
        costs = functools.reduce(np.add, terms.values())
        if saturated is not None:
            busy = np.zeros_like(saturated) if busy is None else busy
            most_cached = candidates.cached_tokens.max(where=~(saturated | busy), initial=-1)
            busy |= saturated & (candidates.cached_tokens <= most_cached)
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
            predicted_ttft_s=self.speeds.predict_ttft_s(row, computed_tokens, now),
            pull_from=peer if pulled_tokens else None,
        )

    def busy(self, rows: Ints, thresholds: BusyThresholds) -> Flags:
        table = self.table
        busy = np.zeros(len(rows), np.bool_)
        if (share := thresholds.active_decode_blocks_threshold) is not None:
            busy |= table.active_blocks(rows) / table.num_blocks[rows] > share
        if (tokens := thresholds.active_prefill_tokens_threshold) is not None:
            busy |= table.prefill_tokens[rows] > tokens
        if (steps := thresholds.active_prefill_tokens_threshold_frac) is not None:
            busy |= table.prefill_tokens[rows] > steps * table.token_budget[rows]
        return busy

    def book(
        self, worker: Worker, prompt: Prompt, cached_tokens: int, now: float, own: bool = True
    ) -> Booking:
        table, row, ids = self.table, worker.row, prompt.ids_for(worker)
        path, distinct_blocks = self.in_flight.add(row, ids)
        booking = Booking(
            worker=worker,
            prompt=prompt,
            ids=ids,
            path=path,
            booked_at_s=now,
            cached_tokens=cached_tokens,
            prefill_tokens=prompt.num_tokens - cached_tokens,
            own=own,
        )
        self.bookings[row][booking] = None
        self._latest_ids.append(ids)
        self.deadlines.watch(booking, now + self.speeds.predict_ttft_s(row, booking.prefill_tokens, now))
        if not table.prefill_tokens[row]:
            table.prefill_since_s[row] = now
        table.add_turnover(worker, booking.prefill_tokens)
        table.requests[row] += 1
        table.prefilling_requests[row] += 1
        table.prefill_tokens[row] += booking.prefill_tokens
        table.prompt_blocks[row] += self._counted_blocks(ids, distinct_blocks)
        table.last_booking[row] = next(self._serial)
        worker.peak_requests = max(worker.peak_requests, len(self.bookings[row]))
        if worker.approximate or prompt.opaque:
            self.unconfirmed.remember(row, ids, now + self.settings.router_ttl_secs)
        return booking

    def waive_prefill(self, booking: Booking) -> None:
        """Another worker will do it."""
        if not booking.released:
            self.table.prefill_tokens[booking.worker.row] -= booking.prefill_tokens
            booking.prefill_tokens = 0

    def expect_no_tokens(self, booking: Booking, now: float) -> None:
        """For a reply that comes all at once. Its prefill counts as done when it is predicted to be."""
        if booking.timed and not booking.released:
            booking.timed = False
            due_s = now + self.speeds.predict_ttft_s(booking.worker.row, 0, now)
            heapq.heappush(self._untimed, (due_s, next(self._serial), booking))

    def on_tokens(self, booking: Booking, count: int, now: float) -> None:
        if booking.released:
            return
        worker, seen = booking.worker, booking.own and booking.timed
        if booking.first_token_at_s is None:
            booking.first_token_at_s = now
            self._on_first_token(booking, seen, now)
        elif seen:
            worker.gaps_until_sample -= 1
            if worker.gaps_until_sample <= 0:
                self._sample_gap(booking, count, now)
        booking.output_tokens += count
        booking.last_token_at_s = now
        self.deadlines.on_tokens(booking, booking.first_token_at_s)
        if self.settings.router_track_output_blocks and booking.own:
            self._book_output_blocks(booking, count)

    def release(self, booking: Booking, seq: int = 0) -> None:
        """The prompt goes on counting as cached until the index has the worker's event batch `seq`."""
        if booking.released:
            return
        booking.released = True
        table, worker, row, ids = self.table, booking.worker, booking.worker.row, booking.ids
        if booking.first_token_at_s is None:
            self._end_prefill(booking)
        del self.bookings[row][booking]
        self.deadlines.forget(booking)
        table.requests[row] -= 1
        table.prompt_blocks[row] -= self._counted_blocks(ids, self.in_flight.remove(row, booking.path))
        table.output_milliblocks[row] -= booking.output_milliblocks
        if seq > worker.sync.seq and self.settings.follows_events:
            self.unconfirmed.await_events(row, ids, seq)

    def _on_first_token(self, booking: Booking, seen: bool, now: float) -> None:
        table, row = self.table, booking.worker.row
        if not seen:
            self.deadlines.forget(booking)
        elif booking.prefill_tokens and not table.outside_waiting[row]:
            elapsed_s = now - max(booking.booked_at_s, table.prefill_since_s.item(row))
            self.speeds.on_prefill(row, booking.prefill_tokens, elapsed_s, now)
        if booking.prefill_tokens:
            table.prefill_since_s[row] = now
        self._end_prefill(booking)

    def _sample_gap(self, booking: Booking, count: int, now: float) -> None:
        table, worker = self.table, booking.worker
        worker.gaps_until_sample = _GAPS_PER_SAMPLE
        stalled = (
            table.prefill_tokens[worker.row] or table.prefill_since_s[worker.row] > booking.last_token_at_s
        )
        if count and not stalled:
            self.speeds.on_decode(worker.row, count, now - booking.last_token_at_s, now)

    def _end_prefill(self, booking: Booking) -> None:
        self.table.prefilling_requests[booking.worker.row] -= 1
        self.table.prefill_tokens[booking.worker.row] -= booking.prefill_tokens

    def _counted_blocks(self, ids: bytes, distinct_blocks: int) -> int:
        if not self.settings.router_track_active_blocks:
            return 0
        return distinct_blocks if self.settings.router_assume_kv_reuse else len(ids) // ID_BYTES

    def _book_output_blocks(self, booking: Booking, new_tokens: int) -> None:
        prompt, worker = booking.prompt, booking.worker
        size, total = worker.card.block_size, prompt.num_tokens + booking.output_tokens
        blocks = -(-total // size)
        if blocks == -(-(total - new_tokens) // size):
            return
        output_blocks = blocks + prompt.num_tokens // -size
        # Blocks that only this request holds will soon be free, so they fade as its end nears.
        expected = prompt.expected_output_tokens
        faded = min(1.0, booking.output_tokens / expected) if expected else 0.0
        unshared = self.in_flight.unshared_blocks(worker.row, booking.path)
        private = output_blocks + self._counted_blocks(booking.ids, unshared)
        milliblocks = round(1000 * (output_blocks - faded * private))
        self.table.output_milliblocks[worker.row] += milliblocks - booking.output_milliblocks
        booking.output_milliblocks = milliblocks

    def _pick(self, costs: Floats, rows: Ints) -> int:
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
