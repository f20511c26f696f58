"""`kvroute serve` runs a router and its workers in one process."""

from typing import ClassVar

import msgspec

from kvroute.dynamo.flags import ROUTER_REFUSES, WORKER_REFUSES, DynamoSettings
from kvroute.logs import LogSettings, configure_logging
from kvroute_protocols.bus.settings import BusSettings
from kvroute_router.settings.router import RouterSettings
from kvroute_worker.settings.metrics import MetricsSettings
from kvroute_worker.settings.worker import WorkerSettings


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `kvroute serve`."""

    REFUSED: ClassVar = WORKER_REFUSES | ROUTER_REFUSES

    worker: WorkerSettings
    router: RouterSettings
    dynamo: DynamoSettings
    metrics: MetricsSettings
    bus: BusSettings
    log: LogSettings


def run(settings: Settings) -> int:
    """Serve until a signal comes, and return the exit status."""
    from kvroute.process import run_fleet

    configure_logging(settings.log)
    workers, address = settings.dynamo.with_model(settings.worker), settings.dynamo.address(settings.bus)
    return run_fleet(settings.bus, settings.router, workers, address=address, metrics=settings.metrics)
