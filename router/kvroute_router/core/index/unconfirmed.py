"""Prompts that the router believes a worker has cached, although no event has said so."""

import heapq
import itertools
from collections import OrderedDict, defaultdict, deque

from kvroute_protocols.blocks import ID_BYTES
from kvroute_router.core.index.prompt_trie import Path, PromptTrie

MAX_SETTLING_PER_WORKER = 1024
# Repeats of one prompt add no blocks, so their number needs a bound of its own.
MAX_REMEMBERED_PROMPTS = 262_144


class UnconfirmedPrefixes:
    """Credits prompts to workers, either until a time or until an event batch has been indexed.

    Where a worker's events are followed but do not show a prompt, they still show when it must be gone. The
    least recently used block is evicted first, so that is once as many have gone as were held at the time.
    """

    def __init__(self, max_entries: int, prune_target_ratio: float) -> None:
        self.trie = PromptTrie()
        self._max_entries = max_entries
        self._prune_target = int(max_entries * prune_target_ratio)
        self._serial = itertools.count()
        # A heap of (expiry, serial, row). An entry whose prompt is no longer remembered is skipped.
        self._expiring: list[tuple[float, int, int]] = []
        # By row and serial, the oldest first: a prompt, and the count of evictions at which it is gone.
        self._remembered: defaultdict[int, OrderedDict[int, tuple[Path, int]]] = defaultdict(OrderedDict)
        # By row: that count for a prompt that is remembered now.
        self._gone_at: dict[int, int] = {}
        self._settling: defaultdict[int, deque[tuple[int, Path]]] = defaultdict(deque)

    def remember(self, row: int, ids: bytes, until_s: float) -> None:
        """Credit a prompt until a time. When there are too many, the earliest expiry goes, deepest first."""
        if not ids:
            return
        serial = next(self._serial)
        self._remembered[row][serial] = self.trie.add(row, ids)[0], self._gone_at.get(row, 1)
        heapq.heappush(self._expiring, (until_s, serial, row))
        if len(self._expiring) > MAX_REMEMBERED_PROMPTS:
            self._drop_earliest()
        if self.trie.num_entries > self._max_entries:
            self._prune()

    def expire(self, now: float) -> None:
        while self._expiring and self._expiring[0][0] <= now:
            self._drop_earliest()

    def await_events(self, row: int, ids: bytes, seq: int) -> None:
        """Credit a prompt until the index has applied the worker's event batch `seq`."""
        settling = self._settling[row]
        settling.append((seq, self.trie.add(row, ids)[0]))
        if len(settling) > MAX_SETTLING_PER_WORKER:
            self.trie.remove(row, settling.popleft()[1])

    def on_indexed(self, row: int, seq: float) -> None:
        settling = self._settling.get(row)
        while settling and settling[0][0] <= seq:
            self.trie.remove(row, settling.popleft()[1])

    def on_evicted(self, row: int, evicted_blocks: int, held_blocks: int) -> None:
        """Take in how many blocks a worker has evicted in all, and how many it now holds."""
        self._gone_at[row] = evicted_blocks + max(1, held_blocks)
        remembered = self._remembered.get(row)
        while remembered and next(iter(remembered.values()))[1] <= evicted_blocks:
            self.trie.remove(row, remembered.popitem(last=False)[1][0])

    def forget(self, row: int) -> None:
        self.on_indexed(row, float("inf"))
        self._gone_at.pop(row, None)
        for path, _ in self._remembered.pop(row, {}).values():
            self.trie.remove(row, path)

    def _drop_earliest(self) -> None:
        _, serial, row = heapq.heappop(self._expiring)
        if entry := self._remembered[row].pop(serial, None):
            self.trie.remove(row, entry[0])

    def _prune(self) -> None:
        """Forget the prompts that expire first, or only the end of one, until the rest fit."""
        while self._expiring and (excess := self.trie.num_entries - self._prune_target) > 0:
            _, serial, row = self._expiring[0]
            path, gone_at = self._remembered[row].get(serial, (None, 0))
            if path is not None and self.trie.unshared_blocks(row, path) > excess:
                shorter = self.trie.add(row, path.chain()[: -excess * ID_BYTES])[0]
                self._remembered[row][serial] = shorter, gone_at
                self.trie.remove(row, path)
            else:
                self._drop_earliest()
