"""The messages of a transfer, each sent as a version byte, a length and MessagePack."""

import asyncio
import struct
from typing import Annotated, TypeVar

import msgspec

from kvroute_protocols.codec import PROTOCOL_VERSION
from kvroute_worker.transfer.network import Writer

# A piece holds one block even if that is larger. Each piece waits for a gap between steps on both sides.
PIECE_BYTES = 16 * 2**20
MAX_PIECE_BLOCKS = 2048
MAX_MESSAGE_BYTES = 64 * 2**10
PIECE_TIMEOUT_S = 5.0
TRANSFER_TIMEOUT_S = 60.0

_PREFIX = struct.Struct("<BI")
Count = Annotated[int, msgspec.Meta(ge=0)]


class TransferError(Exception):
    pass


class Fetch(msgspec.Struct, frozen=True, kw_only=True):
    """Asks for those granted blocks whose place in the prompt is from `first` up to `end`."""

    ticket: bytes
    kv_layout: str
    first: Count
    end: Count


class Piece(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The bytes of these blocks follow it. One with no ids ends the transfer, well unless it has an error."""

    ids: bytes = b""
    crc32: int = 0
    error: str = ""


M = TypeVar("M", Fetch, Piece)


def piece_blocks(block_bytes: int) -> int:
    return max(1, min(MAX_PIECE_BLOCKS, PIECE_BYTES // max(1, block_bytes)))


def send(writer: Writer, message: Fetch | Piece) -> None:
    payload = msgspec.msgpack.encode(message)
    writer.write(_PREFIX.pack(PROTOCOL_VERSION, len(payload)) + payload)


async def receive(reader: asyncio.StreamReader, message_type: type[M]) -> M:
    version, size = _PREFIX.unpack(await reader.readexactly(_PREFIX.size))
    if version != PROTOCOL_VERSION:
        raise TransferError(f"the peer speaks protocol version {version}, not {PROTOCOL_VERSION}")
    if size > MAX_MESSAGE_BYTES:
        raise TransferError(f"the peer sent a message of {size} bytes")
    try:
        return msgspec.msgpack.decode(await reader.readexactly(size), type=message_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TransferError(f"the peer's message is unreadable ({error})") from None
