"""Prompts that the router believes a worker has cached, although no event has said so."""

import heapq
import itertools
from collections import defaultdict, deque

from kvroute_protocols.blocks import ID_BYTES
from kvroute_router.core.index.prompt_trie import Path, PromptTrie

MAX_SETTLING_PER_WORKER = 1024
# Repeats of one prompt add no blocks, so their number needs a bound of its own.
MAX_REMEMBERED_PROMPTS = 262_144


class UnconfirmedPrefixes:
    """Credits prompts to workers, either until a time or until an event batch has been indexed."""

    def __init__(self, max_entries: int, prune_target_ratio: float) -> None:
        self.trie = PromptTrie()
        self._max_entries = max_entries
        self._prune_target = int(max_entries * prune_target_ratio)
        self._serial = itertools.count()
        # A heap of (expiry, serial, row). An entry whose prompt is no longer remembered is skipped.
        self._expiring: list[tuple[float, int, int]] = []
        self._remembered: defaultdict[int, dict[int, Path]] = defaultdict(dict)
        self._settling: defaultdict[int, deque[tuple[int, Path]]] = defaultdict(deque)

    def remember(self, row: int, ids: bytes, until_s: float) -> None:
        """Credit a prompt until a time. When there are too many, the earliest expiry goes, deepest first."""
        if not ids:
            return
        serial = next(self._serial)
        self._remembered[row][serial] = self.trie.add(row, ids)[0]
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

    def forget(self, row: int) -> None:
        self.on_indexed(row, float("inf"))
        for path in self._remembered.pop(row, {}).values():
            self.trie.remove(row, path)

    def _drop_earliest(self) -> None:
        _, serial, row = heapq.heappop(self._expiring)
        if path := self._remembered[row].pop(serial, None):
            self.trie.remove(row, path)

    def _prune(self) -> None:
        while self._expiring and (excess := self.trie.num_entries - self._prune_target) > 0:
            _, serial, row = self._expiring[0]
            path = self._remembered[row].get(serial)
            if path is not None and self.trie.unshared_blocks(row, path) > excess:
                self._remembered[row][serial] = self.trie.add(row, path.chain()[: -excess * ID_BYTES])[0]
                self.trie.remove(row, path)
            else:
                self._drop_earliest()
