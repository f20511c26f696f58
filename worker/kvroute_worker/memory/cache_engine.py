"""A device cache and a host cache with copies and swaps, in the shape of vLLM's CacheEngine."""

from typing import Any, Protocol

import torch

from kvroute_worker.memory.pool import (
    BlockCopier,
    BlockLayout,
    BlockNumbers,
    Pool,
    device_or_cpu,
    parse_dtype,
)

# One head's (keys, values).
KVCache = tuple[torch.Tensor, torch.Tensor]


class CacheConfig(Protocol):
    """What is read from vLLM's class of this name."""

    @property
    def block_size(self) -> int: ...

    @property
    def cache_dtype(self) -> str:
        """The name of a dtype, or "auto" for the model's."""


class ModelConfig(Protocol):
    """What is read from vLLM's class of this name, for the rank that `parallel_config` describes."""

    @property
    def dtype(self) -> torch.dtype: ...

    def get_head_size(self) -> int: ...

    def get_num_kv_heads(self, parallel_config: Any, /) -> int: ...

    def get_num_attention_layers(self, parallel_config: Any, /) -> int: ...


def _layout(layers: int, heads: int, block_size: int, head_size: int, dtype: torch.dtype) -> BlockLayout:
    return BlockLayout((layers, 2, heads, block_size, head_size), dtype, scaled=dtype == torch.int8)


def _by_layer(pool: Pool) -> list[list[torch.Tensor]]:
    layers = pool.data.movedim(0, 2)
    if pool.scales is None:
        return [[data, torch.empty(0, dtype=torch.float32, device=pool.device)] for data in layers]
    return [[data, scales] for data, scales in zip(layers, pool.scales.movedim(0, 2), strict=True)]


class CacheEngine:
    """`gpu_cache[layer]` and `cpu_cache[layer]` are [data, scales]: views of blocks that move as a whole.

    Data is (2, blocks, heads, block_size, head_size). With torch.int8 the scales are float32, in that shape
    less its last axis; otherwise they are empty. A call with a wrong argument moves nothing.
    """

    def __init__(
        self,
        worker_id: int,
        gpu_id: int,
        num_layers: int,
        num_heads: int,
        head_size: int,
        num_gpu_blocks: int,
        num_cpu_blocks: int,
        block_size: int,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        layout, device = _layout(num_layers, num_heads, block_size, head_size, dtype), device_or_cpu(gpu_id)
        self.worker_id = worker_id
        self.gpu_id = gpu_id
        self.num_layers = num_layers
        self.num_heads = num_heads
        self.head_size = head_size
        self.num_gpu_blocks = layout.cap(num_gpu_blocks)
        self.num_cpu_blocks = layout.cap(num_cpu_blocks)
        self.block_size = block_size
        self.dtype = dtype
        self._gpu = Pool(layout, self.num_gpu_blocks, device)
        self._cpu = Pool.on_host(layout, self.num_cpu_blocks)
        self._copier = BlockCopier(device)
        self.copy_stream = self._copier.copy_stream
        self.swap_stream = self._copier.swap_stream
        self.gpu_cache = self.allocate_gpu_cache()
        self.cpu_cache = self.allocate_cpu_cache()

    def allocate_gpu_cache(self) -> list[list[torch.Tensor]]:
        """Return views by layer. Every call gives the same memory, as does `allocate_cpu_cache`."""
        return _by_layer(self._gpu)

    def allocate_cpu_cache(self) -> list[list[torch.Tensor]]:
        return _by_layer(self._cpu)

    @staticmethod
    def by_head(cache: list[list[torch.Tensor]]) -> list[list[KVCache]]:
        """Return early vLLM's view: [layer][head] is (keys, values), each (blocks, flat block)."""
        return [[(keys, values) for keys, values in data.flatten(3).movedim(2, 0)] for data, _ in cache]

    def copy(self, src_block_numbers: BlockNumbers, dst_block_numbers: BlockNumbers) -> None:
        self._copier.move(self._gpu, src_block_numbers, self._gpu, dst_block_numbers)

    def swap_out(
        self, gpu_block_numbers: BlockNumbers, cpu_block_numbers: BlockNumbers | None = None
    ) -> None:
        """Copy blocks from the device to the host. A lone tensor holds (device, host) rows."""
        if cpu_block_numbers is None:
            gpu_block_numbers, cpu_block_numbers = _columns(gpu_block_numbers)
        self._copier.move(self._gpu, gpu_block_numbers, self._cpu, cpu_block_numbers)

    def swap_in(self, gpu_block_numbers: BlockNumbers, cpu_block_numbers: BlockNumbers | None = None) -> None:
        """Copy blocks from the host to the device. A lone tensor holds (host, device) rows."""
        if cpu_block_numbers is None:
            cpu_block_numbers, gpu_block_numbers = _columns(gpu_block_numbers)
        self._copier.move(self._cpu, cpu_block_numbers, self._gpu, gpu_block_numbers)

    @property
    def events(self) -> list[torch.cuda.Event | torch.cpu.Event]:
        """For each layer, the event to wait on before using blocks that moved."""
        # Blocks move whole, so all layers are ready at the same moment. A CPU event has always fired.
        return [self._copier.done or torch.cpu.Event()] * self.num_layers

    def synchronize(self) -> None:
        """Block until every copy and swap so far is complete."""
        self._copier.synchronize()

    @staticmethod
    def get_cache_block_size(
        cache_config: CacheConfig, model_config: ModelConfig, parallel_config: Any
    ) -> int:
        """Return the bytes of one block over all of this rank's layers, scales included."""
        name = cache_config.cache_dtype
        dtype = model_config.dtype if name == "auto" else getattr(torch, name, None)
        return _layout(
            model_config.get_num_attention_layers(parallel_config),
            model_config.get_num_kv_heads(parallel_config),
            cache_config.block_size,
            model_config.get_head_size(),
            dtype if isinstance(dtype, torch.dtype) else parse_dtype(name),
        ).block_bytes


def _columns(src_to_dst: BlockNumbers) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(src_to_dst, torch.Tensor) or (src_to_dst.numel() and src_to_dst.shape[1:] != (2,)):
        raise ValueError("Give two lists of block numbers, or one tensor of (source, destination) rows.")
    rows = src_to_dst.reshape(-1, 2)
    return rows[:, 0], rows[:, 1]
