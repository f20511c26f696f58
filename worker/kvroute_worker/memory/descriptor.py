"""One tracked sequence, in the shape of DeepSpeed's descriptor."""

from collections.abc import Sequence

import torch

from kvroute_worker.memory.cache_group import CacheGroup, id_tensor

BlockIds = torch.Tensor | Sequence[torch.Tensor]


class DSSequenceDescriptor:
    """A sequence's block tables, from `StateManager.get_or_create_sequence` until it is flushed."""

    def __init__(self, tracking_id: int, groups: Sequence[CacheGroup], max_context: int) -> None:
        self.tracking_id = tracking_id
        self.max_context = max_context
        self.seen_tokens = 0
        self.in_flight_tokens = 0
        self._groups = groups

    @property
    def cur_allocated_blocks(self) -> int:
        """The device blocks it holds in cache group 0."""
        return len(self.all_block_ids())

    @property
    def kv_blocks_ptr(self) -> int:
        """The device address of its table in cache group 0."""
        return self.kv_cache_ids(on_device=True).data_ptr()

    def pre_forward(self, num_tokens: int) -> None:
        if num_tokens < 0:
            raise ValueError(f"A forward pass cannot have {num_tokens} tokens.")
        self.in_flight_tokens = num_tokens

    def post_forward(self) -> None:
        self.seen_tokens += self.in_flight_tokens
        self.in_flight_tokens = 0

    def extend_kv_cache(self, new_ids: BlockIds, cache_group: int = 0) -> None:
        """Append allocated blocks: one tensor of ids for each allocation group."""
        self._group(cache_group).attach(self.tracking_id, _listed(new_ids))

    def free_kv_cache(self, free_ids: BlockIds, cache_group: int = 0) -> None:
        """Free some of its blocks, one tensor for each allocation group. The later ones move up."""
        self._group(cache_group).detach(self.tracking_id, _listed(free_ids))

    def all_block_ids(self, cache_group: int = 0) -> torch.Tensor:
        """Return the device blocks that it holds, one allocation group after another."""
        group = self._group(cache_group)
        entries = (entry for row in group.rows(self.tracking_id) for entry in group.entries(row))
        return id_tensor([entry for entry in entries if entry >= 0])

    def kv_cache_ids(self, cache_group: int = 0, on_device: bool = False) -> torch.Tensor:
        """Return a view of its table, padded with zeros. An offloaded block is -1 - its host id."""
        group = self._group(cache_group)
        return (group.table if on_device else group.shadow)[self.tracking_id]

    def _flush(self) -> None:
        for group in self._groups:
            group.flush(self.tracking_id)
        # Its slot will be another sequence's.
        self._groups = ()

    def _group(self, cache_group: int) -> CacheGroup:
        if not self._groups:
            raise RuntimeError("This sequence was flushed. Get a new descriptor from get_or_create_sequence.")
        return pick_group(self._groups, cache_group)


def pick_group(groups: Sequence[CacheGroup], cache_group: int) -> CacheGroup:
    """Return the cache group with this number, or raise IndexError."""
    if not 0 <= cache_group < len(groups):
        raise IndexError(f"There is no cache group {cache_group}; they run from 0 to {len(groups) - 1}.")
    return groups[cache_group]


def _listed(ids: BlockIds) -> Sequence[torch.Tensor]:
    return [ids] if isinstance(ids, torch.Tensor) else ids
