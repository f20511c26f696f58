"""Whether a request is served in place, or prefilled on one worker and decoded on another.

The policy picks the best worker for each way. The two ways are then compared in seconds, under every policy.
"""

from typing import Protocol

import numpy as np
from msgspec.structs import replace

from kvroute_router.core.index.chains import Flags, Ints, spans_at
from kvroute_router.core.load.booking import Prompt, SplitOptions
from kvroute_router.core.load.ledger import Ledger
from kvroute_router.core.policy.decision import Candidates, Decision, Refusal, Split
from kvroute_router.core.policy.split_costs import SplitCosts


class Chooser(Protocol):
    """What the splitter needs of the placer."""

    def survey(self, prompt: Prompt, rows: Ints, now: float) -> Candidates: ...

    def cheapest(self, candidates: Candidates, busy: Flags | None, *, may_pull: bool = False) -> Decision: ...


class Splitter:
    """Places the prompts that come with `SplitOptions`."""

    def __init__(self, chooser: Chooser, ledger: Ledger, costs: SplitCosts) -> None:
        self._chooser, self._ledger, self._table = chooser, ledger, ledger.table
        self._costs = costs

    def decide(self, c: Candidates, busy: Flags | None, options: SplitOptions) -> Decision | Refusal:
        """Return the worker that decodes, with the verdict on its prefill in `split`."""
        busy = np.zeros(len(c.rows), np.bool_) if busy is None else busy
        decode_only = self._table.cannot_prefill[c.rows] > 0
        if options.obstacle:
            in_place = self._in_place(c, busy | decode_only)
            return _with(in_place, Split("unsplittable", obstacle=options.obstacle), busy)
        if _is_wanted(options) and (pair := self._pair(c, busy, options)):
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
        verdict = self._costs.compare(in_place, *pair, is_short=is_short)
        return _with(pair[0] if verdict.prefill else in_place, verdict, busy)

    def usable(self, prompt: Prompt, rows: Ints) -> Ints:
        """Return `rows` without the workers that need a prefill worker and have none.

        If that is all of them they stay, so that the request is refused for that reason.
        """
        if (options := prompt.split) is None:
            return rows
        table = self._table
        is_stuck = (table.cannot_prefill[rows] > 0) | (options.is_required and not options.obstacle)
        if is_stuck.any():
            groups = table.split_group[rows]
            for group in set(table.split_group[self.prefill_rows(prompt, rows)].tolist()):
                is_stuck &= groups != group
        return rows if is_stuck.all() else rows[~is_stuck]

    def dependent(self, prompt: Prompt, rows: Ints) -> Flags:
        """Return on which of these workers the prompt would be split, however long it had to wait."""
        is_wanted = prompt.split is not None and _is_wanted(prompt.split)
        flags: Flags = (self._table.cannot_prefill[rows] > 0) | is_wanted
        return flags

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
        """Return the best way to serve the request on one worker, or None if there is none."""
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
        arrived_s = prefill.predicted_ttft_s + self._costs.transfer_s(decode)
        decode.predicted_ttft_s = max(decode.predicted_ttft_s, arrived_s)
        return decode, prefill


def _is_wanted(options: SplitOptions) -> bool:
    return options.is_required or not (options.min_tokens or options.is_retry)


def _with(decision: Decision | None, verdict: Split, busy: Flags) -> Decision | Refusal:
    """Return the decision with its verdict. Only the workers that were too busy are shown as such."""
    if decision is None:
        return Refusal("no_prefill_workers")
    decision.split, decision.busy = verdict, busy if busy.any() else None
    return decision
