"""A namespace's block events as a JetStream stream, and one snapshot in the object store.

The stream records the subject that workers publish on anyway, so they need to know nothing of it.
"""

import io
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from hashlib import blake2b

from nats.aio.client import Client
from nats.js import api
from nats.js.errors import APIError, NotFoundError
from nats.js.object_store import ObjectStore

from kvroute_protocols.bus.nats import NatsBus
from kvroute_protocols.bus.nats_client import NatsClient
from kvroute_protocols.bus.parts import Joiner
from kvroute_protocols.subjects import Subjects

# Bounds the disk when no router is left to purge, and clears away the parts of an interrupted snapshot.
MAX_AGE_S = 3600
# For each of the stream and the store, where the account demands a limit.
MAX_BYTES = 512 * 2**20
_MAX_BYTES_REQUIRED = 10113
_CHUNK_BYTES = 128 * 2**10
_TIMEOUT_S = 2.0
_FETCH_MESSAGES = 128
_OBJECT = "index"


@asynccontextmanager
async def jetstream_client(bus: NatsBus) -> AsyncIterator[Client]:
    """Yield a connection of its own, so that a denied or abandoned JetStream call leaves the bus alone."""
    client = NatsClient()
    try:
        await client.open(bus.access.options(bus.url))
        yield client
    finally:
        await client.close()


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
            await self._create(
                partial(
                    self._jetstream.add_stream, name=self.name, subjects=[self._subject], max_age=MAX_AGE_S
                )
            )
        try:
            self._objects: ObjectStore = await self._jetstream.object_store(self.name)
        except NotFoundError:
            await self._create(partial(self._jetstream.create_object_store, self.name, ttl=MAX_AGE_S))
            self._objects = await self._jetstream.object_store(self.name)

    async def _create(self, create: Callable[..., Awaitable[object]]) -> None:
        """A size limit reserves that much disk, which a small server would refuse, so it is set on demand."""
        try:
            await create()
        except APIError as error:
            if error.err_code != _MAX_BYTES_REQUIRED:
                raise
            account = await self._jetstream.account_info()
            limits = (account.tiers or {}).get("R1", account).limits
            sizes = MAX_BYTES, limits.max_storage // 4, limits.storage_max_stream_bytes
            await create(max_bytes=min(size for size in sizes if size > 0))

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
        options = api.ObjectMetaOptions(max_chunk_size=min(_CHUNK_BYTES, self.client.max_payload // 2))
        await self._objects.put(_OBJECT, data, api.ObjectMeta(options=options))

    async def purge_through(self, position: int) -> None:
        await self._jetstream.purge_stream(self.name, seq=position + 1)

    async def reset(self) -> None:
        with suppress(NotFoundError):
            await self._objects.delete(_OBJECT)
        await self._jetstream.purge_stream(self.name)
