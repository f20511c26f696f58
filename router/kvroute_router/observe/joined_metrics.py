"""One page of metrics from those of a router's processes."""

from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

# Gauges, by the ends of their names. Any other describes the fleet, which each process sees whole.
_COUNTING = ("_disconnected_clients",)
_ADDED = (
    "_inflight_requests",
    "_queued_requests",
    "_queue_length",
    "_waiting_requests",
    "_memory_bytes",
    "_fds",
    *_COUNTING,
)
_LEAST = ("_router_ready", "_router_bus_connected", "_start_time_seconds")
_MOST = ("_workers_needed",)


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def render(pages: list[list[Metric]]) -> bytes:
    return generate_latest(_Collected(pages[0] if len(pages) == 1 else join(pages)))


def lasting(page: list[Metric]) -> list[Metric]:
    """What must outlive its process, since Prometheus takes any fall in it for a restart from zero."""
    return [family for family in page if family.type != "gauge" or family.name.endswith(_COUNTING)]


def join(pages: list[list[Metric]]) -> list[Metric]:
    by_name: dict[str, list[Metric]] = {}
    for page in pages:
        for family in page:
            by_name.setdefault(family.name, []).append(family)
    return list(map(_join_family, by_name.values()))


def _join_family(parts: list[Metric]) -> Metric:
    first = parts[0]
    if first.type == "gauge" and not first.name.endswith(_ADDED + _LEAST + _MOST):
        return first
    combine = min if first.name.endswith(_LEAST) else max if first.name.endswith(_MOST) else sum
    series: dict[tuple[object, ...], list[Sample]] = {}
    for part in parts:
        for sample in part.samples:
            series.setdefault((sample.name, *sample.labels.items()), []).append(sample)
    joined = Metric(first.name, first.documentation, first.type)
    joined.samples = [each[0]._replace(value=combine(s.value for s in each)) for each in series.values()]
    return joined
