"""The messages of a transfer, each sent as a version byte, a length and MessagePack."""

import asyncio
import struct
from typing import Annotated, TypeVar

import msgspec
from zlib_ng.zlib_ng import crc32

from kvroute_protocols.codec import PROTOCOL_VERSION, UNREADABLE
from kvroute_worker.transfer.network import BULK_BYTES, Connection

# A piece holds one block even if that is larger.
PIECE_BYTES = 16 * 2**20
# Pieces enter and leave a pool between steps. This many, over all of a side's transfers, wait for one gap.
WINDOW_PIECES = 8
# Each transfer holds a few pieces in memory, so others wait their turn. For each direction.
MAX_TRANSFERS = 32
# One stream is bound by one core at each end. A transfer that is not large is over before more would pay.
STREAMS = 4
LARGE_TRANSFER_BYTES = 4 * 2**20
MAX_PIECE_BLOCKS = 2048
MAX_MESSAGE_BYTES = 64 * 2**10
PIECE_TIMEOUT_S = 5.0
TRANSFER_TIMEOUT_S = 60.0

_PREFIX = struct.Struct("<BI")
Count = Annotated[int, msgspec.Meta(ge=0)]


class TransferError(Exception):
    """A transfer failed. Its text completes the sentence "The KV transfer failed: ..."."""


class Fetch(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Asks for those granted blocks whose place in the prompt is from `first` up to `end`."""

    ticket: bytes
    kv_layout: str
    first: Count
    end: Count
    # How many streams the destination asks for, and which of them this connection is.
    streams: Count = 1
    stream: Count = 0


class Piece(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The header before some blocks' bytes. One with no ids ends the transfer, or reports its error."""

    ids: bytes = b""
    crc32: int = 0
    error: str = ""
    # Above 1 only in a first message, with nothing else, which agrees to that many streams.
    streams: Count = 1


M = TypeVar("M", Fetch, Piece)


def piece_blocks(block_bytes: int) -> int:
    """Return how many blocks a piece holds at most."""
    return max(1, min(MAX_PIECE_BLOCKS, PIECE_BYTES // max(1, block_bytes)))


def window(num_transfers: int) -> int:
    """Return how many pieces one of this many transfers may copy in a gap between steps."""
    return max(1, WINDOW_PIECES // num_transfers)


async def checksum(data: bytes | memoryview) -> int:
    """Return zlib's CRC-32, from a library that is three times as quick."""
    return crc32(data) if len(data) < BULK_BYTES else await asyncio.to_thread(crc32, data)


async def send(connection: Connection, message: Fetch | Piece) -> None:
    """Write one message to a peer."""
    payload = msgspec.msgpack.encode(message)
    await connection.send(_PREFIX.pack(PROTOCOL_VERSION, len(payload)) + payload)


async def receive(connection: Connection, message_type: type[M]) -> M:
    """Read one message of this type from a peer."""
    await connection.receive_into(prefix := memoryview(bytearray(_PREFIX.size)))
    version, size = _PREFIX.unpack(prefix)
    if version != PROTOCOL_VERSION:
        raise TransferError(f"the peer speaks protocol version {version}, not {PROTOCOL_VERSION}")
    if size > MAX_MESSAGE_BYTES:
        raise TransferError(f"the peer sent a message of {size} bytes")
    await connection.receive_into(payload := memoryview(bytearray(size)))
    try:
        return msgspec.msgpack.decode(payload, type=message_type)
    except UNREADABLE as error:
        raise TransferError(f"the peer's message is unreadable ({error})") from None


def split_across_streams(streams: list[Connection], data: memoryview) -> list[tuple[Connection, memoryview]]:
    """Return which stream carries which bytes of a piece. Both ends must work this out alike."""
    count = len(streams) if len(data) >= len(streams) * BULK_BYTES else 1
    return [(streams[n], data[n * len(data) // count : (n + 1) * len(data) // count]) for n in range(count)]
