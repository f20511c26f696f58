"""The supervisor: it holds the port, keeps N routers running on it, and relays messages among them.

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

from kvroute.logs import LogSettings
from kvroute.process import Shutdown, run_until_signalled
from kvroute.supervisor.channel import Channel
from kvroute.supervisor.child import ChildConfig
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
_PROGRAM = "import kvroute.supervisor.child as process; raise SystemExit(process.main())"

logger = logging.getLogger(__name__)


class _Child:
    """The supervisor's record of one router process."""

    def __init__(self, config: ChildConfig, process: asyncio.subprocess.Process, channel: Channel) -> None:
        self.config, self.process, self.channel = config, process, channel
        self.has_started = False
        self.problem: str | None = None
        # From its latest metrics. They stand in for it when it is silent or gone.
        self.counts: list[Metric] = []


class Supervisor:
    """Starts the router processes, replaces those that end or hang, and drains them all."""

    def __init__(self, config: ChildConfig, listener: socket.socket, shutdown: Shutdown) -> None:
        self._config, self._listener, self._shutdown = config, listener, shutdown
        self._key_counts = SharedCounts(config.key_counts, config.processes)
        # Oldest first.
        self._children: list[_Child] = []
        self._counts_of_ended: list[Metric] = []

    async def run(self) -> None:
        """Keep the router processes running until a drain, and then wait for each to finish its own."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for number in range(self._config.processes):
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
        """Restart this router process whenever it ends, with growing pauses. Give up if none starts."""
        config, pause_s = replace(self._config, number=number, prints_welcome=number == 0), FIRST_PAUSE_S
        drain = self._shutdown.drain
        while not drain.is_set():
            started_at_s = time.monotonic()
            try:
                child = await self._run_process(config)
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
            config, pause_s = replace(config, prints_welcome=False), min(2 * pause_s, LONGEST_PAUSE_S)

    async def _run_process(self, config: ChildConfig) -> _Child:
        """Start a process, and return once it has ended. If cancelled, stop the process first."""
        ours, theirs = socket.socketpair()
        shared = [config.listener, config.key_counts, *([config.recording.file] if config.recording else [])]
        with theirs:
            # In a session of its own, so that a terminal's Ctrl-C reaches it once, through us.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())),
                pass_fds=[theirs.fileno(), *shared],
                start_new_session=True,
            )
        child = _Child(config, process, Channel(*await asyncio.open_unix_connection(sock=ours)))
        self._children.append(child)
        watching = asyncio.create_task(self._kill_if_hung(child))
        try:
            await child.channel.serve(partial(self._answer, child))
        finally:
            watching.cancel()
            child.channel.close()
            self._children.remove(child)
            self._counts_of_ended = join([self._counts_of_ended, child.counts])
            try:
                await asyncio.wait_for(process.wait(), STOP_TIMEOUT_S)
            except TimeoutError:
                process.kill()
                await process.wait()
            self._key_counts.wipe(config.number)
        return child

    async def _kill_if_hung(self, child: _Child) -> None:
        missed = 0
        while missed < MAX_MISSED_CHECKS:
            await asyncio.sleep(CHECK_INTERVAL_S)
            is_silent = await child.channel.request(("ready", None), CHECK_INTERVAL_S) is None
            missed = missed + 1 if is_silent and child.has_started else 0
        child.problem = f"Router process {child.process.pid} hung, and was killed."
        child.process.kill()

    async def _answer(self, child: _Child, topic: str, argument: Any = None, timeout_s: float = 0.0) -> Any:
        """Reply to a process. A topic that is not the supervisor's own is put to every process."""
        match topic:
            case "config":
                # One that was being spawned when the drain began has had no signal.
                return None if self._shutdown.drain.is_set() else child.config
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
        answers = await asyncio.gather(
            *(each.channel.request((topic, argument), timeout_s) for each in children)
        )
        return {child: answer for child, answer in zip(children, answers, strict=True) if answer is not None}

    async def _gather_metrics(self, timeout_s: float) -> list[list[Metric]]:
        """Return each process's metrics. Last counts replace a silent or ended one, so that none falls."""
        pages = await self._gather("metrics", None, timeout_s)
        for child, page in pages.items():
            child.counts = lasting(page)
        return [*(pages.get(child, child.counts) for child in self._children), self._counts_of_ended]


def _describe_end(process: asyncio.subprocess.Process) -> str:
    status = process.returncode or 0
    how = f"by signal {-status}" if status < 0 else f"with status {status}"
    return f"Router process {process.pid} ended {how}."


def _shared_memory() -> int:
    """Return the descriptor of a nameless file that all the processes can map."""
    if sys.platform == "linux":
        # A container may have no folder that can be written.
        return os.memfd_create("kvroute-keys")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def run_processes(processes: int, bus: BusSettings, router: RouterSettings, log: LogSettings) -> int:
    """Run this many routers on one port until a signal comes, and return the exit status."""
    shutdown = Shutdown()

    async def supervise() -> int:
        """Open the port and what else the processes share, and supervise them until they have ended."""
        with HttpServer(router.http).listener as listener:
            config = ChildConfig(
                bus=bus,
                router=replace(router, record_key=router.record_key or secrets.token_hex()),
                log=log,
                processes=processes,
                listener=listener.fileno(),
                key_counts=_shared_memory(),
                recording=None if router.record is None else open_recording(router.record),
                started_at_s=time.monotonic(),
            )
            await Supervisor(config, listener, shutdown).run()
        return 0

    return run_until_signalled(supervise(), shutdown)
