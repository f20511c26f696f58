"""The record that a sidecar keeps of each page in an engine's full-attention cache."""

import msgspec

from kvroute_protocols.engines.events import EngineHash


class Page(msgspec.Struct, gc=False):
    """Ties one of the engine's pages to our block ids, and counts its copies."""

    # The id of the last whole block up to here (or the root), and the tokens since it.
    anchor: bytes
    tail: bytes
    # The parent of the block that this page ends, or is inside.
    parent: bytes
    # The engine's name for the page before it, and how many pages there are up to and with this one.
    previous: EngineHash | None
    depth: int
    # An engine can hold one page twice, and then removes it twice.
    device_copies: int = 0
    host_copies: int = 0


Pages = dict[EngineHash, Page]
