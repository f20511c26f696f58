"""`kvroute router` runs a router, which finds its workers through NATS."""

from typing import Annotated, ClassVar

import msgspec

from kvroute.dynamo.flags import ROUTER_REFUSES
from kvroute.logs import LogSettings, configure_logging
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.options import option
from kvroute_router.settings.router import RouterSettings


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `kvroute router`."""

    REFUSED: ClassVar = ROUTER_REFUSES | {"--model-path": "routers get tokenizers from their workers"}

    router: RouterSettings
    bus: BusSettings
    log: LogSettings
    processes: Annotated[
        int, option("Processes that share the port and act as one router. Each can fill a core.", ge=1, le=64)
    ] = 1

    def __post_init__(self) -> None:
        for conflict, is_given in (
            ("an --input other than http", self.router.inputs.kind != "http"),
            ("--no-router-replica-sync", not self.router.router_replica_sync),
            # Each process would do it, and each replacement again.
            ("--router-reset-states", self.router.durability.router_reset_states),
        ):
            if is_given and self.processes > 1:
                raise ValueError(f"--processes does not go with {conflict}. Remove one of them.")


def run(settings: Settings) -> int:
    """Serve until a signal comes, and return the exit status."""
    from kvroute.process import run_fleet

    settings.bus.require_nats()
    configure_logging(settings.log)
    if settings.processes > 1:
        from kvroute.supervisor.parent import run_processes

        return run_processes(settings.processes, settings.bus, settings.router, settings.log)
    return run_fleet(settings.bus, router=settings.router)
