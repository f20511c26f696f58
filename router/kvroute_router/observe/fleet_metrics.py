"""Prometheus metrics of the fleet's state. They are read at each scrape, so they cannot drift from it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any, get_args

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from kvroute_protocols.codec import Reader
from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.admission.line import WaitReason
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.status import FleetStatus, side_of
from kvroute_router.observe.instruments import family
from kvroute_router.pipeline.forward.confirmations import Confirmations
from kvroute_router.pipeline.prompts.engine_tokens import EngineTokens
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.settings.router import RouterSettings

_INDEX_STATES = ("exact", "resyncing", "approximate")
_SYNC_COUNTS = ("batches_applied", "gaps", "digest_mismatches", "snapshots")

_gauge = partial(family, "gauge")


class FleetMetrics:
    """Reads the gauges and counters of models, workers, engines, the index and the bus."""

    def __init__(
        self,
        settings: RouterSettings,
        fleet: FleetStatus,
        confirmations: Confirmations,
        tokens: EngineTokens,
        readers: list[Reader[Any]],
    ) -> None:
        self._fleet = fleet
        self._confirmations = confirmations
        self._tokens = tokens
        self._readers = readers
        self._migration_limit = settings.migration_limit
        self._prefix = settings.observe.metrics_prefix
        # Counters must not fall when a worker leaves.
        self._counts_of_departed: Counter[str] = Counter()
        fleet.membership.on_leave.append(lambda member: self._counts_of_departed.update(_sync_counts(member)))

    def collect(self, running: Iterable[RequestTrace], in_line: Iterable[RequestTrace]) -> Iterable[Metric]:
        return [
            *self._models(running, in_line),
            *self._workers(),
            *self._engines(),
            *self._index(),
            *self._process(),
        ]

    def _models(self, running: Iterable[RequestTrace], in_line: Iterable[RequestTrace]) -> Iterator[Metric]:
        """Yield each model's requests, its queue, the workers that it needs, and its limits."""
        fleet = self._fleet
        models = {model.name: model for model in fleet.catalog.served()}
        queued = Counter(dict.fromkeys(models, 0))
        by_reason = Counter(dict.fromkeys(product(models, get_args(WaitReason)), 0))
        by_priority = Counter(dict.fromkeys(product(models, get_args(PriorityClass)), 0))
        for trace in in_line:
            queued[trace.model] += 1
            by_reason[trace.model, trace.waiter and trace.waiter.reason] += 1
            by_priority[trace.model, trace.request.priority_class] += 1
        inflight, waiting = queued.copy(), queued.copy()
        for trace in running:
            inflight[trace.model] += 1
            waiting[trace.model] += trace.first_token_at_s is None

        def by_model(name: str, text: str, values: Mapping[str, float]) -> Metric:
            return _gauge(name, text, ["model"], {(model,): value for model, value in values.items()})

        yield by_model(f"{self._prefix}_inflight_requests", "Requests that have not ended.", inflight)
        yield by_model(f"{self._prefix}_queued_requests", "Requests with no first token yet.", waiting)
        yield by_model("kvroute_router_queue_length", "Requests waiting in the router's queue.", queued)
        yield _gauge(
            "kvroute_router_waiting_requests", "The same, by reason.", ["model", "reason"], by_reason
        )
        yield _gauge(
            "kvroute_router_priority_waiting_requests",
            "The same, by priority.",
            ["model", "priority"],
            by_priority,
        )
        needed = {
            (name, role): count
            for name, each in fleet.demand.needed().items()
            for role, count in (("decode", each.workers), ("prefill", each.prefill_workers))
            if count is not None
        }
        yield _gauge(
            "kvroute_router_workers_needed", "What the traffic calls for.", ["model", "role"], needed
        )
        cards = {name: [member.card for member in model.members.values()] for name, model in models.items()}
        for name, text, field in (
            ("total_kv_blocks", "Blocks in a worker's pool", "known_num_blocks"),
            ("max_num_seqs", "Requests that a worker runs at once", "max_num_seqs"),
            ("max_num_batched_tokens", "Tokens in a worker's step", "max_num_batched_tokens"),
            ("kv_cache_block_size", "Tokens in a block", "block_size"),
        ):
            largest = {
                model: max(getattr(card, field) or 0 for card in each) for model, each in cards.items()
            }
            yield by_model(f"{self._prefix}_model_{name}", f"{text}; the largest, if they differ.", largest)
        contexts = {name: model.known_context_length or 0 for name, model in models.items()}
        yield by_model(f"{self._prefix}_model_context_length", "Longest prompt plus reply.", contexts)
        limits = dict.fromkeys(models, self._migration_limit)
        yield by_model(f"{self._prefix}_model_migration_limit", "Moves allowed to a request.", limits)

    def _workers(self) -> Iterator[Metric]:
        """Yield each worker's bookings, and the number of workers in each state."""
        fleet, table = self._fleet, self._fleet.placer.table
        members = list(fleet.membership.members.values())
        rows = np.array([member.worker.row for member in members], np.int64)
        # Each data-parallel rank is a worker of its own here.
        keys = [(str(each.id), "0", side_of(each.card)) for each in members]
        indexed = fleet.placer.index.block_counts[table.index_slot[rows]]
        for name, text, column in (
            (f"{self._prefix}_worker_active_decode_blocks", "Blocks booked.", table.active_blocks(rows)),
            (f"{self._prefix}_worker_active_prefill_tokens", "Prefill booked.", table.prefill_tokens[rows]),
            ("kvroute_router_worker_active_requests", "Requests booked.", table.requests[rows]),
            (
                "kvroute_router_worker_working_blocks",
                "Blocks of admitted sessions.",
                table.working_blocks[rows],
            ),
            ("kvroute_router_worker_indexed_blocks", "Blocks that the index credits.", indexed),
        ):
            values = dict(zip(keys, column.tolist(), strict=True))
            yield _gauge(name, text, ["worker_id", "dp_rank", "worker_type"], values)

        states = Counter({(model.name, "serving"): 0 for model in fleet.catalog.all_groups()})
        indexes = Counter({(model, index): 0 for model, _ in states for index in _INDEX_STATES})
        serving = Counter({(model, "decode"): 0 for model, _ in states})
        for member in members:
            model, state = member.card.model.name, fleet.state_of(member)
            states[model, state] += 1
            serving[model, side_of(member.card)] += state == "serving"
            indexes[model, member.index_state] += 1
        yield _gauge("kvroute_router_workers", "Workers by state.", ["model", "state"], states)
        yield _gauge("kvroute_router_serving_workers", "Those serving, by role.", ["model", "role"], serving)
        yield _gauge("kvroute_router_indexes", "Workers by their index's state.", ["model", "state"], indexes)

    def _engines(self) -> Iterator[Metric]:
        """Yield the engines' gauges. Prometheus itself sets `url` and `pod`, so our labels differ."""
        missing, labels = self._fleet.missing, ["engine_url", "engine_pod"]
        is_up = {(engine.url, engine.pod or ""): False for engine in missing.down()}
        names = {}
        for member in self._fleet.membership.members.values():
            card = member.card
            key = card.engine_url, card.pod
            name = card.pod or card.engine_url or str(member.id)
            rank = f" rank {card.data_parallel_rank}" if card.data_parallel_rank else ""
            names[(str(member.id), card.model.name, side_of(card), name + rank, *key)] = 1
            if card.engine_url:
                is_up[key] = is_up.get(key, True) and member.state not in ("stalled", "sidelined")
        failing = {(each.source,): 1 for each in missing.failing_sources()}
        named = ["worker_id", "model", "role", "name", *labels]
        yield _gauge("kvroute_router_worker_info", "Names a worker.", named, names)
        yield _gauge("kvroute_router_engine_up", "0 while down, stalled or sidelined.", labels, is_up)
        yield _gauge("kvroute_router_discovery_failing", "1 while its last list stands.", ["source"], failing)

    def _index(self) -> Iterator[Metric]:
        """Yield the index's size and repairs, and how well prompts for outside engines were foreseen."""
        counts = self._counts_of_departed.copy()
        for member in self._fleet.membership.members.values():
            counts.update(_sync_counts(member))
        for name, text, count in (
            ("component_kv_cache_events_applied", "Batches of block events applied.", "batches_applied"),
            ("router_index_gaps", "Times that block events were lost.", "gaps"),
            (
                "router_index_digest_mismatches",
                "Times that the index differed from a pool.",
                "digest_mismatches",
            ),
            ("router_index_snapshots", "Snapshots loaded, at a join or as a repair.", "snapshots"),
        ):
            yield CounterMetricFamily(f"kvroute_{name}", text, counts[count])
        yield CounterMetricFamily(
            "kvroute_router_unconfirmed_prompts",
            "Prompts that an outside engine served, but whose blocks its events never showed.",
            self._confirmations.unconfirmed,
        )
        yield CounterMetricFamily(
            "kvroute_router_misread_prompts",
            "Prompts of which an outside engine made other tokens than the router expected.",
            self._confirmations.misread,
        )
        text = "Prompts for outside engines, by who made their tokens."
        prompts = {(source,): number for source, number in self._tokens.counts.items()}
        yield family("counter", "kvroute_router_outside_prompts", text, ["tokens"], prompts)
        blocks = self._fleet.placer.index.num_blocks
        yield GaugeMetricFamily("kvroute_router_index_blocks", "Distinct blocks in the index.", blocks)

    def _process(self) -> Iterator[Metric]:
        fleet = self._fleet
        refused = sum(reader.refused for reader in self._readers)
        yield GaugeMetricFamily("kvroute_router_ready", "1 if a request could be served.", fleet.ready)
        yield GaugeMetricFamily("kvroute_router_bus_connected", "1 while connected.", fleet.bus.connected)
        yield CounterMetricFamily("kvroute_router_bus_dropped", "Messages lost.", fleet.bus.dropped)
        yield CounterMetricFamily("kvroute_router_bus_refused", "Messages that could not be read.", refused)


def _sync_counts(member: Member) -> dict[str, int]:
    return {name: getattr(member.worker.sync, name) for name in _SYNC_COUNTS}
