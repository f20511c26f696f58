"""`kvroute router`"""

import msgspec

from kvroute.logs import LogSettings, configure_logging
from kvroute_protocols.bus.settings import BusSettings
from kvroute_router.settings import RouterSettings


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    router: RouterSettings
    bus: BusSettings
    log: LogSettings


def run(settings: Settings) -> int:
    from kvroute.process import run_fleet

    settings.bus.require_nats()
    configure_logging(settings.log)
    return run_fleet(settings.bus, router=settings.router)
