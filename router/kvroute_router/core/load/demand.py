"""How many workers a model's traffic needs: enough to compute it within the target, and enough to hold it.

A queue is empty until it is too late, and a worker with one request is as busy as one with a hundred. So this
counts only the time that grows with the traffic, which would have to go somewhere with any number of workers.
Batch work is left out: it fills whatever is idle, and so would call for more workers without end.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from kvroute_router.core.index.chains import Floats, Ints
from kvroute_router.core.load.speeds import added_step_factor
from kvroute_router.core.load.workers import Worker, WorkerTable

SAMPLE_INTERVAL_S = 1.0
SMOOTHING_S = 30.0
# How full a worker should be. The rest is for bursts, and for growth while another worker starts.
TARGET_SHARE = 0.85
# Prefill that waits should be gone in this time.
CATCH_UP_S = 60.0
# For a model that misses the target even when it is idle.
_LEAST_USABLE_SHARE = 0.1


class Waiting(NamedTuple):
    """The work that waits in the router's queue."""

    requests: int = 0
    prefill_tokens: int = 0
    # The prompts that wait for room in a cache.
    cache_tokens: int = 0


class Needed(msgspec.Struct, frozen=True, kw_only=True):
    """A model's need, counted in workers like the present ones."""

    workers: float = 1.0
    for_compute: float = 0.0
    for_cache: float = 0.0
    # None without prefill workers. With them, the figures above count only the workers that decode.
    prefill_workers: float | None = None


class Demand:
    """Measures one model's need. Call `sample` every `SAMPLE_INTERVAL_S`."""

    def __init__(self, table: WorkerTable, target_tpot_ms: float | None) -> None:
        self._table = table
        self._target_step_s = (target_tpot_ms or math.inf) / 1000
        # Each worker's running totals: what it has prefilled, and its overflow.
        self._totals: dict[Worker, tuple[int, int]] = {}
        self._sampled_at_s = -math.inf
        # From 0, so that a router which has just started does not order workers on its first noisy second.
        self._means = np.zeros(4)
        # Tokens a second: on the prefill workers, on the others, and the overflow among the latter.
        self._token_rates = np.zeros(3)
        self._prefill_backlog = 0.0
        self.needed = Needed()

    def sample(self, workers: list[Worker], queues: list[Waiting], now: float) -> None:
        """Update `needed`. With no workers the last answer stands, since the traffic may still be there."""
        elapsed_s, self._sampled_at_s = now - self._sampled_at_s, now
        totals = {each: (each.interactive_prefilled_tokens, each.overflow_tokens) for each in workers}
        before, self._totals = self._totals, totals
        decodes = np.array([worker.card.role != "prefill" for worker in workers])
        if not decodes.any() or not 0 < elapsed_s < math.inf:
            return
        table, rows = self._table, np.array([worker.row for worker in workers])
        added = np.subtract(list(totals.values()), [before.get(each, totals[each]) for each in workers])
        prefilled, overflow = added.T
        waiting = Waiting(*map(sum, zip(*queues, strict=True)))
        kept, prefill_workers = math.exp(-elapsed_s / SMOOTHING_S), None
        if not decodes.all():
            tokens = prefilled[~decodes].sum(), prefilled[decodes].sum(), overflow.sum()
            self._token_rates = kept * self._token_rates + (1 - kept) * np.array(tokens) / elapsed_s
            prefill_workers, waiting = self._for_prefill_workers(rows[~decodes], waiting, kept)
            rows, prefilled = rows[decodes], prefilled[decodes]
        requests = (table.requests + table.outside_requests - table.batch_requests)[rows]
        slots = table.max_num_seqs[rows]
        # Slots that are being gathered are as good as taken.
        is_gathering = (table.gathers_until_s[rows] > now) & (waiting.requests > 0)
        taken = np.maximum(requests, is_gathering * (table.max_requests - table.batch_requests)[rows])
        # Those who wait for a slot count too, up to two more rounds, so that a burst orders no huge fleet.
        lacking_slots = min(waiting.requests, 2 * slots.sum()) * (taken >= slots).all()
        reading = (
            self._for_compute(rows, requests, prefilled / elapsed_s, waiting),
            (taken.sum() + lacking_slots) / slots.mean(),
            requests.sum() + waiting.requests,
            self._for_cache(rows, waiting),
        )
        self._means = kept * self._means + (1 - kept) * np.array(reading)
        time, batches, open_requests, cache = (self._means / TARGET_SHARE).tolist()
        # No request is served faster by a second worker.
        compute = min(max(time, batches), open_requests)
        self.needed = Needed(
            workers=round(max(1.0, compute, cache), 2),
            for_compute=round(compute, 2),
            for_cache=round(cache, 2),
            prefill_workers=prefill_workers,
        )

    def _for_prefill_workers(self, rows: Ints, waiting: Waiting, kept: float) -> tuple[float, Waiting]:
        """Return how many prefill workers are needed, and what of the waiting work is left to the others.

        The overflow counts for both roles: the others must do it until there are more prefill workers.
        """
        table = self._table
        remote, local, overflow = self._token_rates.tolist()
        left_tokens = round(waiting.prefill_tokens * local / (remote + local)) if local else 0
        booked_tokens = float(table.prefill_tokens[rows] @ self._interactive_share(rows))
        backlog = (booked_tokens + waiting.prefill_tokens - left_tokens) / CATCH_UP_S
        self._prefill_backlog = kept * self._prefill_backlog + (1 - kept) * backlog
        busy = (remote + overflow + self._prefill_backlog) * float(table.prefill_token_s[rows].mean())
        return round(max(1.0, busy / TARGET_SHARE), 2), waiting._replace(prefill_tokens=left_tokens)

    def _for_compute(self, rows: Ints, requests: Ints, prefilled_per_s: Floats, waiting: Waiting) -> float:
        """Return how many workers the prefills, their backlog and the decoding would keep busy."""
        table = self._table
        token_s, share = table.prefill_token_s[rows], self._interactive_share(rows)
        prefill = (prefilled_per_s * token_s).sum()
        backlog = (
            (table.prefill_tokens[rows] * share) @ token_s + waiting.prefill_tokens * token_s.mean()
        ) / CATCH_UP_S
        # The rest of the time goes to decode steps. Part of each reads the weights, whatever the load.
        pool_share = np.minimum(1.0, share * table.active_blocks(rows) / table.num_blocks[rows])
        added = added_step_factor(pool_share, np.minimum(requests, table.max_num_seqs[rows]))
        decode = (added / (1 + added)).sum() * (1 - min(1.0, prefill / len(rows)))
        # To meet the target, a worker must read the weights once in each such time.
        usable = max(_LEAST_USABLE_SHARE, 1 - table.idle_step_s[rows].mean() / self._target_step_s)
        return float((prefill + backlog + decode) / usable)

    def _for_cache(self, rows: Ints, waiting: Waiting) -> float:
        """Return how many workers it takes to hold the conversations and the running requests."""
        table = self._table
        size, capacity = table.block_size[rows], table.cache_blocks[rows]
        # If a prompt finds no room, what is left in each cache is of no use.
        blocks = capacity if waiting.cache_tokens else table.working_blocks[rows]
        held = (blocks @ size + waiting.cache_tokens) / (capacity * size).mean()
        # Running requests must fit the pools themselves, without the host tier.
        pool_shares = self._interactive_share(rows) * table.active_blocks(rows) / table.num_blocks[rows]
        return float(max(held, pool_shares.sum()))

    def _interactive_share(self, rows: Ints) -> Floats:
        return 1 - self._table.batch_requests[rows] / np.maximum(self._table.requests[rows], 1)
