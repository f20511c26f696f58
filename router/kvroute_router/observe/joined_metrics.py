"""Joins the metrics of a router's processes into one page."""

from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.samples import Sample

# Gauges, by the ends of their names. Any other describes the fleet, which each process sees whole.
_CUMULATIVE_GAUGES = ("_disconnected_clients",)
_SUMMED = (
    "_inflight_requests",
    "_queued_requests",
    "_queue_length",
    "_waiting_requests",
    "_memory_bytes",
    "_fds",
    *_CUMULATIVE_GAUGES,
)
_MINIMUM = ("_router_ready", "_router_bus_connected", "_start_time_seconds")
_MAXIMUM = ("_workers_needed",)


def render(pages: list[list[Metric]]) -> bytes:
    """Return the processes' metrics as one page in Prometheus's text format."""
    families = pages[0] if len(pages) == 1 else join(pages)
    return generate_latest(SimpleNamespace(collect=lambda: families))


def lasting(page: list[Metric]) -> list[Metric]:
    """Return the metrics that must outlive their process: Prometheus takes a fall in them for a restart."""
    return [family for family in page if family.type != "gauge" or family.name.endswith(_CUMULATIVE_GAUGES)]


def join(pages: list[list[Metric]]) -> list[Metric]:
    """Combine the families that have the same name, series by series."""
    by_name: dict[str, list[Metric]] = {}
    for page in pages:
        for family in page:
            by_name.setdefault(family.name, []).append(family)
    return list(map(_join_family, by_name.values()))


def _join_family(parts: list[Metric]) -> Metric:
    """Return one metric for all processes: their sum, least or greatest, or else the first's."""
    first = parts[0]
    if first.type == "gauge" and not first.name.endswith(_SUMMED + _MINIMUM + _MAXIMUM):
        return first
    combine = min if first.name.endswith(_MINIMUM) else max if first.name.endswith(_MAXIMUM) else sum
    series: dict[tuple[object, ...], list[Sample]] = {}
    for part in parts:
        for sample in part.samples:
            series.setdefault((sample.name, *sample.labels.items()), []).append(sample)
    joined = Metric(first.name, first.documentation, first.type)
    joined.samples = [each[0]._replace(value=combine(s.value for s in each)) for each in series.values()]
    return joined
