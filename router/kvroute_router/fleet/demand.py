"""Keeps each model's demand up to date. An adapter's traffic counts for the model whose workers serve it."""

import math
from collections import defaultdict

from kvroute_router.core.load.demand import SAMPLE_INTERVAL_S, Demand, Needed, Waiting
from kvroute_router.core.load.workers import Worker
from kvroute_router.core.placer import Placer
from kvroute_router.fleet.catalog import Catalog


class FleetDemand:
    """Estimates how many workers each model needs."""

    def __init__(self, placer: Placer, catalog: Catalog) -> None:
        self._placer, self._catalog = placer, catalog
        self._by_model: dict[str, Demand] = {}
        self._due_s = -math.inf

    def needed(self) -> dict[str, Needed]:
        unsampled = {group.card.name: Needed() for group in self._catalog.all_groups()}
        return unsampled | {name: demand.needed for name, demand in self._by_model.items()}

    def on_tick(self, now: float) -> None:
        """Sample each model's workers and waiting requests, if a sample is due."""
        if now < self._due_s:
            return
        self._due_s, placer = now + SAMPLE_INTERVAL_S, self._placer
        workers: defaultdict[str, dict[Worker, None]] = defaultdict(dict)
        waiting: defaultdict[str, list[Waiting]] = defaultdict(list)
        for (name, _), queue in self._catalog.queues.items():
            waiting[name].append(queue.waiting())
        for group in self._catalog.all_groups():
            for member in group.members.values():
                workers[member.card.model.name][member.worker] = None
        placer.ledger.expire_sessions(now)
        self._by_model = {
            name: self._by_model.get(name) or Demand(placer.table, placer.settings.target_tpot_ms)
            for name in [*waiting, *workers]
        }
        for name, demand in self._by_model.items():
            demand.sample(list(workers[name]), waiting[name], now)
