"""Launches the kernels for each layer of a pass. The launches depend on its shape, never on its contents."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton

from kvroute_worker.engines.torch_engine.backends.cuda import kernels
from kvroute_worker.engines.torch_engine.backends.cuda.inputs import PassInputs, PassShape, SkippedContext
from kvroute_worker.engines.torch_engine.backends.cuda.long_prefill import add_segments
from kvroute_worker.memory.pool import Pool

_MAX_SPLITS = 64
# The least that Triton multiplies.
_MIN_SIDE = 16


class GpuProperties(NamedTuple):
    """The GPU's streaming multiprocessors, and the shared memory that one thread block may use."""

    processors: int
    shared_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> "GpuProperties":
        if device.type != "cuda":
            return cls(processors=1, shared_bytes=2**20)
        properties = torch.cuda.get_device_properties(device)
        # CUDA keeps a kilobyte of each thread block's for itself.
        return cls(properties.multi_processor_count, properties.shared_memory_per_multiprocessor - 1024)


class _Tile(NamedTuple):
    """How many query rows and keys a thread block takes at once, and Triton's launch options."""

    rows: int
    keys: int
    warps: int
    stages: int


class Tiling:
    """Chooses tiles: those that suit an H100 with 16-bit heads of 128, made smaller until they fit."""

    def __init__(self, gpu: GpuProperties, group: int, head_size: int, dtype: torch.dtype) -> None:
        self.processors = gpu.processors
        self.padded: int = max(_MIN_SIDE, triton.next_power_of_2(head_size))
        min_rows = max(_MIN_SIDE, triton.next_power_of_2(group))
        vector_bytes = self.padded * dtype.itemsize
        # float32 takes no tensor cores, and large tiles of it take minutes to compile.
        vectors = gpu.shared_bytes // vector_bytes // (4 if dtype == torch.float32 else 1)

        def fitted(rows: int, keys: int, warps: int, stages: int) -> _Tile:
            while rows + 2 * stages * keys > vectors and (keys > _MIN_SIDE or rows > min_rows):
                if keys > _MIN_SIDE and (2 * keys >= rows or rows == min_rows):
                    keys //= 2
                else:
                    rows //= 2
            return _Tile(rows, keys, warps if rows >= 128 else 4, stages)

        self.single = fitted(min_rows, 64, warps=4, stages=3)
        self.chunk = fitted(max(min_rows, 128), 128, warps=8, stages=2)
        self.tile_tokens = self.chunk.rows // group


@dataclass
class KernelBatch:
    """One pass's attention, which each layer calls once, in order. `windows` has each layer's window."""

    inputs: PassInputs
    shape: PassShape
    skipped: Sequence[SkippedContext]
    pool: Pool
    windows: Sequence[int | None]
    tiling: Tiling
    next_layer: int = 0

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Store and attend. Take (1, heads, tokens, head size), return (1, tokens, heads, head size)."""
        inputs, tiling, pool, layer = self.inputs, self.tiling, self.pool, self.next_layer
        window, self.next_layer = self.windows[layer], layer + 1
        query, key, value = (x[0] if x.stride(3) == 1 else x[0].contiguous() for x in (query, key, value))
        (num_heads, size, head_size), kv_heads = query.shape, len(key)
        data = pool.data[:, layer]
        scales = data if pool.scales is None else pool.scales[:, layer]
        block_strides = data.stride(0), scales.stride(0)
        layout = kv_heads, head_size, tiling.padded, inputs.block_size, pool.layout.scaled
        strides = key.stride(1), key.stride(0), value.stride(1), value.stride(0), *block_strides
        kernels.store[size, kv_heads](
            key, value, data, scales, inputs["slots"], *strides, *layout, **kernels.OPTIONS
        )
        output = query.new_zeros(size, num_heads, head_size)

        def launch(name: str, count: int, rows: int, bounds: int, splits: int, tile: _Tile) -> torch.Tensor:
            """Run the attention kernel on one kind of rows, and return their log-sum-exp for each split."""
            splits = min(_MAX_SPLITS, triton.next_power_of_2(max(1, splits)))
            lse = query.new_empty(rows, num_heads, splits, dtype=torch.float32)
            parts = output if splits == 1 else lse.new_empty(*lse.shape, head_size)
            kernels.attend[count, kv_heads, splits](
                *(query, data, scales, inputs["tables"], inputs[name], parts, lse),
                *(query.stride(1), query.stride(0), *block_strides, scale),
                *(*layout, num_heads // kv_heads, window or 0, tile.rows, tile.keys, splits),
                num_warps=tile.warps,
                num_stages=tile.stages,
                **kernels.OPTIONS,
            )
            if splits > 1:
                sizes = num_heads, head_size, tiling.padded, splits
                kernels.merge[rows, num_heads](
                    parts, lse, output, inputs["bounds"][bounds:], *sizes, **kernels.OPTIONS
                )
            return lse

        # Tiles that are too few to fill the GPU split their context.
        spans, processors = min(size, inputs.max_spans), tiling.processors
        splits = min(4, processors) if self.shape.mixed else 4 * processors // (spans * kv_heads)
        launch("singles", spans, spans, 0, splits, tiling.single)
        if self.shape.mixed:
            splits = 2 * processors * tiling.tile_tokens // (size * kv_heads)
            lse = launch("tiles", spans + size // tiling.tile_tokens, size, 2, splits, tiling.chunk)
            for rows, blocks in () if window else self.skipped:
                natural_lse = (lse[rows] * math.log(2)).logsumexp(2).T
                by_head = output[rows].transpose(0, 1)
                add_segments(query[:, rows], by_head, natural_lse, pool, layer, blocks, scale)
        return output[None]
