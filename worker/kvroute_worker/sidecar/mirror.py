"""What an engine's events say it has cached, in our block ids. No I/O.

The engine's unit is called a page here. Small pages are gathered into blocks, and a block is held wherever
its last page is.
"""

from collections import Counter

import msgspec

from kvroute_protocols.blocks import NO_PARENT, TOKEN_BYTES, Run, Tier, hash_blocks, pack_tokens, root_id
from kvroute_protocols.messages import BlockEvent
from kvroute_worker.blocks.changes import ChangeLog, chain_runs
from kvroute_worker.sidecar.events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EngineHash,
    decode_batch,
)

# With SGLang's one-token pages as blocks, every router would hash and index each token on its own.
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
    def __init__(self, model: str, page_size: int) -> None:
        self.block_size = block_size_for(page_size)
        # What has gone missing since the engine's cache was last empty; "" if nothing has.
        self.loss = ""
        self.unreadable_events = 0
        # Layers with a sliding window or a state have caches of their own, which a hit also needs.
        self.has_other_groups = False
        # The page size in the events, for as long as none has had ours.
        self.other_page_size: int | None = None
        self._model = model
        self._page_size = page_size
        self._size_confirmed = False
        self._group: int | None = None
        self._reloads: Counter[str] = Counter()
        self._pages: dict[EngineHash, _Page] = {}
        # By tier: how many pages give each id, and its parent.
        self._copies: list[Counter[bytes]] = [Counter() for _ in Tier]
        self._parents: list[dict[bytes, bytes]] = [{} for _ in Tier]
        self._changes = ChangeLog()

    def adapter_key(self, name: str) -> str:
        return f"{name}#{self._reloads[name]}" if name in self._reloads else name

    def retire_adapter(self, name: str) -> None:
        """Whatever has this name next has other weights, and must not match the blocks of this one."""
        self._reloads[name] += 1

    def apply(self, payload: bytes) -> None:
        for event in decode_batch(payload):
            if event is None:
                self.unreadable_events += 1
                self.loss = "One of its events could not be read."
            elif isinstance(event, AllBlocksCleared):
                self.clear()
            elif (tier := event.tier) is not None and self._is_followed(event):
                if isinstance(event, BlockStored):
                    self._store(event, tier)
                else:
                    self._remove(event, tier)
        if len(self._pages) > MAX_PAGES:
            self.clear(f"Its events named over {MAX_PAGES:,} pages without removing them.")

    def clear(self, loss: str = "") -> None:
        """Without a `loss`, the engine's cache is known to be empty too."""
        self.loss = loss
        self._pages.clear()
        for tier in Tier:
            self._copies[tier].clear()
            self._parents[tier].clear()
        self._changes.clear()

    def take_events(self) -> list[BlockEvent]:
        return self._changes.take_events()

    def snapshot(self) -> list[Run]:
        return [run for tier in Tier for run in chain_runs(self._parents[tier].copy(), tier)]

    def retell(self) -> None:
        """Make the next events describe everything, for a listener that starts from nothing."""
        self._changes = ChangeLog()
        for tier in Tier:
            for block_id, parent in self._parents[tier].items():
                self._changes.store(tier, block_id, parent)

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
            self._learn(event)
        for engine_hash in event.block_hashes:
            if page := self._pages.get(engine_hash):
                self._count(page, tier, 1)

    def _learn(self, event: BlockStored) -> None:
        """Work out the ids of the event's pages, if its tokens and its parent allow."""
        if not event.token_ids or len(event.token_ids) != len(event.block_hashes) * event.block_size:
            return
        if event.block_size != self._page_size:
            self.other_page_size = None if self._size_confirmed else event.block_size
            return
        self._size_confirmed, self.other_page_size = True, None
        salt, marks = event.salt_and_marks()
        if event.parent_block_hash is None:
            # An adapter known only by its number must still not pass for the base model.
            adapter = event.lora_name or (f"#{event.lora_id}" if event.lora_id else "")
            anchor = root_id(self._model, self.block_size, salt, adapter and self.adapter_key(adapter))
            tail, parent = b"", NO_PARENT
        elif before := self._pages.get(event.parent_block_hash):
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

    def _remove(self, event: BlockRemoved, tier: Tier) -> None:
        for engine_hash in event.block_hashes:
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
        if page.tail:
            return
        block_id, copies = page.anchor, self._copies[tier]
        copies[block_id] += change
        if not copies[block_id]:
            del copies[block_id]
            self._changes.remove(tier, block_id, self._parents[tier].pop(block_id))
        elif block_id not in self._parents[tier]:
            self._parents[tier][block_id] = page.parent
            self._changes.store(tier, block_id, page.parent)


def _pack(token_ids: list[int | tuple[int, int]]) -> bytes:
    try:
        return pack_tokens(token_ids)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        # Pairs, or SGLang's stand-ins for media, which lie outside any vocabulary.
        return pack_tokens((each if isinstance(each, int) else each[0]) % 2**32 for each in token_ids)
