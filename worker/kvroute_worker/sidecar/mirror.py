"""What an engine's events say it has cached, in our block ids. No I/O.

The engine's unit is called a page here. Small pages are gathered into blocks, and a block is held wherever
its last page is.

After a gap in the events the mirror starts empty, so it can only lack blocks. It learns those that traffic
touches, and the rest are gone once the engine's pool has turned over.
"""

from collections import Counter

from kvroute_protocols.blocks import NO_PARENT, Tier, root_id
from kvroute_protocols.engines.events import (
    FULL_ATTENTION,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EngineEvent,
    EngineHash,
    EventFormat,
)
from kvroute_worker.sidecar.chunks import Chunks
from kvroute_worker.sidecar.held_blocks import HeldBlocks
from kvroute_worker.sidecar.hit_ends import HitEnds
from kvroute_worker.sidecar.pages import Span, Spans, root_span
from kvroute_worker.sidecar.recent_prompts import RecentPrompts
from kvroute_worker.sidecar.usable_pool import usable_pages

# With one-token pages as blocks, every router would hash and index each token on its own.
MIN_BLOCK_TOKENS = 16
MAX_PAGES = 2**23
# The usable pool is estimated anew whenever this share of the pool has been stored.
_ESTIMATE_SHARE = 1 / 32
# These are tested for every event, and looking them up on the enum would add a few percent.
_DEVICE, _HOST = Tier.DEVICE, Tier.HOST


