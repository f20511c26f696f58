import statistics
from collections import Counter

import pytest

from kvroute_harness.generators import SHAPES
from kvroute_harness.sources import load_workload
from kvroute_protocols.errors import UserError


@pytest.mark.parametrize("name", SHAPES)
def test_a_seed_fixes_a_workload_whose_ids_each_stand_for_one_prefix(name):
    workload = load_workload(f"{name}:requests=150")
    requests = workload.requests
    assert requests == load_workload(f"{name}:requests=150").requests
    assert requests != load_workload(f"{name}:requests=150,seed=1").requests
    assert len(requests) == 150 and requests[0].timestamp_ms == 0
    assert requests == sorted(requests, key=lambda request: request.timestamp_ms)
    parents = {}
    for request in requests:
        assert len(request.hash_ids) == request.input_length // workload.block_size
        for parent, child in zip((None, *request.hash_ids), request.hash_ids, strict=False):
            assert parents.setdefault(child, parent) == parent
    assert 0.5 < workload.hit_rate_ceiling() < 1


def test_a_turn_extends_the_last_prompt_and_its_reply():
    spec = "chat:requests=3,prefix=100,input=30,output=20,pause=2,spread=0,block=10"
    first, second, third = load_workload(spec).requests
    assert [(r.timestamp_ms, r.input_length) for r in (first, second, third)] == [
        (0, 130),
        (2000, 180),
        (4000, 230),
    ]
    assert third.hash_ids[:18] == second.hash_ids and second.hash_ids[:13] == first.hash_ids


def test_siblings_arrive_together_and_share_all_but_their_own_input():
    requests = load_workload("bursts:requests=16,prefix=64,context=128,input=64,spread=0").requests
    assert list(Counter(request.timestamp_ms for request in requests).values()) == [8, 8]
    assert [len({request.hash_ids[block] for request in requests}) for block in range(4)] == [1, 2, 2, 16]


def test_the_rate_and_the_mean_lengths_are_as_asked():
    requests = load_workload("shared-prefix: requests=4000, rate=.5, prefixes=5, prefix=64").requests
    assert requests[-1].timestamp_ms == pytest.approx(8e6, rel=0.05)
    assert statistics.mean(request.output_length for request in requests) == pytest.approx(128, rel=0.05)
    assert len({request.hash_ids[0] for request in requests}) == 5


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("chat:turn=3", "'turn', which is none of requests, "),
        ("chat:turns=0", "turns"),
        ("chat:turns", "turns"),
        ("chat:rate=nan", "rate"),
        ("agents:requests=1000000,prefix=4000000", "Raise its `block`"),
    ],
)
def test_a_wrong_change_is_named(spec, message):
    with pytest.raises(UserError, match=message):
        load_workload(spec)
