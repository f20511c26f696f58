"""Tokenize a chat piece by piece, so that a later turn pays only for its new messages.

A tokenizer first finds its (unnormalized) added tokens, and treats the text between them as separate pieces.
So a cut just before such a token changes no id, provided that the token is certain to be found there and that
no token looks across the cut. Each segment keeps its leading added token, and with it whatever depends on
following one (stripped spaces, or SentencePiece's space at the very start only).
"""

import re
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from hashlib import sha256
from itertools import islice, pairwise

import numpy as np

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_router.text.tokenizer import Tokenizer
from kvroute_router.text.windows import check_tokens

CACHE_BYTES = 64 * 2**20
# A segment that has not been used for this long makes way for new ones, even if there is room.
IDLE_S = 600.0
_ENTRY_OVERHEAD_BYTES = 320
# A segment up to this length is its own key.
_MAX_PLAIN_CHARS = 32
_MISSING = b"", 0.0

SegmentKey = tuple[str, str | bytes]


def safe_cuts(tokenizer: Tokenizer) -> list[str]:
    """Return the added tokens before which any text can be cut without changing its ids."""
    added = tokenizer.added_tokens.values()
    if not tokenizer.is_deterministic or any(token.single_word for token in added):
        return []
    literal = [token for token in added if token.content and not token.normalized]
    firsts = {token.content[0] for token in literal}
    # A cut is unsafe where another token could be under way, or could start and swallow the space before it.
    rivals = {token.content for token in literal if token.lstrip}
    for token in literal:
        rivals.update(token.content[i:] for i in range(1, len(token.content)) if token.content[i] in firsts)
    return [
        token.content
        for token in literal
        if not token.content[0].isspace()
        and not any(rival.startswith(token.content) or token.content.startswith(rival) for rival in rivals)
    ]


class SegmentCache:
    """Caches the ids of a prompt's segments, apart for each salt, since a shared hit would show in timing.

    It holds no long text, only digests, so a conversation takes little more here than its packed ids do.
    """

    def __init__(self, tokenizer: Tokenizer, markup: str, capacity_bytes: int = CACHE_BYTES) -> None:
        """Cut only at the tokens that `markup` mentions, since searching for thousands would be slow."""
        self._tokenizer = tokenizer
        cuts = [token for token in safe_cuts(tokenizer) if token in markup]
        self._cuts = re.compile("|".join(map(re.escape, cuts))) if cuts else None
        self._cut_ids = [each for each, token in tokenizer.added_tokens.items() if token.content in cuts]
        # How far after a cut the text must be known, to be sure that the cut is there.
        self.cut_chars = max(map(len, cuts), default=0)
        self.capacity_bytes = capacity_bytes
        # The ids, and when they were last used. The least recently used come first.
        self._entries: OrderedDict[SegmentKey, tuple[bytes, float]] = OrderedDict()
        self._lock = threading.Lock()
        self.size_bytes = 0

    def split(self, text: str, limit: int | None = None) -> list[str]:
        """Cut a text into segments. Each cut is a token, so more than `limit` raise PromptTooLongError."""
        if self._cuts is None:
            return [text]
        cuts = list(map(re.Match.start, islice(self._cuts.finditer(text), limit and limit + 1)))
        check_tokens(len(cuts) * TOKEN_BYTES, limit)
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)]) if start < end]

    def find(self, segments: list[str], salt: str) -> list[bytes]:
        """Return the ids of each segment, which are empty if it is not cached."""
        found, entries, now = [], self._entries, time.monotonic()
        for key in [_key(segment, salt) for segment in segments] if self._cuts else ():
            with self._lock:
                if ids := entries.get(key, _MISSING)[0]:
                    entries[key] = ids, now
                    entries.move_to_end(key)
            found.append(ids)
        return found or [b""] * len(segments)

    def encode(self, segments: list[str], salt: str, found: list[bytes] | None = None) -> list[bytes]:
        """Return the ids of each segment. `found` is what `find` has returned for them, if it was asked."""
        new: dict[str, bytes] = {}
        found = self.find(segments, salt) if found is None else found
        for segment, ids in zip(segments, found, strict=True):
            if not ids and segment not in new:
                new[segment] = self.keep(segment, salt, self._tokenizer.encode(segment))
        return [ids or new[segment] for segment, ids in zip(segments, found, strict=True)]

    async def encode_elsewhere(
        self, segments: list[str], salt: str, tokenize: Callable[[str], Awaitable[bytes]]
    ) -> list[bytes]:
        """Have all new segments tokenized in one call. Raise ValueError if its ids do not cut as they do."""
        known = dict(zip(segments, self.find(segments, salt), strict=True))
        if new := [segment for segment, ids in known.items() if not ids]:
            packed = await tokenize("".join(new))
            cuts = np.flatnonzero(np.isin(np.frombuffer(packed, np.uint32), self._cut_ids)) * TOKEN_BYTES
            starts = sorted({0, *cuts.tolist(), len(packed)})
            for segment, (start, end) in list(zip(new, pairwise(starts), strict=True)):
                known[segment] = self.keep(segment, salt, packed[start:end])
        return [known[segment] for segment in segments]

    def keep(self, segment: str, salt: str, ids: bytes) -> bytes:
        """Cache a segment's ids, and return them."""
        # One huge segment must not push out everyone's conversations.
        if not self._cuts or _ENTRY_OVERHEAD_BYTES + len(ids) > self.capacity_bytes // 8:
            return ids
        key, entries, now = _key(segment, salt), self._entries, time.monotonic()
        with self._lock:
            if key not in entries:
                entries[key] = ids, now
                self.size_bytes += _ENTRY_OVERHEAD_BYTES + len(ids)
            # Those that have idled go a few at a time, so the cache follows the working set without a pause.
            for _ in range(2):
                if len(entries) > 1 and next(iter(entries.values()))[1] < now - IDLE_S:
                    self._drop_oldest()
            while self.size_bytes > self.capacity_bytes:
                self._drop_oldest()
        return ids

    def _drop_oldest(self) -> None:
        self.size_bytes -= _ENTRY_OVERHEAD_BYTES + len(self._entries.popitem(last=False)[1][0])


def _key(segment: str, salt: str) -> SegmentKey:
    if len(segment) <= _MAX_PLAIN_CHARS:
        return salt, segment
    return salt, sha256(segment.encode("utf-8", "surrogatepass")).digest()
