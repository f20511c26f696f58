"""The pages of an engine's full-attention cache, kept in spans so that a run is handled at once. No I/O."""

from collections.abc import Callable, Iterator
from itertools import compress, count, pairwise, repeat
from operator import ne

import msgspec

from kvroute_protocols.blocks import ID_BYTES, NO_PARENT, TOKEN_BYTES, Run, Tier, hash_blocks
from kvroute_protocols.engines.events import BlockStored, Content, EngineHash

# Bounds the search for a page within its span, and the work of a cut.
MAX_SPAN_PAGES = 512


class Span(msgspec.Struct, gc=False, eq=False):
    """Ties consecutive pages, which all have the same copies, to our block ids."""

    # The engine's names for them and for the page before them, and how many pages there are up to their end.
    names: list[EngineHash]
    previous: EngineHash | None
    depth: int
    # What the block in which they begin is chained to (a block or the root), and that block's parent.
    origin: bytes
    parent: bytes
    # The blocks that end in them.
    ids: bytes
    # Only where a page is smaller than a block: the tokens since `origin`, and those after the last block.
    tokens: bytes = b""
    tail: bytes = b""
    # An engine can hold one page twice, and then removes it twice.
    device_copies: int = 0
    host_copies: int = 0

    @property
    def anchor(self) -> bytes:
        """What the next block is chained to."""
        return self.ids[-ID_BYTES:] or self.origin

    def run(self, tier: Tier) -> Run:
        return Run(self.parent, self.ids, tier)


# By name. After `Spans.keep_pages_apart`, each span is one page.
Pages = dict[EngineHash, Span]


def root_span(root: bytes) -> Span:
    """Return what stands before a prompt's first page."""
    return Span([], None, 0, root, NO_PARENT, b"")


class Spans:
    """Finds the span of each known page, and cuts spans where their pages come to differ.

    `on_cut` gets the ids of a span on the device, and how many bytes of them stay before the cut.
    """

    def __init__(self, page_size: int, block_size: int, on_cut: Callable[[bytes, int], None]) -> None:
        self.by_name: Pages = {}
        self._block_size, self._pages_per_block = block_size, block_size // page_size
        self._page_bytes, self._block_bytes = page_size * TOKEN_BYTES, block_size * TOKEN_BYTES
        self._on_cut = on_cut
        self._keeps_pages_apart = False

    def keep_pages_apart(self) -> None:
        """Give each page a span of its own from now on, for a model whose other layers tell them apart."""
        self._keeps_pages_apart = True
        for name in reversed([*self.by_name]):
            self.ending_with(name)

    def learn(self, event: BlockStored, content: Content, before: Span) -> None:
        """Add the pages of a store that are not known, with no copies yet. `before` ends with its parent."""
        names, stride = event.block_hashes, self._page_bytes
        # A mark goes into the chain of ids, so a span begins at each.
        for start, end in pairwise(
            sorted({*range(0, len(names), MAX_SPAN_PAGES), *content.marks, len(names)})
        ):
            origin = before.anchor + content.marks.get(start, b"")
            tokens = before.tail + content.tokens[start * stride : end * stride]
            span = Span(
                names[start:end],
                before.names[-1] if before.names else None,
                before.depth + end - start,
                origin,
                before.ids[-ID_BYTES:] or before.parent,
                hash_blocks(origin, tokens, self._block_size),
            )
            if self._pages_per_block > 1:
                self._set_tokens(span, tokens)
            self._add(before := span)

    def ending_with(self, name: EngineHash) -> Span | None:
        """Return the page's span, cut so that the page is its last."""
        span = self.by_name.get(name)
        if span is not None and span.names[-1] != name:
            self._cut(span, span.names.index(name) + 1)
        return span

    def covering(self, names: list[EngineHash]) -> Iterator[Span]:
        """Yield in order spans of just those of these pages that are known. A run may be named backwards."""
        done = 0
        while done < len(names):
            if (span := self.by_name.get(names[done])) is None or len(span.names) == 1:
                done += 1
            else:
                start, end = _stretch(span.names, names[done : done + len(span.names)])
                if end < len(span.names):
                    self._cut(span, end)
                span, done = self._cut(span, start) if start else span, done + end - start
            if span is not None:
                yield span

    def drop(self, span: Span) -> None:
        by_name = self.by_name
        for name in span.names:
            del by_name[name]

    def _add(self, span: Span) -> None:
        """File a span under each of its pages' names, or page by page where it cannot stay whole."""
        by_name, names = self.by_name, span.names
        if len(names) == 1 or not self._keeps_pages_apart:
            known = len(by_name)
            owners = list(map(by_name.setdefault, names, repeat(span)))
            if len(by_name) == known + len(names):
                return
            # Some are known, as when two requests have computed the same prefix. Those stay as they are.
            for name, owner in zip(names, owners, strict=True):
                if owner is span:
                    by_name.pop(name, None)
        for index, name in enumerate(names):
            if name not in by_name:
                by_name[name] = self._part(span, index, index + 1)

    def _cut(self, span: Span, at: int) -> Span:
        """Shorten a span to its first `at` pages, and return a new one of the rest."""
        rest = self._part(span, at, len(span.names))
        kept_bytes = len(span.ids) - len(rest.ids)
        if span.device_copies and kept_bytes and rest.ids:
            self._on_cut(span.ids, kept_bytes)
        del span.names[at:]
        span.depth, span.ids = span.depth - len(rest.names), span.ids[:kept_bytes]
        self._set_tokens(span, span.tokens[: -len(rest.names) * self._page_bytes])
        self.by_name.update(zip(rest.names, repeat(rest)))
        return rest

    def _part(self, span: Span, start: int, end: int) -> Span:
        """Return a new span of the pages from `start` to `end`, with the blocks that end in them."""
        depth_before = span.depth - len(span.names)
        # Counted from the start of the block in which the span begins.
        offset = depth_before % self._pages_per_block
        first, last = (offset + start) // self._pages_per_block, (offset + end) // self._pages_per_block
        block_before = span.ids[(first - 1) * ID_BYTES : first * ID_BYTES] if first else b""
        part = Span(
            span.names[start:end],
            span.names[start - 1] if start else span.previous,
            depth_before + end,
            block_before or span.origin,
            block_before or span.parent,
            span.ids[first * ID_BYTES : last * ID_BYTES],
            device_copies=span.device_copies,
            host_copies=span.host_copies,
        )
        if span.tokens:
            self._set_tokens(part, span.tokens[first * self._block_bytes : (offset + end) * self._page_bytes])
        return part

    def _set_tokens(self, span: Span, tokens: bytes) -> None:
        span.tokens, span.tail = tokens, tokens[len(span.ids) // ID_BYTES * self._block_bytes :]


def _stretch(own: list[EngineHash], names: list[EngineHash]) -> tuple[int, int]:
    """Return the bounds within `own` of the pages with which `names` begins, in either direction."""
    at = len(own) - 1 if own[-1] == names[0] else own.index(names[0])
    # vLLM evicts a chain from its end.
    if at and names[1:2] == own[at - 1 : at]:
        return at + 1 - _common_length(own[max(0, at + 1 - len(names)) : at + 1][::-1], names), at + 1
    return at, at + _common_length(own[at : at + len(names)], names)


def _common_length(shorter: list[EngineHash], longer: list[EngineHash]) -> int:
    if shorter == longer[: len(shorter)]:
        return len(shorter)
    return next(compress(count(), map(ne, shorter, longer)))
