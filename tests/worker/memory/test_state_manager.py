import subprocess
import sys

import pytest
import torch

from kvroute_worker.memory import state_manager
from kvroute_worker.memory.state_config import DSStateManagerConfig, KVCacheConfig, MemoryConfig
from kvroute_worker.memory.state_manager import DSStateManager

DENSE = KVCacheConfig(cache_shape=(3, 2, 8), block_size=4, max_blocks_per_allocation_group=4)
LOCAL = KVCacheConfig(
    type="local",
    cache_shape=(1, 1, 8),
    block_size=2,
    cache_dtype="fp32",
    num_allocation_groups=2,
    max_blocks_per_allocation_group=2,
)
RANK = """
import sys
import torch.distributed as dist
from kvroute_worker.memory.state_config import DSStateManagerConfig, KVCacheConfig, MemoryConfig
from kvroute_worker.memory.state_manager import StateManager

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
for memory in (MemoryConfig("allocate", 9 - 4 * rank), MemoryConfig("reserve", 10**15 if rank else 1)):
    try:
        config = DSStateManagerConfig(memory_config=memory)
        print(StateManager(config, (KVCacheConfig(cache_shape=(1, 1, 8)),), dist.group.WORLD).free_blocks)
    except ValueError:
        print("refused")
dist.destroy_process_group()
"""


def manager(memory=None, **options):
    config = DSStateManagerConfig(
        max_tracked_sequences=2,
        max_ragged_sequence_count=2,
        memory_config=memory or MemoryConfig("allocate", 8),
        **options,
    )
    return DSStateManager(config, (DENSE, LOCAL))


def test_each_cache_group_has_its_own_storage_and_tables(device):
    state = manager()
    assert (state.n_kv_cache_groups, state.kv_block_size) == (2, 4)
    assert (state.get_cache(2).shape, state.get_cache(2).dtype) == ((8, 4, 2, 2, 8), torch.float16)
    assert (state.get_cache(0, 1).shape, state.get_cache(0, 1).dtype) == ((8, 2, 2, 1, 8), torch.float32)
    ids = state.allocate_blocks(3)
    assert (ids.dtype, ids.shape, state.free_blocks) == (torch.int32, (3,), [5, 8])
    sequence = state.get_or_create_sequence(7)
    sequence.extend_kv_cache(ids.flip(0))
    table = sequence.kv_cache_ids(on_device=True)
    assert table.tolist() == sequence.kv_cache_ids().tolist() == [[2, 1, 0, 0]]
    assert (table.device.type, sequence.kv_cache_ids().is_pinned()) == (device, device == "cuda")
    assert sequence.kv_blocks_ptr == table.data_ptr() != sequence.kv_cache_ids().data_ptr()
    assert (sequence.cur_allocated_blocks, len(sequence.all_block_ids(1))) == (3, 0)


def test_sequences_take_and_give_back_slots():
    state = manager()
    assert state.get_sequence(1) is None and state.n_tracked_sequences == 0
    first, second = state.get_or_create_sequence(1), state.get_or_create_sequence(2)
    assert state.get_or_create_sequence(1) is first and state.tracked_sequences == {1: first, 2: second}
    with pytest.raises(RuntimeError, match="max_tracked_sequences"):
        state.get_or_create_sequence(3)
    with pytest.raises(ValueError, match="already tracked"):
        state._create_sequence(2)
    first.extend_kv_cache(state.allocate_blocks(3))
    first.extend_kv_cache(state.allocate_blocks(3, 1).split(2), 1)
    state.flush_sequence(1)
    assert state.free_blocks == [8, 8]
    with pytest.warns(UserWarning, match="not tracked"):
        state.flush_sequence(1)
    third = state.get_or_create_sequence(3)
    assert third.tracking_id == first.tracking_id and not third.kv_cache_ids(on_device=True).any()
    with pytest.raises(RuntimeError, match="flushed"):
        first.extend_kv_cache(state.allocate_blocks(1))


def test_ids_and_shadows_stay_on_the_host_under_another_default_device():
    with torch.device("meta"):
        state = manager()
        sequence = state.get_or_create_sequence(0)
        sequence.extend_kv_cache(state.allocate_blocks(2))
        assert (sequence.all_block_ids().tolist(), sequence.kv_cache_ids().tolist()) == (
            [0, 1],
            [[0, 1, 0, 0]],
        )