def block_size_for(page_size: int) -> int:
    return page_size * max(1, MIN_BLOCK_TOKENS // page_size)


class Mirror:
    """A copy of one rank's cache, kept from its events. `is_hybrid` is what the engine's description says."""

    def __init__(
        self,
        model: str,
        page_size: int,
        pool_pages: int = MAX_PAGES,
        events: EventFormat | None = None,
        *,
        is_hybrid: bool = False,
    ) -> None:
        self._events = events or EventFormat()
        self.block_size = block_size_for(page_size)
        self.blocks = HeldBlocks()
        self.chunks = Chunks(self.blocks, self.block_size)
        self.recent_prompts = RecentPrompts(page_size, self._events)
        # There once the events have shown a second group of layers.
        self.ends: HitEnds | None = None
        # The description holds until an event names its kind of layers.
        self._is_said_to_be_hybrid = is_hybrid
        # How many pages of prompts a hybrid model's pool can keep for hits. 0 if unknown.
        self.usable_pages = 0
        # Why the engine may hold blocks that are not here; "" if it cannot.
        self.gap = ""
        self.unreadable_events = 0
        self.has_read_a_page = False
        # The page size in the events, for as long as none has had ours.
        self.other_page_size: int | None = None
        self.host_hides_removals = False
        # Its copies to host memory name only the last page of each chunk. None until that shows.
        self.host_hides_pages: bool | None = None
        self._model = model
        self._page_size = page_size
        self._pool_pages = pool_pages
        # The pages stored in all groups so far, and that count when a gap will close and an estimate is due.
        self._stores, self._whole_at, self._estimate_at = 0, pool_pages, 0.0
        self._has_evicted = False
        # There has been a gap, so a page that is often hit may have an older copy that was never counted.
        self._lacks_copies = False
        self._group: int | None = None
        self._reloads: Counter[str] = Counter()
        self._spans = Spans(page_size, self.block_size, self.blocks.cut)
        self._pages = self._spans.by_name
        self._last_orphan: EngineHash | None = None

    @property
    def is_hybrid(self) -> bool:
        return self._is_said_to_be_hybrid or (self.ends is not None and self.ends.is_hybrid)

    @property
    def guesses_ends(self) -> bool:
        """Whether the model is hybrid and its events do not say so, so that where hits can end is a guess."""
        return self._is_said_to_be_hybrid and (self.has_read_a_page or not self._events.names_groups)

    def adapter_key(self, name: str) -> str:
        return f"{name}#{self._reloads[name]}" if name in self._reloads else name

    def retire_adapter(self, name: str) -> None:
        """Keep an unloaded adapter's blocks from matching those of the next adapter with its name."""
        self._reloads[name] += 1

    def apply(self, payload: bytes) -> None:
        """Take in one batch of events."""
        self._last_orphan, events = None, self._events.decode(payload)
        if self.gap:
            # What a hit proves depends on all groups, which this batch may be the first to show.
            for event in events:
                if isinstance(event, BlockStored) and event.tier is _DEVICE and not self._is_followed(event):
                    self._other_groups().note_group(event)
        for event in events:
            if event is None:
                self.unreadable_events += 1
                # It may have removed any block.
                self.clear("One of its events could not be read.")
            elif isinstance(event, AllBlocksCleared):
                self.clear()
            elif (tier := event.tier) is None:
                continue
            elif not self._is_followed(event):
                self._apply_to_other_group(event, tier)
            elif isinstance(event, BlockRemoved):
                (self._remove_from_host if tier else self._remove_from_device)(event.block_hashes)
            elif tier is _HOST and self._is_in_chunks(event):
                self._store_chunks(event)
            else:
                self._store(event, tier)
        if self.ends is not None:
            self._update_ends(self.ends)
        elif self._is_said_to_be_hybrid:
            self._guess_ends(events)
        if len(self._pages) + len(self.chunks) + (self.ends.num_blocks if self.ends else 0) > MAX_PAGES:
            self.clear(f"Its events named over {MAX_PAGES:,} pages without removing them.")
        # A hybrid's unknown copies leave in one turnover, and those that were taken for them in another.
        if self.gap and self._stores >= self._whole_at + self.is_hybrid * self._pool_pages:
            self.gap = ""
            self.recent_prompts.clear()

    def clear(self, gap: str = "") -> None:
        """Forget every page. `gap` says why the engine may still hold some, and is "" if it holds none."""
        self.gap, self._whole_at, self._has_evicted = gap, self._stores + self._pool_pages, False
        self._lacks_copies = bool(gap)
        for part in (self._pages, self.chunks, self.blocks):
            part.clear()
        if self.ends is not None:
            self.ends.clear()

    def _is_followed(self, event: BlockStored | BlockRemoved) -> bool:
        """Whether the event is of the first group of full attention, whose pages the mirror keeps."""
        if isinstance(event, BlockStored) and (kind := event.kv_cache_spec_kind) is not None:
            self._is_said_to_be_hybrid = False
            if kind not in FULL_ATTENTION:
                return False
        if self._group is None and isinstance(event, BlockStored):
            self._group = event.group_idx
        return event.group_idx in (None, self._group)

    def _other_groups(self) -> HitEnds:
        if self.ends is None:
            self._spans.keep_pages_apart()
            self.ends = HitEnds(self._pages, self.blocks, self._page_size)
        return self.ends

    def _apply_to_other_group(self, event: BlockStored | BlockRemoved, tier: Tier) -> None:
        if isinstance(event, BlockStored):
            self._other_groups().on_group_stored(event)
            self._stores += len(event.block_hashes) * (tier is _DEVICE)
        elif self.ends is not None:
            self.ends.on_group_removed(event)
            self._has_evicted = True

    def _update_ends(self, ends: HitEnds) -> None:
        ends.update()
        if self._stores >= self._estimate_at and ends.is_hybrid and not (self.gap or ends.unfollowed):
            self._estimate_at = self._stores + _ESTIMATE_SHARE * self._pool_pages
            pages = usable_pages(
                self._pages, ends, self._page_size, None if self._has_evicted else self._pool_pages
            )
            self.usable_pages = pages or self.usable_pages

    def _guess_ends(self, events: list[EngineEvent | None]) -> None:
        """Take it that states and windows are kept where a request's pages end, and where they branch off."""
        stores = [event for event in events if isinstance(event, BlockStored) and event.block_hashes]
        last_pages = {event.block_hashes[-1] for event in stores}
        for name in last_pages ^ {event.parent_block_hash for event in stores}:
            if name is not None and (span := self._spans.ending_with(name)):
                self.blocks.mark_end(span.anchor, True)

    def _store(self, event: BlockStored, tier: Tier, *, is_inferred: bool = False) -> None:
        """Record pages that the engine has stored, and for a hybrid model where a hit can now end."""
        # A copy to another tier may come without tokens, so pages that we know need none.
        if not all(map(self._pages.__contains__, event.block_hashes)):
            self._learn(event, tier)
        # vLLM reports a hit, when asked to, as a store from the first page. Taking a true second copy for one
        # can only lose a block early. A hybrid model is never asked, and stores second copies all the time.
        may_repeat = is_inferred or (event.parent_block_hash is None and not self.is_hybrid)
        if tier is _DEVICE:
            self._store_on_device(event.block_hashes, may_repeat)
        else:
            self._store_on_host(event, may_repeat)
        if self.ends is None:
            return
        self.ends.on_pages_stored(event)
        if tier is _DEVICE and not is_inferred:
            hit = self.ends.find_unforeseen_hit(event)
            if hit is not None and self._lacks_copies and not self._learn_from_hit(hit):
                self.ends.on_hit_at(hit)

    def _store_on_device(self, names: list[EngineHash], may_repeat: bool) -> None:
        for span in self._spans.covering(names):
            if not span.device_copies:
                self.blocks.add(span.run(_DEVICE))
            elif may_repeat:
                continue
            span.device_copies += 1
            self._stores += len(span.names)

    def _store_on_host(self, event: BlockStored, may_repeat: bool) -> None:
        """Count a copy of these pages in the host tier, and learn whether the engine leaves some out."""
        # Whether pages are left out shows only page by page.
        may_hide = not event.token_ids and self.host_hides_pages is not False
        for names in ([name] for name in event.block_hashes) if may_hide else [event.block_hashes]:
            for span in self._spans.covering(names):
                if may_repeat and span.host_copies:
                    continue
                if may_hide and span.parent and self.host_hides_pages is not False:
                    self.host_hides_pages = not self.blocks.is_on_host(span.parent)
                if not span.host_copies:
                    self.blocks.add(span.run(_HOST))
                span.host_copies += 1

    def _learn(self, event: BlockStored, tier: Tier) -> None:
        """Work out the ids of the event's pages, if its tokens and its parent allow."""
        if not event.token_ids or len(event.token_ids) != len(event.block_hashes) * event.block_size:
            return
        if event.block_size != self._page_size:
            self.other_page_size = None if self.has_read_a_page else event.block_size
            return
        self.has_read_a_page, self.other_page_size = True, None
        content = event.content()
        if (parent := event.parent_block_hash) is None:
            self._spans.learn(event, content, root_span(self._root(event, content.salt)))
        elif before := self._spans.ending_with(parent) or self._find_parent(event, parent, tier):
            self._spans.learn(event, content, before)

    def _find_parent(self, orphan: BlockStored, parent: EngineHash, tier: Tier) -> Span | None:
        """Return the unknown parent of a store if a recent prompt explains it, and else open a gap."""
        if tier is not _DEVICE:
            return None
        if parent != self._last_orphan and self._learn_from_hit(parent):
            return self._spans.ending_with(parent)
        self._last_orphan = orphan.block_hashes[-1]
        # The hit has made unknown pages the most recently used, so they will outlast another turnover.
        self.gap = self.gap or "It has extended a prefix that its events had not shown."
        self._whole_at, self._lacks_copies = self._stores + self._pool_pages, True
        return None

    def _learn_from_hit(self, last_page: EngineHash) -> bool:
        """Add all that a hit up to this page proves to be held. Return False if no recent prompt has it."""
        hash_size = self._page_size if self.ends is None else self.ends.hash_size
        if (found := self.recent_prompts.find(last_page, hash_size)) is None:
            return False
        prefix, hashes = found
        if self.ends is not None:
            self.ends.on_hit(hashes, hash_size)
        self._store(prefix, _DEVICE, is_inferred=True)
        return True

    def _root(self, event: BlockStored, salt: str) -> bytes:
        # An adapter known only by its number must still not pass for the base model.
        adapter = event.lora_name or (f"#{event.lora_id}" if event.lora_id else "")
        return root_id(self._model, self.block_size, salt, adapter and self.adapter_key(adapter))

    def _is_in_chunks(self, event: BlockStored) -> bool:
        is_in_pages = len(event.token_ids) == len(event.block_hashes) * self._page_size
        return bool(event.token_ids and event.block_hashes) and not (is_in_pages and event.is_ever_removed)

    def _store_chunks(self, event: BlockStored) -> None:
        """Record chunks that the engine has copied to its host tier, if their parent is known."""
        content = event.content()
        tokens, count, before = content.tokens, len(event.block_hashes), event.parent_block_hash
        if content.marks or (count > 1 and len(event.token_ids) != count * event.block_size):
            return
        self.host_hides_removals |= not event.is_ever_removed
        stride = len(tokens) // count
        for index, name in enumerate(event.block_hashes):
            if before is None:
                anchor, parent = self._root(event, content.salt), NO_PARENT
            elif last := self.chunks.last_block_of(before):
                anchor = parent = last
            elif (span := self._spans.ending_with(before)) and not span.tail:
                anchor = parent = span.anchor
            else:
                return
            own = tokens[index * stride : (index + 1) * stride]
            self.chunks.store(name, own, anchor, parent, expires=not event.is_ever_removed)
            before = name

    def _remove_from_device(self, names: list[EngineHash]) -> None:
        """Count one copy fewer of each of these pages on the device."""
        for span in self._spans.covering(names):
            # Some copy of a page outlives the pages after it, so this one was a copy that we never saw.
            is_last_known = self._lacks_copies and span.device_copies == 1
            if not span.device_copies or (
                is_last_known and self.ends and self.ends.has_next_page(span.names[0])
            ):
                continue
            span.device_copies -= 1
            if not span.device_copies:
                self._on_last_copy_gone(span, _DEVICE)

    def _remove_from_host(self, names: list[EngineHash]) -> None:
        for span in self._spans.covering([name for name in names if not self.chunks.remove(name)]):
            if span.host_copies:
                span.host_copies -= 1
                if not span.host_copies:
                    self._on_last_copy_gone(span, _HOST)

    def _on_last_copy_gone(self, span: Span, tier: Tier) -> None:
        self.blocks.remove(span.run(tier))
        if not (span.device_copies or span.host_copies):
            self._spans.drop(span)
            if self.ends is not None:
                self.ends.on_page_gone(span.names[0])
