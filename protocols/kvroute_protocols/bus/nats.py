"""The bus on a NATS server or cluster."""

import asyncio
import itertools
import logging
import ssl
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from kvroute_protocols.bus import MAX_MESSAGE_BYTES, Handler, Unsubscribe
from kvroute_protocols.bus.parts import Joiner, split
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.errors import UserError

RECONNECT_WAIT_S = 0.25
CONNECT_TIMEOUT_S = 2
# A frozen server keeps its socket open, so only missed pings reveal it.
PING_INTERVAL_S = 0.5
MAX_OUTBOX_BYTES = 2 * MAX_MESSAGE_BYTES
# Per subscription. Beyond these the client drops what arrives, and the loss is counted.
MAX_PENDING_MESSAGES = 65_536
MAX_PENDING_BYTES = 2 * MAX_MESSAGE_BYTES
# The client says when it has closed, but closing can hang on a frozen server.
_WATCH_INTERVAL_S = 0.5
_CLOSE_TIMEOUT_S = 1.0

logger = logging.getLogger(__name__)


class _Listener:
    def __init__(self, subject: str, handler: Handler) -> None:
        self.subject = subject
        self.subscription: Subscription | None = None
        self._handler = handler
        self._joiner = Joiner()

    async def receive(self, message: Msg) -> None:
        if (payload := self._joiner.add(message.data)) is not None:
            try:
                self._handler(payload)
            except Exception:
                logger.exception("A message on %s could not be handled.", self.subject)


