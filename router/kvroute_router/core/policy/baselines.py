"""The policies that `latency` is measured against: models of its peers, and the plain ones."""

import numpy as np

from kvroute_router.core.index.chains import Floats
from kvroute_router.core.policy.base import Policy
from kvroute_router.core.policy.decision import Candidates


class Dynamo(Policy):
    """Costs weight × blocks of prefill, queued and new, + distinct blocks in use with this prompt."""

    unit = "blocks"

    def terms(self, c: Candidates) -> dict[str, Floats]:
        # In the first candidate's blocks, so that workers with different block sizes compare.
        size = c.block_size[0]
        return {
            "prefill": self.settings.overlap_score_weight * (c.prefill_tokens + c.work_tokens) / size,
            "active blocks": (c.active_blocks + c.added_blocks) * c.block_size / size,
        }


class Affinity(Policy):
    """Costs, as llm-d does, 2 × uncached share + share of the pool in use + min(waiting, 4) ÷ 4."""

    def terms(self, c: Candidates) -> dict[str, Floats]:
        waiting = (self.table.prefilling_requests + self.table.outside_waiting)[c.rows]
        return {
            "uncached": 2 * self.settings.overlap_score_weight * c.work_tokens / max(1, c.prompt.num_tokens),
            "pool in use": c.active_blocks / self.table.num_blocks[c.rows],
            "waiting": np.minimum(waiting, 4) / 4,
        }


class LMetric(Policy):
    """Costs (prefill tokens, queued and new) × (requests + 1)."""

    def terms(self, c: Candidates) -> dict[str, Floats]:
        return {"prefill × requests": (c.prefill_tokens + c.work_tokens) * (c.requests + 1)}


class LeastLoaded(Policy):
    """Picks the worker with the fewest requests in flight."""

    unit = "requests"

    def terms(self, c: Candidates) -> dict[str, Floats]:
        return {"requests": c.requests.astype(np.float64)}


class RoundRobin(Policy):
    """Picks the worker that has gone longest without a request."""

    has_temperature = False

    def terms(self, c: Candidates) -> dict[str, Floats]:
        return {"last turn": self.table.last_booking[c.rows].astype(np.float64)}


class Random(Policy):
    """Picks a worker at random."""

    has_temperature = False

    def terms(self, c: Candidates) -> dict[str, Floats]:
        return {"draw": np.frombuffer(self.rng.randbytes(4 * len(c.rows)), np.uint32).astype(np.float64)}
