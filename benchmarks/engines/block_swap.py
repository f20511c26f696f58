"""Swapping scattered blocks, against one contiguous copy of as many bytes.

python -m benchmarks.engines.block_swap
"""

import random
import statistics
import time
from collections.abc import Callable

import torch

from kvroute_worker.memory.cache_engine import CacheEngine

# SmolLM2-135M's cache.
LAYERS, HEADS, HEAD_SIZE, BLOCK_SIZE = 30, 3, 64, 16
POOL_BLOCKS, MOVED_BLOCKS, ROUNDS = 1024, 256, 15


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(dtype: torch.dtype) -> None:
    engine = CacheEngine(0, 0, LAYERS, HEADS, HEAD_SIZE, POOL_BLOCKS, POOL_BLOCKS, BLOCK_SIZE, dtype)
    parts = [part for layer in engine.gpu_cache for part in layer]
    size = sum(part.nbytes for part in parts) // POOL_BLOCKS * MOVED_BLOCKS
    # Every page is written first, on both sides of the comparison.
    for part in parts:
        part.fill_(1)
    engine.swap_out(range(POOL_BLOCKS), range(POOL_BLOCKS))
    device = torch.ones(size, dtype=torch.uint8, device=parts[0].device)
    host = torch.ones(size, dtype=torch.uint8, pin_memory=device.is_cuda)
    rng = random.Random(0)
    for swap, target, source in ((engine.swap_out, host, device), (engine.swap_in, device, host)):
        scattered, contiguous = [], []
        for _ in range(ROUNDS):
            blocks = [rng.sample(range(POOL_BLOCKS), MOVED_BLOCKS) for _ in range(2)]
            scattered.append(seconds(swap, *blocks))
            contiguous.append(seconds(target.copy_, source))
        ours, peer = (size / statistics.median(times) / 1e9 for times in (scattered, contiguous))
        print(
            f"{dtype!s:14} {swap.__name__:9} {ours:5.1f} GB/s, contiguous {peer:5.1f} GB/s: {ours / peer:.2f}"
        )


if __name__ == "__main__":
    for dtype in (torch.float32, torch.float16, torch.int8):
        measure(dtype)
