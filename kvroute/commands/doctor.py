"""`kvroute doctor` prints what is wrong with a fleet, and how to mend it."""

import asyncio
import logging
from typing import Annotated

import msgspec

from kvroute.diagnosis.settings import ClientSettings
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.options import option
from kvroute_router.settings.engines import EngineSettings

_MARKS = {"ok": ("ok  ", "green"), "warning": ("WARN", "yellow"), "failure": ("FAIL", "bold red")}


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `kvroute doctor`."""

    client: ClientSettings
    bus: BusSettings
    engines: EngineSettings
    router_durable_kv_events: Annotated[bool, option("Check that NATS has JetStream.")] = False
    wait: Annotated[
        float, option("Seconds to wait for workers to join, and for their events.", ge=0, le=3600)
    ] = 3.0

    def __post_init__(self) -> None:
        if self.router_durable_kv_events and self.bus.nats is None:
            raise ValueError("Checking JetStream needs --nats.")


def run(settings: Settings) -> int:
    """Examine the fleet, and return the exit status."""
    # The findings say all that the warnings would.
    logging.basicConfig(level=logging.ERROR)
    return asyncio.run(report(settings))


async def report(settings: Settings) -> int:
    """Print each finding, and return the exit status."""
    from rich.console import Console
    from rich.text import Text

    from kvroute.diagnosis.doctor import examine
    from kvroute_harness.report.figures import printable

    console, failed = Console(soft_wrap=True), False
    needs_jetstream = settings.router_durable_kv_events
    async for finding in examine(
        settings.client, settings.bus, settings.engines, needs_jetstream=needs_jetstream, wait_s=settings.wait
    ):
        failed |= finding.level == "failure"
        if settings.client.json:
            print(msgspec.json.encode(finding).decode(), flush=True)
        else:
            remedy = f"\n      {printable(finding.remedy)}" if finding.remedy else ""
            console.print(Text.assemble(_MARKS[finding.level], f"  {printable(finding.message)}{remedy}"))
    return int(failed)
