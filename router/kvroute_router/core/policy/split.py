"""Whether a request is served in place, or prefilled on one worker and decoded on another.

The policy picks the best worker for each way. The two ways are then compared in seconds, under every policy.
"""

from typing import Protocol

import numpy as np
from msgspec.structs import replace

from kvroute_router.core.index.chains import Flags, Ints, spans_at
from kvroute_router.core.load.booking import Prompt, SplitOptions
from kvroute_router.core.load.ledger import Ledger
from kvroute_router.core.policy.decision import Candidates, Decision, Refusal, Split, SplitReason
from kvroute_router.core.policy.split_costs import SplitCosts
from kvroute_router.core.policy.weights import Weights


class Chooser(Protocol):
    """What the splitter needs of the placer."""

    def survey(self, prompt: Prompt, rows: Ints, now: float) -> Candidates: ...

    def cheapest(self, candidates: Candidates, busy: Flags | None, *, may_pull: bool = False) -> Decision: ...


class Splitter:
    """Places the prompts that come with `SplitOptions`."""

    def __init__(self, chooser: Chooser, ledger: Ledger, weights: Weights) -> None:
        self._chooser, self._ledger, self._table = chooser, ledger, ledger.table
        self._costs = SplitCosts(ledger, weights)

    def decide(self, c: Candidates, busy: Flags | None, options: SplitOptions) -> Decision | Refusal:
        """Return the worker that decodes, with the verdict on its prefill in `split`."""
        busy = np.zeros(len(c.rows), np.bool_) if busy is None else busy
        decode_only = self._table.cannot_prefill[c.rows] > 0
        if options.obstacle:
            in_place = self._in_place(c, busy | decode_only)
            return _with(in_place, Split("unsplittable", obstacle=options.obstacle), busy)
        is_wanted = options.is_required or not (options.min_tokens or options.is_retry)
        if is_wanted and (pair := self._pair(c, busy, options)):
            return _with(pair[0], Split("required", pair[1]), busy)
        if options.is_required:
            return Refusal("no_prefill_workers")
        if (in_place := self._in_place(c, busy | decode_only)) is None:
            pair = self._pair(c, busy, options)
            return _with(pair and pair[0], Split("decode_only", pair and pair[1]), busy)
        if options.is_retry:
            return _with(in_place, Split("retry"), busy)
        is_short = c.prompt.num_tokens - in_place.cached_tokens < options.min_tokens
        # A short prompt is split only to reach a worker that could not have it otherwise.
        if not (pair := self._pair(c, busy | ~decode_only if is_short else busy, options)):
            return _with(in_place, Split("short" if is_short else "no_prefill_worker"), busy)
        verdict = self.compare(in_place, *pair, is_short=is_short)
        return _with(pair[0] if verdict.prefill else in_place, verdict, busy)

    def compare(self, in_place: Decision, decode: Decision, prefill: Decision, *, is_short: bool) -> Split:
        """Split a long prompt unless that is clearly worse, and a short one only if it is clearly better."""
        costs = self._costs
        in_place_s, split_s = costs.in_place_s(in_place), costs.split_s(decode, prefill)
        reason: SplitReason
        if split_s <= in_place_s + (-costs.margin_s if is_short else costs.margin_s):
            return Split("decode_only" if is_short else "worth_it", prefill, in_place_s, split_s)
        reason = "short" if is_short else costs.worst_part(in_place, decode, prefill)
        return Split(reason, None, in_place_s, split_s)

    def prefill_rows(self, prompt: Prompt, decode_rows: Ints) -> Ints:
        """Return the prefill workers that could hand this prompt to one of `decode_rows`."""
        if prompt.split is None or prompt.split.obstacle:
            return decode_rows[:0]
        table, rows = self._table, prompt.split.prefill_rows()
        groups, decode_groups = table.split_group[rows], table.split_group[decode_rows]
        can_hand_over = np.zeros(len(rows), np.bool_)
        for group in set(groups.tolist()) - {0}:
            if group in decode_groups:
                can_hand_over |= groups == group
        able: Ints = rows[can_hand_over & (table.max_tokens[rows] > prompt.num_tokens)]
        return able

    def _in_place(self, c: Candidates, left_out: Flags) -> Decision | None:
        if left_out.all():
            return None
        cached_tokens = c.cached_tokens
        if spans := [span for ids in c.prompt.chains.values() for span in self._ledger.awaited.match(ids)]:
            # Blocks that a prefill worker has yet to hand over would be computed again.
            awaited_tokens = spans_at(spans, len(self._table.by_row), c.rows) * c.block_size
            cached_tokens = np.where(awaited_tokens >= cached_tokens, c.indexed_tokens, cached_tokens)
            cached_tokens = np.minimum(cached_tokens, c.cached_tokens)
        work_tokens = c.work_tokens + (c.cached_tokens - cached_tokens)
        local = replace(c, cached_tokens=cached_tokens, work_tokens=work_tokens)
        return self._chooser.cheapest(local, left_out, may_pull=True)

    def _pair(
        self, c: Candidates, left_out: Flags, options: SplitOptions
    ) -> tuple[Decision, Decision] | None:
        """Return the best worker to decode a split request and the best to prefill it, if there are any."""
        if left_out.all() or not len(rows := self.prefill_rows(c.prompt, c.rows[~left_out])):
            return None
        table, chooser = self._table, self._chooser
        leg = replace(c.prompt, max_output_tokens=1, expected_output_tokens=1, split=None)
        prefill = chooser.cheapest(chooser.survey(leg, rows, c.now_s), None)
        row = prefill.worker.row
        left_out = left_out | (table.split_group[c.rows] != table.split_group[row]) | (c.rows == row)
        if left_out.all():
            return None
        decode = chooser.cheapest(replace(c, work_tokens=np.zeros_like(c.work_tokens)), left_out)
        decode.predicted_ttft_s = self._costs.split_ttft_s(decode, prefill)
        return decode, prefill


def _with(decision: Decision | None, verdict: Split, busy: Flags) -> Decision | Refusal:
    """Return the decision with its verdict. Only the workers that were too busy are shown as such."""
    if decision is None:
        return Refusal("no_prefill_workers")
    decision.split, decision.busy = verdict, busy if busy.any() else None
    return decision
