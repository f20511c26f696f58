"""When requests must wait for compute, and when a worker is ready for more of them.

A backlog inside the workers cannot be reordered or refused. So it is kept in the router, and each worker gets
a batch just before its present prefills end.
"""

import math
from collections.abc import Iterable

import numpy as np

from kvroute_protocols.cards import SHORT_PROMPT_TOKENS
from kvroute_router.core.admission.batch_slots import BatchSlots
from kvroute_router.core.admission.concurrency import ConcurrencyLimit
from kvroute_router.core.admission.line import Waiter
from kvroute_router.core.admission.rules import BacklogRule
from kvroute_router.core.index.chains import Flags, Floats, Ints
from kvroute_router.core.load.booking import Booking
from kvroute_router.core.load.workers import WorkerTable
from kvroute_router.core.placer import Placer

# A line forms once a new prefill would wait this long on every worker.
BACKLOG_S = 2.0
# Large enough to prefill efficiently, and small enough not to hold up another tenant for long.
BATCH_TOKENS = 4096
BATCH_REQUESTS = 32
# A batch is sent this share of its own time ahead.
LEAD_SHARE = 0.2
# By this time after one step's tokens, a worker has begun the next.
STEP_START_S = 0.002


def backlogged(table: WorkerTable, rows: Ints, now: float) -> Flags:
    """Return which of these workers would keep a new request waiting for long."""
    wait_s = np.maximum(_prefill_left_s(table, rows, now), table.last_wait_s[rows])
    return (wait_s > BACKLOG_S) | (_pool_share(table, rows) >= 2) | ~_has_slot(table, rows)


def has_space(table: WorkerTable, row: int) -> bool:
    """Return whether a worker could start one more request soon, as far as its slots and its pool go."""
    return bool(table.prompt_blocks.item(row) <= table.num_blocks.item(row) and _has_slot(table, row))


