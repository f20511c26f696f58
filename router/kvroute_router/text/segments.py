"""Tokenize a chat piece by piece, so that a later turn pays only for its new messages.

A tokenizer first finds its (unnormalized) added tokens, and treats the text between them as separate pieces.
So a cut just before such a token changes no id, provided that the token is certain to be found there and that
no token looks across the cut. Each segment keeps its leading added token, and with it whatever depends on
following one (stripped spaces, or SentencePiece's space at the very start only).
"""

import re
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from itertools import islice, pairwise

import numpy as np

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_router.text.tokenizer import Tokenizer
from kvroute_router.text.windows import check_tokens

CACHE_BYTES = 64 * 2**20
_ENTRY_OVERHEAD_BYTES = 320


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
    """Caches the ids of a prompt's segments, apart for each salt, since a shared hit would show in timing."""

    def __init__(self, tokenizer: Tokenizer, markup: str, capacity_bytes: int = CACHE_BYTES) -> None:
        """Cut only at the tokens that `markup` mentions, since searching for thousands would be slow."""
        self._tokenizer = tokenizer
        cuts = [token for token in safe_cuts(tokenizer) if token in markup]
        self._cuts = re.compile("|".join(map(re.escape, cuts))) if cuts else None
        self._cut_ids = [each for each, token in tokenizer.added_tokens.items() if token.content in cuts]
        self._capacity_bytes = capacity_bytes
        self._entries: OrderedDict[tuple[str, str], bytes] = OrderedDict()
        self._lock = threading.Lock()
        self.size_bytes = 0

    def split(self, text: str, limit: int | None = None) -> list[str]:
        """Cut a text into segments. Each cut is a token, so more than `limit` raise PromptTooLongError."""
        if self._cuts is None:
            return [text]
        cuts = [cut.start() for cut in islice(self._cuts.finditer(text), limit and limit + 1)]
        check_tokens(len(cuts) * TOKEN_BYTES, limit)
        return [text[start:end] for start, end in pairwise([0, *cuts, len(text)]) if start < end]

    def uncached_chars(self, segments: list[str], salt: str) -> int:
        return sum([len(segment) for segment in segments if (salt, segment) not in self._entries])

    def encode(self, segments: list[str], salt: str) -> list[bytes]:
        if self._cuts is None:
            return [self._tokenizer.encode(segment) for segment in segments]
        return [self._encode_one((salt, segment)) for segment in segments]

    async def encode_elsewhere(
        self, segments: list[str], salt: str, tokenize: Callable[[str], Awaitable[bytes]]
    ) -> list[bytes]:
        """Have all new segments tokenized in one call. Raise ValueError if its ids do not cut as they do."""
        known = {segment: self.find((salt, segment)) for segment in segments}
        if new := [segment for segment, ids in known.items() if not ids]:
            packed = await tokenize("".join(new))
            cuts = np.flatnonzero(np.isin(np.frombuffer(packed, np.uint32), self._cut_ids)) * TOKEN_BYTES
            starts = sorted({0, *cuts.tolist(), len(packed)})
            for segment, (start, end) in list(zip(new, pairwise(starts), strict=True)):
                known[segment] = self.keep((salt, segment), packed[start:end])
        return [known[segment] for segment in segments]

    def _encode_one(self, key: tuple[str, str]) -> bytes:
        return self.find(key) or self.keep(key, self._tokenizer.encode(key[1]))

    def find(self, key: tuple[str, str]) -> bytes:
        with self._lock:
            if ids := self._entries.get(key, b""):
                self._entries.move_to_end(key)
        return ids

    def keep(self, key: tuple[str, str], ids: bytes) -> bytes:
        size_bytes = _entry_bytes(key, ids)
        with self._lock:
            # One huge segment must not push out everyone's conversations.
            if self._cuts and key not in self._entries and size_bytes <= self._capacity_bytes // 8:
                self._entries[key] = ids
                self.size_bytes += size_bytes
                while self.size_bytes > self._capacity_bytes:
                    self.size_bytes -= _entry_bytes(*self._entries.popitem(last=False))
        return ids


def _entry_bytes(key: tuple[str, str], ids: bytes) -> int:
    # Not sys.getsizeof: that grows when a string caches its UTF-8 form, which tokenizing makes it do.
    chars = len(key[1])
    return _ENTRY_OVERHEAD_BYTES + len(ids) + (chars if key[1].isascii() else 4 * chars)
