"""The bus on a NATS server or cluster."""

import asyncio
import logging
import random
import re
import time

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from kvroute_protocols.bus import MAX_MESSAGE_BYTES, Handler, Unsubscribe
from kvroute_protocols.bus.nats_access import Access, public
from kvroute_protocols.bus.nats_client import NatsClient, at_once
from kvroute_protocols.bus.parts import Joiner, split
from kvroute_protocols.bus.settings import BusSettings

# The pause after a round of tries doubles up to this, and a random half of it is left out.
MAX_RECONNECT_WAIT_S = 2.0
_FIRST_RECONNECT_WAIT_S = 0.05
MAX_UNSENT_BYTES = 2 * MAX_MESSAGE_BYTES
# NATS never says that a permission has been granted, so a refusal that is not repeated counts for this long.
REFUSAL_S = 5.0
# nats-py puts the server's words in lower case.
_REFUSAL = re.compile(r'permissions violation for \w+ to "[^"]*"')

logger = logging.getLogger(__name__)


class _Listener(asyncio.Future[Msg]):
    """A future that stays open, which nats-py gives each message as it reads it.

    A callback would get its messages through a queue and a task, and out of order with other subjects'.
    """

    def __init__(self, subject: str, handler: Handler) -> None:
        super().__init__()
        self.refusal = f'permissions violation for subscription to "{subject.lower()}"'
        self._subject = subject
        self._handler = handler
        self._joiner = Joiner()
        self._subscribed: tuple[NatsClient, Subscription | None] | None = None

    def move_to(self, client: NatsClient | None) -> None:
        if self._subscribed is not None and self._subscribed[0].is_connected and self._subscribed[1]:
            at_once(self._subscribed[1].unsubscribe())
        self._subscribed = None
        if client is not None and client.is_connected:
            self._subscribed = client, at_once(client.subscribe(self._subject, future=self))

    def set_result(self, message: Msg, /) -> None:
        if (payload := self._joiner.add(message.data)) is not None:
            try:
                self._handler(payload)
            except Exception:
                logger.exception("A message on %s could not be handled.", self._subject)


class NatsBus:
    """Connects in the background, and again for ever.

    Each connection has a client of its own, since all that an old one kept would be stale heartbeats and
    abandoned requests.
    """

    def __init__(self, settings: BusSettings, *, echo: bool = True) -> None:
        self.access = Access(settings)
        self._echo = echo
        self.dropped = 0
        self.client = NatsClient()
        self.url = self.access.urls[0]
        # Why the last try to connect failed.
        self.problem: str | None = None
        self._refused_at_s: dict[str, float] = {}
        self._listeners: list[_Listener] = []
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def connected(self) -> bool:
        return self.client.is_connected and not self._refused_at_s

    @property
    def refusal(self) -> str | None:
        return next(iter(self._refused_at_s), None)

    async def start(self) -> None:
        """Returns after the first round of tries, whether or not one worked."""
        self._task = asyncio.create_task(self._stay_connected())
        await self._tried.wait()

    def publish(self, subject: str, payload: bytes) -> None:
        """Send a message without waiting. One that cannot be sent now is dropped and counted."""
        client, size = self.client, len(payload)
        if not client.is_connected or size > min(
            MAX_MESSAGE_BYTES, MAX_UNSENT_BYTES - client.pending_data_size
        ):
            self.dropped += 1
            return
        for part in split(payload, client.max_payload):
            at_once(client.publish(subject, part))

    async def subscribe(self, subject: str, handler: Handler) -> Unsubscribe:
        """Give the subject's messages to `handler`, across reconnects, until it is unsubscribed."""
        listener = _Listener(subject, handler)
        self._listeners.append(listener)
        listener.move_to(self.client)

        async def unsubscribe() -> None:
            self._listeners.remove(listener)
            listener.move_to(None)
            self._refused_at_s.pop(listener.refusal, None)

        return unsubscribe

    async def close(self) -> None:
        # Waits in nats-py can swallow a cancellation.
        while self._task is not None and self._task.cancel():
            await asyncio.wait([self._task], timeout=_FIRST_RECONNECT_WAIT_S)
        await self.client.finish()

    async def _stay_connected(self) -> None:
        """Connect to one of the servers, and again after each loss, with growing random pauses."""
        wait_s = _FIRST_RECONNECT_WAIT_S
        while True:
            # The server that was just lost comes last: if it is frozen, a try takes seconds.
            for url in self.access.shuffled(last=self.url if self._tried.is_set() else None):
                if client := await self._connect(url):
                    began_s = time.monotonic()
                    await self._use(client, url)
                    if time.monotonic() - began_s > MAX_RECONNECT_WAIT_S:
                        wait_s = _FIRST_RECONNECT_WAIT_S
                    break
            self._tried.set()
            await asyncio.sleep(random.uniform(wait_s / 2, wait_s))
            wait_s = min(2 * wait_s, MAX_RECONNECT_WAIT_S)

    async def _connect(self, url: str) -> NatsClient | None:
        """Return a connection to this server, or None. Only the first failure in a row is logged."""
        client = NatsClient()
        try:
            await client.open(self.access.options(url) | {"no_echo": not self._echo}, self._on_error)
            return client
        except BaseException as error:
            await client.close()
            if not isinstance(error, Exception):
                raise
            if self.problem is None:
                remedy = "Start nats-server there, or check --nats, its credentials and --nats-tls-first."
                logger.warning("Cannot reach NATS at %s (%s). %s Retrying.", public(url), error, remedy)
            self.problem = str(error)
            return None

    async def _use(self, client: NatsClient, url: str) -> None:
        """Move the subscriptions to a new connection, and return once it is lost or is closing."""
        # A server that is shutting down is used until here, when another has taken over.
        previous, self.client, self.url, self.problem = self.client, client, url, None
        for listener in self._listeners:
            listener.move_to(client)
        logger.info("Connected to NATS at %s.", public(url))
        self._tried.set()
        try:
            await previous.finish()
        finally:
            await previous.close()
        await client.watch(self._review_refusals)
        self.access.learn(url, client.servers)
        # How many were on their way is not known.
        self.dropped += 1
        reason = "it is shutting down" if client.is_connected else client.last_error or "it does not answer"
        logger.warning("Lost the connection to NATS at %s (%s). Reconnecting.", public(url), reason)

    def _on_error(self, error: Exception) -> None:
        if found := _REFUSAL.search(str(error)):
            if found[0] not in self._refused_at_s:
                logger.error("NATS reports a %s. Grant it; until then this process is unhealthy.", found[0])
            self._refused_at_s[found[0]] = time.monotonic()

    def _review_refusals(self) -> None:
        since_s = time.monotonic() - REFUSAL_S
        self._refused_at_s = {text: at_s for text, at_s in self._refused_at_s.items() if at_s > since_s}
        for listener in self._listeners:
            if listener.refusal in self._refused_at_s:
                listener.move_to(self.client)
