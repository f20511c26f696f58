"""Policies: what it costs to send a prompt to each candidate. The lowest cost wins."""

import random

import numpy as np

from kvroute_router.core.chains import Floats
from kvroute_router.core.requests import Candidates
from kvroute_router.core.settings import PlacementSettings
from kvroute_router.core.workers import WorkerTable

# Bringing a block back from host memory costs this share of computing it.
HOST_HIT_COST = 0.25


class Policy:
    # Whether the temperature applies: it means nothing to a cost that only takes turns.
    has_temperature = True

    def __init__(self, settings: PlacementSettings, table: WorkerTable, rng: random.Random) -> None:
        self.settings = settings
        self.table = table
        self.rng = rng

    def costs(self, candidates: Candidates) -> Floats:
        raise NotImplementedError


class Dynamo(Policy):
    """weight × blocks of prefill, queued and new, + distinct blocks in use once this prompt is there."""

    def costs(self, candidates: Candidates) -> Floats:
        c = candidates
        uncached = c.prompt.num_tokens - c.cached_tokens + HOST_HIT_COST * c.host_tokens
        prefill = self.settings.overlap_score_weight * (self.table.prefill_tokens[c.rows] + uncached)
        # Summed in tokens, so that workers with different block sizes compare.
        costs: Floats = (prefill + (c.active_blocks + c.added_blocks) * c.block_size) / c.block_size[0]
        return costs


class RoundRobin(Policy):
    """The worker that has gone longest without a request."""

    has_temperature = False

    def costs(self, candidates: Candidates) -> Floats:
        return self.table.last_booking[candidates.rows].astype(np.float64)


class Random(Policy):
    has_temperature = False

    def costs(self, candidates: Candidates) -> Floats:
        return np.frombuffer(self.rng.randbytes(4 * len(candidates.rows)), np.uint32).astype(np.float64)


POLICIES: dict[str, type[Policy]] = {"dynamo": Dynamo, "round-robin": RoundRobin, "random": Random}
