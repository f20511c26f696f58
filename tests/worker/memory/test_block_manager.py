from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvroute_worker.blocks.allocator import OutOfBlocksError
from kvroute_worker.memory.block_manager import BlockManager

DTYPES = {
    "fp8": torch.uint8,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "u8": torch.uint8,
    "u16": torch.uint16,
    "u32": torch.uint32,
    "u64": torch.uint64,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
}


def manager(dtype="fp32", host=4, device=4):
    return BlockManager(0, 3, 2, 4, 5, dtype, host, device)


@pytest.fixture(params=["host", "device"])
def allocate(request):
    return getattr(manager(), f"allocate_{request.param}_blocks_blocking")


@pytest.mark.parametrize(
    ("name", "dtype"), [*DTYPES.items(), ("BF16", torch.bfloat16), (None, torch.float16)]
)
async def test_every_dtype_is_exported_in_its_shape(name, dtype, device):
    pools = manager(name)
    (on_host,), (on_device,) = await pools.allocate_host_blocks(1), await pools.allocate_device_blocks(1)
    assert on_host.__dlpack_device__() == on_host[0].__dlpack_device__() == (3, 0)
    assert on_device.__dlpack_device__() == ((2, 0) if device == "cuda" else (1, 0))
    for block, where in ((on_host, "cpu"), (on_device, device)):
        whole, layer = torch.from_dlpack(block), torch.from_dlpack(block[2])
        assert (whole.shape, layer.shape) == ((1, 3, 2, 4, 5), (1, 1, 2, 4, 5))
        assert (whole.dtype, whole.device.type) == (dtype, where)
        assert whole.is_contiguous() and layer.is_contiguous()


def test_a_block_and_its_layers_are_one_memory_apart_from_other_blocks(allocate):
    first, second = allocate(2)
    torch.from_dlpack(first[1]).fill_(7)
    assert torch.from_dlpack(first).sum((0, 2, 3, 4)).tolist() == [0, 7 * 40, 0]
    assert not torch.from_dlpack(second).any()


def test_numpy_shares_a_host_block_unless_it_asks_for_a_copy():
    (block,) = manager().allocate_host_blocks_blocking(1)
    np.from_dlpack(block)[...] = 3
    np.from_dlpack(block, copy=True)[...] = 4
    assert torch.from_dlpack(block, device="cpu").unique().tolist() == [3]


def test_lists_index_and_iterate_independently(allocate):
    blocks = allocate(3)
    assert len([(a, b) for a in blocks for b in blocks]) == 9
    assert blocks.to_list() == list(blocks) == [blocks[0], blocks[1], blocks[-1]]
    assert len(blocks[0]) == len(blocks[0].to_list()) == 3
    for items in (blocks, blocks[0]):
        with pytest.raises(IndexError):
            items[3]


@pytest.mark.parametrize(
    "keep",
    [
        lambda block: block,
        lambda block: block[1],
        lambda block: block.__dlpack__(),
        lambda block: torch.from_dlpack(block),
        lambda block: torch.from_dlpack(block[2]).flatten()[3:].detach(),
    ],
    ids=["block", "layer", "capsule", "tensor", "view"],
)
def test_the_last_reference_keeps_its_block_and_no_other(allocate, keep):
    kept = keep(allocate(4)[2])
    with pytest.raises(OutOfBlocksError):
        allocate(4)
    assert len(allocate(3)) == 3
    del kept
    assert len(allocate(4)) == 4


def test_a_tensor_outlives_its_manager():
    tensor = torch.from_dlpack(manager().allocate_device_blocks_blocking(1)[0]).fill_(5)
    torch.from_dlpack(manager().allocate_device_blocks_blocking(1)[0]).fill_(6)
    assert tensor.unique().tolist() == [5]


def test_threads_never_share_a_block(allocate):
    def borrow(mark):
        return all(torch.from_dlpack(allocate(1)[0]).fill_(mark).eq(mark).all() for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(borrow, range(4)))
    assert len(allocate(4)) == 4


async def test_a_failed_allocation_raises_at_once_and_takes_nothing():
    pools = manager()
    for count, error in ((5, RuntimeError), (-1, ValueError), (1.5, TypeError)):
        with pytest.raises(error):
            await pools.allocate_device_blocks(count)
    assert len(await pools.allocate_device_blocks(0)) == 0
    assert len(await pools.allocate_device_blocks(4)) == 4


def test_a_missing_pool_is_named():
    with pytest.raises(RuntimeError, match="no host pool"):
        manager(host=None).allocate_host_blocks_blocking(1)
    with pytest.raises(RuntimeError, match="no device pool"):
        manager(device=None).allocate_device_blocks_blocking(1)


@pytest.mark.parametrize("dtype", ["Fp16", "float16", "", torch.float16])
def test_an_unknown_dtype_is_named(dtype):
    with pytest.raises(ValueError, match=repr(dtype)):
        manager(dtype)


def test_impossible_sizes_are_refused():
    with pytest.raises(ValueError, match="-1 blocks"):
        manager(host=-1)
    with pytest.raises(ValueError, match="at least 1"):
        BlockManager(0, 3, 2, 0, 5)
