"""The index and the prompt trie against oracles too simple to be wrong."""

import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from kvroute_protocols.blocks import (
    ID_BYTES,
    NO_PARENT,
    Run,
    Tier,
    hash_blocks,
    pack_tokens,
    split_ids,
    update_digest,
)
from kvroute_router.core.index import block_lookup
from kvroute_router.core.index.chains import spans_at
from kvroute_router.core.index.prompt_trie import PromptTrie
from kvroute_router.core.index.tree import PrefixIndex

WORKERS = 3
# Mostly one value, so that prompts share long prefixes and then part.
prompts = st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=10)
workers = st.integers(0, WORKERS - 1)
tiers = st.sampled_from(Tier)


def chain(values):
    return split_ids(hash_blocks(b"root", pack_tokens(values), 1))


def run_of(blocks, start=0, end=None, tier=Tier.DEVICE):
    return Run(blocks[start - 1] if start else NO_PARENT, b"".join(blocks[start:end]), tier)


def column(spans, size):
    return spans_at(spans, size, np.arange(size)).tolist()


def leading(blocks, has):
    return next((at for at, block in enumerate(blocks) if not has(block)), len(blocks))


class IndexAgainstSets(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.index = PrefixIndex()
        self.slots = [self.index.open_slot() for _ in range(WORKERS)]
        self.pools = [set() for _ in range(WORKERS)]

    @rule(worker=workers, prompt=prompts, start=st.integers(0, 9), tier=tiers, store=st.booleans())
    def change(self, worker, prompt, start, tier, store):
        blocks = chain(prompt)
        start %= len(blocks)
        pairs = {(tier, block) for block in blocks[start:]}
        run = run_of(blocks, start, tier=tier)
        assert self.index.count_held(self.slots[worker], run) == len(pairs & self.pools[worker])
        (self.index.store if store else self.index.remove)(self.slots[worker], run)
        self.pools[worker] = self.pools[worker] | pairs if store else self.pools[worker] - pairs

    @rule(worker=workers)
    def replace_worker(self, worker):
        self.index.retire_slot(self.slots[worker])
        self.slots[worker], self.pools[worker] = self.index.open_slot(), set()

    @rule(budget=st.integers(1, 4))
    def sweep(self, budget):
        self.index.sweep(budget)

    @rule(prompt=prompts)
    def match(self, prompt):
        blocks = chain(prompt)
        held, hosted = (
            column(spans, len(self.index.digests)) for spans in self.index.match(b"".join(blocks))
        )
        ends = column(self.index.match_ends(b"".join(blocks)), len(self.index.digests))
        for slot, pool in zip(self.slots, self.pools, strict=True):
            depth = leading(blocks, {block for tier, block in pool if tier != Tier.HIT_END}.__contains__)
            marked = [at + 1 for at in range(depth) if (Tier.HIT_END, blocks[at]) in pool]
            assert ends[slot] == max(marked, default=0)
            assert held[slot] == depth
            assert hosted[slot] == sum((Tier.DEVICE, block) not in pool for block in blocks[:depth])

    @invariant()
    def holds_what_the_sets_hold(self):
        for slot, pool in zip(self.slots, self.pools, strict=True):
            digest = 0
            for tier, block in pool:
                digest = update_digest(digest, block, tier, 1)
            assert self.index.blocks_of(slot) == pool
            num_ends = sum(tier == Tier.HIT_END for tier, _ in pool)
            assert (self.index.digests[slot], self.index.end_counts[slot]) == (digest, num_ends)
            assert self.index.block_counts[slot] == len(pool) - num_ends

    def teardown(self):
        while self.index.sweep(3):
            pass
        assert self.index.num_blocks == len({block for pool in self.pools for _, block in pool})
        for slot in self.slots:
            self.index.retire_slot(slot)
        while self.index.sweep(3):
            pass
        assert (self.index.num_nodes, self.index.num_blocks) == (0, 0)


TestIndexAgainstSets = IndexAgainstSets.TestCase
TestIndexAgainstSets.settings = settings(max_examples=150, stateful_step_count=50)


@pytest.mark.parametrize("seed", range(10))
def test_long_random_histories_agree_with_sets(seed, monkeypatch):
    if seed % 2:
        # So that extents fill up, tables are renewed all the time, and extents' numbers come round again.
        monkeypatch.setattr("kvroute_router.core.index.tree.MAX_EXTENT_BYTES", 16 * ID_BYTES)
        for name, value in {"MAX_EXTENT_BYTES": 16 * ID_BYTES, "_MIN_BLOCKS": 16, "_MAX_NUMBER": 700}.items():
            monkeypatch.setattr(block_lookup, name, value)
        monkeypatch.setattr(block_lookup, "_FULL_SHARE", 0.15)
        monkeypatch.setattr(block_lookup, "_FEW_BLOCKS", 2)
    rng, machine = random.Random(seed), IndexAgainstSets()
    for _ in range(600):
        prompt, worker = rng.choices((0, 1), (9, 1), k=rng.randint(1, 24)), rng.randrange(WORKERS)
        start = rng.choice((0, rng.randrange(24)))
        machine.change(worker, prompt, start, rng.choice(list(Tier)), rng.random() < 0.6)
        machine.match(rng.choices((0, 1), (9, 1), k=24))
        if rng.random() < 0.03:
            machine.replace_worker(worker)
        machine.sweep(2)
    machine.holds_what_the_sets_hold()
    machine.teardown()


def test_a_block_missing_from_the_middle_ends_the_match_until_it_returns():
    index, blocks = PrefixIndex(), chain(range(7))
    slot, ids = index.open_slot(), b"".join(blocks)
    index.store(slot, run_of(blocks))
    index.remove(slot, run_of(blocks, 2, 3))
    assert (index.match(ids)[0], index.count_orphans()) == ([(1, 2)], 1)
    index.store(slot, run_of(blocks, 2, 3))
    assert (index.match(ids)[0], index.count_orphans()) == ([(1, 7)], 0)


def test_removal_from_one_tier_leaves_the_other_credited():
    index, blocks = PrefixIndex(), chain(range(4))
    slot = index.open_slot()
    for tier in Tier:
        index.store(slot, run_of(blocks, tier=tier))
    index.remove(slot, run_of(blocks, 1))
    assert index.match(b"".join(blocks)) == ([(1, 4)], [(1, 3)])


def test_growing_and_evicting_block_by_block_leaves_one_node():
    index, blocks = PrefixIndex(), chain(range(50))
    first, second = index.open_slot(), index.open_slot()
    for slot in (first, second):
        for at in range(50):
            index.store(slot, run_of(blocks, at, at + 1))
    assert index.num_nodes == 1
    for at in reversed(range(50)):
        index.remove(second, run_of(blocks, at, at + 1))
        assert index.num_nodes <= 2
    assert index.num_nodes == 1


def test_a_large_index_under_eviction_finds_any_block_and_keeps_its_tables_small():
    rng, index, held = random.Random(0), PrefixIndex(), []
    slot, tables = index.open_slot(), set()
    for _ in range(1500):
        held.append(split_ids(rng.randbytes(rng.choice((1, 30, 300, 2500)) * ID_BYTES)))
        index.store(slot, run_of(held[-1]))
        if len(held) > 50:
            blocks = held.pop(rng.randrange(len(held)))
            middle = rng.randrange(len(blocks))
            for run in (run_of(blocks, middle, middle + 1), run_of(blocks)):
                assert index.count_held(slot, run) > 0 or len(blocks) == 1
                index.remove(slot, run)
        blocks = rng.choice(held)
        start = rng.randrange(len(blocks))
        assert index.count_held(slot, run_of(blocks, start)) == len(blocks) - start
        assert index.match(b"".join(blocks))[0] == [(1, len(blocks))]
        tables.update(index._lookup._tables)
    assert index.num_blocks == sum(map(len, held))
    assert len(tables) > 10
    assert max(table._size for table in tables) < 10 * 50 * 2500


def test_a_run_that_comes_and_goes_does_not_lengthen_its_own_search():
    index, blocks = PrefixIndex(), chain(range(20))
    slot = index.open_slot()
    for _ in range(100):
        index.store(slot, run_of(blocks))
        index.remove(slot, run_of(blocks))
    assert np.count_nonzero(index._lookup._tables[0]._array) <= 20


def test_many_holders_are_all_credited():
    index, blocks = PrefixIndex(), chain(range(5))
    depths = [number % 6 for number in range(200)]
    for depth in depths:
        index.store(index.open_slot(), run_of(blocks, 0, depth))
    assert column(index.match(b"".join(blocks))[0], 200) == depths


@pytest.mark.parametrize("seed", range(20))
def test_the_prompt_trie_agrees_with_counting_every_block(seed):
    rng, trie = random.Random(seed), PromptTrie()
    counts, live = Counter(), []
    for _ in range(200):
        if live and rng.random() < 0.45:
            row, path, blocks = live.pop(rng.randrange(len(live)))
            assert path.chain() == b"".join(blocks)
            unshared = sum(counts[row, block] == 1 for block in blocks)
            assert trie.unshared_blocks(row, path) == trie.remove(row, path) == unshared
            counts -= Counter((row, block) for block in blocks)
        else:
            row, blocks = rng.randrange(WORKERS), chain(rng.choices((0, 1), (4, 1), k=rng.randint(0, 8)))
            path, added = trie.add(row, b"".join(blocks))
            assert added == sum((row, block) not in counts for block in blocks)
            counts.update((row, block) for block in blocks)
            live.append((row, path, blocks))
        query = chain(rng.choices((0, 1), (4, 1), k=8))
        expected = [leading(query, {b for r, b in counts if r == row}.__contains__) for row in range(WORKERS)]
        assert column(trie.match(b"".join(query)), WORKERS) == expected
        assert trie.num_entries == len(counts)
