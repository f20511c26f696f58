"""The receiving side: fetches the leading blocks that a prompt lacks, and caches them."""

import asyncio
from zlib import crc32

from kvroute_protocols.blocks import ID_BYTES
from kvroute_protocols.messages import Pull
from kvroute_worker.engines.runner import Runner
from kvroute_worker.reporting.counters import Counters
from kvroute_worker.transfer import messages
from kvroute_worker.transfer.messages import Fetch, Piece, TransferError
from kvroute_worker.transfer.network import Network

_ROOM_RETRY_S = 0.05


class Puller:
    """`block_delay_s` stands in for the link's speed when blocks have no real size."""

    def __init__(self, network: Network, runner: Runner, counters: Counters, block_delay_s: float) -> None:
        self._network = network
        self._runner = runner
        self._counters = counters
        self._block_delay_s = block_delay_s

    async def pull(self, pull: Pull, ids: list[bytes]) -> None:
        """Raises TransferError for every failure. Pieces that arrived whole before it stay cached."""
        first = self._runner.cache.match(ids)
        if first == len(ids):
            return
        try:
            async with asyncio.timeout(messages.TRANSFER_TIMEOUT_S):
                await self._fetch(pull, ids, first)
        except TransferError:
            raise
        except TimeoutError:
            raise TransferError("it took too long") from None
        except asyncio.IncompleteReadError:
            raise TransferError("the connection closed early") from None
        except Exception as error:
            raise TransferError(str(error) or type(error).__name__) from error

    async def _fetch(self, pull: Pull, ids: list[bytes], first: int) -> None:
        async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
            reader, writer = await self._network.connect(pull.address)
        try:
            layout = self._runner.engine.kv_layout
            messages.send(writer, Fetch(ticket=pull.ticket, kv_layout=layout, first=first, end=len(ids)))
            while True:
                async with asyncio.timeout(messages.PIECE_TIMEOUT_S):
                    count, data = await self._read_piece(reader, ids[first:])
                if not count:
                    return
                await asyncio.sleep(count * self._block_delay_s)
                await self._store(ids[: first + count], first, data, wait_for_room=pull.required)
                self._counters.received_blocks += count
                first += count
        finally:
            writer.close()

    async def _read_piece(self, reader: asyncio.StreamReader, expected: list[bytes]) -> tuple[int, bytes]:
        piece = await messages.receive(reader, Piece)
        if piece.error:
            raise TransferError(f"the source refused: {piece.error!r}")
        count, block_bytes = len(piece.ids) // ID_BYTES, self._runner.engine.block_bytes
        if count > messages.piece_blocks(block_bytes) or piece.ids != b"".join(expected[:count]):
            raise TransferError("the source sent other blocks than the prompt's")
        data = await reader.readexactly(count * block_bytes)
        if crc32(data) != piece.crc32:
            raise TransferError("the checksum is wrong")
        return count, data

    async def _store(self, ids: list[bytes], first: int, data: bytes, *, wait_for_room: bool) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + (messages.PIECE_TIMEOUT_S if wait_for_room else 0)
        while not await self._runner.import_blocks(ids, first, data):
            if loop.time() >= deadline:
                raise TransferError("the pool has no room for the blocks")
            await asyncio.sleep(_ROOM_RETRY_S)
