"""The sending side of KV transfers."""

import asyncio
import logging
from collections import deque

from kvroute_protocols.blocks import split_ids
from kvroute_protocols.messages import Grant
from kvroute_worker.engines.runner import Runner
from kvroute_worker.recent_keys import RecentKeys
from kvroute_worker.reporting.counters import Counters
from kvroute_worker.transfer import messages
from kvroute_worker.transfer.messages import Fetch, Piece, TransferError
from kvroute_worker.transfer.network import Connection

MAX_GRANTS = 1024
MAX_CONNECTIONS = 256
# A peer's connection can outrun the Grant, which comes over the bus.
LATE_GRANT_S = 1.0
logger = logging.getLogger(__name__)


class _ExtraStreams:
    """Awaits a transfer's connections after the first, by their number."""

    def __init__(self, streams: int) -> None:
        loop = asyncio.get_running_loop()
        self.arrivals = {number: loop.create_future() for number in range(1, streams)}
        self.finished = asyncio.Event()


class TransferSource:
    """Pins the blocks that a router has granted, and sends them once to whoever has the ticket."""

    def __init__(self, runner: Runner, counters: Counters) -> None:
        self._runner = runner
        self._counters = counters
        self._grants: dict[bytes, tuple[list[bytes], asyncio.TimerHandle]] = {}
        self._seen = RecentKeys()
        self._granted = asyncio.Event()
        self._transfers: dict[bytes, _ExtraStreams] = {}
        self._transfer_slots = asyncio.Semaphore(messages.MAX_TRANSFERS)
        self._connections: set[asyncio.Task[None]] = set()

    @property
    def num_pending(self) -> int:
        return len(self._grants) + len(self._connections)

    def grant(self, grant: Grant) -> None:
        """Pin blocks for a peer that holds the ticket, for a limited time. No blocks revoke it."""
        if not grant.ids:
            self._revoke(grant.ticket)
        elif grant.ticket not in self._seen and len(self._grants) < MAX_GRANTS and grant.ttl_s > 0:
            ids = split_ids(grant.ids)[: self._runner.cache.num_blocks]
            self._runner.cache.pin(ids)
            ttl_s = min(grant.ttl_s, messages.TRANSFER_TIMEOUT_S)
            timer = asyncio.get_running_loop().call_later(ttl_s, self._revoke, grant.ticket)
            self._grants[grant.ticket] = (ids, timer)
        self._seen.add(grant.ticket, asyncio.get_running_loop().time())
        self._granted.set()
        self._granted.clear()

    def accept(self, connection: Connection) -> None:
        """Serve a peer's connection, or close it if there are too many."""
        if len(self._connections) >= MAX_CONNECTIONS:
            logger.warning(
                "A peer was turned away: the KV transfer port has %d connections.", MAX_CONNECTIONS
            )
            connection.close()
            return
        task = asyncio.create_task(self._serve(connection))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: connection.close())

    def close(self) -> list[asyncio.Task[None]]:
        """Revoke all grants and cancel all transfers. Return the cancelled tasks."""
        for ticket in list(self._grants):
            self._revoke(ticket)
        for task in self._connections:
            task.cancel()
        return list(self._connections)

    def _revoke(self, ticket: bytes) -> None:
        if ticket in self._grants:
            self._runner.cache.unpin(self._take(ticket))

    def _take(self, ticket: bytes) -> list[bytes]:
        ids, timer = self._grants.pop(ticket)
        timer.cancel()
        return ids

    async def _serve(self, connection: Connection) -> None:
        """Serve one connection: a transfer, which ends with its outcome, or one more stream of one."""
        try:
            try:
                async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
                    fetch = await messages.receive(connection, Fetch)
                if fetch.stream:
                    await self._join(connection, fetch)
                    return
                await self._transfer(connection, fetch)
                last = Piece()
            except TransferError as error:
                last = Piece(error=str(error))
            async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
                await messages.send(connection, last)
        except Exception as error:
            # The destination sees the stream end early, and is the one to report it.
            logger.debug("A KV transfer to a peer broke off: %r", error)

    async def _join(self, connection: Connection, fetch: Fetch) -> None:
        extra = self._transfers.get(fetch.ticket)
        if extra and (arrival := extra.arrivals.get(fetch.stream)) and not arrival.done():
            arrival.set_result(connection)
            await extra.finished.wait()

    async def _transfer(self, connection: Connection, fetch: Fetch) -> None:
        """Redeem a ticket and send its blocks, which stay pinned until the transfer is over."""
        ids = await self._redeem(fetch.ticket)
        # With many peers at once, their transfers are streams enough.
        count = min(fetch.streams, messages.STREAMS) if len(self._transfers) < messages.WINDOW_PIECES else 1
        extra = self._transfers[fetch.ticket] = _ExtraStreams(count)
        try:
            if fetch.kv_layout != self._runner.engine.kv_layout:
                raise TransferError(f"its blocks have the layout {self._runner.engine.kv_layout!r}")
            async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
                if count > 1:
                    await messages.send(connection, Piece(streams=count))
                streams = [connection, *await asyncio.gather(*extra.arrivals.values())]
            async with asyncio.timeout(messages.TRANSFER_TIMEOUT_S), self._transfer_slots:
                await self._send_blocks(streams, ids[fetch.first : fetch.end])
        finally:
            self._transfers.pop(fetch.ticket).finished.set()
            self._runner.cache.unpin(ids)

    async def _redeem(self, ticket: bytes) -> list[bytes]:
        try:
            async with asyncio.timeout(LATE_GRANT_S):
                while ticket not in self._seen:
                    await self._granted.wait()
            return self._take(ticket)
        except (TimeoutError, KeyError):
            raise TransferError("the ticket is unknown, used or expired") from None

    async def _send_blocks(self, streams: list[Connection], ids: list[bytes]) -> None:
        """Send blocks in pieces. While one is on its way, the next ones are copied from the pool."""
        size = messages.piece_blocks(self._runner.engine.block_bytes)
        waiting = deque(ids[start : start + size] for start in range(0, len(ids), size))
        exports: deque[asyncio.Task[tuple[list[bytes], memoryview, int]]] = deque()
        try:
            for start in range(0, len(ids), size):
                while waiting and len(exports) <= messages.window(len(self._transfers)):
                    exports.append(asyncio.create_task(self._export(waiting.popleft())))
                cached, data, checksum = await exports.popleft()
                if cached:
                    async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
                        await messages.send(streams[0], Piece(ids=b"".join(cached), crc32=checksum))
                        await asyncio.gather(
                            *(
                                each.send(share)
                                for each, share in messages.split_across_streams(streams, data)
                            )
                        )
                    self._counters.sent_blocks += len(cached)
                if len(cached) < min(size, len(ids) - start):
                    raise TransferError("it no longer holds all the blocks")
        finally:
            for export in exports:
                export.cancel()
            await asyncio.gather(*exports, return_exceptions=True)

    async def _export(self, ids: list[bytes]) -> tuple[list[bytes], memoryview, int]:
        """Return the leading blocks that are still cached, their bytes, and the checksum of those."""
        cached = ids[: self._runner.cache.match(ids)]
        data = await self._runner.export_blocks(cached) if cached else None
        if data is None:
            return [], memoryview(b""), 0
        return cached, memoryview(data), await messages.checksum(data)
