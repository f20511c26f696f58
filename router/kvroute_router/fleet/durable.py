"""Durable events: a router that starts or reconnects catches up from JetStream, sparing the workers.

Live events still come straight from the bus. Nothing here has to be complete or current: an IndexSync skips
batches that it has, and repairs a gap or a wrong digest from its worker as it always does.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import msgspec
from nats import errors
from nats.js.errors import ServiceUnavailableError

from kvroute_protocols.bus import Bus
from kvroute_protocols.bus.event_log import EventLog, jetstream_client
from kvroute_protocols.bus.nats import NatsBus
from kvroute_protocols.bus.nats_client import NatsClient
from kvroute_protocols.codec import Reader
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import EventBatch, Snapshot
from kvroute_router.core.index.tree import PrefixIndex
from kvroute_router.fleet.indexer import Indexer
from kvroute_router.fleet.membership import Membership
from kvroute_router.settings.router import RouterSettings

SNAPSHOT_FORMAT = 1
CHECK_INTERVAL_S = 1.0
# Past these, asking the workers is quicker.
LOAD_TIMEOUT_S = 5.0
REPLAY_TIMEOUT_S = 10.0
_POLL_S = 0.02
# What an IndexSync would ask for first. It takes no such snapshot once it has been filled.
_FIRST_NONCE = 1
# Nothing answers, or it is off for the account, or off for the server.
_NO_JETSTREAM = (None, 10039, 10076)
_JETSTREAM_ERRORS = (errors.Error, OSError)

logger = logging.getLogger(__name__)


class SavedIndex(msgspec.Struct):
    """A snapshot of the index. It is stored as one byte, SNAPSHOT_FORMAT, and then in MessagePack."""

    position: int
    workers: list[Snapshot]


class DurableEvents:
    """Restores the index from JetStream, and compacts the stream into a snapshot when it grows long."""

    def __init__(
        self,
        settings: RouterSettings,
        bus: Bus,
        namespace: str,
        membership: Membership,
        indexer: Indexer,
        index: PrefixIndex,
    ) -> None:
        if not isinstance(bus, NatsBus):
            raise UserError(
                "Durable events are kept by NATS. Add --nats, or drop --router-durable-kv-events."
            )
        self._settings = settings
        self._bus = bus
        self._namespace = namespace
        self._members = membership.members
        self._indexer = indexer
        self._index = index
        # While this is set, the router asks no worker for a snapshot.
        self.catching_up = True
        self._reset_wanted = settings.durability.router_reset_states
        self._read = Reader(EventBatch, self._on_replayed)
        self._position = 0
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Begin to follow the stream. It is an error only if the server has no JetStream at all."""
        try:
            async with self._open():
                pass
        except _JETSTREAM_ERRORS as error:
            # After any other failure, such as a cluster with no leader yet, the task tries again.
            if isinstance(error, ServiceUnavailableError) and error.err_code in _NO_JETSTREAM:
                raise UserError(
                    "Durable events need JetStream, which this NATS server lacks. Start it with -js."
                ) from None
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        # The client can swallow a cancellation.
        while self._task is not None and self._task.cancel():
            await asyncio.wait([self._task], timeout=_POLL_S)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[EventLog, NatsClient]]:
        """Yield the event log, and the connection on which live events arrive."""
        if not (connection := self._bus.client).is_connected or connection.ending.is_set():
            raise errors.ConnectionClosedError
        async with jetstream_client(self._bus) as client:
            log = EventLog(client, self._namespace)
            await log.open()
            if self._reset_wanted:
                await log.reset()
                self._reset_wanted = False
            yield log, connection

    async def _run(self) -> None:
        """Catch up and then keep the stream compact, again after each loss of JetStream."""
        # Events count only for workers that are known, so their heartbeats come first.
        await asyncio.sleep(self._settings.liveness_timeout / 2)
        failing = False
        while True:
            try:
                async with self._open() as (log, connection):
                    failing = False
                    await self._catch_up(log)
                    await self._compact_while_connected(log, connection)
            except _JETSTREAM_ERRORS as error:
                self.catching_up = False
                if self._bus.connected and not self._bus.client.ending.is_set() and not failing:
                    failing = True
                    cause = str(error) or repr(error)
                    logger.warning("JetStream failed (%s). Routing goes on without it; retrying.", cause)
            await asyncio.sleep(CHECK_INTERVAL_S if failing else _POLL_S)

    async def _catch_up(self, log: EventLog) -> None:
        """Apply the stored events that we lack, within a time limit, after the snapshot at first."""
        is_first, self.catching_up = self.catching_up, True
        if is_first:
            await self._restore(log)
        if self._position > (await log.state()).last_seq:
            # The server has lost the stream, and this is a new one.
            self._position = 0
        with suppress(TimeoutError):
            async with asyncio.timeout(REPLAY_TIMEOUT_S), aclosing(log.read_after(self._position)) as reads:
                async for payloads in reads:
                    for payload in payloads:
                        self._read(payload)
                    await self._wait_until_applied()
        self.catching_up = False

    async def _restore(self, log: EventLog) -> None:
        """Load the stored snapshot into the index. One that cannot be read is logged and skipped."""
        try:
            data = await asyncio.wait_for(log.load_snapshot(), LOAD_TIMEOUT_S)
            if data is None:
                return
            if data[:1] != bytes([SNAPSHOT_FORMAT]):
                raise ValueError(f"it is not in format {SNAPSHOT_FORMAT}")
            saved = msgspec.msgpack.decode(memoryview(data)[1:], type=SavedIndex)
        except (*_JETSTREAM_ERRORS, ValueError, msgspec.DecodeError) as error:
            logger.warning("The stored snapshot is unreadable (%r). Rebuilding from the workers.", error)
            return
        self._position = saved.position
        for snapshot in saved.workers:
            self._indexer.on_snapshot(snapshot, asyncio.get_running_loop().time())
        await self._wait_until_applied()

    def _on_replayed(self, batch: EventBatch) -> None:
        if batch.seq == 1:
            empty = Snapshot(worker=batch.worker, epoch=batch.epoch, nonce=_FIRST_NONCE, seq=0, runs=[])
            self._indexer.on_snapshot(empty, asyncio.get_running_loop().time())
        self._indexer.on_batch(batch)

    async def _compact_while_connected(self, log: EventLog, connection: NatsClient) -> None:
        """Whenever the stream grows past the threshold, store a snapshot and purge what it covers."""
        threshold = self._settings.durability.router_snapshot_threshold
        while connection.is_connected and not connection.ending.is_set():
            state = await log.state()
            # Whatever the stream had by then has now come over the bus too.
            await connection.flush()
            self._position = state.last_seq
            if threshold is not None and state.messages > threshold:
                await log.store_snapshot(await self._save())
                await log.purge_through(state.last_seq)
            with suppress(TimeoutError):
                await asyncio.wait_for(connection.ending.wait(), CHECK_INTERVAL_S)

    async def _save(self) -> bytes:
        """Return the index as a stored snapshot, without the workers that are being repaired."""
        saved = SavedIndex(self._position, [])
        for member in list(self._members.values()):
            # A worker at a time, each at its own sequence number, so that requests get their turns.
            await self._wait_until_applied()
            sync, epoch = member.worker.sync, member.heartbeat.epoch
            if not sync.resyncing and not member.worker.gone:
                runs = self._index.runs_of(sync.slot)
                saved.workers.append(
                    Snapshot(worker=member.id, epoch=epoch, nonce=_FIRST_NONCE, seq=sync.seq, runs=runs)
                )
        return bytes([SNAPSHOT_FORMAT]) + msgspec.msgpack.encode(saved)

    async def _wait_until_applied(self) -> None:
        await asyncio.sleep(0)
        while not self._indexer.idle:
            await asyncio.sleep(0)
