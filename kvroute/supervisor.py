"""`--processes N`: holds the port, keeps N routers running on it, and passes their questions on.

No request passes through here. All accept from one socket, so while one is away the others take over.
"""

import asyncio
import logging
import os
import secrets
import socket
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace
from prometheus_client import Metric

from kvroute.channel import Channel
from kvroute.logs import LogSettings
from kvroute.process import Shutdown, run_until_signalled
from kvroute.supervised import Orders
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.errors import UserError
from kvroute_router.access.shared_counts import SharedCounts
from kvroute_router.api.uvicorn_server import HttpServer
from kvroute_router.observe.joined_metrics import join, lasting
from kvroute_router.observe.recorder import open_recording
from kvroute_router.settings.router import RouterSettings

# The pause before a replacement doubles while processes keep ending within the longest pause.
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 30.0
# /live cannot show that one process hangs, since the others answer it.
CHECK_INTERVAL_S, MAX_MISSED_CHECKS = 5.0, 6
STOP_TIMEOUT_S = 10.0
_PROGRAM = "import kvroute.supervised as process; raise SystemExit(process.main())"

logger = logging.getLogger(__name__)


class _Child:
    def __init__(self, orders: Orders, process: asyncio.subprocess.Process, channel: Channel) -> None:
        self.orders, self.process, self.channel = orders, process, channel
        self.has_started = False
        self.problem: str | None = None
        # From its latest metrics. They stand in for it when it is silent or gone.
        self.counts: list[Metric] = []


class Supervisor:
    def __init__(self, orders: Orders, listener: socket.socket, shutdown: Shutdown) -> None:
        self._orders, self._listener, self._shutdown = orders, listener, shutdown
        self._key_counts = SharedCounts(orders.key_counts, orders.processes)
        # Oldest first.
        self._children: list[_Child] = []
        self._counts_of_dead: list[Metric] = []

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for number in range(self._orders.processes):
                    tasks.create_task(self._keep_running(number))
                await self._shutdown.drain.wait()
                # Or connections would queue here once the processes have stopped taking them.
                self._listener.close()
                for child in self._children:
                    with suppress(ProcessLookupError):
                        child.process.terminate()
        except* UserError as errors:
            raise errors.exceptions[0] from None

    async def _keep_running(self, number: int) -> None:
        orders, pause_s = replace(self._orders, number=number, announces=number == 0), FIRST_PAUSE_S
        drain = self._shutdown.drain
        while not drain.is_set():
            started_at_s = time.monotonic()
            try:
                child = await self._run_process(orders)
                has_started, problem = child.has_started, child.problem or _describe_end(child.process)
            except OSError as error:
                has_started, problem = False, f"A router process could not be started: {error.strerror}."
            if drain.is_set():
                return
            if not has_started and not any(each.has_started for each in self._children):
                raise UserError(problem)
            if time.monotonic() - started_at_s > LONGEST_PAUSE_S:
                pause_s = FIRST_PAUSE_S
            logger.error("%s Another starts in %g s.", problem, pause_s)
            with suppress(TimeoutError):
                await asyncio.wait_for(drain.wait(), pause_s)
            orders, pause_s = replace(orders, announces=False), min(2 * pause_s, LONGEST_PAUSE_S)

    async def _run_process(self, orders: Orders) -> _Child:
        """Returns when it has ended. If cancelled, stops it first."""
        ours, theirs = socket.socketpair()
        shared = [orders.listener, orders.key_counts, *([orders.recording.file] if orders.recording else [])]
        with theirs:
            # In a session of its own, so that a terminal's Ctrl-C reaches it once, through us.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())),
                pass_fds=[theirs.fileno(), *shared],
                start_new_session=True,
            )
        child = _Child(orders, process, Channel(*await asyncio.open_unix_connection(sock=ours)))
        self._children.append(child)
        watching = asyncio.create_task(self._kill_if_hung(child))
        try:
            await child.channel.serve(partial(self._answer, child))
        finally:
            watching.cancel()
            child.channel.close()
            self._children.remove(child)
            self._counts_of_dead = join([self._counts_of_dead, child.counts])
            try:
                await asyncio.wait_for(process.wait(), STOP_TIMEOUT_S)
            except TimeoutError:
                process.kill()
                await process.wait()
            self._key_counts.wipe(orders.number)
        return child

    async def _kill_if_hung(self, child: _Child) -> None:
        missed = 0
        while missed < MAX_MISSED_CHECKS:
            await asyncio.sleep(CHECK_INTERVAL_S)
            is_silent = await child.channel.ask(("ready", None), CHECK_INTERVAL_S) is None
            missed = missed + 1 if is_silent and child.has_started else 0
        child.problem = f"Router process {child.process.pid} hung, and was killed."
        child.process.kill()

    async def _answer(self, child: _Child, topic: str, argument: Any = None, timeout_s: float = 0.0) -> Any:
        match topic:
            case "orders":
                # One that was being spawned when the drain began has had no signal.
                return None if self._shutdown.drain.is_set() else child.orders
            case "started":
                child.has_started = self._shutdown.can_drain = True
            case "failed":
                child.problem = argument
            case "metrics":
                return await self._gather_metrics(timeout_s)
            case _:
                return list((await self._gather(topic, argument, timeout_s)).values())
        return None

    async def _gather(self, topic: str, argument: Any, timeout_s: float) -> dict[_Child, Any]:
        children = [child for child in self._children if child.has_started]
        answers = await asyncio.gather(*(each.channel.ask((topic, argument), timeout_s) for each in children))
        return {child: answer for child, answer in zip(children, answers, strict=True) if answer is not None}

    async def _gather_metrics(self, timeout_s: float) -> list[list[Metric]]:
        """No counter falls, whichever process is silent or has died."""
        pages = await self._gather("metrics", None, timeout_s)
        for child, page in pages.items():
            child.counts = lasting(page)
        return [*(pages.get(child, child.counts) for child in self._children), self._counts_of_dead]


def _describe_end(process: asyncio.subprocess.Process) -> str:
    status = process.returncode or 0
    how = f"by signal {-status}" if status < 0 else f"with status {status}"
    return f"Router process {process.pid} ended {how}."


def _shared_memory() -> int:
    if sys.platform == "linux":
        # A container may have no folder that can be written.
        return os.memfd_create("kvroute-keys")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def run_processes(processes: int, bus: BusSettings, router: RouterSettings, log: LogSettings) -> int:
    shutdown = Shutdown()

    async def supervise() -> int:
        with HttpServer(router.http).listener as listener:
            orders = Orders(
                bus=bus,
                router=replace(router, record_key=router.record_key or secrets.token_hex()),
                log=log,
                processes=processes,
                listener=listener.fileno(),
                key_counts=_shared_memory(),
                recording=None if router.record is None else open_recording(router.record),
                started_at_s=time.monotonic(),
            )
            await Supervisor(orders, listener, shutdown).run()
        return 0

    return run_until_signalled(supervise(), shutdown)
