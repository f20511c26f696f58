"""Messages as bytes: one version byte, then MessagePack."""

import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from kvroute_protocols.messages import EventBatch, Message

# Raised only for a change that older processes would misread. Adding a field or a message is not one.
PROTOCOL_VERSION = 2
# Messages that are also stored, each with the oldest version whose bytes still mean the same.
_OLDEST_STORED_VERSIONS = {EventBatch: 1}

# What decoding raises. Besides its own error: for bad UTF-8, deep nesting, and an odd key or time.
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError, TypeError, OverflowError)

_VERSION_BYTE = bytes([PROTOCOL_VERSION])
_ENCODER = msgspec.msgpack.Encoder()
logger = logging.getLogger(__name__)
M = TypeVar("M")


def encode(message: Message) -> bytes:
    return _VERSION_BYTE + _ENCODER.encode(message)


class Reader(Generic[M]):
    """A bus handler that decodes `message_type` (a message or a union of them) and counts the rest."""

    def __init__(self, message_type: Any, handle: Callable[[M], None]) -> None:
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(message_type)
        self._handle = handle
        self._oldest_version = _OLDEST_STORED_VERSIONS.get(message_type, PROTOCOL_VERSION)
        self.refused = 0

    def __call__(self, payload: bytes) -> None:
        if not (payload and self._oldest_version <= payload[0] <= PROTOCOL_VERSION):
            version = payload[0] if payload else "none"
            self._refuse(
                f"it has protocol version {version} and this process speaks version {PROTOCOL_VERSION}. "
                "Run such releases of kvroute in separate namespaces"
            )
            return
        try:
            message = self._decoder.decode(memoryview(payload)[1:])
        except UNREADABLE as error:
            self._refuse(repr(str(error)))
            return
        self._handle(message)

    def _refuse(self, reason: str) -> None:
        self.refused += 1
        # At powers of two, since a steady source would otherwise be in the log for as long as it lasts.
        if self.refused.bit_count() == 1:
            logger.warning("Refused a message on the bus (%d so far): %s.", self.refused, reason)