class Pacing(BacklogRule):
    """The default rule, which goes by the seconds of prefill that each worker has left."""

    def __init__(self, placer: Placer) -> None:
        super().__init__(placer)
        self._concurrency = ConcurrencyLimit(placer.table)
        self._batch_slots = BatchSlots(placer.table)
        # By row: the tokens that its batch has room for, and a prefill that is to have a step to itself.
        self._batches: dict[int, int] = {}
        self._alone: dict[int, Booking] = {}
        # Short prompts that pass a very long one: a batch at most, or a flood would end up in the worker.
        self._passing: list[Booking] = []

    def is_backlogged(self, rows: Ints, now: float) -> bool:
        """Return whether each of these workers is backlogged. With no workers, it is False."""
        if not len(rows):
            return False
        # A look at the worker with the fewest prefills is quick, and nearly always settles it.
        table = self._table
        row = rows.item(table.prefilling_requests[rows].argmin())
        is_prefilling = table.prefilling_requests.item(row) or table.unseen_until_s.item(row) > now
        if not is_prefilling and table.requests.item(row) < table.max_requests.item(row):
            return False
        return bool(backlogged(table, rows, now).all())

    def size_class(self, waiter: Waiter, now: float) -> int:
        waiter.uncached_tokens = int(self._placer.survey(waiter.prompt, waiter.rows(), now).work_tokens.min())
        # Sizes within a factor of 4 share a lane, as do all below 512 tokens.
        return max(4, waiter.uncached_tokens.bit_length() // 2)

    def on_tick(self, now: float) -> None:
        self._concurrency.on_tick(now)

    def begin_round(self) -> None:
        self.ready_at_s = math.inf
        self._batches.clear()
        self._alone = {row: each for row, each in self._alone.items() if _is_prefilling(each)}
        self._passing = list(filter(_is_prefilling, self._passing))

    def ready_workers(self, rows: Ints, waiter: Waiter, is_owed: bool, now: float) -> Flags:
        """Return which workers can take this waiter now, and note when the next one will be able to."""
        table = self._table
        size, prefilling = np.minimum(table.token_budget[rows], BATCH_TOKENS), table.prefilling_requests[rows]
        batches_booked = np.clip(table.prefill_tokens[rows] / size, prefilling / BATCH_REQUESTS, prefilling)
        is_batch = waiter.prompt.priority == "batch"
        may_pass = not is_batch and waiter.prompt.num_tokens <= SHORT_PROMPT_TOKENS
        passes: Flags | bool = self._takes_short_prompts()[rows] if may_pass else False
        if is_batch:
            limit, has_slot = table.max_requests_for_batch[rows], self._batch_slots.has_slot(rows, now)
        else:
            limit, has_slot = table.max_requests[rows], _has_slot(table, rows)
        if is_owed:
            # A lane that has had less than its share need not wait for a batch.
            batches_booked += np.maximum(table.unseen_until_s[rows] - now, 0) / (
                size * table.prefill_token_s[rows]
            )
            return ((batches_booked <= 2) & has_slot) | passes
        is_open = has_slot & (_pool_share(table, rows) <= 1) & (prefilling < 2 * BATCH_REQUESTS)
        is_kept_apart = self._flags(self._alone)[rows]
        is_below_limit = table.requests[rows] < self._concurrency.at(now)
        is_next = is_open & is_below_limit & (batches_booked <= 1) & ((prefilling <= 1) | ~is_kept_apart)
        early_s = _prefill_left_s(table, rows, now) - LEAD_SHARE * size * table.prefill_token_s[rows]
        early_s = np.maximum(early_s, is_kept_apart * (table.prefill_since_s[rows] + STEP_START_S - now))
        is_nearly_full = 4 * table.requests[rows] > limit
        early_s = np.maximum(early_s, is_nearly_full * (table.gathers_until_s[rows] - now))
        soonest_s = float(early_s.min(where=is_next & (early_s > 0), initial=math.inf))
        self.ready_at_s = min(self.ready_at_s, now + soonest_s)
        tokens = waiter.uncached_tokens
        is_filling = self._flags(row for row, left in self._batches.items() if left >= tokens)[rows]
        return (is_next & (early_s <= 0)) | (is_open & is_filling) | passes

    def allows_bypass(self) -> bool:
        return bool(self._takes_short_prompts().any())

    def _takes_short_prompts(self) -> Flags:
        """Return, by row, whether a very long prefill is booked and one more short prompt could pass it."""
        flags: Flags = self._table.short_prompts_pass * self._table.long_prefills > 0
        if not self._passing:
            return flags
        batches = np.zeros(len(flags))
        for each in self._passing:
            batches[each.worker.row] += max(each.prefill_tokens / BATCH_TOKENS, 1 / BATCH_REQUESTS)
        return flags & (batches < 1)

    def on_booked(self, booking: Booking, waited_s: float, *, alone: bool) -> None:
        """Count a request that has been placed toward its worker's next batch of prefills."""
        if booking.prompt.priority == "batch":
            self._batch_slots.on_booked(booking)
        else:
            self._concurrency.on_booked(booking, waited_s)
        row = booking.worker.row
        if booking.prompt.num_tokens <= SHORT_PROMPT_TOKENS and self._takes_short_prompts()[row]:
            self._passing.append(booking)
        if alone:
            self._alone[row] = booking
        else:
            size = min(self._table.token_budget.item(row), BATCH_TOKENS)
            self._batches[row] = self._batches.get(row, size) - booking.prefill_tokens

    def _flags(self, rows: Iterable[int]) -> Flags:
        flags = np.zeros(len(self._table.by_row), np.bool_)
        flags[list(rows)] = True
        return flags


def _is_prefilling(booking: Booking) -> bool:
    return booking.first_token_at_s is None and not booking.released


def _prefill_left_s(table: WorkerTable, rows: Ints, now: float) -> Floats:
    booked = table.prefill_tokens[rows]
    left_s: Floats = (booked * table.prefill_token_s[rows] - (now - table.prefill_since_s[rows])) * (
        booked > 0
    )
    return left_s + np.maximum(table.unseen_until_s[rows] - now, 0.0)


def _pool_share(table: WorkerTable, rows: Ints) -> Floats:
    """Return the share of each worker's pool that is booked. Above 1, requests wait inside it."""
    return table.prompt_blocks[rows] / table.num_blocks[rows]


def _has_slot(table: WorkerTable, rows: Ints | int) -> Flags:
    """Return which workers may be given another request.

    A router may always use its own share of the slots. Another, which hears first when its requests end,
    could otherwise fill each one as it comes free.
    """
    requests, limit = table.requests[rows], table.max_requests[rows]
    has_slot: Flags = (requests < limit) | (
        (requests - table.replica_requests[rows]) * table.num_routers < limit
    )
    return has_slot
