"""Prometheus metrics of the usage log."""

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from kvroute_router.usage.log import UsageLog


def usage_log_metrics(log: UsageLog) -> list[Metric]:
    """Return the counters that show whether the usage log is being written."""
    prefix = "kvroute_router_usage_log"
    return [
        CounterMetricFamily(
            f"{prefix}_errors", "Writes that failed, and are tried again.", log.failed_writes
        ),
        CounterMetricFamily(f"{prefix}_dropped_lines", "Lines that are lost for good.", log.dropped_lines),
    ]
