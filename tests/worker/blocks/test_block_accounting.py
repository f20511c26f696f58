"""The scheduler and its cache against a model of memory in which every slot remembers its whole prefix."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvroute_protocols.blocks import NO_PARENT, Run, Tier, hash_blocks, pack_tokens, split_ids
from kvroute_protocols.messages import Removed, Sampling, Stored
from kvroute_worker.blocks.allocator import OutOfBlocksError
from kvroute_worker.blocks.block_cache import BlockCache
from kvroute_worker.scheduling.scheduler import Scheduler, SchedulerConfig
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import InvalidRequestError, Sampled
from tests.worker.rig import pairs, replay

SIZE = 2
ROOT = b"r" * 16
# Few values, so that prompts often share a prefix and then part.
prompts = st.builds(
    lambda stem, length, tail: ([stem] * length + tail) or [0],
    st.integers(0, 2),
    st.integers(0, 7),
    st.lists(st.integers(0, 1), max_size=3),
)


class Accounting(RuleBasedStateMachine):
    @initialize(
        num_blocks=st.integers(4, 10),
        num_host_blocks=st.sampled_from([0, 1, 3, 12]),
        max_num_seqs=st.integers(1, 5),
        max_num_batched_tokens=st.sampled_from([1, 3, 9, 64]),
        watermark=st.sampled_from([0, 0.3]),
        chunked_prefill=st.booleans(),
        run_ahead=st.booleans(),
    )
    def start(self, **config):
        self.scheduler = Scheduler(SchedulerConfig(block_size=SIZE, context_length=18, **config))
        self.cache = self.scheduler.cache
        self.memory = {Tier.DEVICE: {}, Tier.HOST: {}}
        self.prefixes, self.parents, self.told = {}, {}, set()
        self.live, self.pins = [], []
        self.may_have_holes = False

    def name(self, tokens):
        ids = split_ids(hash_blocks(ROOT, pack_tokens(tokens), SIZE))
        for index, block_id in enumerate(ids):
            self.prefixes[block_id] = tuple(tokens[: (index + 1) * SIZE])
            self.parents[block_id] = ids[index - 1] if index else NO_PARENT
        return ids

    @rule(batch=st.lists(st.tuples(prompts, st.integers(0, 7), st.integers(0, 1)), min_size=1, max_size=3))
    def add(self, batch):
        for prompt, max_tokens, priority in batch:
            sequence = Sequence(
                list(prompt), len(prompt), ROOT, Sampling(max_tokens=max_tokens or None), priority
            )
            try:
                self.scheduler.add(sequence)
            except InvalidRequestError:
                continue
            self.name(prompt)
            self.live.append(sequence)

    @precondition(lambda self: self.live)
    @rule(steps=st.integers(1, 6))
    def run(self, steps):
        for _ in range(steps):
            if self.live:
                self.step()

    def step(self):
        config, (device, host) = self.scheduler.config, self.memory.values()
        step = self.scheduler.schedule()
        assert 0 < len(step.chunks) <= config.max_num_seqs
        assert sum(chunk.end - chunk.start for chunk in step.chunks) <= config.max_num_batched_tokens
        assert len({host_block for _, host_block in step.swap_out}) == len(step.swap_out)
        for block, host_block in step.swap_out:
            host[host_block] = dict(device[block])
        for block, host_block in step.swap_in:
            device[block] = dict(host[host_block])
        results = []
        for chunk in step.chunks:
            tokens, table = chunk.sequence.tokens, chunk.sequence.block_table
            assert chunk.start < chunk.end
            for position in range(chunk.end):
                slots = device.setdefault(table[position // SIZE], {})
                if position >= chunk.start:
                    slots[position % SIZE] = tuple(tokens[: position + 1])
                assert slots[position % SIZE] == tuple(tokens[: position + 1])
            if chunk.end == len(tokens):
                results.append(Sampled(sum(tokens) % 2))
        for sequence in step.ahead:
            block, slot = divmod(len(sequence.tokens), SIZE)
            device.setdefault(sequence.block_table[block], {})[slot] = "written ahead"
        for sequence in self.scheduler.complete(step, results):
            limit = sequence.sampling.max_tokens
            whole = sequence.num_prompt_tokens + limit if limit else min(18, config.num_blocks * SIZE)
            assert (sequence.finish, len(sequence.tokens)) == ("length", whole)
            assert sequence.cached_tokens < sequence.num_prompt_tokens
            self.live.remove(sequence)
        for sequence in step.sampling:
            self.name(sequence.tokens)

    @precondition(lambda self: self.live)
    @rule()
    def fail_a_step(self):
        step = self.scheduler.schedule()
        replay(self.told, self.cache.take_events())
        for _, host_block in step.swap_out:
            self.memory[Tier.HOST][host_block] = {}
        for block, _ in step.swap_in:
            self.memory[Tier.DEVICE][block] = {}
        failed = self.scheduler.fail(step)
        assert set(failed) == {chunk.sequence for chunk in step.chunks}
        self.live = [sequence for sequence in self.live if sequence not in failed]
        self.may_have_holes |= bool(step.swap_out or step.swap_in)

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 9))
    def cancel(self, choice):
        self.scheduler.remove(self.live.pop(choice % len(self.live)))

    @rule(prompt=prompts, release=st.booleans())
    def pin_or_unpin(self, prompt, release):
        if release and self.pins:
            self.cache.unpin(self.pins.pop(0))
        else:
            self.pins.append(self.name(prompt))
            self.cache.pin(self.pins[-1])

    @precondition(lambda self: self.cache.num_cached > 6)
    @rule()
    def clear(self):
        self.cache.clear()
        assert self.cache.num_cached <= self.cache.num_active

    @rule()
    def ask_for_too_much(self):
        before = (self.cache.contents(), self.cache.num_active)
        with pytest.raises(OutOfBlocksError):
            self.cache.allocate(self.cache.num_available(take_pinned=True) + 1)
        assert (self.cache.contents(), self.cache.num_active) == before

    @invariant()
    def cached_blocks_hold_what_their_ids_say(self):
        for tier, block_id in self.cache.contents():
            found_tier, block = self.cache.locate(block_id)
            prefix = self.prefixes[block_id]
            assert (found_tier, self.memory[tier][block]) == (tier, {0: prefix[:-1], 1: prefix})

    @invariant()
    def no_block_is_lost_or_owned_twice(self):
        users = Counter(block for sequence in self.live for block in sequence.block_table)
        assert len(users) == self.cache.num_active
        named = {self.cache.locate(block_id) for _, block_id in self.cache.contents()}
        assert all((Tier.DEVICE, block) in named for block, count in users.items() if count > 1)

    @invariant()
    def events_and_snapshot_describe_the_pool(self):
        events, snapshot = self.cache.take_events(), self.cache.snapshot()
        replay(self.told, events)
        assert self.told == self.cache.contents() == pairs(snapshot)
        for run in snapshot + [event.run for event in events if hasattr(event, "run")]:
            ids = split_ids(run.ids)
            assert [self.parents[block_id] for block_id in ids] == [run.parent, *ids[:-1]]

    @invariant()
    def leaves_go_first(self):
        held = {block_id for _, block_id in self.cache.contents()}
        assert self.may_have_holes or all(self.parents[block_id] in held | {NO_PARENT} for block_id in held)

    def teardown(self):
        if hasattr(self, "live"):
            for _ in range(500):
                if self.live:
                    self.step()
            assert not self.live
            assert not any(self.cache.leaks().values())


TestAccounting = Accounting.TestCase
TestAccounting.settings = settings(max_examples=120, stateful_step_count=40, deadline=None, derandomize=True)


def chain(length):
    return [bytes([index + 1]) * 16 for index in range(length)]


def fill(cache, ids):
    blocks = cache.allocate(len(ids))
    for index, block in enumerate(blocks):
        cache.register(block, ids, index)
    cache.commit()
    cache.release(blocks)


def test_a_chain_is_stored_as_one_run_and_moves_to_the_host_from_its_end():
    cache, ids = BlockCache(7, 7), chain(7)
    fill(cache, ids)
    assert cache.take_events() == [Stored(Run(NO_PARENT, b"".join(ids)))]
    cache.allocate(3)
    tail = b"".join(ids[4:])
    assert cache.take_events() == [Stored(Run(ids[3], tail, Tier.HOST)), Removed(Run(ids[3], tail))]
    assert cache.match(ids) == 7


def test_a_block_stored_twice_is_announced_once_and_outlives_either_user():
    cache, ids = BlockCache(2), chain(1)
    first, second = cache.allocate(2)
    assert cache.register(first, ids, 0) == cache.register(second, ids, 0) == first
    assert cache.take_events() == [Stored(Run(NO_PARENT, ids[0]))]
    cache.release([first, second])
    cache.allocate(1)
    assert (cache.match(ids), cache.num_available(take_pinned=True), cache.take_events()) == (1, 0, [])
    cache.release([first])
    cache.allocate(1)
    assert (cache.match(ids), cache.take_events()) == (0, [Removed(Run(NO_PARENT, ids[0]))])


def test_a_hit_renews_a_chain_so_that_another_is_evicted():
    cache, (old, new) = BlockCache(2), chain(2)
    fill(cache, [old])
    fill(cache, [new])
    cache.release(cache.acquire([old]))
    cache.allocate(1)
    assert cache.contents() == {(Tier.DEVICE, old)}
