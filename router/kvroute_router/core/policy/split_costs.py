"""What serving a request in place costs in seconds, and what splitting it does."""

import numpy as np

from kvroute_router.core.load.ledger import Ledger
from kvroute_router.core.load.speeds import step_factor
from kvroute_router.core.policy.decision import Decision, SplitReason
from kvroute_router.core.policy.weights import Weights
from kvroute_router.settings.placement import PlacementSettings

# A split is clearly worse if it costs this share of the first-token target more.
MARGIN_SHARE = 0.25


class SplitCosts:
    """Prices the two ways with the learned speeds. Both count the first token, the reply and the others."""

    def __init__(self, ledger: Ledger, weights: Weights) -> None:
        self._ledger, self._table, self._weights = ledger, ledger.table, weights
        self._settings = settings = ledger.settings
        self.margin_s = (
            MARGIN_SHARE * (settings.target_ttft_ms or PlacementSettings().target_ttft_ms or 0) / 1000
        )

    def in_place_s(self, decision: Decision) -> float:
        return self._cost_s(decision, decision.predicted_ttft_s)

    def split_s(self, decode: Decision, prefill: Decision) -> float:
        return self._cost_s(decode, decode.predicted_ttft_s)

    def split_ttft_s(self, decode: Decision, prefill: Decision) -> float:
        """Return a split's time to first token. The decoder does its own queue of prefills meanwhile."""
        queued_s = self._queued_s(decode)
        arrived_s = prefill.predicted_ttft_s + self._transfer_s(decode)
        return max(queued_s, arrived_s) + decode.predicted_ttft_s - queued_s

    def worst_part(self, in_place: Decision, decode: Decision, prefill: Decision) -> SplitReason:
        """Return what adds the most to a split, over serving in place."""
        token_s = self._table.prefill_token_s.item(prefill.worker.row)
        local_tokens = _work_tokens(in_place)
        parts: dict[SplitReason, float] = {
            "prefill_queue": self._queued_s(prefill),
            "slow_transfer": self._transfer_s(decode),
            "cached_in_place": (_work_tokens(prefill) - local_tokens) * token_s,
            "slow_prefill": local_tokens * token_s - self._prefill_s(in_place),
            "busy_decoder": self._queued_s(decode) + self._reply_s(decode) - self._reply_s(in_place),
        }
        return max(parts, key=parts.__getitem__)

    def _cost_s(self, decision: Decision, ttft_s: float) -> float:
        settings, weights = self._settings, self._weights
        cost_s = ttft_s + self._reply_s(decision)
        if settings.target_ttft_ms is not None:
            cost_s += weights.late * max(0.0, ttft_s - settings.target_ttft_ms / 1000)
        if settings.target_tpot_ms is not None:
            cost_s += weights.miss_tokens * settings.target_tpot_ms / 1000 * self._added_misses(decision)
        return cost_s

    def _added_misses(self, decision: Decision) -> float:
        resume_at_s = decision.candidates.now_s + self._queued_s(decision)
        step_s = self._step_s(decision)
        return float(
            self._ledger.deadlines.added_misses(
                np.array([decision.worker.row]),
                np.array([[resume_at_s], [resume_at_s + self._prefill_s(decision)]]),
                np.array([[step_s], [step_s]]),
            ).item()
        )

    def _reply_s(self, decision: Decision) -> float:
        return self._weights.reply_tokens * self._step_s(decision)

    def _step_s(self, decision: Decision) -> float:
        c, at, row = decision.candidates, decision.position, decision.worker.row
        pool_share = (c.active_blocks.item(at) + c.added_blocks.item(at)) / self._table.num_blocks.item(row)
        return float(self._table.idle_step_s.item(row) * step_factor(pool_share, c.requests.item(at) + 1))

    def _queued_s(self, decision: Decision) -> float:
        return self._ledger.speeds.prefill_left_s(decision.worker.row, decision.candidates.now_s)

    def _prefill_s(self, decision: Decision) -> float:
        return float(_work_tokens(decision) * self._table.prefill_token_s.item(decision.worker.row))

    def _transfer_s(self, decode: Decision) -> float:
        moved_tokens = decode.candidates.prompt.num_tokens - decode.cached_tokens
        return moved_tokens * self._ledger.handovers.token_s(decode.worker.row, decode.candidates.now_s)


def _work_tokens(decision: Decision) -> float:
    return float(decision.candidates.work_tokens.item(decision.position))
