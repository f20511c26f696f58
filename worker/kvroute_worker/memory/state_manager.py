"""Sequences and the blocks they hold, in the shape of DeepSpeed's ragged state manager."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from kvroute_worker.blocks.allocator import Allocator
from kvroute_worker.memory.cache_group import CacheGroup, id_tensor
from kvroute_worker.memory.capacity import free_bytes
from kvroute_worker.memory.descriptor import DSSequenceDescriptor, pick_group
from kvroute_worker.memory.pool import BlockNumbers, device_or_cpu
from kvroute_worker.memory.state_config import DSStateManagerConfig, KVCacheConfig, MemoryConfig, block_layout


class StateManager:
    """One cache group for each of `kv_configs`, on the current CUDA device. A failed call changes nothing.

    With `base_mp_group`, every rank of it must create its manager at once; all take the smallest block count.
    """

    def __init__(
        self, config: DSStateManagerConfig, kv_configs: Sequence[KVCacheConfig], base_mp_group: Any = None
    ) -> None:
        if not isinstance(kv_configs, tuple | list) or not kv_configs:
            raise ValueError("kv_configs must be a tuple with one KVCacheConfig for each cache group.")
        device = device_or_cpu(torch.cuda.current_device() if torch.cuda.is_available() else 0)
        num_blocks = _count_blocks(config.memory_config, kv_configs, device, base_mp_group)
        num_host_blocks = (config.num_host_blocks or num_blocks) if config.offload else 0
        self._config = config
        self._groups = [
            CacheGroup(kv_config, num_blocks, num_host_blocks, config.max_tracked_sequences, device)
            for kv_config in kv_configs
        ]
        self._slots = Allocator(config.max_tracked_sequences)
        self.tracked_sequences: dict[int, DSSequenceDescriptor] = {}

    @property
    def n_tracked_sequences(self) -> int:
        return len(self.tracked_sequences)

    @property
    def n_kv_cache_groups(self) -> int:
        return len(self._groups)

    @property
    def free_blocks(self) -> list[int]:
        return [group.pool.allocator.num_free for group in self._groups]

    @property
    def kv_block_size(self) -> int:
        return self._groups[0].config.block_size

    def get_sequence(self, uid: int) -> DSSequenceDescriptor | None:
        return self.tracked_sequences.get(uid)

    def get_or_create_sequence(self, uid: int) -> DSSequenceDescriptor:
        return self.get_sequence(uid) or self._create_sequence(uid)

    def flush_sequence(self, uid: int) -> None:
        """Free a sequence's blocks, offloaded ones too, and its slot."""
        sequence = self.tracked_sequences.pop(uid, None)
        if sequence is None:
            warnings.warn(f"Sequence {uid} is not tracked, so there is nothing to flush.", stacklevel=2)
            return
        sequence._flush()
        self._slots.free([sequence.tracking_id])

    def allocate_blocks(self, n_blocks: int, cache_group: int = 0) -> torch.Tensor:
        """Return the ids of new blocks, which belong to no sequence until `extend_kv_cache`."""
        return id_tensor(pick_group(self._groups, cache_group).allocate(n_blocks))

    def free(self, blocks: BlockNumbers, cache_group: int = 0) -> None:
        """Free device blocks, and take them out of any table they are in."""
        pick_group(self._groups, cache_group).free(blocks)

    def offload(self, blocks: BlockNumbers, cache_group: int = 0) -> torch.Tensor:
        """Move blocks to the host pool, free their device ids, and return their host ids."""
        return id_tensor(self._offloading_group(cache_group).offload(blocks))

    def restore(self, blocks: BlockNumbers, cache_group: int = 0) -> torch.Tensor:
        """Bring host ids back and return the new device ids, which take their old places in any table."""
        return id_tensor(self._offloading_group(cache_group).restore(blocks))

    def get_cache(self, cache_id: int, cache_group: int = 0) -> torch.Tensor:
        """Return one layer's storage, as a view of shape (blocks, block_size, 2, heads, head size)."""
        return pick_group(self._groups, cache_group).pool.data[:, cache_id]

    def get_scales(self, cache_id: int, cache_group: int = 0) -> torch.Tensor | None:
        """Return the float32 scale of each head of `get_cache`, or None unless the group is int8."""
        scales = pick_group(self._groups, cache_group).pool.scales
        return None if scales is None else scales[:, cache_id]

    def _create_sequence(self, uid: int) -> DSSequenceDescriptor:
        """Begin to track a sequence in a free slot, and return its descriptor."""
        if uid in self.tracked_sequences:
            raise ValueError(f"Sequence {uid} is already tracked.")
        if not self._slots.num_free:
            raise RuntimeError(
                f"All {self._slots.num_blocks} slots are taken. Flush one, or raise max_tracked_sequences."
            )
        (slot,) = self._slots.allocate(1)
        self.tracked_sequences[uid] = DSSequenceDescriptor(slot, self._groups, self._config.max_context)
        return self.tracked_sequences[uid]

    def _offloading_group(self, cache_group: int) -> CacheGroup:
        if not self._config.offload:
            raise RuntimeError("This manager has no host pool. Create its config with offload=True.")
        return pick_group(self._groups, cache_group)


DSStateManager = StateManager


def _count_blocks(
    memory: MemoryConfig, kv_configs: Sequence[KVCacheConfig], device: torch.device, ranks: Any
) -> int:
    """Return how many blocks each group gets, which is the least that any of the ranks can hold."""
    block_bytes = sum(block_layout(kv_config).block_bytes for kv_config in kv_configs)
    count = memory.size if memory.mode == "allocate" else (free_bytes(device) - memory.size) // block_bytes
    if ranks is not None:
        counts = [count] * dist.get_world_size(ranks)
        # As an object, so that torch picks a device that the group's backend can use.
        dist.all_gather_object(counts, count, ranks)
        count = min(counts)
    # After the exchange, so that all ranks fail together and none is left waiting.
    if count < 1:
        raise ValueError(
            f"The reserve leaves no room for a block of {block_bytes} bytes. Lower MemoryConfig's size."
        )
    return count
