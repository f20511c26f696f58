"""Gives an estimated conversation the length that the engine has counted for its earlier turns.

When an engine's count differs from ours, the difference is noted at a point near the end of our tokens. Every
later prompt that passes that point gets as many tokens added or taken out there. So what two turns share, and
with it the predicted hit, is as long as it is on the engine.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from kvroute_protocols.blocks import TOKEN_BYTES

MAX_POINTS = 100_000
_STEP_BYTES = 64 * TOKEN_BYTES
# A prompt ends with the opening of the reply, which the next turn may write in another way.
_TAIL_BYTES = 16 * TOKEN_BYTES


class Corrections:
    """Remembers the engines' counts. The one that was least recently used is forgotten first."""

    def __init__(self) -> None:
        # By a hash of our tokens up to a point: the engine's length up to there, in bytes of packed tokens.
        self._lengths: OrderedDict[int, int] = OrderedDict()

    def apply(self, kind: Hashable, tokens: bytes) -> bytes:
        """Return the corrected tokens, or the very same object if no count bears on this `kind` of prompt."""
        corrected, taken = bytearray(), 0
        for end, key in _points(kind, tokens) if self._lengths else ():
            if (length := self._lengths.get(key)) is not None:
                self._lengths.move_to_end(key)
                corrected += tokens[taken:end]
                filler = (key % 2 ** (8 * TOKEN_BYTES)).to_bytes(TOKEN_BYTES)
                corrected[length:] = filler * ((length - len(corrected)) // TOKEN_BYTES)
                taken = end
        return bytes(corrected) + tokens[taken:] if taken else tokens

    def learn(self, kind: Hashable, tokens: bytes, count: int) -> bytes:
        """Note that the engine has counted `count` where we have `tokens`, and return them corrected."""
        points, surplus_bytes = list(_points(kind, tokens)), count * TOKEN_BYTES - len(tokens)
        if not surplus_bytes:
            for _, key in points:
                self._lengths.pop(key, None)
        elif points and (length := points[-1][0] + surplus_bytes) > 0:
            self._lengths[points[-1][1]] = length
            if len(self._lengths) > MAX_POINTS:
                self._lengths.popitem(last=False)
        return self.apply(kind, tokens)


def _points(kind: Hashable, tokens: bytes) -> Iterator[tuple[int, int]]:
    """Yield the offset of each point, and a hash of all that comes before it."""
    key = hash(kind)
    for end in range(_STEP_BYTES, len(tokens) - _TAIL_BYTES + 1, _STEP_BYTES):
        key = hash((key, tokens[end - _STEP_BYTES : end]))
        yield end, key
