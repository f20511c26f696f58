"""`kvroute demo` runs mock workers under generated traffic, with the dashboard."""

import itertools
from typing import TYPE_CHECKING, Annotated

import msgspec

from kvroute.logs import LogSettings, configure_logging
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.options import option
from kvroute_router.settings.http import HttpSettings
from kvroute_router.settings.placement import PlacementSettings, PolicyName
from kvroute_router.settings.router import RouterSettings
from kvroute_worker.settings.worker import BUILTIN_MODEL, WorkerSettings

if TYPE_CHECKING:
    from kvroute_router.router import Router

# Small enough that the traffic below evicts some of what it will want again.
_BLOCKS_PER_WORKER = 1024
_RATE_PER_WORKER = 2.5
_REQUESTS_PER_ROUND = 10_000


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `kvroute demo`."""

    http_port: Annotated[int, option("Port on loopback; 0 takes a free one.", ge=0, le=65535)] = 8000
    num_workers: Annotated[int, option("Mock workers.", ge=1, le=64)] = 4
    rate: (
        Annotated[
            float,
            option(f"Requests a second; {_RATE_PER_WORKER} for each worker if not given.", ge=0.1, le=200),
        ]
        | None
    ) = None
    policy: Annotated[PolicyName, option("The policy to start with.")] = PlacementSettings().policy
    log: LogSettings


def run(settings: Settings) -> int:
    """Serve and send traffic until a signal comes, and return the exit status."""
    from kvroute.process import run_fleet
    from kvroute_harness.loadtest.driver import LoadTest
    from kvroute_harness.loadtest.endpoint import open_endpoint
    from kvroute_harness.loadtest.settings import EndpointSettings, LoadSettings
    from kvroute_harness.sources import load_workload

    rate = settings.rate or _RATE_PER_WORKER * settings.num_workers

    async def send_chats(_: "Router", url: str) -> None:
        """Print the dashboard's address, and send generated chats for ever."""
        print(
            f"\n{settings.num_workers} mock workers are answering generated chats. Ctrl-C stops them.\n\n"
            f"  Open {url}/dashboard\n",
            flush=True,
        )
        shape = f"requests={_REQUESTS_PER_ROUND},rate={rate},context=1500,output=96,pause=4,spread=0.8"
        for seed in itertools.count():
            async with open_endpoint(EndpointSettings(url=url)) as endpoint:
                await LoadTest(endpoint, load_workload(f"chat:{shape},seed={seed}"), LoadSettings()).run()

    configure_logging(settings.log)
    router = RouterSettings(
        http=HttpSettings(http_port=settings.http_port),
        placement=PlacementSettings(policy=settings.policy),
        drain_delay=0.0,
    )
    workers = WorkerSettings(
        engine="mock",
        model=BUILTIN_MODEL,
        model_name="demo",
        num_workers=settings.num_workers,
        worker_id=1,
        num_gpu_blocks=_BLOCKS_PER_WORKER,
    )
    return run_fleet(BusSettings(), router, workers, alongside=send_chats)
