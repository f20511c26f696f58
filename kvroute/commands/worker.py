"""`kvroute worker` runs workers, or sidecars for outside engines, on NATS."""

from typing import ClassVar

import msgspec

from kvroute.dynamo.flags import WORKER_REFUSES, DynamoSettings
from kvroute.logs import LogSettings, configure_logging
from kvroute_protocols.bus.settings import BusSettings
from kvroute_worker.settings.metrics import MetricsSettings
from kvroute_worker.settings.worker import WorkerSettings


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `kvroute worker`."""

    REFUSED: ClassVar = WORKER_REFUSES

    worker: WorkerSettings
    dynamo: DynamoSettings
    metrics: MetricsSettings
    bus: BusSettings
    log: LogSettings


def run(settings: Settings) -> int:
    """Serve until a signal comes, and return the exit status."""
    from kvroute.process import run_fleet

    settings.bus.require_nats()
    configure_logging(settings.log)
    workers, address = settings.dynamo.with_model(settings.worker), settings.dynamo.address(settings.bus)
    return run_fleet(settings.bus, workers=workers, address=address, metrics=settings.metrics)
