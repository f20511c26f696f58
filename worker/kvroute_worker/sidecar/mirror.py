"""What an engine's events say it has cached, in our block ids. No I/O.

The engine's unit is called a page here. Small pages are gathered into blocks, and a block is held wherever
its last page is.

After a gap in the events the mirror starts empty, so it can only lack blocks. It learns those that traffic
touches, and the rest are gone once the engine's pool has turned over.
"""

from collections import Counter

import msgspec

from kvroute_protocols.blocks import NO_PARENT, TOKEN_BYTES, Tier, hash_blocks, pack_tokens, root_id
from kvroute_protocols.engines.events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EngineHash,
    EventFormat,
)
from kvroute_worker.sidecar.chunks import Chunks
from kvroute_worker.sidecar.held_blocks import HeldBlocks
from kvroute_worker.sidecar.recent_prompts import RecentPrompts

# With one-token pages as blocks, every router would hash and index each token on its own.
MIN_BLOCK_TOKENS = 16
MAX_PAGES = 2**23
# Cache groups in which every block of a prompt stays until it is evicted.
_FULL_ATTENTION = (None, "full_attention", "mla_attention", "sink_full_attention")


def block_size_for(page_size: int) -> int:
    return page_size * max(1, MIN_BLOCK_TOKENS // page_size)


class _Page(msgspec.Struct, gc=False):
    # The id of the last whole block up to here (or the root), and the tokens since it.
    anchor: bytes
    tail: bytes
    # The parent of the block that this page ends, or is inside.
    parent: bytes
    # vLLM can hold one page twice, and then removes it twice.
    device_copies: int = 0
    host_copies: int = 0


class Mirror:
    """A copy of one rank's cache, kept from its events."""

    def __init__(
        self, model: str, page_size: int, pool_pages: int = MAX_PAGES, events: EventFormat | None = None
    ) -> None:
        self._events = events or EventFormat()
        self.block_size = block_size_for(page_size)
        self.blocks = HeldBlocks()
        self.chunks = Chunks(self.blocks, self.block_size)
        self.recent_prompts = RecentPrompts(page_size, self._events)
        # Why the engine may hold blocks that are not here; "" if it cannot.
        self.gap = ""
        self.unreadable_events = 0
        # Layers with a sliding window or a state have caches of their own, which a hit also needs.
        self.has_other_groups = False
        self.has_read_a_page = False
        # The page size in the events, for as long as none has had ours.
        self.other_page_size: int | None = None
        self.host_hides_removals = False
        # Its copies to host memory name only the last page of each chunk. None until that shows.
        self.host_hides_pages: bool | None = None
        self._model = model
        self._page_size = page_size
        self._pool_pages = self._pages_until_whole = pool_pages
        self._group: int | None = None
        self._reloads: Counter[str] = Counter()
        self._pages: dict[EngineHash, _Page] = {}
        self._last_orphan: EngineHash | None = None

    def adapter_key(self, name: str) -> str:
        return f"{name}#{self._reloads[name]}" if name in self._reloads else name

    def retire_adapter(self, name: str) -> None:
        """Keep an unloaded adapter's blocks from matching those of the next adapter with its name."""
        self._reloads[name] += 1

    def apply(self, payload: bytes) -> None:
        self._last_orphan = None
        for event in self._events.decode(payload):
            if event is None:
                self.unreadable_events += 1
                # It may have removed any block.
                self.clear("One of its events could not be read.")
            elif isinstance(event, AllBlocksCleared):
                self.clear()
            elif (tier := event.tier) is not None and self._is_followed(event):
                if isinstance(event, BlockRemoved):
                    self._remove(event, tier)
                elif tier is Tier.HOST and self._is_in_chunks(event):
                    self._store_chunks(event)
                else:
                    self._store(event, tier)
        if len(self._pages) + len(self.chunks) > MAX_PAGES:
            self.clear(f"Its events named over {MAX_PAGES:,} pages without removing them.")
        if self.gap and self._pages_until_whole <= 0:
            self.gap = ""
            self.recent_prompts.clear()

    def clear(self, gap: str = "") -> None:
        """Forget every page. `gap` says why the engine may still hold some, and is "" if it holds none."""
        self.gap, self._pages_until_whole = gap, self._pool_pages
        self._pages.clear()
        self.chunks.clear()
        self.blocks.clear()

    def _is_followed(self, event: BlockStored | BlockRemoved) -> bool:
        if isinstance(event, BlockStored):
            if event.kv_cache_spec_kind not in _FULL_ATTENTION:
                self.has_other_groups = True
                return False
            if self._group is None:
                self._group = event.group_idx
        return event.group_idx in (None, self._group)

    def _store(self, event: BlockStored, tier: Tier) -> None:
        # A copy to another tier may come without tokens, so pages that we know need none.
        if any(each not in self._pages for each in event.block_hashes):
            self._learn(event, tier)
        # vLLM reports a hit, when asked to, as a store from the first page. Taking a true second copy for
        # one can only lose a block early.
        may_repeat = event.parent_block_hash is None
        for engine_hash in event.block_hashes:
            page = self._pages.get(engine_hash)
            if page is None or (may_repeat and (page.host_copies if tier else page.device_copies)):
                continue
            if tier is Tier.DEVICE:
                self._pages_until_whole -= 1
            elif not event.token_ids and page.parent and self.host_hides_pages is not False:
                self.host_hides_pages = not self.blocks.has(Tier.HOST, page.parent)
            self._count(page, tier, 1)

    def _learn(self, event: BlockStored, tier: Tier) -> None:
        """Work out the ids of the event's pages, if its tokens and its parent allow."""
        if not event.token_ids or len(event.token_ids) != len(event.block_hashes) * event.block_size:
            return
        if event.block_size != self._page_size:
            self.other_page_size = None if self.has_read_a_page else event.block_size
            return
        self.has_read_a_page, self.other_page_size = True, None
        salt, marks = event.salt_and_marks()
        if event.parent_block_hash is None:
            anchor, tail, parent = self._root(event, salt), b"", NO_PARENT
        elif before := self._pages.get(event.parent_block_hash) or self._find_parent(event, tier):
            anchor, tail, parent = before.anchor, before.tail, before.parent if before.tail else before.anchor
        else:
            return
        tokens, stride = _pack(event.token_ids), self._page_size * TOKEN_BYTES
        for index, engine_hash in enumerate(event.block_hashes):
            anchor += marks[index]
            tail += tokens[index * stride : (index + 1) * stride]
            if len(tail) == self.block_size * TOKEN_BYTES:
                anchor, tail = hash_blocks(anchor, tail, self.block_size), b""
            self._pages.setdefault(engine_hash, _Page(anchor, tail, parent))
            if not tail:
                parent = anchor

    def _find_parent(self, orphan: BlockStored, tier: Tier) -> _Page | None:
        parent = orphan.parent_block_hash
        if tier is not Tier.DEVICE or parent is None:
            return None
        if parent != self._last_orphan and (prefix := self.recent_prompts.store_ending_in(parent)):
            self._store(prefix, tier)
            return self._pages[parent]
        self._last_orphan = orphan.block_hashes[-1]
        # The hit has made unknown pages the most recently used, so they will outlast another turnover.
        self.gap = self.gap or "It has extended a prefix that its events had not shown."
        self._pages_until_whole = self._pool_pages
        return None

    def _root(self, event: BlockStored, salt: str) -> bytes:
        # An adapter known only by its number must still not pass for the base model.
        adapter = event.lora_name or (f"#{event.lora_id}" if event.lora_id else "")
        return root_id(self._model, self.block_size, salt, adapter and self.adapter_key(adapter))

    def _is_in_chunks(self, event: BlockStored) -> bool:
        is_in_pages = len(event.token_ids) == len(event.block_hashes) * self._page_size
        return bool(event.token_ids and event.block_hashes) and not (is_in_pages and event.is_ever_removed)

    def _store_chunks(self, event: BlockStored) -> None:
        salt, marks = event.salt_and_marks()
        tokens, count, before = _pack(event.token_ids), len(event.block_hashes), event.parent_block_hash
        if any(marks) or (count > 1 and len(event.token_ids) != count * event.block_size):
            return
        self.host_hides_removals |= not event.is_ever_removed
        stride = len(tokens) // count
        for index, name in enumerate(event.block_hashes):
            if before is None:
                anchor, parent = self._root(event, salt), NO_PARENT
            elif last := self.chunks.last_block_of(before):
                anchor = parent = last
            elif (page := self._pages.get(before)) and not page.tail:
                anchor = parent = page.anchor
            else:
                return
            own = tokens[index * stride : (index + 1) * stride]
            self.chunks.store(name, own, anchor, parent, expires=not event.is_ever_removed)
            before = name

    def _remove(self, event: BlockRemoved, tier: Tier) -> None:
        for engine_hash in event.block_hashes:
            if tier is Tier.HOST and self.chunks.remove(engine_hash):
                continue
            page = self._pages.get(engine_hash)
            if page is not None and (page.host_copies if tier else page.device_copies):
                self._count(page, tier, -1)
                if not (page.device_copies or page.host_copies):
                    del self._pages[engine_hash]

    def _count(self, page: _Page, tier: Tier, change: int) -> None:
        if tier is Tier.HOST:
            page.host_copies += change
        else:
            page.device_copies += change
        if not page.tail:
            self.blocks.count(tier, page.anchor, page.parent, change)


def _pack(token_ids: list[int | tuple[int, int]]) -> bytes:
    try:
        return pack_tokens(token_ids)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        # Pairs, or SGLang's stand-ins for media, which lie outside any vocabulary.
        return pack_tokens((each if isinstance(each, int) else each[0]) % 2**32 for each in token_ids)
