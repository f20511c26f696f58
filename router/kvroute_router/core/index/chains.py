"""Arithmetic on packed chains of block ids, and on bit masks of workers."""

import numpy as np
from numpy.typing import NDArray

from kvroute_protocols.blocks import ID_BYTES

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
# (mask of slots, number of blocks)
Spans = list[tuple[int, int]]

# Up to this many bits, a Python loop beats unpacking the mask with NumPy.
_FEW_BITS = 6


def common_bytes(a: bytes, a_start: int, b: bytes, b_start: int) -> int:
    """Return how many bytes of whole ids two chains share from these offsets.

    An id stands for everything before it, so chains that part never meet again and bisection is enough.
    """
    # Offsets in `b` of the last id known to be shared, and of the last that may be.
    shift, same = a_start - b_start, b_start - ID_BYTES
    last = probe = min(len(a) - shift, len(b)) - ID_BYTES
    while last > same:
        if a.startswith(b[probe : probe + ID_BYTES], probe + shift):
            same = probe
        else:
            last = probe - ID_BYTES
        probe = (same + last + ID_BYTES) // 2 & -ID_BYTES
    return same + ID_BYTES - b_start


def deepest_spans(spans: Spans) -> Spans:
    """Given spans in order of length, keep each bit only in the longest span that has it."""
    kept, seen = [], 0
    for mask, blocks in reversed(spans):
        if new := mask & ~seen:
            kept.append((new, blocks))
            seen |= new
    return kept


def spans_at(spans: Spans, num_bits: int, bits: Ints) -> Ints:
    """Return, for each of `bits`, the blocks of all the spans whose masks have it."""
    if not spans:
        return np.zeros(len(bits), np.int64)
    column = np.zeros(num_bits, np.int64)
    for mask, blocks in spans:
        if mask.bit_count() <= _FEW_BITS:
            while mask:
                slot = mask.bit_length() - 1
                column[slot] += blocks
                mask ^= 1 << slot
        else:
            packed = np.frombuffer(mask.to_bytes((len(column) + 7) // 8, "little"), np.uint8)
            column[np.unpackbits(packed, count=len(column), bitorder="little").view(np.bool_)] += blocks
    return column[bits]
