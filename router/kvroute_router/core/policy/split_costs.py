"""What serving a request in place costs in seconds, and what splitting it does."""

from typing import NamedTuple

import numpy as np

from kvroute_router.core.load.ledger import Ledger
from kvroute_router.core.load.speeds import STEPS_TO_FIRST_TOKEN, step_factor
from kvroute_router.core.policy.decision import Decision, Split, SplitReason
from kvroute_router.core.policy.latency import Latency

# One way is clearly worse if it costs this share of the first-token target more, and this share of the other.
MARGIN_OF_TARGET, MARGIN_OF_COST = 0.25, 0.1
# A second of prefill delays whoever comes next, and its blocks evict others. So it counts this much more.
WORK_WEIGHT = 3.0
# Predictions err. A first token that is predicted at x times its target misses with the odds x to this power.
MISS_STEEPNESS = 4
# These set the scale where a target has been turned off.
_USUAL_TTFT_MS, _USUAL_TPOT_MS = 2000.0, 50.0


class _Leg(NamedTuple):
    """A prompt's predicted times on one worker."""

    decision: Decision
    wait_s: float
    token_s: float
    prefill_s: float
    step_s: float

    @property
    def ttft_s(self) -> float:
        return self.wait_s + self.prefill_s + STEPS_TO_FIRST_TOKEN * self.step_s


class SplitCosts:
    """Prices both ways by the first token, the reply, the prefill work and the stall of other replies."""

    def __init__(self, ledger: Ledger, latency: Latency) -> None:
        self._ledger, self._table, self._latency = ledger, ledger.table, latency
        self._settings = settings = ledger.settings
        self._target_ttft_s = (settings.target_ttft_ms or _USUAL_TTFT_MS) / 1000
        # Missing either target is missing the SLO, so both have the price that `latency` gives one of them.
        self._miss_s = latency.weights.miss_tokens * (settings.target_tpot_ms or _USUAL_TPOT_MS) / 1000

    def compare(self, in_place: Decision, decode: Decision, prefill: Decision, *, is_short: bool) -> Split:
        """Split a long prompt unless that is clearly worse, and a short one only if it is clearly better."""
        local, decoder, remote = map(self._leg, (in_place, decode, prefill))
        in_place_s = self._cost_s(local, local.ttft_s, local.prefill_s) + self._stall_s(local)
        split_s = self._cost_s(decoder, self._split_ttft_s(decoder, remote), remote.prefill_s)
        margin_s = max(MARGIN_OF_TARGET * self._target_ttft_s, MARGIN_OF_COST * min(in_place_s, split_s))
        if split_s <= in_place_s + (-margin_s if is_short else margin_s):
            return Split("decode_only" if is_short else "worth_it", prefill, in_place_s, split_s)
        reason = "short" if is_short else self._worst_part(local, decoder, remote)
        return Split(reason, None, in_place_s, split_s)

    def transfer_s(self, decode: Decision) -> float:
        moved_tokens = decode.candidates.prompt.num_tokens - decode.cached_tokens
        return moved_tokens * self._ledger.handovers.token_s(decode.worker.row, decode.candidates.now_s)

    def _leg(self, decision: Decision) -> _Leg:
        c, table, at = decision.candidates, self._table, decision.position
        pool_shares = (c.active_blocks + c.added_blocks) / table.num_blocks[c.rows]
        tokens_s = table.prefill_token_s[c.rows]
        steps_s = table.idle_step_s[c.rows] * step_factor(pool_shares, c.requests + 1)
        wait_s, token_s = self._latency.wait_s(c, tokens_s, steps_s, pool_shares).item(at), tokens_s.item(at)
        return _Leg(decision, wait_s, token_s, c.work_tokens.item(at) * token_s, steps_s.item(at))

    def _split_ttft_s(self, decoder: _Leg, remote: _Leg) -> float:
        # The decoder works off its own queue meanwhile.
        arrived_s = remote.ttft_s + self.transfer_s(decoder.decision)
        return decoder.ttft_s + max(0.0, arrived_s - decoder.wait_s)

    def _cost_s(self, decoder: _Leg, ttft_s: float, prefill_s: float) -> float:
        reply_s = self._latency.reply_tokens(decoder.decision.candidates.prompt) * decoder.step_s
        cost_s = ttft_s + reply_s + WORK_WEIGHT * prefill_s
        if self._settings.target_ttft_ms is not None:
            cost_s += self._miss_s / (1 + (self._target_ttft_s / ttft_s) ** MISS_STEEPNESS)
        return cost_s

    def _stall_s(self, local: _Leg) -> float:
        """Return the price of the replies that a prefill makes miss their target, or else their lost time."""
        decision = local.decision
        if self._settings.target_tpot_ms is None:
            return float(local.prefill_s * decision.candidates.requests.item(decision.position))
        resume_at_s = decision.candidates.now_s + local.wait_s + np.array([[0.0], [local.prefill_s]])
        rows, steps_s = np.array([decision.worker.row]), np.full((2, 1), local.step_s)
        return float(self._miss_s * self._ledger.deadlines.added_misses(rows, resume_at_s, steps_s).item())

    def _worst_part(self, local: _Leg, decoder: _Leg, remote: _Leg) -> SplitReason:
        """Return what makes the split dearer than serving in place, more than anything else does."""
        reply_tokens = self._latency.reply_tokens(local.decision.candidates.prompt)
        same_work_s = local.prefill_s * remote.token_s / local.token_s
        parts: dict[SplitReason, float] = {
            "prefill_queue": remote.wait_s - local.wait_s,
            "slow_transfer": self.transfer_s(decoder.decision),
            "cached_in_place": (1 + WORK_WEIGHT) * (remote.prefill_s - same_work_s),
            "slow_prefill": (1 + WORK_WEIGHT) * (same_work_s - local.prefill_s),
            "busy_decoder": decoder.wait_s - local.wait_s + reply_tokens * (decoder.step_s - local.step_s),
        }
        return max(parts, key=parts.__getitem__)
