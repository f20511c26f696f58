"""The settings of the workers' metrics port."""

from typing import Annotated

import msgspec

from kvroute_protocols.options import Port, option


class MetricsSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Where a process of workers answers scrapers and health checks."""

    worker_metrics_port: Annotated[
        Port | None, option("Port for the workers' /metrics, /health and /live; 0 takes a free one.")
    ] = None
    worker_metrics_host: Annotated[str, option("Address of that port.", min_length=1)] = "127.0.0.1"

    def __post_init__(self) -> None:
        if self.worker_metrics_port is None and self.worker_metrics_host != "127.0.0.1":
            raise ValueError("--worker-metrics-host needs --worker-metrics-port.")