class NatsBus:
    """Connects in the background, and again for ever.

    Each connection gets a new client. The library's own reconnecting ends for good on some server errors,
    and replays what was buffered meanwhile, which here would be stale heartbeats and abandoned requests.
    """

    def __init__(self, settings: BusSettings, *, max_pending_messages: int = MAX_PENDING_MESSAGES) -> None:
        self._urls = [_check_url(url.strip()) for url in (settings.nats or "").split(",")]
        self._options = _security_options(settings)
        self._max_pending_messages = max_pending_messages
        self.dropped = 0
        self.client: Client | None = None
        # Why the last try to connect failed.
        self.problem: str | None = None
        self._listeners: list[_Listener] = []
        self._outbox: deque[tuple[str, bytes]] = deque()
        self._outbox_bytes = 0
        self._posted = asyncio.Event()
        self._tried = asyncio.Event()
        self._closed = False
        self._task: asyncio.Task[None] | None = None

    @property
    def connected(self) -> bool:
        return self.client is not None and self.client.is_connected

    async def start(self) -> None:
        """Returns after the first try, whether or not it worked."""
        self._task = asyncio.create_task(self._stay_connected())
        await self._tried.wait()

    def publish(self, subject: str, payload: bytes) -> None:
        too_much = len(payload) > MAX_MESSAGE_BYTES or self._outbox_bytes + len(payload) > MAX_OUTBOX_BYTES
        if too_much or not self.connected:
            self.dropped += 1
            return
        self._outbox.append((subject, payload))
        self._outbox_bytes += len(payload)
        self._posted.set()

    async def subscribe(self, subject: str, handler: Handler) -> Unsubscribe:
        listener = _Listener(subject, handler)
        self._listeners.append(listener)
        if self.client is not None:
            with suppress(errors.Error):
                await self._attach(self.client, listener)

        async def unsubscribe() -> None:
            self._listeners.remove(listener)
            if listener.subscription is not None:
                with suppress(errors.Error):
                    await listener.subscription.unsubscribe()

        return unsubscribe

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                while self._outbox and self.connected:
                    await asyncio.sleep(0.001)
        self._closed = True
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _stay_connected(self) -> None:
        for turn in itertools.count(1):
            url, client = self._urls[(turn - 1) % len(self._urls)], Client()
            try:
                if await self._connect(client, url):
                    await self._use(client, url)
            except (errors.Error, OSError) as error:
                logger.warning("NATS at %s failed: %r.", _public(url), error)
            finally:
                self.client = None
                self.dropped += len(self._outbox)
                self._outbox.clear()
                self._outbox_bytes = 0
                with suppress(Exception):
                    await asyncio.wait_for(client.close(), _CLOSE_TIMEOUT_S)
            # The client can swallow a cancellation.
            if self._closed:
                return
            if turn % len(self._urls) == 0:
                self._tried.set()
                await asyncio.sleep(RECONNECT_WAIT_S)

    async def _connect(self, client: Client, url: str) -> bool:
        causes: list[Exception] = []

        async def on_error(error: Exception) -> None:
            if isinstance(error, errors.SlowConsumerError):
                self.dropped += 1
            elif client.is_connected and not isinstance(error, errors.UnexpectedEOF):
                logger.warning("NATS reports: %s.", error)
            elif not causes:
                causes.append(error)

        async def on_closed() -> None:
            self._posted.set()

        try:
            await client.connect(
                url,
                error_cb=on_error,
                closed_cb=on_closed,
                # Subjects hold only an escaped namespace and integers.
                skip_subject_validation=True,
                allow_reconnect=False,
                max_reconnect_attempts=1,
                reconnect_time_wait=0,
                connect_timeout=CONNECT_TIMEOUT_S,
                ping_interval=PING_INTERVAL_S,  # type: ignore[arg-type]
                **self._options,
            )
        except Exception as error:
            cause = (*causes, error)[0]
            problem = str(cause) or type(cause).__name__
            if self.problem is None:
                logger.warning(
                    "Cannot reach NATS at %s (%s). Start nats-server there, or check --nats and its "
                    "credentials. Retrying.",
                    _public(url),
                    problem,
                )
            self.problem = problem
            return False
        return True

    async def _use(self, client: Client, url: str) -> None:
        self.client = client
        for listener in list(self._listeners):
            await self._attach(client, listener)
        logger.info("Connected to NATS at %s.", _public(url))
        self.problem = None
        self._tried.set()
        writer = asyncio.create_task(self._write(client))
        try:
            while client.is_connected and not writer.done() and not self._closed:
                await asyncio.wait([writer], timeout=_WATCH_INTERVAL_S)
        finally:
            writer.cancel()
        if not self._closed:
            logger.warning("Lost the connection to NATS at %s. Reconnecting.", _public(url))

    async def _attach(self, client: Client, listener: _Listener) -> None:
        listener.subscription = await client.subscribe(
            listener.subject,
            cb=listener.receive,
            pending_msgs_limit=self._max_pending_messages,
            pending_bytes_limit=MAX_PENDING_BYTES,
        )

    async def _write(self, client: Client) -> None:
        with suppress(errors.Error, OSError):
            while client.is_connected:
                if not self._outbox:
                    self._posted.clear()
                    await self._posted.wait()
                    continue
                subject, payload = self._outbox.popleft()
                self._outbox_bytes -= len(payload)
                for part in split(payload, client.max_payload):
                    await client.publish(subject, part)


def _check_url(url: str) -> str:
    url = url if "://" in url else f"nats://{url}"
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0:
            return url
    raise UserError(f"{_public(url)!r} is not a NATS address. Write it like --nats nats://127.0.0.1:4222.")


def _public(url: str) -> str:
    """Without any password or token."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"


def _security_options(settings: BusSettings) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if settings.nats_creds is not None:
        if not Path(settings.nats_creds).is_file():
            raise UserError(f"There is no file {settings.nats_creds!r}. Check --nats-creds.")
        options["user_credentials"] = settings.nats_creds
    if settings.nats_tls_key is not None and settings.nats_tls_cert is None:
        raise UserError("--nats-tls-key needs its certificate. Add --nats-tls-cert.")
    if settings.nats_tls_ca is not None or settings.nats_tls_cert is not None:
        try:
            options["tls"] = context = ssl.create_default_context(cafile=settings.nats_tls_ca)
            if settings.nats_tls_cert is not None:
                context.load_cert_chain(settings.nats_tls_cert, settings.nats_tls_key)
        except OSError as error:
            raise UserError(
                f"Cannot load the TLS files for NATS ({error}). Check the --nats-tls flags."
            ) from error
    return options
