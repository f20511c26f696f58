"""Blocks that are counted and reported a run at a time, against a count of each block by itself."""

import random
from collections import Counter

import msgspec
import pytest

from kvroute_protocols.blocks import NO_PARENT, Tier, split_ids
from kvroute_protocols.messages import Removed, Stored
from kvroute_worker.sidecar.held_blocks import HeldBlocks
from kvroute_worker.sidecar.mirror import Mirror
from tests.support.stand_in_events import PagedCache
from tests.worker.rig import pairs, replay


@pytest.mark.parametrize("seed", range(20))
def test_events_and_snapshots_have_each_held_block_once_and_after_its_own_parent(seed):
    rng, held, counts, told, parents = random.Random(seed), HeldBlocks(), Counter(), set(), {}
    for _ in range(30):
        parents[rng.randbytes(16)] = rng.choice([NO_PARENT, *parents][-3:])
    for _ in range(60):
        tier = rng.choice([Tier.DEVICE, Tier.HOST])
        start = rng.randrange(30)
        ids = [*parents][start : start + rng.randrange(12)][:: rng.choice([1, -1])] * rng.choice([1, 1, 1, 2])
        if rng.random() < 0.4:
            held.add(tier, ids, [parents[each] for each in ids])
            counts.update((tier, each) for each in ids)
        else:
            gone = Counter((tier, each) for each in ids) & counts
            held.remove(tier, [each for _, each in gone.elements()])
            counts -= gone
        if rng.random() < 0.5:
            replay(told, events := held.take_events())
            assert told == pairs(held.snapshot()) == counts.keys()
            for run in [*(event.run for event in events), *held.snapshot()]:
                assert [parents[each] for each in split_ids(run.ids)] == [
                    run.parent,
                    *split_ids(run.ids)[:-1],
                ]


@pytest.mark.parametrize("dialect", ["vllm", "vllm-arrays", "sglang"])
def test_a_prompt_that_evicts_another_is_two_runs_however_many_events_it_took(dialect):
    mirror = Mirror("m", 16)
    cache = PagedCache(dialect, 16, 50, lambda events: mirror.apply(msgspec.msgpack.encode([0.0, events])))
    cache.serve([1] * 800)
    mirror.blocks.take_events()
    cache.serve([2] * 800)
    events = mirror.blocks.take_events()
    assert [(type(each), len(split_ids(each.run.ids))) for each in events] == [(Removed, 50), (Stored, 50)]
