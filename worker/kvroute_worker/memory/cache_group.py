"""One cache group of the state manager: its pools, and the tables that say which sequence has which block."""

from collections.abc import Sequence

import torch

from kvroute_worker.blocks.allocator import OutOfBlocksError
from kvroute_worker.memory.pool import BlockCopier, BlockNumbers, Pool
from kvroute_worker.memory.state_config import KVCacheConfig, block_layout

# (tracking slot, allocation group)
Row = tuple[int, int]


class CacheGroup:
    """A table entry is a device block, or `~host block` while offloaded. A failed call changes nothing."""

    def __init__(
        self,
        config: KVCacheConfig,
        num_blocks: int,
        num_host_blocks: int,
        num_slots: int,
        device: torch.device,
    ) -> None:
        self.config = config
        self.pool = Pool(block_layout(config), num_blocks, device)
        self._host = Pool.on_host(self.pool.layout, num_host_blocks)
        self._copier = BlockCopier(device)
        shape = (num_slots, config.num_allocation_groups, config.max_blocks_per_allocation_group)
        self.table = torch.zeros(shape, dtype=torch.int32, device=device)
        self.shadow = torch.zeros(shape, dtype=torch.int32, device="cpu", pin_memory=self.table.is_cuda)
        self._uploaded: torch.cuda.Event | None = None
        self._entries: dict[Row, list[int]] = {}
        # Every entry that is handed out, and the row it is attached to, if any.
        self._owners: dict[int, Row | None] = {}

    def rows(self, slot: int) -> list[Row]:
        return [(slot, group) for group in range(self.config.num_allocation_groups)]

    def entries(self, row: Row) -> list[int]:
        return self._entries.get(row, [])

    def allocate(self, count: int) -> list[int]:
        blocks = _take(self.pool, count, "device")
        self._owners |= dict.fromkeys(blocks)
        return blocks

    def attach(self, slot: int, lists: Sequence[BlockNumbers]) -> None:
        """Give blocks to a sequence, all or none. Outside a dense group, its oldest make way for them."""
        additions, limit = self._per_row(slot, lists), self.config.max_blocks_per_allocation_group
        for row, blocks in additions.items():
            if any(self._owners[block] is not None for block in blocks):
                raise ValueError(f"One of the blocks {blocks} already belongs to a sequence.")
            kept = len(self.entries(row)) if self.config.type == "dense" else 0
            if kept + len(blocks) > limit:
                raise ValueError(
                    f"{kept + len(blocks)} blocks exceed max_blocks_per_allocation_group ({limit})."
                )
        for row, blocks in additions.items():
            self._release(self.entries(row)[: max(0, len(self.entries(row)) + len(blocks) - limit)])
            self._owners |= dict.fromkeys(blocks, row)
            self._write(row, self.entries(row) + blocks)

    def detach(self, slot: int, lists: Sequence[BlockNumbers]) -> None:
        removals = self._per_row(slot, lists)
        for row, blocks in removals.items():
            if any(self._owners[block] != row for block in blocks):
                raise ValueError(f"One of the blocks {blocks} does not belong to this sequence and group.")
        self._release([block for blocks in removals.values() for block in blocks])

    def free(self, blocks: BlockNumbers) -> None:
        self._release(self._in_use(blocks))

    def flush(self, slot: int) -> None:
        self._release([entry for row in self.rows(slot) for entry in self.entries(row)])

    def offload(self, blocks: BlockNumbers) -> list[int]:
        sources = self._in_use(blocks)
        targets = _take(self._host, len(sources), "host")
        self._move(self.pool, sources, self._host, targets)
        self._replace({source: ~target for source, target in zip(sources, targets, strict=True)})
        return targets

    def restore(self, host_blocks: BlockNumbers) -> list[int]:
        sources = self._host.check(host_blocks, distinct=True)
        if unknown := [block for block in sources if ~block not in self._owners]:
            raise ValueError(f"Nothing is offloaded to host blocks {unknown}. Pass what offload returned.")
        targets = _take(self.pool, len(sources), "device")
        self._move(self._host, sources, self.pool, targets)
        self._replace({~source: target for source, target in zip(sources, targets, strict=True)})
        return targets

    def _move(self, source: Pool, sources: list[int], target: Pool, targets: list[int]) -> None:
        self._copier.move(source, sources, target, targets)
        self._copier.wait()
        source.allocator.free(sources)

    def _in_use(self, blocks: BlockNumbers) -> list[int]:
        numbers = self.pool.check(blocks, distinct=True)
        if free := [block for block in numbers if block not in self._owners]:
            raise ValueError(f"Blocks {free} are not allocated.")
        return numbers

    def _per_row(self, slot: int, lists: Sequence[BlockNumbers]) -> dict[Row, list[int]]:
        """Return the given blocks by row of the table, once each is known to be allocated."""
        rows = self.rows(slot)
        if len(lists) != len(rows):
            raise ValueError(
                f"Got {len(lists)} lists of ids; give one for each of {len(rows)} allocation groups."
            )
        numbers = [self.pool.check(blocks) for blocks in lists]
        self._in_use([block for blocks in numbers for block in blocks])
        return dict(zip(rows, numbers, strict=True))

    def _release(self, entries: list[int]) -> None:
        self.pool.allocator.free([entry for entry in entries if entry >= 0])
        self._host.allocator.free([~entry for entry in entries if entry < 0])
        for row in {self._owners.pop(entry) for entry in entries}:
            if row is not None:
                self._write(row, [entry for entry in self.entries(row) if entry in self._owners])

    def _replace(self, moved: dict[int, int]) -> None:
        self._owners |= {new: self._owners.pop(old) for old, new in moved.items()}
        for row in {self._owners[new] for new in moved.values()}:
            if row is not None:
                self._write(row, [moved.get(entry, entry) for entry in self.entries(row)])

    def _write(self, row: Row, entries: list[int]) -> None:
        """Change a row in the host's copy of the table, then upload only what changed."""
        old, self._entries[row] = self.entries(row), entries
        common = min(len(old), len(entries))
        first_change = next((at for at in range(common) if old[at] != entries[at]), common)
        changed = slice(first_change, max(len(old), len(entries)))
        if changed.start < len(old) and self._uploaded is not None:
            # An upload still in the queue would read the new entries in place of the ones it was meant for.
            self._uploaded.synchronize()
        padded = entries + [0] * (len(old) - len(entries))
        self.shadow[row][changed] = id_tensor(padded[changed])
        self.table[row][changed].copy_(self.shadow[row][changed], non_blocking=True)
        if self.table.is_cuda:
            self._uploaded = torch.cuda.current_stream(self.table.device).record_event()


def id_tensor(ids: list[int]) -> torch.Tensor:
    """Return the ids as a tensor on the host, whatever torch's default device is."""
    return torch.tensor(ids, dtype=torch.int32, device="cpu")


def _take(pool: Pool, count: int, where: str) -> list[int]:
    try:
        return pool.allocator.allocate(count)
    except OutOfBlocksError as error:
        raise ValueError(f"The {where} pool is too full. {error}") from None
