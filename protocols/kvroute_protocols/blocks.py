"""Block identity: chained ids, runs of them, and the digest of a pool.

Token ids travel as packed little-endian uint32, block ids as packed 16-byte strings.
"""

import enum
import struct
from array import array
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b

import msgspec

TOKEN_BYTES = 4
# 128 bits of a cryptographic hash, since a crafted collision would serve one user another's KV.
ID_BYTES = 16
NO_PARENT = b""

# Copying it is quicker than making one.
_FRESH_HASHER = blake2b(digest_size=ID_BYTES)
_DIGEST_MODULUS = 2**64
# From this length on, NumPy is worth its cost per call. It is imported there, as `--help` loads this module.
_LONG_RUN_BYTES = 16 * ID_BYTES
_TIER_FACTORS = (1, 0x9E3779B97F4A7C17, 0xC2B2AE3D27D4EB4F)


class Tier(enum.IntEnum):
    """Where a worker has a block. Events, snapshots and digests are all of (tier, block) pairs."""

    DEVICE = 0
    HOST = 1
    # Not a memory: a hybrid model has the windows and states that let a hit end with this block.
    HIT_END = 2


class Run(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Consecutive blocks of one chain, in chain order. `parent` is NO_PARENT at the start of a prompt."""

    parent: bytes
    ids: bytes
    tier: Tier = Tier.DEVICE

    def __post_init__(self) -> None:
        if len(self.ids) % ID_BYTES or len(self.parent) not in (0, ID_BYTES):
            raise ValueError(f"block ids are {ID_BYTES} bytes each")


def pack_tokens(tokens: Iterable[int]) -> bytes:
    packed = array("I")
    # A third quicker than the constructor.
    packed.fromlist(tokens if isinstance(tokens, list) else list(tokens))
    return packed.tobytes()


def unpack_tokens(packed: bytes) -> list[int]:
    return memoryview(packed).cast("I").tolist()


def split_ids(ids: bytes) -> list[bytes]:
    if len(ids) < _LONG_RUN_BYTES:
        return list(struct.unpack(f"{ID_BYTES}s" * (len(ids) // ID_BYTES), ids))
    import numpy as np

    blocks: list[bytes] = np.frombuffer(ids, f"V{ID_BYTES}").tolist()
    return blocks


def _hash_fields(*fields: str) -> bytes:
    # Length prefixes keep ("ab", "c") apart from ("a", "bc").
    encoded = (field.encode("utf-8", "surrogatepass") for field in fields)
    return blake2b(b"".join(b"%d:%b" % (len(data), data) for data in encoded), digest_size=ID_BYTES).digest()


def derive_salt(tenant: str, cache_salt: str) -> str:
    """Return the salt that workers and outside engines see, which is empty for the cache that all share."""
    return _hash_fields(tenant, cache_salt).hex() if tenant or cache_salt else ""


@lru_cache(maxsize=1024)
def root_id(model: str, block_size: int, salt: str = "", adapter: str = "") -> bytes:
    """Return the id that a prompt's first block is chained to."""
    return _hash_fields(model, adapter, str(block_size), salt)


def chain_ids(parent: bytes, tokens: bytes, block_size: int) -> list[bytes]:
    """Return the ids of the full blocks in `tokens`, which follow the root or block `parent`."""
    stride, new_hasher, ids = block_size * TOKEN_BYTES, _FRESH_HASHER.copy, []
    full_blocks = memoryview(tokens)[: len(tokens) - len(tokens) % stride]
    for (block,) in struct.iter_unpack(f"{stride}s", full_blocks):
        hasher = new_hasher()
        hasher.update(parent + block)
        ids.append(parent := hasher.digest())
    return ids


def hash_blocks(parent: bytes, tokens: bytes, block_size: int) -> bytes:
    """Return the same ids, packed."""
    return b"".join(chain_ids(parent, tokens, block_size))


def reusable_blocks(prompt_tokens: int, block_size: int) -> int:
    """Return the best possible hit. The last token is always computed, because its logits are needed."""
    return max(0, prompt_tokens - 1) // block_size


def update_digest(digest: int, ids: bytes, tier: int, sign: int) -> int:
    """Add (`sign` 1) or take away (-1) blocks in a digest of distinct (tier, block) pairs. Empty is 0."""
    if len(ids) < _LONG_RUN_BYTES:
        words = sum(memoryview(ids).cast("Q"))
    else:
        import numpy as np

        words = int(np.add.reduce(np.frombuffer(ids, np.uint64)))
    return (digest + sign * words * _TIER_FACTORS[tier]) % _DIGEST_MODULUS
