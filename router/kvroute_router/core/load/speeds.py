"""Learns how fast each worker prefills and decodes, from the times at which its tokens arrive."""

import math
from bisect import bisect_left
from collections import deque
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from kvroute_router.core.index.chains import Floats
from kvroute_router.core.load.workers import Worker, WorkerTable

Number = TypeVar("Number", float, Floats)

# Believed until a model's first reply: a data-centre GPU with a small model.
DEFAULT_PREFILL_TOKEN_S = 2.5e-5
DEFAULT_IDLE_STEP_S = 0.01
# A step reads the weights and the KV in use, and a full pool is typically four times the weights.
POOL_TO_WEIGHTS = 4.0
# The batch at which a step's arithmetic takes as long as reading the weights.
COMPUTE_BOUND_REQUESTS = 256

HALF_LIFE_S = 60.0
REFRESH_S = 0.5
_FASTEST_S = 1e-9
# A worker counts as equal to its fleet unless it differs by this factor times e^(1 / recent samples), so
# that noise does not steer traffic.
_SAME_SPEED = 1.2
_FORGOTTEN_SAMPLES = 1e-9
# A sample counts as at most this many times what was expected: it may have waited for memory, or missed.
_OUTLIER = 4.0
# Besides its prefill, a first token waits for half a running step and for its own.
STEPS_TO_FIRST_TOKEN = 1.5
# A prefill of fewer tokens is mostly overhead, so it counts by the square of its share of this.
_FULL_SAMPLE_TOKENS = 1024
# The router's loop counts as stalled if its ticks are further apart than this.
STALL_S = 0.2
# A sample is dropped if a stall could be more than this share of it.
_STALLED_SHARE = 0.1


def step_factor(pool_share: Number, requests: Any) -> Number:
    """Return how many times longer than an idle one a decode step takes under this load."""
    return 1.0 + added_step_factor(pool_share, requests)


def added_step_factor(pool_share: Number, requests: Any) -> Number:
    factor: Number = POOL_TO_WEIGHTS * pool_share + requests / COMPUTE_BOUND_REQUESTS
    return factor


def wait_s(booked_s: Number, elapsed_s: Number) -> Number:
    """Return what is left of a worker's booked prefill. If it is overdue, it may well take as long again."""
    return abs(booked_s - elapsed_s) * (booked_s > 0.0)


class _Sums(msgspec.Struct):
    """The time, the work and the number of samples from which a rate is estimated."""

    seconds: float = 0.0
    work: float = 0.0
    samples: float = 0.0


class _Rates:
    """Keeps the seconds per unit of one kind of work, for the workers of one model."""

    def __init__(self, default_s: float) -> None:
        self.fleet_s = default_s
        self.by_row: dict[int, _Sums] = {}
        self._refreshed_at_s = -math.inf

    def add(self, row: int, sample: _Sums, leeway_s: float, now: float, column: Floats) -> None:
        """Add a worker's sample, cut down if it is an outlier, and publish the speeds when due."""
        due = now - self._refreshed_at_s >= REFRESH_S
        if due:
            self._fade(now)
        sums = self.by_row[row]
        if sums.samples > 1:
            expected_s = sample.work * sums.seconds / sums.work + leeway_s
            sample.seconds = min(sample.seconds, _OUTLIER * expected_s)
        sums.seconds += max(sample.seconds, sample.work * _FASTEST_S)
        sums.work += sample.work
        sums.samples += sample.samples
        if due:
            self._publish(column)

    def _fade(self, now: float) -> None:
        """Let older samples count for less, and forget those of a worker that has too few left."""
        kept = 0.5 ** ((now - self._refreshed_at_s) / HALF_LIFE_S)
        self._refreshed_at_s = now
        for sums in self.by_row.values():
            if not sums.samples:
                continue
            scale = kept if kept * sums.samples > _FORGOTTEN_SAMPLES else 0.0
            sums.seconds, sums.work, sums.samples = (
                scale * sums.seconds,
                scale * sums.work,
                scale * sums.samples,
            )

    def _publish(self, column: Floats) -> None:
        """Write each worker's speed: the fleet's, unless its own is clearly different."""
        # The median by work done, so that in a fleet of two kinds of worker it is the speed of one kind.
        ranked = sorted((sums.seconds / sums.work, sums.work) for sums in self.by_row.values() if sums.work)
        work = list(accumulate(work for _, work in ranked))
        self.fleet_s = ranked[bisect_left(work, work[-1] / 2)][0]
        column[list(self.by_row)] = self.fleet_s
        for row, sums in self.by_row.items():
            if sums.work:
                own_s = sums.seconds / sums.work
                if (abs(math.log(own_s / self.fleet_s)) - math.log(_SAME_SPEED)) * sums.samples > 1:
                    column[row] = own_s


