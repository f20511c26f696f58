"""One process of `kvroute router --processes N`: an ordinary router, on the supervisor's socket."""

import asyncio
import socket
import sys
import time
from typing import Any

import msgspec

from kvroute.logs import LogSettings, configure_logging
from kvroute.process import Shutdown, announce_once_ready, run_until_signalled, tune_collector
from kvroute.serving import Serving, open_bus
from kvroute.supervisor.channel import Channel
from kvroute_protocols.address import Address
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.errors import UserError
from kvroute_router.access.shared_counts import SharedCounts
from kvroute_router.api.shared_port import SharedPort
from kvroute_router.api.siblings import Siblings, Topic
from kvroute_router.observe.recorder import Recording
from kvroute_router.settings.router import RouterSettings
from kvroute_router.text.heap import limit_thread_heaps


class ChildConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that the supervisor tells a process when it starts."""

    bus: BusSettings
    router: RouterSettings
    log: LogSettings
    processes: int
    # Descriptors, which have the same numbers in every process.
    listener: int
    key_counts: int
    recording: Recording | None
    # By time.monotonic().
    started_at_s: float
    number: int = 0
    prints_welcome: bool = False


class _ChildProcess:
    """Fetches its configuration from the supervisor, runs a router, and answers requests about it."""

    def __init__(self, shutdown: Shutdown) -> None:
        self._shutdown = shutdown
        self._serving: Serving | None = None

    async def run(self, descriptor: int) -> int:
        """Run a router with the settings that the supervisor sends, and return the exit status."""
        channel = Channel(*await asyncio.open_unix_connection(sock=socket.socket(fileno=descriptor)))
        listening, task = asyncio.create_task(channel.serve(self._answer)), asyncio.current_task()
        assert task is not None
        # The supervisor has been stopped or killed. Either way, nothing may stay behind on its port.
        listening.add_done_callback(lambda _: task.cancelling() or task.cancel())
        try:
            if config := await channel.request(("config",), None):
                await self._serve(config, channel)
        except UserError as error:
            await channel.request(("failed", str(error)), None)
            return 1
        finally:
            channel.close()
        return 0

    async def _serve(self, config: ChildConfig, channel: Channel) -> None:
        """Start the router, tell the supervisor that it has started, and serve until it is drained."""

        async def ask(topic: Topic, argument: Any, timeout_s: float) -> list[Any]:
            return await channel.request((topic, argument, timeout_s), 2 * timeout_s) or []

        configure_logging(config.log)
        counts = SharedCounts(config.key_counts, config.processes, config.number)
        siblings = Siblings(
            processes=config.processes,
            port=SharedPort(socket.socket(fileno=config.listener), counts, config.processes),
            key_counts=counts,
            recording=config.recording,
            age_s=lambda: time.monotonic() - config.started_at_s,
            ask=ask,
        )
        address = Address(config.bus.namespace)
        async with open_bus(config.bus, echo=False) as bus, Serving(bus, address) as serving:
            await serving.start_router(config.router, siblings=siblings)
            tune_collector()
            limit_thread_heaps()
            self._serving, self._shutdown.can_drain = serving, True
            await channel.request(("started",), None)
            await serving.run(
                self._shutdown.drain, *[announce_once_ready(serving)] if config.prints_welcome else []
            )

    async def _answer(self, topic: Topic, argument: Any) -> Any:
        router = self._serving and self._serving.router
        return router.whole.answer(topic, argument) if router else None


def main() -> int:
    """Run a router on the channel whose descriptor is the first argument, and return the exit status."""
    # systemd sends SIGTERM to every process, and the supervisor passes on its own: that is one request.
    shutdown = Shutdown(stops_at_second_signal=False)
    return run_until_signalled(_ChildProcess(shutdown).run(int(sys.argv[1])), shutdown)
