"""The interface of the rules that say when requests wait for compute, and the two plain ones."""

import math

import numpy as np

from kvroute_router.core.admission.line import Waiter
from kvroute_router.core.index.chains import Flags, Ints
from kvroute_router.core.load.booking import Booking, Prompt
from kvroute_router.core.placer import Placer
from kvroute_router.settings.placement import BusyThresholds


class BacklogRule:
    """The rule while admission is off: every worker is always ready. `Pacing` is the default rule."""

    # When a worker will next be ready, if nothing happens before.
    ready_at_s = math.inf

    def __init__(self, placer: Placer) -> None:
        self._placer, self._table = placer, placer.table

    def is_backlogged(self, rows: Ints, now: float) -> bool:
        """Return whether a new request must wait, although nobody else does."""
        return False

    def holds_back(self, prompt: Prompt, rows: Ints, now: float) -> bool:
        """Return whether each worker is backlogged, or needs a prefill worker while all of those are.

        A request that may be served in place never waits for them: it stays there if their queue is long.
        """
        splitter = self._placer.splitter
        if prompt.split is not None and (dependent := splitter.dependent(prompt, rows)).any():
            prefill_rows = splitter.prefill_rows(prompt, rows[dependent])
            if len(prefill_rows) and self.is_backlogged(prefill_rows, now):
                return bool(dependent.all()) or self.is_backlogged(rows[~dependent], now)
        return self.is_backlogged(rows, now)

    def ready_for_both_legs(self, rows: Ints, waiter: Waiter, is_owed: bool, now: float) -> Flags:
        """Return those of `ready_workers` that need no prefill worker, or can have one that is ready."""
        ready, prompt = self.ready_workers(rows, waiter, is_owed, now), waiter.prompt
        if prompt.split is None:
            return ready
        dependent = self._placer.splitter.dependent(prompt, rows)
        if prompt.priority == "batch" and waiter.uncached_tokens >= prompt.split.min_tokens:
            # It would be split up to a queue that interactive requests then wait in.
            dependent = np.ones_like(dependent)
        prefill_rows = self._placer.splitter.prefill_rows(prompt, rows[dependent])
        if len(prefill_rows) and not self.ready_workers(prefill_rows, waiter, is_owed, now).any():
            ready &= ~dependent
        return ready

    def size_class(self, waiter: Waiter, now: float) -> int:
        """Return which of its tenant's lanes a request waits in, and set its `uncached_tokens`."""
        waiter.uncached_tokens = waiter.prompt.num_tokens
        return 0

    def ready_workers(self, rows: Ints, waiter: Waiter, is_owed: bool, now: float) -> Flags:
        """Return which of these workers could take the waiting request now."""
        return np.full(len(rows), True)

    def allows_bypass(self) -> bool:
        """Return whether a worker that is not ready would still take a short prompt."""
        return False

    def begin_round(self) -> None:
        """Prepare for a round of `ready_workers` and `on_booked`."""

    def on_booked(self, booking: Booking, waited_s: float, *, alone: bool) -> None:
        """Note that a request has left the line. With `alone`, its prefill is to have a step to itself."""

    def on_tick(self, now: float) -> None:
        """Update what the rule learns over time."""


class QueueThreshold(BacklogRule):
    """Dynamo's rule: a worker is ready unless its booked prefill exceeds --router-queue-threshold."""

    def is_backlogged(self, rows: Ints, now: float) -> bool:
        return bool(self._over_threshold(rows).all())

    def ready_workers(self, rows: Ints, waiter: Waiter, is_owed: bool, now: float) -> Flags:
        return ~self._over_threshold(rows)

    def _over_threshold(self, rows: Ints) -> Flags:
        steps = self._placer.settings.router_queue_threshold
        return self._placer.busy(rows, BusyThresholds(active_prefill_tokens_threshold_frac=steps))