class Speeds:
    """Keeps the table's `prefill_token_s` and `idle_step_s`.

    A worker with few recent samples is taken to be like the others of its model. So a new one gets its share
    of the traffic, and one that looked slow is tried again.
    """

    def __init__(self, table: WorkerTable) -> None:
        self._table = table
        # Each is (prefill, decode).
        self._by_model: dict[str, tuple[_Rates, _Rates]] = {}
        self._by_row: dict[int, tuple[_Rates, _Rates]] = {}
        # A simulation has no ticks, and no stalls.
        self._ticked_at_s = math.inf
        # When each of the latest stalls was over, and how long it took.
        self._stalls: deque[tuple[float, float]] = deque(maxlen=16)

    def on_tick(self, now: float) -> None:
        """Note the router's own stalls, in which tokens are seen late through no fault of their worker."""
        if (gap_s := now - self._ticked_at_s) > STALL_S:
            # Those that have piled up are then seen too close together.
            self._stalls.append((now + STALL_S, gap_s))
        self._ticked_at_s = now

    def add_worker(self, worker: Worker) -> None:
        row, defaults = worker.row, (_Rates(DEFAULT_PREFILL_TOKEN_S), _Rates(DEFAULT_IDLE_STEP_S))
        prefill, decode = self._by_row[row] = self._by_model.setdefault(worker.card.model.name, defaults)
        prefill.by_row[row], decode.by_row[row] = _Sums(), _Sums()
        self._table.prefill_token_s[row], self._table.idle_step_s[row] = prefill.fleet_s, decode.fleet_s

    def remove_worker(self, worker: Worker) -> None:
        for rates in self._by_row.pop(worker.row):
            del rates.by_row[worker.row]
        self._by_model = {name: rates for name, rates in self._by_model.items() if rates[0].by_row}

    def on_prefill(self, row: int, tokens: int, elapsed_s: float, now: float) -> None:
        """Learn a worker's prefill speed from a first token. A short prompt counts for little."""
        if self._was_stalled(elapsed_s, now):
            return
        step_s = self._table.idle_step_s.item(row) * self._step_factor(row)
        # Never all of it, since the step may still be a default that is far too long.
        prefill_s = max(elapsed_s - STEPS_TO_FIRST_TOKEN * step_s, elapsed_s / 4)
        weight = min(1.0, tokens / _FULL_SAMPLE_TOKENS) ** 2
        sample = _Sums(weight * prefill_s, weight * tokens, weight)
        self._by_row[row][0].add(row, sample, weight * step_s, now, self._table.prefill_token_s)

    def on_decode(self, row: int, steps: int, elapsed_s: float, now: float) -> None:
        """Learn from steps that prefilled nothing."""
        if self._was_stalled(elapsed_s, now):
            return
        sample, column = _Sums(elapsed_s, steps * self._step_factor(row), 1.0), self._table.idle_step_s
        self._by_row[row][1].add(row, sample, column.item(row), now, column)

    def on_whole_reply(self, row: int, tokens: int, steps: int, elapsed_s: float, now: float) -> None:
        """Learn from an unstreamed reply, splitting its time by the present speeds of the two phases."""
        if self._was_stalled(elapsed_s, now):
            return
        prefill_s = tokens * self._table.prefill_token_s.item(row)
        step_s = self._table.idle_step_s.item(row) * self._step_factor(row)
        scale = elapsed_s / (prefill_s + steps * step_s)
        self.on_prefill(row, tokens, scale * prefill_s + STEPS_TO_FIRST_TOKEN * step_s, now)
        self.on_decode(row, steps, scale * steps * step_s, now)

    def prefill_left_s(self, row: int, now: float) -> float:
        table = self._table
        booked_s: float = table.prefill_tokens.item(row) * table.prefill_token_s.item(row)
        return wait_s(booked_s, now - table.prefill_since_s.item(row))

    def predict_ttft_s(self, row: int, uncached_tokens: float, now: float) -> float:
        table = self._table
        token_s, queued_s = table.prefill_token_s.item(row), self.prefill_left_s(row, now)
        step_s = table.idle_step_s.item(row) * self._step_factor(row)
        return queued_s + uncached_tokens * token_s + STEPS_TO_FIRST_TOKEN * step_s

    def _was_stalled(self, elapsed_s: float, now: float) -> bool:
        """Return whether the router's own stalls took too much of this time for it to be a sample."""
        # The tokens that have waited may be read before the tick that would tell of the stall.
        gap_s = now - self._ticked_at_s
        stalled_s = gap_s if gap_s > STALL_S else 0.0
        for over_at_s, length_s in reversed(self._stalls):
            if over_at_s < now - elapsed_s:
                break
            stalled_s += length_s
        return stalled_s > _STALLED_SHARE * max(0.0, elapsed_s)

    def _step_factor(self, row: int) -> float:
        table = self._table
        blocks = table.prompt_blocks.item(row) + table.outside_blocks.item(row)
        requests = table.requests.item(row) + table.outside_requests.item(row)
        return step_factor(min(1.0, blocks / table.num_blocks.item(row)), requests)
