"""The workers' Prometheus metrics, read from their own counts at each scrape, and their health."""

import json
import logging
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Protocol

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import Load
from kvroute_worker.reporting.counters import Counters
from kvroute_worker.reporting.small_server import Page, serve_pages
from kvroute_worker.settings.metrics import MetricsSettings

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LABELS = ("model", "worker_id")
_OUTCOMES = ("stop", "length", "cancelled")
_LOAD_GAUGES = {
    "running": ("running_requests", "Requests in the batch."),
    "waiting": ("waiting_requests", "Requests waiting to be admitted."),
    "active_blocks": ("active_blocks", "Blocks that running requests hold."),
    "copy_token_s": ("copy_token_seconds", "Recent time to fetch one token's KV from a peer; 0 if unknown."),
}
_LOAD_COUNTERS = {
    "queried_tokens": "Prompt tokens looked up in the cache.",
    "hit_tokens": "Prompt tokens found there.",
    "preemptions": "Requests put back to wait for lack of blocks.",
}
_GAUGES = {"cached_blocks": "Blocks kept for reuse.", "pinned_blocks": "Blocks that clients have pinned."}
_COUNTERS = {
    "output_tokens": "Tokens generated.",
    "steps": "Engine steps.",
    "evicted_blocks": "Blocks evicted from the device pool.",
    "offloaded_blocks": "Blocks copied to host memory.",
    "restored_blocks": "Blocks brought back from host memory.",
    "sent_blocks": "Blocks sent to peers.",
    "received_blocks": "Blocks fetched from peers.",
    "failed_transfers": "Transfers that failed.",
    "refused_messages": "Messages that could not be read.",
}

logger = logging.getLogger(__name__)


class Measured(Protocol):
    """What is read from a worker (which also has `counters`) or a sidecar (`unreadable_events`)."""

    @property
    def id(self) -> int: ...
    @property
    def card(self) -> WorkerCard: ...
    @property
    def load(self) -> Load: ...


class Group(Protocol):
    """The workers of one process."""

    @property
    def workers(self) -> Sequence[Measured]: ...
    @property
    def stands_by(self) -> bool: ...
    @property
    def sidecars(self) -> Sized: ...
    @property
    def event_lag_s(self) -> float: ...


class WorkerMetrics(Collector):
    """Makes the pages /metrics, /health and /live."""

    def __init__(self, bus: Bus, *, has_router: bool = False) -> None:
        self._bus = bus
        # Set once the model has loaded.
        self.group: Group | None = None
        self.port: int | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        # A router in the same process reports that process.
        if not has_router:
            ProcessCollector(registry=self._registry)

    def collect(self) -> Iterable[Metric]:
        """Yield each worker's load and counters, and the state of the sidecars and of the bus."""
        present = () if self.group is None else self.group.workers
        workers = {(each.card.model.name, str(each.id)): each for each in present}
        loads = {key: worker.load for key, worker in workers.items()}
        pools = {key: worker.card.num_blocks for key, worker in workers.items()}
        usage = {key: loads[key].active_blocks / blocks for key, blocks in pools.items()}
        yield _family(GaugeMetricFamily, "component_total_blocks", "Blocks in the device pool.", pools)
        # From 0 to 1, despite the name, which is Dynamo's.
        yield _family(GaugeMetricFamily, "component_gpu_cache_usage_percent", "Share of them in use.", usage)
        for field, (name, text) in _LOAD_GAUGES.items():
            yield _family(GaugeMetricFamily, f"worker_{name}", text, _column(loads, field))
        for field, text in _LOAD_COUNTERS.items():
            yield _family(CounterMetricFamily, f"worker_{field}", text, _column(loads, field))
        counters = {key: own for key, each in workers.items() if (own := getattr(each, "counters", None))}
        yield from _counted(counters)
        sidecars = {key: each for key, each in workers.items() if each.card.engine_url}
        unreadable = _column(sidecars, "unreadable_events")
        yield _family(
            CounterMetricFamily, "worker_unreadable_events", "Engine events not understood.", unreadable
        )
        followed, lag_s = (len(self.group.sidecars), self.group.event_lag_s) if self.group else (0, 0.0)
        yield GaugeMetricFamily(
            "kvroute_worker_followed_engines", "Engines in this sidecar's share.", followed
        )
        yield GaugeMetricFamily("kvroute_worker_event_lag_seconds", "Longest wait of their events.", lag_s)
        yield GaugeMetricFamily("kvroute_worker_bus_connected", "1 while connected.", self._bus.connected)
        yield CounterMetricFamily("kvroute_worker_bus_dropped", "Messages lost.", self._bus.dropped)

    def scrape(self) -> Page:
        return Page(200, generate_latest(self._registry), _CONTENT_TYPE)

    def health(self) -> Page:
        """Answer 200 only if routers can reach a worker here, or this is a standby sidecar."""
        if self.group is None:
            status = "starting"
        elif not self._bus.connected:
            status = "no_nats"
        else:
            status = "healthy" if self.group.workers or self.group.stands_by else "no_engine"
        body = {"status": status} | ({"nats": self._bus.refusal} if self._bus.refusal else {})
        return _json_page(200 if status == "healthy" else 503, body)

    def live(self) -> Page:
        return _json_page(200, {"status": "live"})


@asynccontextmanager
async def serve_metrics(
    settings: MetricsSettings, bus: Bus, *, has_router: bool = False
) -> AsyncIterator[WorkerMetrics]:
    """Serve the pages while the block runs. Without a port in the settings, nothing listens."""
    metrics = WorkerMetrics(bus, has_router=has_router)
    host, port = settings.worker_metrics_host, settings.worker_metrics_port
    if port is None:
        yield metrics
        return
    pages = {"/metrics": metrics.scrape, "/health": metrics.health, "/live": metrics.live}
    async with AsyncExitStack() as stack:
        try:
            metrics.port = await stack.enter_async_context(serve_pages(pages, host, port))
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"Cannot serve metrics on {host}:{port} ({error}). "
                "Choose another --worker-metrics-port or --worker-metrics-host."
            ) from None
        logger.info("The workers' metrics are on %s, port %d.", host, metrics.port)
        yield metrics


def _json_page(status: int, body: dict[str, str]) -> Page:
    return Page(status, json.dumps(body).encode(), "application/json; charset=utf-8")


def _counted(counters: dict[tuple[str, str], Counters]) -> Iterator[Metric]:
    """Yield the metrics that only our own workers count."""
    for field, text in _GAUGES.items():
        yield _family(GaugeMetricFamily, f"worker_{field}", text, _column(counters, field))
    for field, text in _COUNTERS.items():
        yield _family(CounterMetricFamily, f"worker_{field}", text, _column(counters, field))
    attempts = CounterMetricFamily("kvroute_worker_requests", "Attempts ended.", labels=[*_LABELS, "outcome"])
    for key, each in counters.items():
        for outcome in dict.fromkeys([*_OUTCOMES, *each.outcomes]):
            attempts.add_metric([*key, outcome], each.outcomes[outcome])
    yield attempts


def _column(records: Mapping[tuple[str, str], object], field: str) -> dict[tuple[str, str], float]:
    return {key: getattr(record, field) for key, record in records.items()}


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    text: str,
    values: Mapping[tuple[str, str], float],
) -> Metric:
    """Return a metric with one sample for each model and worker."""
    family = kind(f"kvroute_{name}", text, labels=_LABELS)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
