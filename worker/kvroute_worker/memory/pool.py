"""Block-major storage for KV, and transfers of whole blocks."""

import functools
import math
import operator
import warnings
from collections.abc import Iterable

import msgspec
import numpy as np
import torch

from kvroute_worker.blocks.allocator import Allocator
from kvroute_worker.memory.int8 import dequantize

# Attention kernels commonly index one layer's tensor with int32.
MAX_LAYER_ELEMENTS = 2**31 - 1
_SCALE_BYTES = torch.float32.itemsize
_DTYPES: dict[str, torch.dtype] = {
    # Storage only, so fp8 is plain bytes whichever of its formats they hold.
    "fp8": torch.uint8,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}

BlockNumbers = Iterable[int] | torch.Tensor


class BlockLayout(msgspec.Struct, frozen=True):
    """A block's shape, layers first. A scaled one has a float32 for each vector along its last axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    scaled: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype):
            raise ValueError(f"Expected a torch dtype, such as torch.float16, not {self.dtype!r}.")
        if any(operator.index(size) < 1 for size in self.shape):
            raise ValueError(f"Every dimension of a block must be at least 1; got {self.shape}.")

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def scale_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * _SCALE_BYTES if self.scaled else 0

    @property
    def block_bytes(self) -> int:
        return self.data_bytes + self.scale_bytes

    def cap(self, num_blocks: int) -> int:
        """Return `num_blocks`, lowered with a warning if one layer would outgrow an int32 index."""
        limit = MAX_LAYER_ELEMENTS // math.prod(self.shape[1:])
        if num_blocks > limit:
            warnings.warn(
                f"{num_blocks} blocks would put more than {MAX_LAYER_ELEMENTS} elements in one layer; "
                f"using {limit} blocks.",
                stacklevel=2,
            )
        return min(num_blocks, limit)


def parse_dtype(name: str) -> torch.dtype:
    """Return the torch type with this name, or raise ValueError."""
    for known, dtype in _DTYPES.items():
        if name in (known, known.upper()):
            return dtype
    raise ValueError(f"Unknown dtype {name!r}. Use one of {', '.join(_DTYPES)}, in lower or upper case.")


def device_or_cpu(index: int) -> torch.device:
    """Return CUDA device `index`, or the CPU on a machine without CUDA."""
    if operator.index(index) < 0:
        raise ValueError(f"A device id cannot be negative; got {index}.")
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if index >= torch.cuda.device_count():
        raise ValueError(f"There is no CUDA device {index}; this machine has {torch.cuda.device_count()}.")
    return torch.device("cuda", index)


class Pool:
    """Zeroed blocks in one memory. A block's layers and scales lie together, so that one copy moves it."""

    def __init__(self, layout: BlockLayout, num_blocks: int, device: torch.device, *, pin: bool = False):
        if operator.index(num_blocks) < 0:
            raise ValueError(f"A pool cannot have {num_blocks} blocks.")
        self.layout = layout
        self.num_blocks = num_blocks
        self.device = device
        # Scales come first, and rows are padded to keep them aligned.
        padding = -layout.block_bytes % _SCALE_BYTES if layout.scaled else 0
        size = (num_blocks, layout.block_bytes + padding)
        pin = pin and torch.cuda.is_available()
        if device.type == "cpu" and not pin and num_blocks:
            # NumPy's zeros are pages that cost nothing until they are written; torch's are filled at once.
            memory = torch.from_numpy(np.zeros(size, np.uint8))
        else:
            memory = torch.zeros(size, dtype=torch.uint8, device=device, pin_memory=pin)
        self.rows = memory[:, : layout.block_bytes]
        scales, data = self.rows[:, : layout.scale_bytes], self.rows[:, layout.scale_bytes :]
        self.data = data.view(layout.dtype).view(num_blocks, *layout.shape)
        self.scales = scales.view(torch.float32).view(self.data.shape[:-1]) if layout.scaled else None

    @classmethod
    def on_host(cls, layout: BlockLayout, num_blocks: int) -> "Pool":
        """Return a pool in host memory, which is pinned if there is a GPU."""
        return cls(layout, num_blocks, torch.device("cpu"), pin=True)

    @functools.cached_property
    def allocator(self) -> Allocator:
        """A free list, for owners that have no scheduler to number their blocks."""
        return Allocator(self.num_blocks)

    def check(self, blocks: BlockNumbers, *, distinct: bool = False) -> list[int]:
        """Return the block numbers as a list, or raise ValueError if one is not this pool's."""
        listed = blocks.tolist() if isinstance(blocks, torch.Tensor) else blocks
        numbers = [operator.index(block) for block in listed]
        for block in numbers:
            if not 0 <= block < self.num_blocks:
                raise ValueError(f"Block {block} is out of range for a pool of {self.num_blocks} blocks.")
        if distinct and len(set(numbers)) != len(numbers):
            raise ValueError(f"A block is repeated in {numbers}; name each one once.")
        return numbers

    def read(self, blocks: BlockNumbers) -> torch.Tensor:
        """Return a copy of the blocks' bytes, on the pool's device."""
        numbers = self.check(blocks)
        rows = self.rows.new_empty(len(numbers), self.layout.block_bytes)
        for block, row in zip(numbers, rows, strict=True):
            row.copy_(self.rows[block])
        return rows.view(-1)

    def gather(self, layer: int, blocks: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return a copy of one layer of these blocks. int8 data is dequantized to `dtype`."""
        data = self.data[:, layer].index_select(0, blocks)
        if self.scales is None:
            return data
        return dequantize(data, self.scales[:, layer].index_select(0, blocks), dtype)

    def write(self, blocks: BlockNumbers, data: torch.Tensor) -> None:
        numbers = self.check(blocks, distinct=True)
        if len(data) != len(numbers) * self.layout.block_bytes:
            raise ValueError(f"{len(data)} bytes are not {len(numbers)} blocks of {self.layout.block_bytes}.")
        for block, row in zip(numbers, data.view(len(numbers), self.layout.block_bytes), strict=True):
            self.rows[block].copy_(row)


class BlockCopier:
    """Copies whole blocks among the pools of one device and its host, in the order of the calls.

    On CUDA a transfer starts after the work already on the current stream, and `move` returns at once.
    Call `wait` before the device touches its blocks again, and `synchronize` before the host does.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        on_cuda = device.type == "cuda"
        self.copy_stream = torch.cuda.Stream(device) if on_cuda else None  # type: ignore[no-untyped-call]
        self.swap_stream = torch.cuda.Stream(device) if on_cuda else None  # type: ignore[no-untyped-call]
        # Fires when the latest transfer, and so every earlier one, is complete.
        self.done: torch.cuda.Event | None = None

    def move(self, source: Pool, sources: BlockNumbers, target: Pool, targets: BlockNumbers) -> None:
        """Copy pair by pair. A call that raises has moved nothing."""
        assert source.layout == target.layout
        sources, targets = source.check(sources), target.check(targets, distinct=True)
        if len(sources) != len(targets):
            raise ValueError(f"Got {len(sources)} source blocks for {len(targets)} destinations.")
        if not sources:
            return
        stream = self.copy_stream if source is target else self.swap_stream
        if stream is None:
            _copy_rows(source, sources, target, targets)
            return
        stream.wait_stream(torch.cuda.current_stream(self._device))
        if self.done is not None:
            stream.wait_event(self.done)
        with torch.cuda.stream(stream):
            _copy_rows(source, sources, target, targets)
        for pool in (source, target):
            if pool.rows.is_cuda:
                # Or a pool dropped now could have its memory reused under the copy.
                pool.rows.record_stream(stream)
        self.done = stream.record_event()

    def wait(self) -> None:
        if self.done is not None:
            torch.cuda.current_stream(self._device).wait_event(self.done)

    def synchronize(self) -> None:
        if self.done is not None:
            self.done.synchronize()


def _copy_rows(source: Pool, sources: list[int], target: Pool, targets: list[int]) -> None:
    # One plain copy per block is several times faster than one indexed copy of them all.
    for from_block, to_block in zip(sources, targets, strict=True):
        target.rows[to_block].copy_(source.rows[from_block], non_blocking=True)
