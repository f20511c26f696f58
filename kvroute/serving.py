"""Starting, running and stopping a router, workers or both. The commands and the Python API share this."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

from kvroute_protocols.address import Address
from kvroute_protocols.bus import Bus
from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.errors import UserError
from kvroute_router.settings.router import RouterSettings
from kvroute_worker.settings.metrics import MetricsSettings
from kvroute_worker.settings.worker import WorkerSettings

if TYPE_CHECKING:
    from kvroute_router.api.siblings import Siblings
    from kvroute_router.inputs.base import Input
    from kvroute_router.router import Router
    from kvroute_worker.launch.group import WorkerGroup

logger = logging.getLogger(__name__)


@asynccontextmanager
async def open_bus(settings: BusSettings, *, echo: bool = True) -> AsyncIterator[Bus]:
    """Open the bus. Without `echo`, NATS does not send a process its own messages."""
    if settings.nats is None:
        yield MemoryBus()
        return
    from kvroute_protocols.bus.nats import NatsBus

    bus = NatsBus(settings, echo=echo)
    try:
        await bus.start()
        yield bus
    finally:
        await bus.close()


class Serving(AsyncExitStack):
    """Runs a router, workers or both. Leaving the block stops at once whatever was started in it."""

    def __init__(self, bus: Bus, address: Address) -> None:
        super().__init__()
        self._bus = bus
        self._address = address
        self.router: Router | None = None
        self.input: Input | None = None
        self.workers: WorkerGroup | None = None

    async def start_router(
        self,
        settings: RouterSettings,
        prepare: "Callable[[Router], None] | None" = None,
        siblings: "Siblings | None" = None,
    ) -> None:
        """Start the router, before any worker. `prepare` sees it before any request does."""
        from kvroute_router.router import Router

        self.router = router = Router(settings, self._bus, self._address.namespace, siblings=siblings)
        self.push_async_callback(router.close)
        self.input = router.open_input()
        self.push_async_callback(self.input.stop)
        if prepare is not None:
            prepare(router)
        await router.start()
        await router.whole.catch_up()
        await self.input.start()

    async def start_workers(
        self,
        settings: WorkerSettings,
        *,
        runtime_data: dict[str, Any] | None = None,
        metrics: MetricsSettings | None = None,
    ) -> None:
        """Start the workers, and their metrics port if one is given. Both stop with this object."""
        from kvroute_worker.launch.group import start_workers

        namespace, component, endpoint = self._address
        prefix = self.router.settings.namespace_prefix if self.router else None
        if not namespace.startswith(prefix or ""):
            raise UserError(
                f"The namespace prefix {prefix!r} leaves out the workers in {namespace!r}. Remove it."
            )
        served = None
        if metrics is not None and metrics.worker_metrics_port is not None:
            from kvroute_worker.reporting.metrics import serve_metrics

            # First, so that /live answers while a model loads.
            serving = serve_metrics(metrics, self._bus, has_router=self.router is not None)
            served = await self.enter_async_context(serving)
        self.workers = await start_workers(
            settings,
            self._bus,
            namespace,
            component=component,
            endpoint=endpoint,
            runtime_data=runtime_data,
            peer_pull=self.router is not None and self.router.settings.placement.router_peer_pull,
        )
        self.push_async_callback(self.workers.close)
        if served is not None:
            served.group = self.workers
        if self.input is not None:
            # Or the router would look for somewhere to move the streams that closing workers hand back.
            self.push_async_callback(self.input.stop)
        if ids := [str(worker.id) for worker in self.workers.workers]:
            logger.info("Started workers: %s.", ", ".join(ids))

    async def run(self, drain: asyncio.Event, *alongside: Coroutine[Any, Any, None]) -> None:
        """Run until the input or anything `alongside` ends, or a drain is asked for and is over."""
        endings = [drain.wait(), *alongside]
        if self.input is not None:
            endings.append(self.input.run())
        if self.workers is not None:
            endings.append(_fail_if_broken(self.workers))
        tasks = [asyncio.create_task(ending) for ending in endings]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in done:
            task.result()
        if drain.is_set():
            await self._drain()

    async def _drain(self) -> None:
        """Stop taking requests, and let those that have begun end: the router's, then the workers'."""
        logger.info("Draining.")
        if self.router is not None and self.input is not None:
            self.router.status.draining = True
            self.router.leases.queues.drain()
            await asyncio.sleep(self.router.settings.drain_delay)
            await self.input.stop(self.router.settings.drain_timeout)
        if self.workers is not None:
            await self.workers.drain()


async def _fail_if_broken(workers: "WorkerGroup") -> None:
    await workers.wait_broken()
    raise UserError("A worker broke down; the log above has the cause. Start the process again.")
