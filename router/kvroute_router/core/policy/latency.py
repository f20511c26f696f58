"""The `latency` policy: what a placement costs in seconds. docs/routing.md works through an example."""

from functools import reduce

import numpy as np

from kvroute_router.core.index.chains import Floats
from kvroute_router.core.load.speeds import added_step_factor, step_factor, wait_s
from kvroute_router.core.policy.base import Policy
from kvroute_router.core.policy.decision import Candidates

# In a larger fleet, only this many workers that are otherwise the cheapest have their risks worked out.
SHORTLIST = 32


class Latency(Policy):
    """Picks the worker that adds the fewest seconds, to this request and to others."""

    unit = "seconds"

    def terms(self, c: Candidates) -> dict[str, Floats]:
        """Return each named part of the cost, in seconds, with an entry for each candidate."""
        table, settings, weights, prompt, rows = self.table, self.settings, self.weights, c.prompt, c.rows
        token_s, idle_step_s = table.prefill_token_s[rows], table.idle_step_s[rows]
        holder = int(c.cached_tokens.argmax())
        longest = c.cached_tokens.item(holder)
        new_tokens = prompt.num_tokens - longest
        common = c.sharing_prompts >= weights.common_prompts
        # Whoever computes a common prefix does so for later prompts too, so this one is not charged for it.
        shared_out = common and new_tokens > c.block_size.item(holder)

        num_blocks = table.num_blocks[rows]
        used, added = c.active_blocks / num_blocks, c.added_blocks / num_blocks
        step_s = idle_step_s * step_factor(used, c.requests)
        new_step_s = step_s + idle_step_s * added_step_factor(added, 1)
        queued_s = self.wait_s(c, token_s, step_s, used + added)
        prefill_s = c.work_tokens * token_s
        ttft_s = queued_s + prefill_s
        fastest_s = token_s.item(token_s.argmin())
        terms = {
            "wait": queued_s,
            "prefill": new_tokens * token_s if shared_out else prefill_s,
            "eviction": weights.eviction * new_tokens * fastest_s * table.turnover[rows],
        }
        if shared_out:
            # It takes room only once, but each request there reads it at every step.
            terms["common prefix"] = c.requests * (longest * token_s)
        elif longest and not common:
            lacking = float(longest) - c.cached_tokens
            move_s = weights.move_steps * idle_step_s.item(holder) / max(1, c.sharing_prompts)
            terms["second copy"] = weights.copy * fastest_s * lacking + np.sign(lacking) * move_s
        if settings.overlap_score_weight != 1:
            terms = {name: settings.overlap_score_weight * term for name, term in terms.items()}

        terms["decode"] = weights.decode * self.reply_tokens(c.prompt) * new_step_s
        if settings.target_ttft_ms is not None:
            terms["late first token"] = weights.late * np.maximum(
                ttft_s - settings.target_ttft_ms / 1000, 0.0
            )
        if longest and not shared_out and settings.overlap_score_weight and not np.count_nonzero(c.requests):
            # An idle fleet has no reason to leave a history, not even for a faster worker.
            terms["idle fleet"] = (c.cached_tokens < longest) * sum(term[holder] for term in terms.values())
        elif settings.target_tpot_ms is not None:
            resume_at_s, steps_s = c.now_s + np.array([queued_s, ttft_s]), np.array([step_s, new_step_s])
            misses = self._added_misses(c, resume_at_s, steps_s, terms)
            terms["others' pace"] = weights.miss_tokens * settings.target_tpot_ms / 1000 * misses
        return terms

    def wait_s(self, c: Candidates, token_s: Floats, step_s: Floats, pool_share: Floats) -> Floats:
        """Return the seconds until this prompt's prefill can begin."""
        table, weights = self.table, self.weights
        queued_s = wait_s(c.prefill_tokens * token_s, c.now_s - table.prefill_since_s[c.rows])
        if np.count_nonzero(table.outside_waiting):
            # Of unknown length, so taken to be like this one.
            queued_s += table.outside_waiting[c.rows] * c.prompt.num_tokens * token_s
        if pool_share.item(pool_share.argmax()) > 1:
            queued_s += weights.pool_drain_steps * np.maximum(pool_share - 1, 0.0) * step_s
        ahead = c.requests - table.max_num_seqs[c.rows]
        if ahead.item(ahead.argmax()) >= 0:
            # Each running request's place frees up once in a reply's time.
            queued_s += (
                np.maximum(ahead + 1, 0) / table.max_num_seqs[c.rows] * self.reply_tokens(c.prompt) * step_s
            )
        return queued_s

    def _added_misses(
        self, c: Candidates, resume_at_s: Floats, steps_s: Floats, terms: dict[str, Floats]
    ) -> Floats:
        """Return how many other replies each placement would make late. Only the cheapest are exact."""
        if len(c.rows) <= SHORTLIST:
            return self.deadlines.added_misses(c.rows, resume_at_s, steps_s)
        costs = reduce(np.add, terms.values())
        listed = costs.argpartition(SHORTLIST)[:SHORTLIST]
        known = self.deadlines.added_misses(c.rows[listed], resume_at_s[:, listed], steps_s[:, listed])
        misses = np.full(len(costs), known.max())
        misses[listed] = known
        return misses
