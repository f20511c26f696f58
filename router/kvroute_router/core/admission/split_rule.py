"""Applies a backlog rule to both legs of a split, so that no queue grows inside the prefill workers.

A request that may be served in place needs no such care: it stays there once their queue is too long.
"""

import numpy as np

from kvroute_router.core.admission.line import Waiter
from kvroute_router.core.admission.rules import BacklogRule
from kvroute_router.core.index.chains import Flags, Ints
from kvroute_router.core.load.booking import Prompt
from kvroute_router.core.policy.split import Splitter


def is_backlogged(rule: BacklogRule, splitter: Splitter, prompt: Prompt, rows: Ints, now: float) -> bool:
    """Return whether each worker is backlogged, or needs a prefill worker while all of those are."""
    if prompt.split is not None and (dependent := splitter.dependent(prompt, rows)).any():
        prefill_rows = splitter.prefill_rows(prompt, rows[dependent])
        if len(prefill_rows) and rule.is_backlogged(prefill_rows, now):
            return bool(dependent.all()) or rule.is_backlogged(rows[~dependent], now)
    return rule.is_backlogged(rows, now)


def ready_workers(
    rule: BacklogRule, splitter: Splitter, waiter: Waiter, rows: Ints, is_owed: bool, now: float
) -> Flags:
    """Return which workers could take the request now, with a prefill worker if they need one."""
    ready, prompt = rule.ready_workers(rows, waiter, is_owed, now), waiter.prompt
    if prompt.split is None:
        return ready
    dependent = splitter.dependent(prompt, rows)
    if prompt.priority == "batch" and waiter.uncached_tokens >= prompt.split.min_tokens:
        # It would be split up to a queue that interactive requests then wait in.
        dependent = np.ones_like(dependent)
    prefill_rows = splitter.prefill_rows(prompt, rows[dependent])
    if len(prefill_rows) and not rule.ready_workers(prefill_rows, waiter, is_owed, now).any():
        ready &= ~dependent
    return ready
