"""The life of a process that runs a router, workers or both: signals, what it prints, and its exit."""

import asyncio
import gc
import json
import resource
import shlex
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import uvloop

from kvroute.logs import flush_logs
from kvroute.output import STDOUT
from kvroute.serving import Serving, open_bus
from kvroute_protocols.address import Address
from kvroute_protocols.bus.settings import BusSettings
from kvroute_router.settings.router import RouterSettings
from kvroute_router.text.heap import limit_thread_heaps
from kvroute_worker.settings.metrics import MetricsSettings
from kvroute_worker.settings.worker import WorkerSettings

if TYPE_CHECKING:
    from kvroute_router.router import Router

# A task that runs beside a router. It is given the router, once that is ready, and its URL.
Alongside = Callable[["Router", str], Coroutine[Any, Any, None]]

# Every stream holds a socket, and a common default of 1,024 (256 on macOS) is soon reached.
_WANTED_OPEN_FILES = 65_536
# Requests free their own objects. At Python's 700, collections mostly walk those of open streams.
_OBJECTS_PER_COLLECTION = 10_000
_READY_POLL_S = 0.02
_UNFINISHED_STATUS = 130


class Shutdown:
    """SIGTERM asks for a drain, once the process is serving. Ctrl-C, or a second signal, stops it at once."""

    def __init__(self, *, stops_at_second_signal: bool = True) -> None:
        self._stops_at_second_signal = stops_at_second_signal
        self.can_drain = False
        self.drain = asyncio.Event()

    def watch(self, task: "asyncio.Task[Any]") -> None:
        """Drain at SIGTERM where that is possible, and cancel the task at any other signal to stop."""

        def on_signal(number: int) -> None:
            is_second_signal = self.drain.is_set() and self._stops_at_second_signal
            if number == signal.SIGTERM and self.can_drain and not is_second_signal:
                self.drain.set()
            else:
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)


def run_until_signalled(main: Coroutine[Any, Any, int], shutdown: Shutdown, stopped_status: int = 0) -> int:
    """Run `main` on uvloop, and return its exit status, or `stopped_status` if a signal stops it."""

    async def supervise() -> int:
        task = asyncio.create_task(main)
        shutdown.watch(task)
        with suppress(asyncio.CancelledError):
            return await task
        return stopped_status

    allow_more_open_files()
    try:
        return uvloop.run(supervise())
    finally:
        # So that an error, which is printed next, comes last.
        flush_logs()
        STDOUT.flush()


def run_fleet(
    bus: BusSettings,
    router: RouterSettings | None = None,
    workers: WorkerSettings | None = None,
    *,
    address: Address | None = None,
    metrics: MetricsSettings | None = None,
    alongside: Alongside | None = None,
) -> int:
    """Run a router, workers or both until a signal ends them, and return the exit status.

    If `alongside` is given, it runs in place of the welcome message, and the process ends when it does.
    """
    shutdown = Shutdown()

    async def serve() -> int:
        """Start what was asked for, and return the exit status once it has ended."""
        async with (
            open_bus(bus, echo=workers is not None) as opened,
            Serving(opened, address or Address(bus.namespace)) as serving,
        ):
            if router is not None:
                await serving.start_router(router)
            if workers is not None:
                await serving.start_workers(workers, metrics=metrics)
            tune_collector()
            # Not beside torch, which would pay for new pages at every large tensor.
            if router is not None and (workers is None or workers.engine != "torch"):
                limit_thread_heaps()
            shutdown.can_drain = router is None or router.inputs.is_server
            await serving.run(shutdown.drain, announce_once_ready(serving, alongside))
        return 0

    is_finite = router is not None and router.inputs.kind in ("stdin", "batch")
    return run_until_signalled(serve(), shutdown, _UNFINISHED_STATUS if is_finite else 0)


def tune_collector() -> None:
    """Make garbage collections rare and short, once the process has started."""
    # What exists now lives for good, and a full collection need not walk it.
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


async def announce_once_ready(serving: Serving, instead: Alongside | None = None) -> None:
    """Print where the router listens. Once it is ready, print a welcome or run `instead`."""
    if serving.router is None or serving.input is None or (url := serving.input.url) is None:
        await asyncio.Event().wait()
        return
    if serving.workers is None:
        STDOUT.write_line(f"Listening on {url}")
    if serving.input.http_url not in (None, url):
        STDOUT.write_line(f"Metrics are at {serving.input.http_url}/metrics")
    while not serving.router.status.ready:
        await asyncio.sleep(_READY_POLL_S)
    await (instead or _print_welcome)(serving.router, url)


async def _print_welcome(router: "Router", url: str) -> None:
    """Print what is being served and a request to try, and then wait until cancelled."""
    model = next(model.name for model in router.catalog.served() if model.ready)
    message = f"\nServing {json.dumps(model)} at {url}."
    if router.settings.inputs.kind == "http":
        body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
        key = ' -H "authorization: Bearer $KEY"' if router.settings.http.api_keys else ""
        message += (
            f" Try:\n\n  curl {url}/v1/chat/completions -H 'content-type: application/json'{key}"
            f" -d {shlex.quote(json.dumps(body))}\n"
        )
    STDOUT.write_line(message)
    await asyncio.Event().wait()


def allow_more_open_files() -> None:
    """Raise the soft limit on open files as far as we need and may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
