"""Works out from a hybrid model's events at which pages a cache hit can end. No I/O.

The engine keeps its layers' caches in groups. One group of full attention ties hashes to tokens, and the
mirror follows it. A hit can end at one of its pages only if every other group holds enough before that point:
a window all of its tokens, a state the last block, and further full attention everything. A hash names a
prefix, and is the same in every group.
"""

import heapq
import itertools
import math
from collections import Counter, defaultdict

import msgspec

from kvroute_protocols.blocks import Tier
from kvroute_protocols.engines.events import WHOLE_PREFIX, BlockRemoved, BlockStored, EngineHash
from kvroute_worker.sidecar.held_blocks import HeldBlocks
from kvroute_worker.sidecar.pages import Pages, Span

MAX_GROUPS = 256


class _Links:
    """Which hash follows which, in both directions."""

    def __init__(self) -> None:
        self.before: dict[EngineHash, EngineHash] = {}
        self.after: dict[EngineHash, set[EngineHash]] = {}

    def add(self, earlier: EngineHash | None, later: EngineHash) -> None:
        if earlier is not None and later not in self.before:
            self.before[later] = earlier
            self.after.setdefault(earlier, set()).add(later)

    def drop(self, later: EngineHash) -> None:
        if (earlier := self.before.pop(later, None)) is not None:
            self.after[earlier].remove(later)
            if not self.after[earlier]:
                del self.after[earlier]


class Group:
    """The blocks that one group of layers holds."""

    def __init__(self, block_size: int, needed_tokens: int) -> None:
        self.block_size = block_size
        # How many tokens before a hit's end it must hold. With 0 it never stands in a hit's way.
        self.needed_tokens = needed_tokens
        self.copies: Counter[EngineHash] = Counter()
        # Only for blocks that are smaller than a page: their order within each page.
        self.links = _Links()


class PageState(msgspec.Struct, gc=False):
    """What the other groups hold up to one page."""

    # By group, the tokens that it holds without a break up to this page's end, as far as it needs them.
    held_tokens: tuple[int, ...] = ()
    is_end: bool = False
    # The number of the batch that last stored it, extended it, or made it an end.
    used_in: int = 0
    # How many stores have ended with it, and may yet be continued by the same request.
    open_stores: int = 0


