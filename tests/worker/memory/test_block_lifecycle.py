"""Random histories on real tensors: no block is lost, shared or changed, and failed calls take nothing."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvroute_protocols.blocks import Tier, root_id
from kvroute_protocols.messages import Sampling
from kvroute_worker.blocks.allocator import OutOfBlocksError
from kvroute_worker.memory.block_manager import BlockManager
from kvroute_worker.memory.pool import BlockCopier, BlockLayout, Pool, device_or_cpu
from kvroute_worker.memory.state_config import DSStateManagerConfig, KVCacheConfig, MemoryConfig
from kvroute_worker.memory.state_manager import StateManager
from kvroute_worker.scheduling.scheduler import Scheduler, SchedulerConfig
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Sampled

BLOCKS, HOST_BLOCKS, TABLE = 8, 4, 5


def some(data, items):
    return data.draw(st.lists(st.sampled_from(items), unique_by=id, max_size=4)) if items else []


class LentBlocks(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.allocate = BlockManager(0, 2, 2, 2, 2, "i32", None, BLOCKS).allocate_device_blocks_blocking
        self.marks = itertools.count(1)
        # (what was written to the block, something that refers to it)
        self.references = []

    @property
    def num_free(self):
        return BLOCKS - len({mark for mark, _ in self.references})

    @rule(count=st.integers(0, 5))
    def take(self, count):
        if count > self.num_free:
            with pytest.raises(OutOfBlocksError):
                self.allocate(count)
            return
        for block, mark in zip(self.allocate(count), self.marks, strict=False):
            torch.from_dlpack(block).fill_(mark)
            self.references.append((mark, block))

    @precondition(lambda self: self.references)
    @rule(index=st.integers(0, 99), export=st.booleans())
    def share(self, index, export):
        mark, held = self.references[index % len(self.references)]
        self.references.append(
            (mark, held[-1] if hasattr(held, "to_list") and not export else torch.from_dlpack(held))
        )

    @precondition(lambda self: self.references)
    @rule(index=st.integers(0, 99))
    def drop(self, index):
        del self.references[index % len(self.references)]

    @invariant()
    def exactly_the_unreferenced_blocks_are_free(self):
        for block in self.allocate(self.num_free):
            torch.from_dlpack(block).fill_(-1)
        assert all(torch.from_dlpack(held).eq(mark).all() for mark, held in self.references)
        with pytest.raises(OutOfBlocksError):
            self.allocate(self.num_free + 1)


@dataclass(eq=False)
class Held:
    mark: int
    id: int
    offloaded: bool = False


class TrackedBlocks(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        config = DSStateManagerConfig(
            memory_config=MemoryConfig("allocate", BLOCKS), offload=True, num_host_blocks=HOST_BLOCKS
        )
        cache = KVCacheConfig(
            cache_shape=(2, 1, 3), block_size=1, cache_dtype="i8", max_blocks_per_allocation_group=TABLE
        )
        self.state = StateManager(config, (cache,))
        self.marks = itertools.cycle(range(1, 128))
        # By uid; None has the blocks of no sequence.
        self.tables = {None: [], 0: [], 1: []}

    def held(self, offloaded):
        return [block for table in self.tables.values() for block in table if block.offloaded == offloaded]

    def views(self, block):
        return [
            get(layer)[block.id] for get in (self.state.get_cache, self.state.get_scales) for layer in (0, 1)
        ]

    def forget(self, blocks):
        self.tables = {uid: [b for b in table if b not in blocks] for uid, table in self.tables.items()}

    @rule(count=st.integers(0, 5))
    def allocate(self, count):
        if count > BLOCKS - len(self.held(False)):
            with pytest.raises(ValueError):
                self.state.allocate_blocks(count)
            return
        for number in self.state.allocate_blocks(count).tolist():
            self.tables[None].append(block := Held(next(self.marks), number))
            for view in self.views(block):
                view.fill_(block.mark)

    @rule(data=st.data(), uid=st.integers(0, 1))
    def attach(self, data, uid):
        blocks = some(data, self.held(False))
        sequence, ids = self.state.get_or_create_sequence(uid), torch.tensor([block.id for block in blocks])
        if len(self.tables[uid] + blocks) > TABLE or not set(blocks) <= set(self.tables[None]):
            with pytest.raises(ValueError):
                sequence.extend_kv_cache(ids)
            return
        sequence.extend_kv_cache(ids)
        self.forget(blocks)
        self.tables[uid] += blocks

    @rule(data=st.data(), uid=st.integers(0, 1))
    def free_from_a_sequence(self, data, uid):
        blocks = some(data, [block for block in self.tables[uid] if not block.offloaded])
        self.state.get_or_create_sequence(uid).free_kv_cache(torch.tensor([block.id for block in blocks]))
        self.forget(blocks)

    @rule(ids=st.lists(st.integers(-1, BLOCKS), max_size=2))
    def free_any(self, ids):
        blocks = [block for block in self.held(False) if block.id in ids]
        if len(blocks) < len(ids):
            with pytest.raises(ValueError):
                self.state.free(ids)
            return
        self.state.free(ids)
        self.forget(blocks)

    @rule(data=st.data(), to_host=st.booleans())
    def offload_or_restore(self, data, to_host):
        blocks = some(data, self.held(not to_host))
        move, num_available = (self.state.offload, HOST_BLOCKS) if to_host else (self.state.restore, BLOCKS)
        if len(self.held(to_host) + blocks) > num_available:
            with pytest.raises(ValueError):
                move([block.id for block in blocks])
            return
        for block, number in zip(blocks, move([block.id for block in blocks]).tolist(), strict=True):
            block.id, block.offloaded = number, to_host

    @rule(uid=st.integers(0, 1))
    def flush(self, uid):
        self.state.get_or_create_sequence(uid)
        self.state.flush_sequence(uid)
        self.tables[uid] = []

    @invariant()
    def blocks_and_tables_are_as_they_were_left(self):
        on_device = self.held(False)
        assert self.state.free_blocks == [BLOCKS - len({block.id for block in on_device})]
        assert all(view.eq(block.mark).all() for block in on_device for view in self.views(block))
        for uid, sequence in self.state.tracked_sequences.items():
            row = [~block.id if block.offloaded else block.id for block in self.tables[uid]]
            padded = [row + [0] * (TABLE - len(row))]
            assert (
                sequence.kv_cache_ids().tolist() == sequence.kv_cache_ids(on_device=True).tolist() == padded
            )


class ScheduledBlocks(RuleBasedStateMachine):
    """Sharing, eviction and the host tier as in serving. A position's KV is a hash of the tokens up to it."""

    def __init__(self):
        super().__init__()
        config = SchedulerConfig(
            block_size=2,
            num_blocks=BLOCKS,
            num_host_blocks=HOST_BLOCKS,
            context_length=99,
            max_num_batched_tokens=7,
        )
        self.scheduler = Scheduler(config)
        layout, device = BlockLayout((1, 2), torch.int64), device_or_cpu(0)
        self.pools = {Tier.DEVICE: Pool(layout, BLOCKS, device), Tier.HOST: Pool.on_host(layout, HOST_BLOCKS)}
        self.mover = BlockCopier(device)

    @property
    def sequences(self):
        return self.scheduler.running + self.scheduler.waiting

    @rule(
        topic=st.integers(0, 2),
        length=st.integers(1, 11),
        max_tokens=st.integers(1, 5),
        steps=st.integers(0, 5),
    )
    def submit(self, topic, length, max_tokens, steps):
        self.scheduler.add(
            Sequence([topic] * length, length, root_id("m", 2), Sampling(max_tokens=max_tokens))
        )
        for _ in range(steps):
            self.step()

    @precondition(lambda self: self.sequences)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        self.scheduler.remove(self.sequences[index % len(self.sequences)])

    @rule()
    def step(self):
        step, (device, host) = self.scheduler.schedule(), self.pools.values()
        self.mover.move(device, [d for d, _ in step.swap_out], host, [h for _, h in step.swap_out])
        self.mover.move(host, [h for _, h in step.swap_in], device, [d for d, _ in step.swap_in])
        self.mover.wait()
        for chunk in step.chunks:
            for at in range(chunk.end):
                cell = device.data[chunk.sequence.block_table[at // 2], 0, at % 2]
                expected = hash(tuple(chunk.sequence.tokens[: at + 1]))
                if at >= chunk.start:
                    cell.fill_(expected)
                assert cell == expected
        self.scheduler.complete(step, [Sampled(9) for _ in step.sampling])

    def teardown(self):
        for sequence in self.sequences:
            self.scheduler.remove(sequence)
        assert self.scheduler.cache.num_available(take_pinned=True) == BLOCKS


@pytest.mark.parametrize("machine", [LentBlocks, TrackedBlocks, ScheduledBlocks])
def test_blocks_are_never_lost_doubly_owned_or_changed(machine):
    run_state_machine_as_test(machine, settings=settings(max_examples=60, deadline=None, derandomize=True))
