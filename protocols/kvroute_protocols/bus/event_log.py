"""A namespace's block events as a JetStream stream, and one snapshot in the object store.

The stream records the subject that workers publish on anyway, so they need to know nothing of it.
"""

import asyncio
import io
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from hashlib import blake2b

from nats.aio.client import Client
from nats.js import api
from nats.js.errors import NotFoundError
from nats.js.object_store import ObjectStore

from kvroute_protocols.bus.nats import CONNECT_TIMEOUT_S, NatsBus
from kvroute_protocols.bus.nats_access import Access, public
from kvroute_protocols.bus.parts import Joiner
from kvroute_protocols.subjects import Subjects

# Bounds the disk when no router is left to purge, and clears away the parts of an interrupted snapshot.
MAX_AGE_S = 3600
_TIMEOUT_S = 2.0
_FETCH_MESSAGES = 128
_OBJECT = "index"


@asynccontextmanager
async def jetstream_client(bus: NatsBus) -> AsyncIterator[Client]:
    """A connection of its own to the bus's server, since the bus speaks only the core protocol."""
    client = Client()
    try:
        await _connect(client, bus.url, bus.access)
        yield client
    finally:
        # Closing can hang on a frozen server, and fails if connecting did.
        with suppress(Exception):
            await asyncio.wait_for(client.close(), _TIMEOUT_S)


async def _connect(client: Client, url: str, access: Access) -> None:
    """Logs in as the bus does: nats-py itself reads neither an escaped password nor a file with CRLF."""

    async def on_error(error: Exception) -> None:
        """Callers see the failure too, and the default prints a traceback."""

    def sign(nonce: str) -> bytes:
        return access.login(url, nonce)["sig"].encode()

    login = access.login(url, "")
    try:
        await client.connect(
            public(url),
            error_cb=on_error,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            connect_timeout=CONNECT_TIMEOUT_S,
            user=login.get("user"),
            password=login.get("pass"),
            token=login.get("auth_token"),
            user_jwt_cb=login["jwt"].encode if "jwt" in login else None,
            signature_cb=sign if "jwt" in login else None,
            tls=access.tls_context() if access.insists_on_tls(url) else None,
        )
    except Exception as error:
        # A hang-up in the TLS handshake comes in kinds that no caller expects.
        raise ConnectionError(str(error) or repr(error)) from error


class EventLog:
    """Good for one connection. A position is the stream's sequence number of a message."""

    def __init__(self, client: Client, namespace: str) -> None:
        self.client = client
        self._jetstream = client.jetstream(timeout=_TIMEOUT_S)
        self._subject = Subjects(namespace).events
        # Stream names allow few characters, and the hash keeps apart namespaces that differ in the others.
        readable = re.sub(r"[^A-Za-z0-9]", "_", namespace)[:32]
        self.name = f"kvroute-{readable}-{blake2b(self._subject.encode(), digest_size=4).hexdigest()}"

    async def open(self) -> None:
        """Whatever exists is kept as it is, so that an operator may give it replicas or other limits."""
        try:
            await self.state()
        except NotFoundError:
            await self._jetstream.add_stream(name=self.name, subjects=[self._subject], max_age=MAX_AGE_S)
        try:
            self._objects: ObjectStore = await self._jetstream.object_store(self.name)
        except NotFoundError:
            self._objects = await self._jetstream.create_object_store(self.name, ttl=MAX_AGE_S)

    async def state(self) -> api.StreamState:
        return (await self._jetstream.stream_info(self.name)).state

    async def read_after(self, position: int) -> AsyncGenerator[list[bytes]]:
        """Messages, a few at a time, up to the end of the stream."""
        config = api.ConsumerConfig(
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=position + 1,
            ack_policy=api.AckPolicy.NONE,
            # The server deletes the consumer by itself, even if this process dies.
            inactive_threshold=5 * _TIMEOUT_S,
        )
        consumer = await self._jetstream.add_consumer(self.name, config)
        reader = await self._jetstream.pull_subscribe_bind(consumer.name, self.name)
        joiner, pending = Joiner(), consumer.num_pending or 0
        try:
            while pending:
                messages = await reader.fetch(min(pending, _FETCH_MESSAGES), _TIMEOUT_S)
                pending = messages[-1].metadata.num_pending
                yield [whole for message in messages if (whole := joiner.add(message.data)) is not None]
        finally:
            if self.client.is_connected:
                await reader.unsubscribe()

    async def load_snapshot(self) -> bytes | None:
        try:
            await self._objects.get(_OBJECT, writeinto=(data := io.BytesIO()))
        except NotFoundError:
            return None
        return data.getvalue()

    async def store_snapshot(self, data: bytes) -> None:
        """The old one stays until the server has confirmed all of the new."""
        await self._objects.put(_OBJECT, data)

    async def purge_through(self, position: int) -> None:
        await self._jetstream.purge_stream(self.name, seq=position + 1)

    async def reset(self) -> None:
        with suppress(NotFoundError):
            await self._objects.delete(_OBJECT)
        await self._jetstream.purge_stream(self.name)
