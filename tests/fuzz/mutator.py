"""Damages valid input: its bytes, or the values in it, so that damage also gets past the first check."""

import copy
import math

import msgspec
from msgspec import Raw

# Long enough for a parser that takes quadratic time to overrun its time limit.
MAX_GROWTH_BYTES = 64 * 2**10
_DEPTHS = (40, 400, 5000)
_POWERS = (8, 16, 24, 31, 32, 53, 62, 63)
_NUMBERS = [0, 1, 2, -1, -(2**63), 2**64 - 1, 0.5, 1e-300, 1e300, -1e300]
_NUMBERS += [2**power - less for power in _POWERS for less in (0, 1)]
_TEXTS = ["", " ", "\n", "\0", "a b", "*", ">", "é😀", "\u2028", "%s{0}", "x" * 5000]
_OTHERS = [None, True, False, [], {}, [[]], [None], {"": None}]
_MARKS = [
    b"\n",
    b"\n\n",
    b"\r",
    b"\0",
    b"\xff",
    b"\xc3",
    b" ",
    *(bytes([each]) for each in b"\"'\\,:-{}[]()<>"),
]

# What only one encoding can say, or cannot say at all.
_ODDITIES = {
    msgspec.json: [
        *map(Raw, (b"NaN", b"1e999", b"9" * 30, b"9" * 400, b"9" * 5000, b'"\\ud800"', b'"\xff"')),
        *(Raw(b"[" * depth + b"]" * depth) for depth in _DEPTHS),
        *(Raw(b'{"a":' * depth + b"0" + b"}" * depth) for depth in _DEPTHS),
    ],
    msgspec.msgpack: [
        *(math.nan, math.inf, -math.inf, b"", b"abc", bytes(16), msgspec.msgpack.Ext(1, b"x")),
        # Bytes, text, a list and a map that claim gigabytes.
        *(Raw(bytes([kind, size, 255, 255, 255])) for kind in b"\xc6\xdb\xdd\xdf" for size in (15, 255)),
        # Bad UTF-8, a map as a key, and a time beyond any calendar.
        *map(Raw, (b"\xa1\xff", b"\x81\x80\x00", b"\xc7\x0c\xff" + bytes(4) + b"\x7f" * 8)),
        *(Raw(opening * depth + b"\x00") for opening in (b"\x91", b"\x81\xa1a") for depth in _DEPTHS),
    ],
}


class Mutator:
    def __init__(self, rng):
        self.rng = rng
        self.num_damaged = 0

    def damage(self, data, encoding=None):
        """`encoding` is msgspec.json or msgspec.msgpack, if `data` is one value of it."""
        self.num_damaged += 1
        if encoding is not None and self.rng.random() < 0.8:
            return self._damage_values(data, encoding)
        for _ in range(self.rng.choice((1, 1, 2, 5))):
            data = self._damage_bytes(data)
        return data

    def sometimes(self, share, data, encoding=None):
        return self.damage(data, encoding) if self.rng.random() < share else data

    def cut(self, data):
        """Into pieces, as a network or a tokenizer might."""
        count = self.rng.choice((0, 3, 30, 300))
        marks = sorted(self.rng.choices(range(len(data) + 1), k=count))
        pieces = (data[start:end] for start, end in zip([0, *marks], [*marks, len(data)], strict=True))
        return [piece for piece in pieces if piece]

    def _damage_bytes(self, data):
        rng = self.rng
        start, elsewhere = rng.randint(0, len(data)), rng.randint(0, len(data))
        end = start + rng.choice((0, 1, 1, 2, 4, 16, 64))
        piece = rng.choice((rng.choice(_MARKS), data[elsewhere : elsewhere + rng.randint(1, 40)]))
        match rng.randrange(12):
            case 0:
                return data[:start]
            case 1 if piece and len(data) < MAX_GROWTH_BYTES:
                piece *= rng.choice((2**8, 2**12, MAX_GROWTH_BYTES)) // len(piece)
            case 2 | 3:
                piece = b""
            case 4 | 5 | 6:
                piece = rng.randbytes(end - start)
        return data[:start] + piece + data[end:]

    def _damage_values(self, data, encoding):
        rng, root = self.rng, [encoding.decode(data)]
        for _ in range(rng.choice((1, 1, 2, 3))):
            holder, key = self._pick(root)
            value = holder[key]
            match rng.randrange(10):
                case 0 if holder is not root:
                    del holder[key]
                case 1:
                    other_holder, other_key = self._pick(root)
                    holder[key] = Raw(encoding.encode(other_holder[other_key]))
                case 2 if isinstance(value, list | str | bytes):
                    most = max(1, MAX_GROWTH_BYTES // len(encoding.encode(value)))
                    holder[key] = Raw(encoding.encode(value * rng.choice((2, most))))
                case 3:
                    holder[key] = rng.choice(_ODDITIES[encoding])
                case 4:
                    holder[key] = copy.deepcopy(rng.choice(_OTHERS + _TEXTS + _NUMBERS))
                case _:
                    holder[key] = self._of_the_same_type(value, encoding)
        return encoding.encode(root[0])

    def _of_the_same_type(self, value, encoding):
        rng = self.rng
        match value:
            case bool():
                return not value
            case int():
                return rng.choice([*_NUMBERS, *[max(0, value - 1), min(value + 1, 2**63)] * 4])
            case float():
                return rng.choice([*_NUMBERS, math.nan, math.inf])
            case str():
                return rng.choice(_TEXTS)
            case bytes():
                return self._damage_bytes(value)
            case list():
                return rng.sample(value, rng.randint(0, len(value)))
        return rng.choice(_ODDITIES[encoding] + _NUMBERS)

    def _pick(self, root):
        """A place, by a walk from the top: a long list of tokens must not draw most of the damage."""
        holder, key = root, 0
        while isinstance(value := holder[key], list | dict) and value and self.rng.random() < 0.9:
            holder, key = (
                value,
                self.rng.choice(list(value) if isinstance(value, dict) else range(len(value))),
            )
        return holder, key
