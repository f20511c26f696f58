"""The state manager's settings, under DeepSpeed's names."""

from typing import Literal

import msgspec
import torch

from kvroute_worker.memory.pool import BlockLayout, parse_dtype


def _check_counts(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


class MemoryConfig(msgspec.Struct, frozen=True):
    """To "reserve" leaves `size` bytes of the device free; to "allocate" gives each group `size` blocks."""

    mode: Literal["reserve", "allocate"] = "reserve"
    size: int = 1_000_000_000

    def __post_init__(self) -> None:
        if self.mode not in ("reserve", "allocate"):
            raise ValueError(f"mode must be 'reserve' or 'allocate', not {self.mode!r}.")
        _check_counts(self, "size")


class DSStateManagerConfig(msgspec.Struct, frozen=True, kw_only=True):
    """How many sequences are tracked, and how much memory their blocks take."""

    max_tracked_sequences: int = 2048
    # These three are limits for the caller's scheduler to read.
    max_ragged_batch_size: int = 768
    max_ragged_sequence_count: int = 512
    max_context: int = 8192
    memory_config: MemoryConfig = MemoryConfig()
    offload: bool = False
    # The size of each group's host pool, with `offload`. None is as many blocks as its device pool.
    num_host_blocks: int | None = None

    def __post_init__(self) -> None:
        limits = ("max_tracked_sequences", "max_ragged_batch_size")
        _check_counts(self, *limits, "max_ragged_sequence_count", "max_context")
        for name in limits:
            if self.max_ragged_sequence_count > getattr(self, name):
                raise ValueError(
                    f"max_ragged_sequence_count ({self.max_ragged_sequence_count}) must be at most "
                    f"{name} ({getattr(self, name)}). Lower it."
                )
        if not isinstance(self.memory_config, MemoryConfig):
            raise ValueError(f"memory_config must be a MemoryConfig, not {self.memory_config!r}.")
        if self.num_host_blocks is not None:
            _check_counts(self, "num_host_blocks")
            if not self.offload:
                raise ValueError("num_host_blocks has no use without offload=True.")


class KVCacheConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The shape of one cache group's blocks and block tables."""

    # A full "local" table makes room by freeing its oldest blocks; a full "dense" one refuses more.
    type: Literal["dense", "local"] = "dense"
    block_size: int = 128
    num_allocation_groups: int = 1
    # (caches, heads, head size)
    cache_shape: tuple[int, int, int]
    cache_dtype: str | torch.dtype = "fp16"
    max_blocks_per_allocation_group: int = 64

    def __post_init__(self) -> None:
        if self.type not in ("dense", "local"):
            raise ValueError(f"type must be 'dense' or 'local', not {self.type!r}.")
        if len(self.cache_shape) != 3:
            raise ValueError(f"cache_shape must be (caches, heads, head size), not {self.cache_shape!r}.")
        _check_counts(self, "block_size", "num_allocation_groups", "max_blocks_per_allocation_group")
        block_layout(self)


def block_layout(config: KVCacheConfig) -> BlockLayout:
    """Return the shape and type of one block for this configuration."""
    caches, heads, head_size = config.cache_shape
    given = config.cache_dtype
    dtype = given if isinstance(given, torch.dtype) else parse_dtype(given)
    return BlockLayout((caches, config.block_size, 2, heads, head_size), dtype, scaled=dtype == torch.int8)
