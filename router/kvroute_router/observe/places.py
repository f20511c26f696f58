"""Finds where each message and tool of a request lies among its prompt's tokens.

The tokens are turned back into text, and each part is searched for there. So it does not matter who made the
tokens, with which template, or from which API.
"""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from kvroute_protocols.apis.outline import NEEDLE_BYTES, PLAIN_PLACE, Outline, Part
from kvroute_protocols.blocks import TOKEN_BYTES, unpack_tokens
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.text.model import TextModel

# Reading this many takes about 10 ms. Beyond it, places are found by proportion.
MAX_READ_TOKENS = 2**18
# Templates put no more than this between two messages, unless it is a tool or a call.
_MARKUP_BYTES = 96
# Searching all the rest for every part that a template leaves out would be quadratic.
_MAX_MISSES, _MAX_MISSED_BYTES = 32, 16384
# So little text may be all markup.
_SHORT_TEXT_BYTES = 1024
# No vocabulary is this large, and four bytes of text never make a smaller number.
_LOWEST_TEXT_TOKEN = 2**24
_TOOL_OPENING_BYTES = len('{"type": "function", "function": {')


class MatchEnd(msgspec.Struct, gc=False):
    """Where the prompt stops being like any earlier one, to the block."""

    token: int
    # The part of the request that the first new block begins in, such as `system`, `tools[2]` or
    # `messages[5]`. It is None if all the parts matched.
    place: str | None = None
    # The block may reach into later parts, and the difference may be in those.
    through_place: str | None = None
    # The same two as indexes into the client's list of messages or items, where they are in it.
    message: int | None = None
    through_message: int | None = None
    num_messages: int | None = None
    # The router could not read the tokens, and went by the parts' sizes.
    is_approximate: bool = False


class Span(NamedTuple):
    """Where a part lies in the prompt's text, in bytes."""

    start: int
    end: int


class _Spellings(dict[int, bytes]):
    """Maps each token to its bytes, on first use. A token that stands for an image has none."""

    def __init__(self, text: TextModel) -> None:
        self._pieces, self._vocab_size = text.pieces, text.tokenizer.vocab_size

    def __missing__(self, token: int) -> bytes:
        if token >= self._vocab_size:
            return b""
        piece = self._pieces[token]
        self[token] = spelling = piece.encode() if isinstance(piece, str) else piece
        return spelling


_spellings: WeakKeyDictionary[TextModel, _Spellings] = WeakKeyDictionary()


def is_estimated_from_text(request: TokenRequest) -> bool:
    """Return whether the request's "tokens" are the bytes of its text, for want of a tokenizer."""
    return request.opaque and int.from_bytes(request.prompt[:TOKEN_BYTES], "little") >= _LOWEST_TEXT_TOKEN


