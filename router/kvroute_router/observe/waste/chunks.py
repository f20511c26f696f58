"""Cuts text where its content says, so that a change in one place leaves the other chunks as they were."""

from array import array
from itertools import pairwise
from zlib import crc32

import numpy as np

# A cut is where the hash of the next eight bytes is the lowest within this distance on either side.
_REACH_BYTES = 16
MEAN_CHUNK_BYTES = 2 * _REACH_BYTES
_WINDOW_BYTES = 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def cut(data: bytes, seed: int, step: int = 1) -> "tuple[array[int], array[int]]":
    """Return the digests and the sizes of the chunks. Cuts are at multiples of `step`, a power of two."""
    bounds, view = [0, *_cuts(data, step), len(data)] if data else [], memoryview(data)
    spans = list(pairwise(bounds))
    digests = array("I", [crc32(view[start:end], seed) for start, end in spans])
    return digests, array("I", [end - start for start, end in spans])


def _cuts(data: bytes, step: int) -> list[int]:
    """Return the offsets at which to cut: those whose window has the lowest hash nearby."""
    # Taking local minima, where the usual way is a threshold, also cuts text that repeats a short phrase.
    count, reach = (len(data) - _WINDOW_BYTES) // step + 1, _REACH_BYTES // step
    if count <= 2 * reach:
        return []
    windows = np.ndarray(count, np.uint64, data, strides=(step,))
    hashes = lowest = ((windows * _MIXER) >> np.uint64(32)).astype(np.uint32)
    width = 1
    while width <= reach:
        lowest, width = np.minimum(lowest[:-width], lowest[width:]), 2 * width
    cuts = np.flatnonzero(hashes[reach : reach + len(lowest)] == lowest) + reach
    # In a run of one character every place is the lowest, so such a run is cut at regular steps.
    before = np.concatenate(([0], cuts[:-1]))[: len(cuts)]
    is_kept = (cuts - before > reach // 4) | (cuts // (2 * reach) > before // (2 * reach))
    kept: list[int] = (cuts[is_kept] * step).tolist()
    return kept
