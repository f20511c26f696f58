"""Prompts that routers have just sent to an engine, to explain a store whose parent we never saw. No I/O.

An engine names a page by a chain of hashes over the tokens, and holds every ancestor of a page that it holds.
So a prompt whose chain contains the unknown parent gives the whole prefix. If a release hashes otherwise, no
prompt matches and nothing wrong is learned.
"""

from collections import deque

import msgspec

from kvroute_protocols.blocks import TOKEN_BYTES, unpack_tokens
from kvroute_protocols.engines.events import BlockStored, EngineHash, EventFormat

# Hashing them all, which only an unknown parent brings about, takes about a second with one-token pages.
MAX_TOKENS = 2**20
MAX_PROMPTS = 1024


class _Prompt(msgspec.Struct):
    tokens: bytes
    salt: str
    page_hashes: list[EngineHash] | None = None


class RecentPrompts:
    """Keeps the latest prompts, and hashes each as the engine would when it is first searched."""

    def __init__(self, page_size: int, events: EventFormat) -> None:
        self._page_size = page_size
        self._events = events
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
        """Return the event that would have announced `page` and all before it, if a prompt has that page."""
        for prompt in reversed(self._prompts):
            if prompt.page_hashes is None:
                prompt.page_hashes = [*self._events.hash_pages(prompt.tokens, prompt.salt, self._page_size)]
            if page in prompt.page_hashes:
                count = prompt.page_hashes.index(page) + 1
                return BlockStored(
                    block_hashes=prompt.page_hashes[:count],
                    token_ids=[*unpack_tokens(prompt.tokens[: count * self._page_size * TOKEN_BYTES])],
                    block_size=self._page_size,
                    cache_salt=prompt.salt,
                )
        return None
