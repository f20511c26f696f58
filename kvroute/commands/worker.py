"""`kvroute worker`"""

import msgspec

from kvroute.logs import LogSettings, configure_logging
from kvroute_protocols.bus.settings import BusSettings
from kvroute_worker.settings import WorkerSettings


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    worker: WorkerSettings
    bus: BusSettings
    log: LogSettings


def run(settings: Settings) -> int:
    from kvroute.process import run_fleet

    settings.bus.require_nats()
    configure_logging(settings.log)
    return run_fleet(settings.bus, workers=settings.worker)
