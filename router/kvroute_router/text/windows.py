"""Tokenize a long text a window at a time, with the ids that it would have had as a whole.

A tokenizer takes hundreds of bytes for each token while it works, and cannot be interrupted. Between windows,
other prompts get their turn, and the work ends if the client has left or the prompt is already too long.

A window ends at the end of a word, and only if the tokenizer shows that the text after that point leaves the
ids before it alone. The next window starts a little earlier and drops the ids of that overlap, so whatever a
tokenizer does at the start of a text, such as adding a space, is not done again.
"""

import asyncio
import os
import re
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_router.text.tokenizer import Tokenizer

WINDOW_CHARS = 32 * 1024
# Text with no end of a word in it has to be tokenized in one piece.
MAX_UNBROKEN_BYTES = 2**20 + 2**18
# Longer than any token.
OVERLAP_CHARS = 256
_WORD_END = re.compile(r"\w\W|\S ")

# Long prompts have threads of their own, which leave a core to the event loop and short prompts.
LONG_PROMPT_THREADS = ThreadPoolExecutor(max(1, min(8, (os.cpu_count() or 1) - 1)), "kvroute-long-prompt")
# An unbroken stretch can take seconds and hundreds of megabytes, so there is one at a time.
_UNBROKEN_THREAD = ThreadPoolExecutor(1, "kvroute-unbroken-prompt")


class PromptTooLongError(Exception):
    """The text was not read to its end. The message says what it has too much of."""


class _Cut(NamedTuple):
    """A place where a text can be cut, and the overlap before it that both windows must tokenize alike."""

    overlap_start: int
    at: int
    overlap_ids: bytes


class Windows(NamedTuple):
    """A text's packed ids, the cuts between its windows, and how many bytes of the ids come before each."""

    ids: bytes = b""
    cuts: tuple[_Cut, ...] = (_Cut(0, 0, b""),)
    sizes: tuple[int, ...] = (0,)

    def up_to(self, num_chars: int) -> "Windows":
        """Return the windows that any text has which begins with this many of the same characters."""
        count = max(1, sum(cut.at + OVERLAP_CHARS < num_chars for cut in self.cuts))
        return Windows(self.ids[: self.sizes[count - 1]], self.cuts[:count], self.sizes[:count])


NO_WINDOWS = Windows()


def check_tokens(packed_bytes: int, limit: int | None) -> None:
    """Raise PromptTooLongError if this many bytes of packed ids are more than `limit` tokens."""
    if limit is not None and packed_bytes // TOKEN_BYTES > limit:
        raise PromptTooLongError("the prompt has more")


async def encode_in_windows(
    tokenizer: Tokenizer, text: str, executor: Executor | None, limit: int | None, known: Windows = NO_WINDOWS
) -> Windows:
    """Tokenize a long text from the end of the `known` windows. Past `limit`, raise PromptTooLongError."""
    run, threads = asyncio.get_running_loop().run_in_executor, executor or LONG_PROMPT_THREADS
    ids, cuts, sizes = bytearray(known.ids), list(known.cuts), list(known.sizes)
    while cuts[-1].at < len(text):
        check_tokens(len(ids), limit)
        end = await run(threads, _next_cut, tokenizer, text, cuts[-1].at)
        while True:
            window = text[cuts[-1].overlap_start : end.at]
            is_unbroken = len(window) > 2 * WINDOW_CHARS
            if is_unbroken and len(window.encode()) > MAX_UNBROKEN_BYTES:
                raise _unbroken()
            thread = _UNBROKEN_THREAD if is_unbroken and executor is None else threads
            found = await run(thread, tokenizer.encode, window)
            if found.startswith(cuts[-1].overlap_ids):
                break
            # Text further on has changed the ids before the cut after all.
            del cuts[-1], sizes[-1], ids[sizes[-1] :]
        ids += found[len(cuts[-1].overlap_ids) :]
        cuts.append(end)
        sizes.append(len(ids))
    return Windows(bytes(ids), tuple(cuts), tuple(sizes))


def _next_cut(tokenizer: Tokenizer, text: str, start: int) -> _Cut:
    """Return the next place to cut: the end of a word where the text after it changes no token."""
    stop = min(len(text), start + MAX_UNBROKEN_BYTES)
    # The overlap starts at the end of a word too: how a long run is tokenized depends on where it starts.
    overlap_start = _word_end(text, start + WINDOW_CHARS, stop)
    while (at := _word_end(text, overlap_start + OVERLAP_CHARS, stop)) < stop:
        if at - overlap_start <= WINDOW_CHARS:
            ids = tokenizer.encode(text[overlap_start:at])
            if ids and tokenizer.encode(text[overlap_start : at + OVERLAP_CHARS]).startswith(ids):
                return _Cut(overlap_start, at, ids)
        overlap_start = at
    if stop < len(text):
        raise _unbroken()
    return _Cut(stop, stop, b"")


def _word_end(text: str, start: int, stop: int) -> int:
    # In parts, since a search holds the GIL.
    for part in range(start, stop, WINDOW_CHARS):
        if found := _WORD_END.search(text, part, min(stop, part + WINDOW_CHARS + 1)):
            return found.start() + 1
    return stop


def _unbroken() -> PromptTooLongError:
    return PromptTooLongError(
        f"the prompt runs on without a break between words for over the limit of {MAX_UNBROKEN_BYTES:,} bytes"
    )
