"""`kvroute router`"""

from typing import ClassVar

import msgspec

from kvroute.dynamo_flags import ROUTER_REFUSES
from kvroute.logs import LogSettings, configure_logging
from kvroute_protocols.bus.settings import BusSettings
from kvroute_router.settings.router import RouterSettings


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    REFUSED: ClassVar = ROUTER_REFUSES | {"--model-path": "routers get tokenizers from their workers"}

    router: RouterSettings
    bus: BusSettings
    log: LogSettings


def run(settings: Settings) -> int:
    from kvroute.process import run_fleet

    settings.bus.require_nats()
    configure_logging(settings.log)
    return run_fleet(settings.bus, router=settings.router)
