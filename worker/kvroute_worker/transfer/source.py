"""The sending side: holds granted blocks, and serves each ticket once."""

import asyncio
import logging
from zlib import crc32

from kvroute_protocols.blocks import split_ids
from kvroute_protocols.messages import Grant
from kvroute_worker.engines.runner import Runner
from kvroute_worker.recent_keys import RecentKeys
from kvroute_worker.reporting.counters import Counters
from kvroute_worker.transfer import messages
from kvroute_worker.transfer.messages import Fetch, Piece, TransferError
from kvroute_worker.transfer.network import Writer

MAX_GRANTS = 1024
MAX_CONNECTIONS = 256
# A peer's connection can outrun the Grant, which comes over the bus.
LATE_GRANT_S = 1.0
logger = logging.getLogger(__name__)


class TransferSource:
    def __init__(self, runner: Runner, counters: Counters) -> None:
        self._runner = runner
        self._counters = counters
        self._grants: dict[bytes, tuple[list[bytes], asyncio.TimerHandle]] = {}
        self._seen = RecentKeys()
        self._granted = asyncio.Event()
        self._connections: set[asyncio.Task[None]] = set()

    @property
    def num_pending(self) -> int:
        return len(self._grants) + len(self._connections)

    def grant(self, grant: Grant) -> None:
        if not grant.ids:
            self._revoke(grant.ticket)
        elif grant.ticket not in self._seen and len(self._grants) < MAX_GRANTS and grant.ttl_s > 0:
            ids = split_ids(grant.ids)[: self._runner.cache.num_blocks]
            self._runner.cache.pin(ids)
            ttl_s = min(grant.ttl_s, messages.TRANSFER_TIMEOUT_S)
            timer = asyncio.get_running_loop().call_later(ttl_s, self._revoke, grant.ticket)
            self._grants[grant.ticket] = (ids, timer)
        self._seen.add(grant.ticket)
        self._granted.set()
        self._granted.clear()

    def accept(self, reader: asyncio.StreamReader, writer: Writer) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(self._serve(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    def close(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that it cancelled."""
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

    async def _serve(self, reader: asyncio.StreamReader, writer: Writer) -> None:
        try:
            async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
                fetch = await messages.receive(reader, Fetch)
            ids = await self._redeem(fetch.ticket)
            try:
                if fetch.kv_layout != self._runner.engine.kv_layout:
                    raise TransferError(f"its blocks have the layout {self._runner.engine.kv_layout!r}")
                async with asyncio.timeout(messages.TRANSFER_TIMEOUT_S):
                    await self._send_blocks(writer, ids[fetch.first : fetch.end])
            finally:
                self._runner.cache.unpin(ids)
            messages.send(writer, Piece())
        except TransferError as error:
            messages.send(writer, Piece(error=str(error)))
        except Exception as error:
            # The destination sees the stream end early, and is the one to report it.
            logger.debug("A KV transfer to a peer broke off: %r", error)

    async def _redeem(self, ticket: bytes) -> list[bytes]:
        try:
            async with asyncio.timeout(LATE_GRANT_S):
                while ticket not in self._seen:
                    await self._granted.wait()
            return self._take(ticket)
        except (TimeoutError, KeyError):
            raise TransferError("the ticket is unknown, used or expired") from None

    async def _send_blocks(self, writer: Writer, ids: list[bytes]) -> None:
        size = messages.piece_blocks(self._runner.engine.block_bytes)
        for start in range(0, len(ids), size):
            piece = ids[start : start + size]
            cached = piece[: self._runner.cache.match(piece)]
            data = await self._runner.export_blocks(cached) if cached else None
            if data is not None:
                messages.send(writer, Piece(ids=b"".join(cached), crc32=crc32(data)))
                writer.write(data)
                async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
                    await writer.drain()
                self._counters.sent_blocks += len(cached)
            if data is None or len(cached) < len(piece):
                raise TransferError("it no longer holds all the blocks")
