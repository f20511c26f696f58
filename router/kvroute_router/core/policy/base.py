"""A policy says what it costs to send a prompt to each candidate. The lowest cost wins."""

import random

import msgspec

from kvroute_router.core.index.chains import Floats
from kvroute_router.core.load.booking import Prompt
from kvroute_router.core.load.deadlines import TokenDeadlines
from kvroute_router.core.load.workers import WorkerTable
from kvroute_router.core.policy.decision import Candidates
from kvroute_router.core.policy.weights import Weights
from kvroute_router.settings.placement import PlacementSettings


class Policy(msgspec.Struct):
    """The base of the policies, with what each of them may look at."""

    settings: PlacementSettings
    weights: Weights
    table: WorkerTable
    deadlines: TokenDeadlines
    rng: random.Random

    unit = "points"
    # Whether the temperature applies: it means nothing to a cost that only takes turns.
    has_temperature = True

    def terms(self, c: Candidates) -> dict[str, Floats]:
        """Return the cost, as named parts that add up to it."""
        raise NotImplementedError

    def reply_tokens(self, prompt: Prompt) -> float:
        """Return how long the reply is taken to be."""
        limits = prompt.expected_output_tokens, prompt.max_output_tokens, self.weights.reply_tokens
        return min(filter(None, limits))
