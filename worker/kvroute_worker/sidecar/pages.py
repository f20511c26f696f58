"""The record that a sidecar keeps of each page in an engine's full-attention cache."""

from collections.abc import Iterator
from itertools import count, pairwise, repeat

import msgspec

from kvroute_protocols.blocks import TOKEN_BYTES, chain_ids
from kvroute_protocols.engines.events import BlockStored, Content, EngineHash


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


def pages_of(event: BlockStored, content: Content, before: Page, block_size: int) -> list[Page]:
    """Return a store's pages, with no copies yet. `before` is its parent, or stands for the root."""
    pages: list[Page] = []
    previous, stride = [event.parent_block_hash, *event.block_hashes], event.block_size * TOKEN_BYTES
    # A mark goes into the chain of ids, so the pages are hashed from one mark to the next.
    for start, end in pairwise(sorted({0, *content.marks, len(event.block_hashes)})):
        tokens, mark = content.tokens[start * stride : end * stride], content.marks.get(start, b"")
        pages += _follow(before, mark, tokens, previous[start:end], event.block_size, block_size)
        before = pages[-1]
    return pages


def _follow(
    before: Page,
    mark: bytes,
    tokens: bytes,
    previous: list[EngineHash | None],
    page_size: int,
    block_size: int,
) -> Iterator[Page]:
    anchor, tokens = before.anchor + mark, before.tail + tokens
    ids = chain_ids(anchor, tokens, block_size)
    parents = [before.anchor if before.depth and not before.tail else before.parent, *ids]
    depths = count(before.depth + 1)
    if page_size == block_size:
        return map(Page, ids, repeat(b""), parents, previous, depths)
    anchors, stride, block = [anchor, *ids], page_size * TOKEN_BYTES, block_size * TOKEN_BYTES
    ends = range(len(before.tail) + stride, len(tokens) + 1, stride)
    return (
        Page(anchors[end // block], tokens[end - end % block : end], parents[(end - 1) // block], name, depth)
        for end, name, depth in zip(ends, previous, depths, strict=False)
    )