class Layout:
    """Has the span of each part that reaches past `first_token`. Tools are found only if that is 0."""

    def __init__(
        self, request: TokenRequest, outline: Outline, text: TextModel | None, first_token: int = 0
    ) -> None:
        self._outline, self.first_token = outline, first_token
        self._pieces: list[bytes] | None = None
        # By the parts' indexes. Those that the template has left out are missing.
        self.spans: dict[int, Span] = {}
        rendered = self._read(request, text)
        self._bytes_per_token: float = TOKEN_BYTES
        if rendered is not None:
            self._find_messages(rendered)
            if outline.tools and not first_token:
                self._find_tools(rendered)
        self.is_approximate = rendered is None or (not self.spans and len(rendered) > _SHORT_TEXT_BYTES)
        if self.is_approximate:
            ends = list(accumulate((part.size_bytes for part in outline.parts), initial=0))
            self.spans = dict(enumerate(map(Span, ends, ends[1:])))
            self._pieces, self.first_token = None, 0
            self._bytes_per_token = max(1, ends[-1]) / request.num_prompt_tokens

    def part_at(self, token: int) -> int | None:
        """Return the index of the part that a token belongs to, or None if it comes after them all."""
        count, parts = token - self.first_token, self._outline.parts
        at = count * self._bytes_per_token if self._pieces is None else sum(map(len, self._pieces[:count]))
        later = [(span, index) for index, span in self.spans.items() if span.end > at]
        if not later:
            return None
        span, index = min(later)
        is_in_calls = span.start - at > _MARKUP_BYTES and index > self._outline.first_reply
        return index - 1 if is_in_calls and parts[index - 1].later_bytes else index

    def token_at(self, at: int) -> int:
        """Return the token that has a given byte of the text."""
        if self._pieces is None:
            return self.first_token + round(at / self._bytes_per_token)
        return self.first_token + int(self._piece_ends.searchsorted(at, "right"))

    @cached_property
    def _piece_ends(self) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
        return np.fromiter(map(len, self._pieces or ()), np.int64).cumsum()

    def _read(self, request: TokenRequest, text: TextModel | None) -> bytes | None:
        """Return the prompt's text from `first_token` on, or None if it cannot be had cheaply."""
        if request.num_prompt_tokens - self.first_token > MAX_READ_TOKENS:
            return None
        packed = request.prompt[self.first_token * TOKEN_BYTES :]
        if is_estimated_from_text(request):
            return packed
        if text is None:
            return None
        if (spellings := _spellings.get(text)) is None:
            spellings = _spellings[text] = _Spellings(text)
        self._pieces = list(map(spellings.__getitem__, unpack_tokens(packed)))
        return b"".join(self._pieces)

    def _find_messages(self, text: bytes) -> None:
        """Search backwards, so that a healthy conversation is read no further than its new turn."""
        parts, tools = self._outline.parts, self._outline.tools
        limit, misses, missed_bytes = len(text), 0, 0
        for index in reversed(range(len(parts))):
            if not (part := parts[index]).ending or index in tools:
                continue
            # A short text that the template has left out, such as a call's name, would be found elsewhere.
            is_distinct = len(part.ending) == NEEDLE_BYTES and misses < _MAX_MISSES
            is_wide = is_distinct or index < tools.start or index == len(parts) - 1
            reach = 2 * (part.later_bytes + min(missed_bytes, _MAX_MISSED_BYTES)) + 2 * _MARKUP_BYTES
            earliest = 0 if is_wide else max(0, limit - reach - len(part.ending))
            if (found := text.rfind(part.ending, earliest, limit)) < 0:
                misses, missed_bytes = misses + 1, missed_bytes + part.size_bytes + _MARKUP_BYTES
            else:
                missed_bytes = 0
                end = found + len(part.ending)
                start = min(found, _start_of(part, text, end))
                self.spans[index], limit = Span(start, min(end + part.later_bytes, limit)), start
            if limit <= 0 or (self.first_token and misses > 2 and limit <= _SHORT_TEXT_BYTES):
                break

    def _find_tools(self, text: bytes) -> None:
        """Find each tool by its name, before the conversation and outside the system prompt."""
        parts, tools = self._outline.parts, self._outline.tools
        conversation = (span.start for index, span in self.spans.items() if index >= tools.stop)
        region = bytearray(text[: max(0, min(conversation, default=len(text)))])
        for start, end in (span for index, span in self.spans.items() if index < tools.start):
            region[max(0, start) : end] = bytes(len(region[max(0, start) : end]))
        starts: dict[int, int] = {}
        at, misses, is_described_first = 0, 0, False
        for index in tools:
            name, opening = parts[index].ending, parts[index].opening
            for pattern in (b'"name": "%b"' % name, b'"name":"%b"' % name, name) if name else ():
                if (found := region.find(pattern, at)) >= 0:
                    described_at = region.rfind(opening, at, found) if opening else -1
                    # The first tool shows the order. Later, this might be a like description of the last.
                    is_described_first = is_described_first if starts else described_at >= 0
                    start = described_at if is_described_first and described_at >= 0 else found
                    starts[index], at = max(at, start - _TOOL_OPENING_BYTES), found + len(pattern)
                    break
            else:
                if (misses := misses + 1) == _MAX_MISSES:
                    break
        bounds = sorted({*starts.values(), *(span.start for span in self.spans.values()), len(text)})
        for index, start in starts.items():
            # Templates write a tool with spaces that its size does not count.
            end = min(bounds[bisect_right(bounds, start)], start + parts[index].size_bytes * 5 // 4)
            self.spans[index] = Span(start, end)


def _start_of(part: Part, text: bytes, end: int) -> int:
    """Return where a message's text starts, or its end if the template has left the start out."""
    start = end - part.text_bytes
    if start < 0 or text.startswith(part.opening, start):
        return start
    found = text.rfind(part.opening, max(0, start - _MARKUP_BYTES), start + len(part.opening))
    return end if found < 0 else found


def locate_match_end(request: TokenRequest, text: TextModel | None, new: range, block_size: int) -> MatchEnd:
    """Name the parts of a request that are in the first block of its `new` tokens."""
    end, outline = MatchEnd(new.start), request.outline
    if outline is None:
        return end
    if outline.is_plain:
        end.place = end.through_place = PLAIN_PLACE if new else None
        return end
    end.num_messages = outline.num_messages
    if not new:
        return end
    if len(outline.parts) == 1:
        end.place = end.through_place = outline.place(0)
        end.message = end.through_message = outline.message_number(0)
        return end
    # A token has at least a byte, so this takes in the whole ending of a message that ends in the block.
    layout = Layout(request, outline, text, max(0, new.start - NEEDLE_BYTES))
    first = layout.part_at(new.start)
    if outline.tools and first is not None and first <= outline.tools.stop and layout.first_token:
        layout = Layout(request, outline, text)
        first = layout.part_at(new.start)
    if first is not None:
        last = layout.part_at(new.start + block_size - 1)
        last = len(outline.parts) - 1 if last is None else last
        end.place, end.through_place = outline.place(first), outline.place(last)
        end.message, end.through_message = outline.message_number(first), outline.message_number(last)
        end.is_approximate = layout.is_approximate
    return end
