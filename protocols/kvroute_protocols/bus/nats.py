"""The bus on a NATS server or cluster."""

import asyncio
import itertools
import logging
from contextlib import suppress

from kvroute_protocols.bus import MAX_MESSAGE_BYTES, Handler, Unsubscribe
from kvroute_protocols.bus.nats_access import Access, public
from kvroute_protocols.bus.nats_connection import Connection
from kvroute_protocols.bus.parts import Joiner, split
from kvroute_protocols.bus.settings import BusSettings

RECONNECT_WAIT_S = 0.25
CONNECT_TIMEOUT_S = 2
MAX_UNSENT_BYTES = 2 * MAX_MESSAGE_BYTES
_CLOSE_TIMEOUT_S = 1.0

logger = logging.getLogger(__name__)


class _Listener:
    def __init__(self, subject: str, handler: Handler) -> None:
        self.subject = subject
        self.sid = b""
        self._handler = handler
        self._joiner = Joiner()

    def receive(self, data: bytes) -> None:
        if (payload := self._joiner.add(data)) is not None:
            try:
                self._handler(payload)
            except Exception:
                logger.exception("A message on %s could not be handled.", self.subject)


class NatsBus:
    """Connects in the background, and again for ever.

    Nothing is kept for the next connection, since it would be stale heartbeats and abandoned requests.
    """

    def __init__(self, settings: BusSettings) -> None:
        self.access = Access(settings)
        self.dropped = 0
        self.connection: Connection | None = None
        self.url = self.access.urls[0]
        # Why the last try to connect failed.
        self.problem: str | None = None
        self._listeners: list[_Listener] = []
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def connected(self) -> bool:
        return self.connection is not None and not self.connection.ended.done()

    async def start(self) -> None:
        """Returns after the first try, whether or not it worked."""
        self._task = asyncio.create_task(self._stay_connected())
        await self._tried.wait()

    def publish(self, subject: str, payload: bytes) -> None:
        connection, size = self.connection, len(payload)
        if (
            connection is None
            or size > MAX_MESSAGE_BYTES
            or connection.unsent_bytes + size > MAX_UNSENT_BYTES
        ):
            self.dropped += 1
            return
        for part in split(payload, connection.max_payload):
            connection.publish(subject, part)

    async def subscribe(self, subject: str, handler: Handler) -> Unsubscribe:
        listener = _Listener(subject, handler)
        self._listeners.append(listener)
        if self.connection is not None:
            listener.sid = self.connection.subscribe(subject, listener.receive)

        async def unsubscribe() -> None:
            self._listeners.remove(listener)
            if self.connection is not None:
                self.connection.unsubscribe(listener.sid)

        return unsubscribe

    async def close(self) -> None:
        if self.connection is not None:
            with suppress(OSError):
                await asyncio.wait_for(self.connection.flush(), _CLOSE_TIMEOUT_S)
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _stay_connected(self) -> None:
        urls = self.access.urls
        for turn in itertools.count():
            self.url, connection = urls[turn % len(urls)], Connection()
            try:
                if await self._connect(connection):
                    await self._use(connection)
            finally:
                self.connection = None
                connection.close()
            if (turn + 1) % len(urls) == 0:
                self._tried.set()
                await asyncio.sleep(RECONNECT_WAIT_S)

    async def _connect(self, connection: Connection) -> bool:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await connection.open(self.url, self.access)
        except Exception as error:
            # Whatever it is, it must not end the tries.
            problem = str(error) or ("no answer" if isinstance(error, OSError) else repr(error))
            if self.problem is None:
                logger.warning(
                    "Cannot reach NATS at %s (%s). Start nats-server there, or check --nats and its "
                    "credentials. Retrying.",
                    public(self.url),
                    problem,
                )
            self.problem = problem
            return False
        return True

    async def _use(self, connection: Connection) -> None:
        self.connection, self.problem = connection, None
        for listener in self._listeners:
            listener.sid = connection.subscribe(listener.subject, listener.receive)
        logger.info("Connected to NATS at %s.", public(self.url))
        self._tried.set()
        reason = await asyncio.shield(connection.ended)
        # How many were on their way is not known.
        self.dropped += 1
        logger.warning("Lost the connection to NATS at %s (%s). Reconnecting.", public(self.url), reason)
