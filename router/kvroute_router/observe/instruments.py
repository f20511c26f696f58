"""Metrics that one thread keeps. Prometheus's own cost more, since they lock for each value."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

Labels = tuple[str, ...]


def family(kind: str, name: str, text: str, labels: Sequence[str], values: Mapping[Any, float]) -> Metric:
    """Return a "counter" or a "gauge" with a series for each tuple of label values."""
    metric = (CounterMetricFamily if kind == "counter" else GaugeMetricFamily)(name, text, labels=labels)
    for key, value in values.items():
        metric.add_metric(key, value)
    return metric


class Histogram:
    """A Prometheus histogram. Each series must be started before it is given a value."""

    def __init__(self, name: str, text: str, labels: Labels, bounds: tuple[float, ...]) -> None:
        self._name, self._text, self._labels, self._bounds = name, text, labels, bounds
        # A count for each bound, one for what is above them all, and the sum.
        self._rows: dict[Labels, list[float]] = {}

    def start(self, key: Labels) -> None:
        self._rows[key] = [0.0] * (len(self._bounds) + 2)

    def observe(self, key: Labels, value: float) -> None:
        row = self._rows[key]
        row[bisect_left(self._bounds, value)] += 1
        row[-1] += value

    def family(self) -> Metric:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for key, (*counts, total) in self._rows.items():
            family.add_metric(key, list(zip(bounds, accumulate(counts), strict=True)), total)
        return family