def test_tokens_in_flight_become_seen():
    sequence = manager(max_context=99).get_or_create_sequence(0)
    for seen in (0, 5):
        sequence.pre_forward(5)
        assert (sequence.seen_tokens, sequence.in_flight_tokens) == (seen, 5)
        sequence.post_forward()
    assert (sequence.seen_tokens, sequence.in_flight_tokens, sequence.max_context) == (10, 0, 99)


def test_a_local_table_is_a_trailing_window():
    state = manager()
    sequence = state.get_or_create_sequence(0)
    for _ in range(3):
        sequence.extend_kv_cache(state.allocate_blocks(2, 1).split(1), 1)
    assert sequence.kv_cache_ids(1, on_device=True).tolist() == [[2, 4], [3, 5]]
    assert state.free_blocks == [8, 4]


def test_wrong_calls_change_nothing():
    state = manager(offload=True, num_host_blocks=1)
    sequence, loose = state.get_or_create_sequence(0), state.allocate_blocks(4, 1)
    sequence.extend_kv_cache(loose[:2].split(1), 1)
    for call, cause in [
        (lambda: sequence.extend_kv_cache(loose[2:], 1), "each of 2 allocation groups"),
        (lambda: sequence.extend_kv_cache([loose[2:3], loose[2:3]], 1), "repeated"),
        (lambda: sequence.extend_kv_cache([loose[2:3], loose[:1]], 1), "already belongs"),
        (lambda: sequence.free_kv_cache([loose[:1], loose[2:3]], 1), "does not belong"),
        (lambda: state.allocate_blocks(5, 1), "device pool is too full"),
        (lambda: state.free([0, 7], 1), "not allocated"),
        (lambda: state.free([0, 8], 1), "out of range"),
        (lambda: state.offload(loose, 1), "host pool is too full"),
        (lambda: state.restore([0], 1), "Nothing is offloaded"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
        assert (state.free_blocks, sequence.all_block_ids(1).tolist()) == ([8, 4], [0, 1])
    with pytest.raises(IndexError, match="no cache group 2"):
        state.allocate_blocks(1, 2)
    with pytest.raises(RuntimeError, match="offload=True"):
        manager().offload([0])


def test_a_reserve_leaves_that_much_memory_free(monkeypatch):
    block_bytes = 3 * 4 * 2 * 2 * 8 * 2 + 2 * 2 * 8 * 4
    monkeypatch.setattr(state_manager, "free_bytes", lambda device: 1000 + 5 * block_bytes)
    assert manager(MemoryConfig(size=1000)).free_blocks == [5, 5]
    assert manager(MemoryConfig(size=1001)).free_blocks == [4, 4]
    with pytest.raises(ValueError, match="no room"):
        manager(MemoryConfig(size=1001 + 4 * block_bytes))


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: MemoryConfig("borrow"), "borrow"),
        (lambda: MemoryConfig(size=0), "size"),
        (lambda: DSStateManagerConfig(max_tracked_sequences=511), "max_tracked_sequences"),
        (lambda: DSStateManagerConfig(max_ragged_batch_size=511), "max_ragged_batch_size"),
        (lambda: DSStateManagerConfig(num_host_blocks=4), "offload"),
        (lambda: KVCacheConfig(cache_shape=(1, 1)), "cache_shape"),
        (lambda: KVCacheConfig(cache_shape=(1, 1, 1), type="sparse"), "sparse"),
        (lambda: KVCacheConfig(cache_shape=(1, 1, 1), cache_dtype="fp7"), "fp7"),
        (lambda: DSStateManager(DSStateManagerConfig(), DENSE), "tuple"),
    ],
)
def test_a_wrong_setting_is_named(build, named):
    with pytest.raises(ValueError, match=named):
        build()


def test_ranks_take_the_smallest_count_and_fail_together(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    commands = ([sys.executable, "-c", RANK, rank, (tmp_path / "meeting").as_uri()] for rank in "01")
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        said = [rank.communicate(timeout=120)[0].splitlines()[-2:] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert said == [["[5]", "refused"]] * 2
