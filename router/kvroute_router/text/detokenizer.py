"""Token ids to text as they arrive, never splitting a character."""

import codecs
from collections.abc import Sequence, Set
from typing import Protocol

from kvroute_router.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
# A character spans at most four tokens. Text that stays unfinished for much longer is not going to finish.
_MAX_HELD_TOKENS = 16
_CONTEXT_TOKENS = 4

# Byte-level vocabularies write printable bytes as themselves, and the others, in order, from U+0100 up.
_UNPRINTABLE = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
_TO_LATIN_1 = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}


class Detokenizer(Protocol):
    """Turns one reply's tokens into text, a token at a time."""

    def step(self, token: int) -> str:
        """Return the text that this token completes."""

    def flush(self) -> str:
        """Return what is still held back, with U+FFFD for an unfinished character."""


class Pieces(dict[int, str | bytes]):
    """Maps each token to its text, or to its bytes if those are not whole characters, on first use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> str | bytes:
        tokenizer = self._tokenizer
        text = tokenizer.decode([token])
        piece: str | bytes = text
        spelling = tokenizer.spelling(token)
        if _REPLACEMENT in text and _REPLACEMENT not in spelling:
            if tokenizer.is_byte_level:
                piece = spelling.translate(_TO_LATIN_1).encode("latin-1")
            elif spelling.startswith("<0x"):
                piece = bytes.fromhex(spelling[3:5])
        elif not tokenizer.is_byte_level and spelling.startswith("\u2581"):
            # Alone, a SentencePiece token counts as the start of a text and loses its space.
            piece = spelling.replace("\u2581", " ")
        self[token] = piece
        return piece


class ByteLevelDetokenizer:
    """Decodes a byte-level vocabulary, in which nearly every step is one lookup."""

    def __init__(self, pieces: Pieces, hidden: Set[int]) -> None:
        self._pieces = pieces
        self._hidden = hidden
        self._held = b""

    def step(self, token: int) -> str:
        """Return the text that this token completes, and hold back the bytes of a partial character."""
        if token in self._hidden:
            return ""
        piece = self._pieces[token]
        if isinstance(piece, str):
            if not self._held:
                return piece
            piece = piece.encode()
        data = self._held + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")


class WindowDetokenizer:
    """Decodes any other vocabulary, by decoding new tokens behind the last ones and taking what they add."""

    def __init__(self, tokenizer: Tokenizer, hidden: Set[int], context: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._hidden = hidden
        self._context = [token for token in context[-_CONTEXT_TOKENS:] if token not in hidden]
        self._held: list[int] = []

    def step(self, token: int) -> str:
        """Return the text that this token completes, found by decoding it after those before it."""
        if token in self._hidden:
            return ""
        self._held.append(token)
        text = self._held_text()
        if (not text or text.endswith(_REPLACEMENT)) and len(self._held) < _MAX_HELD_TOKENS:
            return ""
        self._context, self._held = self._held, []
        return text

    def flush(self) -> str:
        text = self._held_text()
        self._held = []
        return text

    def _held_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._held)
        # One bad byte makes SentencePiece blank out the good bytes before it, which are already sent.
        return after[len(before) :] if after.startswith(before) else self._decode(self._held)
