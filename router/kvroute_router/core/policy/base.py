"""A policy says what it costs to send a prompt to each candidate. The lowest cost wins."""

import random

from kvroute_router.core.index.chains import Floats
from kvroute_router.core.load.deadlines import TokenDeadlines
from kvroute_router.core.load.workers import WorkerTable
from kvroute_router.core.policy.decision import Candidates
from kvroute_router.settings.placement import PlacementSettings


class Policy:
    unit = "points"
    # Whether the temperature applies: it means nothing to a cost that only takes turns.
    has_temperature = True

    def __init__(
        self, settings: PlacementSettings, table: WorkerTable, deadlines: TokenDeadlines, rng: random.Random
    ) -> None:
        self.settings = settings
        self.table = table
        self.deadlines = deadlines
        self.rng = rng

    def terms(self, c: Candidates) -> dict[str, Floats]:
        """The cost, as named parts that add up to it."""
        raise NotImplementedError
