"""Keeps the prefixes that clients have pinned from being evicted."""

import asyncio
from collections import Counter

from kvroute_protocols.blocks import split_ids
from kvroute_worker.blocks.block_cache import BlockCache

MAX_PINS = 1024
MAX_PIN_TTL_S = 3600.0


class Pins:
    """Holds each pinned prefix until it expires, and all of them within a share of the pool."""

    def __init__(self, cache: BlockCache, max_share: float) -> None:
        self._cache = cache
        self._max_blocks = int(max_share * cache.num_blocks)
        self._timers: dict[bytes, asyncio.TimerHandle] = {}
        self._blocks: Counter[bytes] = Counter()

    @property
    def num_blocks(self) -> int:
        return len(self._blocks)

    def add(self, packed_ids: bytes, ttl_s: float) -> None:
        """Pin as many of the leading cached blocks as the cap allows. Earlier pins are never cut short."""
        ids = split_ids(packed_ids)
        del ids[self._cache.match(ids) :]
        already_pinned = sum(block_id in self._blocks for block_id in ids)
        del ids[already_pinned + self._max_blocks - len(self._blocks) :]
        if not ids or not ttl_s > 0:
            return
        loop, prefix = asyncio.get_running_loop(), b"".join(ids)
        until = loop.time() + min(ttl_s, MAX_PIN_TTL_S)
        if earlier := self._timers.get(prefix):
            until = max(until, earlier.when())
            earlier.cancel()
        elif len(self._timers) < MAX_PINS:
            self._blocks.update(ids)
            self._cache.pin(ids)
        else:
            return
        self._timers[prefix] = loop.call_at(until, self._release, prefix)

    def clear(self) -> None:
        for prefix in list(self._timers):
            self._release(prefix)

    def _release(self, prefix: bytes) -> None:
        self._timers.pop(prefix).cancel()
        ids = split_ids(prefix)
        self._blocks -= Counter(ids)
        self._cache.unpin(ids)
