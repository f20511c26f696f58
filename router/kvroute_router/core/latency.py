"""The `latency` policy: what a placement costs in seconds. docs/routing.md works through an example."""

import numpy as np

from kvroute_router.core.chains import Floats
from kvroute_router.core.policy import Policy, uncached_tokens
from kvroute_router.core.requests import Candidates
from kvroute_router.core.speeds import step_factor, wait_s

# A reply is taken to be this long, unless the client's limit or estimate says otherwise.
REPLY_TOKENS = 330
# Its own decoding, and twice as much for the steps of others that it slows.
DECODE_WEIGHT = 3
# A second copy of a prefix evicts as much again, whose owners then miss, and evict in their turn.
COPY_WEIGHT = 40
# Moving away from even a short history costs this many idle steps, so that conversations do not wander.
MOVE_STEPS = 400
# A prefix that this many of the latest prompts start with is worth having on every worker.
COMMON_PROMPTS = 10
# Each second past the first-token target counts this many times more.
LATE_WEIGHT = 6
# The price of one request that misses the per-token target, as the time of this many tokens at that pace.
MISS_TOKENS = 240
# In a larger fleet, only this many workers that are otherwise the cheapest have their risks worked out.
SHORTLIST = 32


class Latency(Policy):
    unit = "seconds"

    def terms(self, c: Candidates) -> dict[str, Floats]:
        table, settings, prompt = self.table, self.settings, c.prompt
        token_s, idle_step_s = table.prefill_token_s[c.rows], table.idle_step_s[c.rows]
        num_blocks, holder = table.num_blocks[c.rows], int(c.cached_tokens.argmax())
        longest, sharers = c.cached_tokens.item(holder), c.sharing_prompts
        lacking = longest - c.cached_tokens
        common = sharers >= COMMON_PROMPTS
        only_repeats = prompt.num_tokens - longest <= c.block_size.item(holder)

        queued_s = wait_s(c.prefill_tokens * token_s, c.now_s - table.prefill_since_s[c.rows])
        if table.outside_waiting.any():
            queued_s += table.outside_waiting[c.rows] * prompt.num_tokens * token_s
        prefill_s = uncached_tokens(c) * token_s
        step_s = idle_step_s * step_factor(c.active_blocks / num_blocks, c.requests)
        new_step_s = idle_step_s * step_factor(
            (c.active_blocks + c.added_blocks) / num_blocks, c.requests + 1
        )
        reply_tokens = min(prompt.expected_output_tokens or REPLY_TOKENS, prompt.max_output_tokens or np.inf)

        weight = settings.overlap_score_weight
        terms = {
            "wait": weight * queued_s,
            "prefill": weight * (prefill_s - lacking * token_s if common and not only_repeats else prefill_s),
            "decode": DECODE_WEIGHT * min(reply_tokens, REPLY_TOKENS) * new_step_s,
        }
        ttft_s = queued_s + prefill_s
        if settings.target_ttft_ms is not None:
            terms["late first token"] = LATE_WEIGHT * np.maximum(ttft_s - settings.target_ttft_ms / 1000, 0.0)
        if longest and not common:
            move_s = MOVE_STEPS * idle_step_s.item(holder) / max(1, sharers)
            terms["second copy"] = weight * (COPY_WEIGHT * lacking * token_s + move_s * (lacking > 0))
        if longest and (only_repeats or not common) and not c.requests.any():
            # On an idle fleet nothing is gained by leaving a history, even for a faster worker.
            stay_s = sum(term.item(holder) for term in terms.values())
            terms["second copy"] = np.maximum(terms.get("second copy", 0.0), weight * stay_s * (lacking > 0))
        if settings.target_tpot_ms is not None:
            resume_at_s, steps_s = c.now_s + np.array([queued_s, ttft_s]), np.array([step_s, new_step_s])
            misses = self._added_misses(c, resume_at_s, steps_s, terms)
            terms["others' pace"] = MISS_TOKENS * settings.target_tpot_ms / 1000 * misses
        return terms

    def _added_misses(
        self, c: Candidates, resume_at_s: Floats, steps_s: Floats, terms: dict[str, Floats]
    ) -> Floats:
        if len(c.rows) <= SHORTLIST:
            return self.paces.added_misses(c.rows, resume_at_s, steps_s)
        costs = np.sum(list(terms.values()), axis=0)
        listed = costs.argpartition(SHORTLIST)[:SHORTLIST]
        known = self.paces.added_misses(c.rows[listed], resume_at_s[:, listed], steps_s[:, listed])
        misses = np.full(len(costs), known.max())
        misses[listed] = known
        return misses
