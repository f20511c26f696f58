"""The receiving side: fetches the leading blocks that a prompt lacks, and caches them."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import NamedTuple

from msgspec.structs import replace

from kvroute_protocols.blocks import ID_BYTES
from kvroute_protocols.messages import Pull
from kvroute_worker.engines.runner import Runner
from kvroute_worker.reporting.counters import Counters
from kvroute_worker.transfer import messages
from kvroute_worker.transfer.messages import Fetch, Piece, TransferError
from kvroute_worker.transfer.network import Connection, Network

_ROOM_RETRY_S = 0.05
# Routers stop using a link that they hold to be slow, so only forgetting its speed gets it tried again.
SPEED_MEMORY_S = 300.0
# Simulated blocks have no size, so it is their delay that makes a transfer large enough to be timed.
_LARGE_DELAY_S = 0.02


class _ReceivedPiece(NamedTuple):
    """The bytes of a prompt's blocks from `first` up to `end`, not yet checked."""

    first: int
    end: int
    data: memoryview
    crc32: int


class Puller:
    """Fetches blocks from peers. `block_delay_s` simulates a link for blocks that have no real size."""

    def __init__(self, network: Network, runner: Runner, counters: Counters, block_delay_s: float) -> None:
        self._network = network
        self._runner = runner
        self._counters = counters
        self._block_delay_s = block_delay_s
        self._num_transfers = 0
        self._transfer_slots = asyncio.Semaphore(messages.MAX_TRANSFERS)
        # Sums over the large transfers, in which each counts twice as much as the one before.
        self._timed_s = self._timed_blocks = self._forget_at_s = 0.0

    @property
    def block_s(self) -> float:
        """The seconds that a block has taken lately, less the wait for the first byte; 0 if unknown."""
        known = self._timed_blocks and asyncio.get_running_loop().time() < self._forget_at_s
        return self._timed_s / self._timed_blocks if known else 0.0

    async def pull(self, pull: Pull, ids: list[bytes]) -> None:
        """Fetch and cache the blocks, or raise TransferError. Pieces that came whole stay cached."""
        if self._runner.cache.match(ids) == len(ids):
            return
        self._num_transfers += 1
        try:
            async with asyncio.timeout(messages.TRANSFER_TIMEOUT_S), self._transfer_slots:
                # Another transfer may have brought them meanwhile.
                if (first := self._runner.cache.match(ids)) < len(ids):
                    await self._store_all(self._arrivals(pull, ids, first), ids, wait_for_room=pull.required)
        except TransferError:
            raise
        except TimeoutError:
            raise TransferError("it took too long") from None
        except EOFError:
            raise TransferError("the connection closed early") from None
        except Exception as error:
            raise TransferError(str(error) or type(error).__name__) from error
        finally:
            self._num_transfers -= 1

    def _is_large(self, blocks: int) -> bool:
        return blocks * self._runner.engine.block_bytes >= messages.LARGE_TRANSFER_BYTES

    def _time(self, blocks: int, started_s: float) -> None:
        if self._is_large(blocks) or blocks * self._block_delay_s >= _LARGE_DELAY_S:
            now, kept = asyncio.get_running_loop().time(), 0.5 if self.block_s else 0.0
            self._timed_s = kept * self._timed_s + now - started_s
            self._timed_blocks = kept * self._timed_blocks + blocks
            self._forget_at_s = now + SPEED_MEMORY_S

    async def _arrivals(self, pull: Pull, ids: list[bytes], first: int) -> AsyncGenerator[_ReceivedPiece]:
        """Yield the pieces that the source sends, over as many connections as it offers."""
        engine, asked = self._runner.engine, messages.STREAMS if self._is_large(len(ids) - first) else 1
        fetch = Fetch(
            ticket=pull.ticket, kv_layout=engine.kv_layout, first=first, end=len(ids), streams=asked
        )
        streams: list[Connection] = []
        start, started_s = first, 0.0
        with ExitStack() as stack:
            stack.callback(lambda: self._time(first - start, started_s))

            async def open_streams(count: int) -> None:
                while len(streams) < count:
                    streams.append(await self._network.connect(pull.address))
                    stack.callback(streams[-1].close)
                    await messages.send(streams[-1], replace(fetch, stream=len(streams) - 1))

            async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
                await open_streams(1)
            while True:
                async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
                    piece = await messages.receive(streams[0], Piece)
                    if len(streams) < piece.streams <= asked:
                        await open_streams(piece.streams)
                        continue
                    if not (count := self._count_blocks(piece, ids[first:])):
                        return
                    data = await engine.import_buffer(count)
                    if first == start:
                        started_s = asyncio.get_running_loop().time()
                    await asyncio.gather(
                        *(
                            each.receive_into(share)
                            for each, share in messages.split_across_streams(streams, data)
                        )
                    )
                await asyncio.sleep(count * self._block_delay_s)
                yield _ReceivedPiece(first, first := first + count, data, piece.crc32)

    def _count_blocks(self, piece: Piece, expected: list[bytes]) -> int:
        if piece.error:
            raise TransferError(f"the source refused: {piece.error!r}")
        count, most = len(piece.ids) // ID_BYTES, messages.piece_blocks(self._runner.engine.block_bytes)
        if count > most or piece.ids != b"".join(expected[:count]):
            raise TransferError("the source sent other blocks than the prompt's")
        return count

    async def _store_all(
        self, arrivals: AsyncGenerator[_ReceivedPiece], ids: list[bytes], *, wait_for_room: bool
    ) -> None:
        """Cache pieces in batches. While one batch waits for a gap between steps, the next arrives."""
        batch: list[_ReceivedPiece] = []
        storing = asyncio.create_task(self._store([], ids, wait_for_room))
        try:
            async with aclosing(arrivals):
                async for arrival in arrivals:
                    batch.append(arrival)
                    if storing.done() or len(batch) >= messages.window(self._num_transfers):
                        await storing
                        storing, batch = asyncio.create_task(self._store(batch, ids, wait_for_room)), []
        except asyncio.CancelledError:
            storing.cancel()
            batch.clear()
            raise
        finally:
            await storing
            await self._store(batch, ids, wait_for_room)

    async def _store(self, batch: list[_ReceivedPiece], ids: list[bytes], wait_for_room: bool) -> None:
        """Cache the pieces that are intact, and then raise an error if any was not."""
        loop, runner = asyncio.get_running_loop(), self._runner
        checksums = await asyncio.gather(*(messages.checksum(each.data) for each in batch))
        num_intact = next((n for n, each in enumerate(batch) if each.crc32 != checksums[n]), len(batch))
        left, deadline = batch[:num_intact], loop.time() + (messages.PIECE_TIMEOUT_S if wait_for_room else 0)
        while left:
            imports = (runner.import_blocks(ids[: each.end], each.first, each.data) for each in left)
            stored = await asyncio.gather(*imports)
            count = [*stored, False].index(False)
            self._counters.received_blocks += sum(each.end - each.first for each in left[:count])
            if left := left[count:]:
                if loop.time() >= deadline:
                    raise TransferError("the pool has no room for the blocks")
                await asyncio.sleep(_ROOM_RETRY_S)
        if num_intact < len(batch):
            raise TransferError("the checksum is wrong")
