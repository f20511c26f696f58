"""The runtime that the inputs of one program share: their bus, and their signal to stop."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from typing import Any

from kvroute.dynamo.config import PathLike
from kvroute.serving import open_bus
from kvroute_protocols.bus import Bus
from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.bus.settings import BusSettings


class DistributedRuntime:
    """Connects inputs through the NATS server at `nats`, or through memory if none is given."""

    def __init__(
        self,
        nats: str | None = None,
        *,
        creds: PathLike | None = None,
        tls_ca: PathLike | None = None,
        tls_cert: PathLike | None = None,
        tls_key: PathLike | None = None,
    ) -> None:
        if not isinstance(nats, str | None):
            raise TypeError("DistributedRuntime takes a NATS URL, or nothing for a bus within this process.")
        files = {
            "nats_creds": creds,
            "nats_tls_ca": tls_ca,
            "nats_tls_cert": tls_cert,
            "nats_tls_key": tls_key,
        }
        given: dict[str, Any] = {name: os.fspath(path) for name, path in files.items() if path is not None}
        if nats is None and given:
            raise ValueError("Credentials and TLS files are for NATS. Give its URL too.")
        self._settings = BusSettings(nats=nats, **given)
        self._memory_bus = MemoryBus()
        self._is_shut_down = False
        self._inputs: dict[asyncio.Event, asyncio.AbstractEventLoop] = {}

    def shutdown(self) -> None:
        """Every `run_input` lets its open requests finish, and returns. Safe from any thread."""
        self._is_shut_down = True
        for stopping, loop in list(self._inputs.items()):
            loop.call_soon_threadsafe(stopping.set)

    @contextmanager
    def _shutdown_event(self) -> Iterator[asyncio.Event]:
        """Yield an event that is set when the runtime shuts down, or at once if it already has."""
        stopping = asyncio.Event()
        self._inputs[stopping] = asyncio.get_running_loop()
        if self._is_shut_down:
            stopping.set()
        try:
            yield stopping
        finally:
            del self._inputs[stopping]

    def _connect(self) -> AbstractAsyncContextManager[Bus]:
        return nullcontext(self._memory_bus) if self._settings.nats is None else open_bus(self._settings)
