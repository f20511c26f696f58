"""Blocks that go back to their pool with their last reference, in the shape of Dynamo's bindings."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

import torch
from torch.utils.dlpack import from_dlpack

from kvroute_worker.memory.pool import BlockLayout, Pool, device_or_cpu, parse_dtype

T = TypeVar("T")
# DLPack's device types.
_CPU, _CUDA, _PINNED = 1, 2, 3


class _ReadOnlyList(Sequence[T]):
    """A list that cannot be changed, with the `to_list` of Dynamo's bindings."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = list(items)

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        return self._items[index]

    def to_list(self) -> list[T]:
        return list(self._items)


class _DLPackView:
    """Exports a tensor by DLPack, under the device type that Dynamo's bindings report."""

    def __init__(self, tensor: torch.Tensor, dlpack_device: tuple[int, int]) -> None:
        self._tensor = tensor
        self._dlpack_device = dlpack_device

    def __dlpack__(
        self,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device == self._dlpack_device:
            # Already there; and torch would not know a host block's "pinned" as a device.
            dl_device = None
        # torch exports only from the current CUDA device.
        with torch.cuda.device_of(self._tensor):  # type: ignore[no-untyped-call]
            return self._tensor.__dlpack__(
                stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
            )

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._dlpack_device


class Layer(_DLPackView):
    """A writable DLPack view of shape (1, 1, outer_dim, page_size, inner_dim)."""


class Block(_DLPackView, _ReadOnlyList[Layer]):
    """A writable DLPack view of shape (1, num_layer, outer_dim, page_size, inner_dim), and its layers."""

    def __init__(self, tensor: torch.Tensor, dlpack_device: tuple[int, int]) -> None:
        _DLPackView.__init__(self, tensor, dlpack_device)
        _ReadOnlyList.__init__(self, (Layer(layer, dlpack_device) for layer in torch.split(tensor, 1, dim=1)))


class BlockList(_ReadOnlyList[Block]):
    """The blocks of one allocation. Each lives on its own: keeping one does not keep the others."""


class _BlockLender:
    """Allocates a pool's blocks, and takes each back when its last view is garbage collected."""

    def __init__(self, pool: Pool, dlpack_device: tuple[int, int]) -> None:
        self._pool = pool
        self._dlpack_device = dlpack_device
        self._lock = threading.Lock()
        # A finalizer can run on any thread, even inside `lend`, so it only leaves a note here.
        self._returned: deque[int] = deque()

    def lend(self, count: int) -> BlockList:
        with self._lock:
            self._pool.allocator.free([self._returned.popleft() for _ in range(len(self._returned))])
            numbers = self._pool.allocator.allocate(count)
        return BlockList(map(self._block, numbers))

    def _block(self, number: int) -> Block:
        # A trip through DLPack gives the memory a storage of its own, which every view and export keeps.
        tensor = from_dlpack(_DLPackView(self._pool.data[number : number + 1], self._dlpack_device))
        weakref.finalize(tensor.untyped_storage(), self._returned.append, number)
        return Block(tensor, self._dlpack_device)


class BlockManager:
    """A pool in pinned host memory and one on CUDA device `device_id`. A count of None omits that pool.

    Allocation never waits: with too few free blocks it raises OutOfBlocksError and takes none.
    """

    def __init__(
        self,
        worker_id: int,
        num_layer: int,
        outer_dim: int,
        page_size: int,
        inner_dim: int,
        dtype: str | None = None,
        host_num_blocks: int | None = None,
        device_num_blocks: int | None = None,
        device_id: int = 0,
    ) -> None:
        self.worker_id = worker_id
        shape = (num_layer, outer_dim, page_size, inner_dim)
        layout = BlockLayout(shape, parse_dtype("fp16" if dtype is None else dtype))
        self._lenders: dict[str, _BlockLender] = {}
        if device_num_blocks is not None:
            pool = Pool(layout, device_num_blocks, device_or_cpu(device_id))
            self._lenders["device"] = _BlockLender(
                pool, (_CUDA, device_id) if pool.data.is_cuda else (_CPU, 0)
            )
        if host_num_blocks is not None:
            self._lenders["host"] = _BlockLender(Pool.on_host(layout, host_num_blocks), (_PINNED, device_id))

    def allocate_host_blocks_blocking(self, count: int) -> BlockList:
        return self._allocate("host", count)

    def allocate_device_blocks_blocking(self, count: int) -> BlockList:
        return self._allocate("device", count)

    async def allocate_host_blocks(self, count: int) -> BlockList:
        return self._allocate("host", count)

    async def allocate_device_blocks(self, count: int) -> BlockList:
        return self._allocate("device", count)

    def _allocate(self, where: str, count: int) -> BlockList:
        if where not in self._lenders:
            raise RuntimeError(f"This BlockManager has no {where} pool. Create it with {where}_num_blocks.")
        return self._lenders[where].lend(count)
