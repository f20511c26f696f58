"""Estimates how many pages of prompts a hybrid model's pool can keep for hits. No I/O.

All groups draw their blocks from one pool, so that depends on the traffic: short conversations spend more of
it on windows and states than long ones. The estimate scales what the present conversations take to the whole
pool. It leaves out whatever is older than all of them, since that is evicted first and costs them nothing.

A conversation hits only if its last point is there, and that is evicted before the rest of it. So in a pool
that has room for two and a half conversations, the half is of no use except for the others to grow into.
"""

import math

from kvroute_protocols.engines.events import WHOLE_PREFIX, EngineHash
from kvroute_worker.sidecar.hit_ends import HitEnds
from kvroute_worker.sidecar.pages import Pages

# The share of a pool that the router's admission leaves for its conversations to grow into.
_GROWTH_SHARE = 0.1


def usable_pages(pages: Pages, ends: HitEnds, page_size: int, pool_blocks: int | None) -> int:
    """Return the estimate, or 0 while no hit is possible.

    `pool_blocks` is None for a pool that is full. What it then holds is less than its size, by the blocks
    that running requests need besides.
    """
    is_full = pool_blocks is None
    if pool_blocks is None:
        pool_blocks = sum(page.device_copies for page in pages.values())
        pool_blocks += sum(group.copies.total() for group in ends.groups.values())
    states = ends.states
    end_pages = [name for name, state in states.items() if state.is_end]
    inner: set[EngineHash] = set()
    for name in end_pages:
        previous = pages[name].previous
        while previous is not None and previous in pages and previous not in inner:
            inner.add(previous)
            previous = pages[previous].previous
    # Each conversation has one last end.
    if not (last_ends := [name for name in end_pages if name not in inner]):
        return 0
    since = min(states[name].used_in for name in last_ends)
    usable = inner.union(last_ends)
    kept = len(usable) + sum(state.used_in >= since and name not in usable for name, state in states.items())
    recent_ends = {name for name in end_pages if states[name].used_in >= since}
    blocks = float(kept)
    for group in ends.groups.values():
        if group.needed_tokens >= WHOLE_PREFIX:
            covered = kept
        else:
            tokens = math.ceil(group.needed_tokens / group.block_size) * group.block_size
            covered = (
                sum(_own_tokens(pages, recent_ends, name, tokens, page_size) for name in recent_ends)
                // page_size
            )
        blocks += covered * page_size / group.block_size
    estimate = round(pool_blocks * len(usable) / blocks)
    # One conversation says nothing of what others will need. With many, a part of one does not matter.
    if is_full and 1 < len(last_ends) < 1 / _GROWTH_SHARE:
        whole = estimate - max(0, estimate - len(usable)) % _smallest_conversation(pages, last_ends)
        return min(estimate, math.ceil(whole / (1 - _GROWTH_SHARE)))
    return estimate


def _smallest_conversation(pages: Pages, last_ends: list[EngineHash]) -> int:
    """Return the fewest pages that one of these conversations adds to those before it."""
    seen: set[EngineHash] = set()
    sizes = []
    name: EngineHash | None
    for name in last_ends:
        before = len(seen)
        while name is not None and name in pages and name not in seen:
            seen.add(name)
            name = pages[name].previous
        sizes.append(len(seen) - before)
    return max(1, min(sizes))


def _own_tokens(pages: Pages, ends: set[EngineHash], name: EngineHash, window: int, page_size: int) -> int:
    """Return the tokens of the window before an end that the window of an earlier end does not cover."""
    tokens, previous = page_size, pages[name].previous
    window = min(window, pages[name].depth * page_size)
    while tokens < window and previous is not None and previous in pages and previous not in ends:
        tokens, previous = tokens + page_size, pages[previous].previous
    return min(tokens, window)
