from types import SimpleNamespace

import pytest
import torch

from kvroute_worker.memory.cache_engine import CacheEngine


def contents(engine, cache):
    """Each block's data and scales as one row."""
    engine.synchronize()
    parts = [part.movedim(1, 0).flatten(1).float().cpu() for layer in cache for part in layer if part.numel()]
    return torch.cat(parts, 1)


@pytest.fixture(params=[torch.float16, torch.int8])
def engine(request):
    # Odd sizes, so that a block's bytes are no multiple of a scale's.
    engine = CacheEngine(0, 0, 3, 1, 5, 6, 4, 3, request.param)
    for cache in (engine.gpu_cache, engine.cpu_cache):
        assert not contents(engine, cache).any()
        for data, scales in cache:
            data.copy_(torch.randint(-100, 100, data.shape))
            scales.copy_(torch.rand(scales.shape))
    return engine


def test_layout(engine, device):
    scales_shape = (2, 6, 1, 3) if engine.dtype == torch.int8 else (0,)
    assert len(engine.gpu_cache) == len(engine.cpu_cache) == engine.num_layers == 3
    data, scales = engine.gpu_cache[1]
    assert (data.shape, data.dtype, data.device.type) == ((2, 6, 1, 3, 5), engine.dtype, device)
    assert (scales.shape, scales.dtype) == (scales_shape, torch.float32)
    assert {part.is_pinned() for part in engine.cpu_cache[0] if part.numel()} == {device == "cuda"}


def test_the_view_by_head_is_the_same_memory():
    engine = CacheEngine(0, 0, 2, 3, 5, 6, 0, 4)
    keys, values = CacheEngine.by_head(engine.gpu_cache)[1][2]
    assert keys.shape == values.shape == (6, 20)
    values[4] = 1
    assert engine.gpu_cache[1][0][1, 4, 2].sum() == contents(engine, engine.gpu_cache).sum() == 20


def test_copy_goes_pair_by_pair(engine):
    before = contents(engine, engine.gpu_cache)
    assert engine.events[2].query()
    engine.copy([0, 1, 5, 3], [1, 2, 4, 3])
    engine.events[2].wait()
    assert torch.equal(contents(engine, engine.gpu_cache), before[[0, 0, 0, 3, 5, 5]])


@pytest.mark.parametrize("as_rows", [False, True])
def test_swaps_move_whole_blocks_with_their_scales(engine, as_rows):
    gpu, cpu = contents(engine, engine.gpu_cache), contents(engine, engine.cpu_cache)
    if as_rows:
        engine.swap_out(torch.tensor([[5, 0], [2, 3]]))
        engine.swap_in(torch.tensor([[0, 4], [1, 2]]))
        engine.swap_in(torch.tensor([]))
    else:
        engine.swap_out([5, 2], [0, 3])
        engine.swap_in([4, 2], [0, 1])
        engine.swap_in([], [])
    cpu[[0, 3]] = gpu[[5, 2]]
    gpu[[4, 2]] = cpu[[0, 1]]
    assert torch.equal(contents(engine, engine.gpu_cache), gpu)
    assert torch.equal(contents(engine, engine.cpu_cache), cpu)


@pytest.mark.parametrize("method", ["copy", "swap_out", "swap_in"])
@pytest.mark.parametrize(
    ("first", "second", "error"),
    [
        ([0, 1], [2], ValueError),
        ([0, 6], [2, 3], ValueError),
        ([0, 1], [2, -1], ValueError),
        ([1, 1], [2, 2], ValueError),
        ([0, 1.0], [2, 3], TypeError),
    ],
)
def test_a_wrong_call_moves_nothing(engine, method, first, second, error):
    before = [contents(engine, cache) for cache in (engine.gpu_cache, engine.cpu_cache)]
    with pytest.raises(error):
        getattr(engine, method)(first, second)
    assert torch.equal(contents(engine, engine.gpu_cache), before[0])
    assert torch.equal(contents(engine, engine.cpu_cache), before[1])


def test_wrong_arguments_are_named(engine):
    for rows in ([0, 1], torch.tensor([0, 1]), torch.tensor([[0, 1, 2]])):
        with pytest.raises(ValueError, match="source, destination"):
            engine.swap_out(rows)
    with pytest.raises(ValueError, match="'fp16'"):
        CacheEngine(0, 0, 1, 1, 1, 1, 1, 1, "fp16")
    with pytest.raises(ValueError, match="negative"):
        CacheEngine(0, -1, 1, 1, 1, 1, 1, 1)


@pytest.mark.parametrize(
    ("cache_dtype", "expected"),
    [("auto", 2_097_152), ("int8", 1_081_344), ("fp8", 1_048_576), ("float", 4_194_304)],
)
def test_bytes_per_block(cache_dtype, expected):
    model = SimpleNamespace(
        dtype=torch.float16,
        get_head_size=lambda: 128,
        get_num_kv_heads=lambda ranks: 16 // ranks,
        get_num_attention_layers=lambda ranks: 64 // ranks,
    )
    cache = SimpleNamespace(block_size=16, cache_dtype=cache_dtype)
    assert CacheEngine.get_cache_block_size(cache, model, 2) == expected


def test_a_layer_never_outgrows_an_int32_index():
    with pytest.warns(UserWarning, match="70000 blocks.*65535 blocks"):
        engine = CacheEngine(0, 0, 1, 8, 128, 70_000, 1, 16, torch.int8)
    data, scales = engine.gpu_cache[0]
    assert engine.num_gpu_blocks == data.shape[1] == scales.shape[1] == 65_535
    with pytest.raises(ValueError, match="out of range"):
        engine.swap_out([65_535], [0])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_transfers_on_their_own_streams_wait_for_writes_and_for_each_other():
    engine = CacheEngine(0, 0, 4, 8, 128, 8, 8, 16)
    assert len({engine.copy_stream, engine.swap_stream, torch.cuda.current_stream()}) == 3
    data, _ = engine.gpu_cache[3]
    # Holds the write back, so that a transfer that does not wait for it moves zeros.
    torch.cuda._sleep(200_000_000)
    data[:, 0] = 1
    engine.swap_out([0], [5])
    engine.swap_in([1], [5])
    engine.copy([1], [2])
    assert len(engine.events) == 4 and not engine.events[3].query()
    engine.events[3].wait()
    assert data[:, 2].all()
