"""The life of a process that runs a router, workers or both: start, signals, drain and exit."""

import asyncio
import gc
import json
import logging
import resource
import shlex
import signal
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import uvloop

from kvroute_protocols.bus import Bus
from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.errors import UserError
from kvroute_router.settings import RouterSettings
from kvroute_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from kvroute_router.router import Router

# Every stream holds a socket, and a common default of 1,024 (256 on macOS) is soon reached.
_WANTED_OPEN_FILES = 65_536
_READY_POLL_S = 0.02

logger = logging.getLogger(__name__)


class Shutdown:
    """SIGTERM asks for a drain, once the process is serving. Ctrl-C, or a second signal, stops it at once."""

    def __init__(self) -> None:
        self.can_drain = False
        self.drain = asyncio.Event()

    def watch(self, task: "asyncio.Task[Any]") -> None:
        def on_signal(number: int) -> None:
            if number == signal.SIGTERM and self.can_drain and not self.drain.is_set():
                self.drain.set()
            else:
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)


def run_until_signalled(main: Coroutine[Any, Any, int], shutdown: Shutdown) -> int:
    async def supervise() -> int:
        task = asyncio.create_task(main)
        shutdown.watch(task)
        with suppress(asyncio.CancelledError):
            return await task
        return 0

    _allow_more_open_files()
    return uvloop.run(supervise())


@asynccontextmanager
async def open_bus(settings: BusSettings) -> AsyncIterator[Bus]:
    if settings.nats is None:
        yield MemoryBus()
        return
    from kvroute_protocols.bus.nats import NatsBus

    bus = NatsBus(settings)
    try:
        await bus.start()
        yield bus
    finally:
        await bus.close()


def run_fleet(
    bus: BusSettings, router: RouterSettings | None = None, workers: WorkerSettings | None = None
) -> int:
    shutdown = Shutdown()
    return run_until_signalled(_serve(bus, router, workers, shutdown), shutdown)


async def _serve(
    bus_settings: BusSettings,
    router_settings: RouterSettings | None,
    worker_settings: WorkerSettings | None,
    shutdown: Shutdown,
) -> int:
    async with AsyncExitStack() as stack:
        bus = await stack.enter_async_context(open_bus(bus_settings))
        router = server = workers = None
        if router_settings is not None:
            from kvroute_router.api.app import create_app
            from kvroute_router.api.server import HttpServer
            from kvroute_router.router import Router

            router = Router(router_settings, bus, bus_settings.namespace)
            stack.push_async_callback(router.close)
            server = HttpServer(router_settings.http)
            stack.push_async_callback(server.stop)
            await router.start()
            await server.start(create_app(router, router_settings.http))
        if worker_settings is not None:
            from kvroute_worker.launch import start_workers

            workers = await start_workers(worker_settings, bus, bus_settings.namespace)
            stack.push_async_callback(workers.close)
            if server is not None:
                # Or the router would look for somewhere to move the streams that closing workers hand back.
                stack.push_async_callback(server.stop)
            logger.info("Started workers: %s.", ", ".join(str(worker.id) for worker in workers.workers))
        # What exists now lives for good, and a full collection need not walk it.
        gc.freeze()
        shutdown.can_drain = True
        if router is not None and server is not None:
            if workers is None:
                print(f"Listening on {server.url}", flush=True)
            stack.callback(asyncio.create_task(_announce(router, server.url)).cancel)

        endings = [asyncio.create_task(shutdown.drain.wait())]
        if workers is not None:
            endings.append(asyncio.create_task(workers.wait_broken()))
        for ending in endings:
            stack.callback(ending.cancel)
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if not shutdown.drain.is_set():
            raise UserError("A worker broke down; the log above has the cause. Start the process again.")
        logger.info("Draining. Press Ctrl-C, or signal again, to stop at once.")
        if router is not None and server is not None:
            router.draining = True
            await asyncio.sleep(router.settings.drain_delay)
            await server.stop(router.settings.drain_timeout)
        if workers is not None:
            await workers.drain()
    return 0


async def _announce(router: "Router", url: str) -> None:
    while not router.ready:
        await asyncio.sleep(_READY_POLL_S)
    model = next(model.name for model in router.catalog.served() if model.ready)
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    key = ' -H "authorization: Bearer $KEY"' if router.settings.http.api_keys else ""
    print(
        f"\nServing {json.dumps(model)} at {url}. Try:\n\n"
        f"  curl {url}/v1/chat/completions -H 'content-type: application/json'{key} -d {shlex.quote(body)}\n",
        flush=True,
    )


def _allow_more_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
