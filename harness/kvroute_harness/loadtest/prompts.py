"""Prompts that share exactly the prefixes which a workload says they share.

Every token is four bytes of JSON, so a prompt is one table look-up in NumPy and is never encoded.
"""

import numpy as np
from numpy.typing import NDArray

from kvroute_harness.workload import TraceRequest

# These ids are in every vocabulary, even one of single bytes.
_ID_CELLS = np.frombuffer(b"".join(b"%d," % token for token in range(100, 256)), np.uint32)
# After a space, each of these words is one token in the common vocabularies.
_WORD_CELLS = np.frombuffer(
    b" the and for are but not you all any can had her was one our out day get has him his how man new"
    b" now old see two way who boy did its let put say she too use act age air art bad bed big box car"
    b" cut dog end eye far few fun hot job key law low map red run sea",
    np.uint32,
)
_MASK = 2**64 - 1
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def prompt_json(request: TraceRequest, block_size: int, *, seed: int, number: int, as_ids: bool) -> bytes:
    """Return a prompt as a JSON array or string. Blocks with no id are made from the request's `number`."""
    num_blocks = -(-request.input_length // block_size)
    blocks = np.full(num_blocks, ~number & _MASK, np.uint64)
    blocks[: len(request.hash_ids)] = request.hash_ids[:num_blocks]
    keys = _mix(_mix(blocks) ^ np.uint64(seed & _MASK))
    positions = np.arange(request.input_length, dtype=np.uint64)
    noise = _mix(np.repeat(keys, block_size)[: request.input_length] + positions * _GOLDEN)
    cells = _ID_CELLS if as_ids else _WORD_CELLS
    data = cells[(noise % np.uint64(len(cells))).view(np.int64)].tobytes()
    return b"[%b]" % data[:-1] if as_ids else b'"%b"' % data


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each value with the finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