class HitEnds:
    """Takes in a batch's changes, and on `update` marks in `blocks` the pages at which a hit can end."""

    def __init__(self, pages: Pages, blocks: HeldBlocks, page_size: int) -> None:
        self.groups: dict[int | None, Group] = {}
        self.states: defaultdict[EngineHash, PageState] = defaultdict(PageState)
        # What the events have shown that this rule does not cover, so that the marks are only an upper bound.
        self.unfollowed = ""
        self._pages, self._blocks, self._page_size = pages, blocks, page_size
        self._links = _Links()
        self._batch = 0
        self._changed: set[EngineHash] = set()
        self._unlinked: list[tuple[Group, list[EngineHash | None]]] = []
        self._has_new_group = False

    @property
    def is_hybrid(self) -> bool:
        return any(group.needed_tokens < WHOLE_PREFIX for group in self.groups.values())

    @property
    def num_blocks(self) -> int:
        return sum(len(group.copies) for group in self.groups.values())

    @property
    def hash_size(self) -> int:
        """The tokens from one of the engine's hashes to the next."""
        return math.gcd(self._page_size, *(group.block_size for group in self.groups.values()))

    def note_group(self, event: BlockStored) -> Group | None:
        """Return the store's group, which even a store without blocks announces."""
        group, size, needed = self.groups.get(event.group_idx), event.block_size, event.needed_tokens
        if group is None:
            if size <= 0 or len(self.groups) >= MAX_GROUPS:
                return None
            group = self.groups[event.group_idx] = Group(size, needed or 0)
            self._has_new_group = True
            if needed is None or (size % self._page_size and self._page_size % size):
                self._give_up(group, f"layers of the kind {str(event.kv_cache_spec_kind)[:40]!r}")
            elif (
                self._page_size < needed < WHOLE_PREFIX and math.ceil(needed / size) * size % self._page_size
            ):
                # Two prompts' stores can then make up a page between them, in an order that no event shows.
                self.unfollowed = "windows that begin inside a block"
        elif size != group.block_size and group.needed_tokens:
            self._give_up(group, "states that end inside a block")
        return group

    def on_group_stored(self, event: BlockStored) -> None:
        """Count each block as one more copy. The event lists only the blocks that were kept."""
        if event.tier is Tier.HOST:
            if (group := self.groups.get(event.group_idx)) and 0 < group.needed_tokens < WHOLE_PREFIX:
                self._give_up(group, "windows or states in host memory")
        elif group := self.note_group(event):
            group.copies.update(event.block_hashes)
            self._on_group_change(group, [event.parent_block_hash, *event.block_hashes])

    def on_group_removed(self, event: BlockRemoved) -> None:
        """Note that window or state blocks were evicted, and which pages' hits that may change."""
        if event.tier is Tier.HOST or (group := self.groups.get(event.group_idx)) is None:
            return
        for name in event.block_hashes:
            group.copies[name] -= 1
            if group.copies[name] <= 0:
                del group.copies[name]
                self._changed.update(self._pages_with(group, name))
                group.links.drop(name)

    def on_hit(self, hashes: list[EngineHash], hash_size: int) -> None:
        """Learn what a hit proves the groups to hold. `hashes` name its prefix every `hash_size` tokens."""
        for group in self.groups.values():
            if group.needed_tokens and group.block_size % hash_size == 0:
                step = group.block_size // hash_size
                held = hashes[step - 1 :: step][-group.needed_tokens // group.block_size :]
                group.copies.update(name for name in held if name not in group.copies)
                self._on_group_change(group, [None, *held])

    def on_hit_at(self, name: EngineHash) -> None:
        """Learn the same from the pages that are known, which say nothing of blocks smaller than a page."""
        chain: list[EngineHash] = [name]
        # By its depth, since faulty events could make a page its own ancestor.
        for _ in range(self._pages[name].depth - 1):
            if (previous := self._pages[chain[-1]].previous) is None or previous not in self._pages:
                return
            chain.append(previous)
        self.on_hit(chain[::-1], self._page_size)

    def find_unforeseen_hit(self, event: BlockStored) -> EngineHash | None:
        """Return the parent of a store of pages if the store proves a hit there, and it is no known end.

        A store either continues its request's last one, or begins where that request's hit ended.
        """
        if event.block_hashes and (last := self.states.get(event.block_hashes[-1])):
            last.open_stores += 1
        if (name := event.parent_block_hash) is None or (parent := self.states.get(name)) is None:
            return None
        was_open, parent.open_stores = parent.open_stores > 0, max(0, parent.open_stores - 1)
        return None if was_open or parent.is_end else name

    def on_pages_stored(self, event: BlockStored) -> None:
        for name in (event.parent_block_hash, *event.block_hashes) if self.is_hybrid else ():
            if name is not None and (page := self._pages.get(name)):
                self._links.add(page.previous, name)
                self.states[name].used_in = self._batch
                self._changed.add(name)

    def on_page_gone(self, name: EngineHash) -> None:
        self.states.pop(name, None)
        self._links.drop(name)

    def has_next_page(self, name: EngineHash) -> bool:
        return any(self._pages[each].device_copies for each in self._links.after.get(name, ()))

    def clear(self) -> None:
        """Forget every block. The groups stay, as the model is the same."""
        self.groups = {key: Group(old.block_size, old.needed_tokens) for key, old in self.groups.items()}
        self.states.clear()
        self._links, self._changed, self._unlinked = _Links(), set(), []

    def update(self) -> None:
        """Bring the marks up to date. A group's store can come before its pages', so this ends a batch."""
        self._link_small_blocks()
        if not self.is_hybrid:
            self._changed.clear()
            return
        if self._has_new_group:
            self._has_new_group, self._changed = False, set(self._pages)
            for name, page in self._pages.items():
                self.states[name].held_tokens = ()
                self._links.add(page.previous, name)
        # Parents go first, and a change is passed on to children for as long as it makes a difference.
        order, waiting = itertools.count(), self._changed
        queue = [(self._pages[name].depth, next(order), name) for name in waiting if name in self._pages]
        heapq.heapify(queue)
        while queue:
            name = heapq.heappop(queue)[2]
            if self._update_page(name, self._pages[name]):
                for child in self._links.after.get(name, ()):
                    if child not in waiting:
                        waiting.add(child)
                        heapq.heappush(queue, (self._pages[child].depth, next(order), child))
        waiting.clear()
        self._batch += 1

    def _update_page(self, name: EngineHash, page: Span) -> bool:
        """Work out a page's state from its parent's, and return whether its children's may change."""
        groups, state = self.groups.values(), self.states[name]
        if page.previous is None:
            # A prefix that is shorter than a window needs only what there is.
            before = tuple(group.needed_tokens for group in groups)
        else:
            parent = self.states.get(page.previous)
            before = parent.held_tokens if parent and parent.held_tokens else (0,) * len(groups)
        held, is_end, end_token = [], True, page.depth * self._page_size
        for group, tokens in zip(groups, before, strict=True):
            if end_token % group.block_size == 0:
                own = self._tokens_ending_with(group, name)
                tokens = min(group.needed_tokens, own + tokens if own >= self._page_size else own)
            elif group.needed_tokens:
                is_end = False
            is_end &= tokens >= group.needed_tokens
            held.append(tokens)
        if is_end != state.is_end:
            state.is_end, state.used_in = is_end, self._batch if is_end else state.used_in
            if not page.tail:
                self._blocks.mark_end(page.anchor, is_end)
        has_changed, state.held_tokens = tuple(held) != state.held_tokens, tuple(held)
        return has_changed

    def _tokens_ending_with(self, group: Group, name: EngineHash | None) -> int:
        """Return the tokens of the group's blocks that end with this page, counting back to its start."""
        tokens = 0
        while name is not None and name in group.copies and tokens < self._page_size:
            tokens += group.block_size
            name = group.links.before.get(name)
        return tokens

    def _on_group_change(self, group: Group, chain: list[EngineHash | None]) -> None:
        if group.block_size < self._page_size:
            self._unlinked.append((group, chain))
        else:
            self._changed.update(name for name in chain[1:] if name is not None)

    def _link_small_blocks(self) -> None:
        """Events give no positions. But kept blocks come in runs, and each run ends where a page does."""
        for group, chain in self._unlinked:
            for earlier, later in itertools.pairwise(chain):
                # The first is the store's parent, which is next to the others only if it was kept too.
                is_in_run = earlier in group.copies and earlier not in self._pages
                if is_in_run and later is not None and later in group.copies:
                    group.links.add(earlier, later)
            for name in chain[1:]:
                self._changed.update(self._pages_with(group, name) if name is not None else ())
        self._unlinked.clear()

    def _pages_with(self, group: Group, name: EngineHash) -> set[EngineHash]:
        """Return hashes among which are those of all pages that have this block in them."""
        found = last = {name}
        for _ in range(self._page_size // group.block_size - 1):
            if not (last := {each for earlier in last for each in group.links.after.get(earlier, ())}):
                break
            found = found | last
        return found

    def _give_up(self, group: Group, what: str) -> None:
        group.needed_tokens, self.unfollowed, self._has_new_group = 0, what, True
