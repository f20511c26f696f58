"""Prompts that routers have just sent to SGLang, to explain a store whose parent we never saw. No I/O.

SGLang cannot be asked to report a hit. But it names a page by a SHA-256 chain over the tokens, and holds
every ancestor of a page that it holds. So a prompt whose chain contains the unknown parent gives the whole
prefix. If a release hashes otherwise, no prompt matches and nothing wrong is learned.
"""

from collections import deque
from hashlib import sha256

import msgspec

from kvroute_protocols.blocks import TOKEN_BYTES, unpack_tokens
from kvroute_worker.sidecar.events import BlockStored, EngineHash

# Hashing them all, which only an unknown parent brings about, takes about a second with one-token pages.
MAX_TOKENS = 2**20
MAX_PROMPTS = 1024
_HASH_BYTES = 8


class _Prompt(msgspec.Struct):
    tokens: bytes
    salt: str
    page_hashes: bytes | None = None


class RecentPrompts:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._prompts: deque[_Prompt] = deque()
        self._bytes = 0

    def add(self, tokens: bytes, salt: str) -> None:
        self._prompts.append(_Prompt(tokens, salt))
        self._bytes += len(tokens)
        while self._bytes > MAX_TOKENS * TOKEN_BYTES or len(self._prompts) > MAX_PROMPTS:
            self._bytes -= len(self._prompts.popleft().tokens)

    def clear(self) -> None:
        self._prompts.clear()
        self._bytes = 0

    def store_ending_in(self, page: EngineHash) -> BlockStored | None:
        """The event that would have announced `page` and all before it."""
        if not isinstance(page, int) or not -(2**63) <= page < 2**63:
            return None
        wanted = page.to_bytes(_HASH_BYTES, "big", signed=True)
        for prompt in reversed(self._prompts):
            if prompt.page_hashes is None:
                prompt.page_hashes = self._hash(prompt)
            hashes, at = prompt.page_hashes, prompt.page_hashes.find(wanted)
            if at >= 0 and at % _HASH_BYTES == 0:
                starts = range(0, at + 1, _HASH_BYTES)
                tokens = prompt.tokens[: len(starts) * self._page_size * TOKEN_BYTES]
                return BlockStored(
                    block_hashes=[int.from_bytes(hashes[n : n + _HASH_BYTES], signed=True) for n in starts],
                    token_ids=[*unpack_tokens(tokens)],
                    block_size=self._page_size,
                    cache_salt=prompt.salt,
                )
        return None

    def _hash(self, prompt: _Prompt) -> bytes:
        digest = sha256(b"sglang-cache-salt-v1\0" + prompt.salt.encode()).digest() if prompt.salt else b""
        stride, hashes = self._page_size * TOKEN_BYTES, bytearray()
        for end in range(stride, len(prompt.tokens) + 1, stride):
            digest = sha256(digest + prompt.tokens[end - stride : end]).digest()
            hashes += digest[:_HASH_BYTES]
        return bytes(hashes)
