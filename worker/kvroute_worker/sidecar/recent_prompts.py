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
    """A prompt's tokens and salt, and its block hashes once they are needed."""

    tokens: bytes
    salt: str
    hash_size: int = 0
    hashes: list[EngineHash] = []


class RecentPrompts:
    """Keeps the latest prompts, and hashes each as the engine would when it is first searched."""

    def __init__(self, page_size: int, events: EventFormat) -> None:
        self._page_size = page_size
        self._events = events
        self._prompts: deque[_Prompt] = deque()
        self._bytes = 0

    def add(self, tokens: bytes, salt: str) -> None:
        tokens = tokens[: len(tokens) // TOKEN_BYTES * TOKEN_BYTES]
        self._prompts.append(_Prompt(tokens, salt))
        self._bytes += len(tokens)
        while self._bytes > MAX_TOKENS * TOKEN_BYTES or len(self._prompts) > MAX_PROMPTS:
            self._bytes -= len(self._prompts.popleft().tokens)

    def clear(self) -> None:
        self._prompts.clear()
        self._bytes = 0

    def find(self, page: EngineHash, hash_size: int) -> tuple[BlockStored, list[EngineHash]] | None:
        """Look for a prompt with this page, in an engine that hashes every `hash_size` tokens.

        Returns the event that would have announced the page and all before it, and every hash up to there.
        """
        step = self._page_size // hash_size
        for prompt in reversed(self._prompts):
            if prompt.hash_size != hash_size:
                prompt.hash_size = hash_size
                prompt.hashes = [*self._events.hash_pages(prompt.tokens, prompt.salt, hash_size)]
            if page in (page_hashes := prompt.hashes[step - 1 :: step]):
                count = page_hashes.index(page) + 1
                event = BlockStored(
                    block_hashes=page_hashes[:count],
                    token_ids=[*unpack_tokens(prompt.tokens[: count * self._page_size * TOKEN_BYTES])],
                    block_size=self._page_size,
                    cache_salt=prompt.salt,
                )
                return event, prompt.hashes[: count * step]
        return None
