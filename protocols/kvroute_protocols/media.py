"""How an image, or another media item, enters block ids.

Two images of one size have the same token ids, so an engine's cache also goes by each item's identifier. The
router and the sidecar both put a token made of that identifier in place of the item's first token. Block ids
are chained, so this sets apart every block from there on, and no other code needs to know of media.
"""

from hashlib import blake2b

from kvroute_protocols.blocks import TOKEN_BYTES

# No vocabulary reaches this far.
_MEDIA_BIT = 2**31


def media_token(identifier: str) -> bytes:
    """Return the packed token that stands for an item. A collision can misplace a request, and no more."""
    digest = blake2b(identifier.encode("utf-8", "surrogatepass"), digest_size=TOKEN_BYTES).digest()
    return (int.from_bytes(digest) | _MEDIA_BIT).to_bytes(TOKEN_BYTES, "little")


def mark_media(tokens: bytearray, offset: int, identifier: str) -> None:
    """Put an item's token at this place among packed tokens."""
    tokens[offset * TOKEN_BYTES : (offset + 1) * TOKEN_BYTES] = media_token(identifier)
