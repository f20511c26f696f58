"""A mirror, which works a run at a time, against a count of each page by itself."""

import random
from collections import Counter

import msgspec
import pytest

from kvroute_protocols.blocks import NO_PARENT, Tier, hash_blocks, pack_tokens, root_id, split_ids
from kvroute_protocols.messages import Removed, Stored
from kvroute_worker.sidecar import pages
from kvroute_worker.sidecar.mirror import Mirror
from tests.support.stand_in_events import PagedCache
from tests.worker.rig import pairs, replay
from tests.worker.sidecar.test_mirror import apply, removed, stored

MEDIA = {Tier.DEVICE: "GPU", Tier.HOST: "CPU"}


def ids_of(prefix, page_size, block_size):
    """A page's name is its prefix: a namespace that events do not show, and then each page's one token."""
    tokens = [token for token in prefix[1:] for _ in range(page_size)]
    return split_ids(hash_blocks(root_id("m", block_size), pack_tokens(tokens), block_size))


@pytest.mark.parametrize("page_size", [4, 16])
@pytest.mark.parametrize("seed", range(30))
def test_copies_twins_and_removals_in_any_order_leave_each_held_block_once(page_size, seed, monkeypatch):
    monkeypatch.setattr(pages, "MAX_SPAN_PAGES", 9)
    rng, mirror, copies, told, parents = random.Random(seed), Mirror("m", page_size), Counter(), set(), {}
    prompts = [b"\0"]
    for step in range(50):
        tier = Tier.HOST if rng.random() < 0.2 else Tier.DEVICE
        prompt = rng.choice(prompts)
        if rng.random() < 0.5:
            # From halfway, some seeds have twins: pages that only the engine can tell apart.
            namespace = bytes([seed % 2 and step > 25 and rng.random() < 0.5])
            prompt = namespace + prompt[1 : rng.randint(1, 20)] + bytes(rng.choices((0, 1), k=12))
            prompts.append(prompt)
            known = [
                end for end in range(2, len(prompt)) if any(copies[each, prompt[:end]] for each in MEDIA)
            ]
            start = rng.choice([1, *known, *known[-1:] * 8])
            names = [prompt[:end] for end in range(start + 1, len(prompt) + 1)]
            tokens = [token for token in prompt[start:] for _ in range(page_size)]
            parent = prompt[:start] if start > 1 else None
            apply(mirror, stored(names, parent, tokens, block_size=page_size, medium=MEDIA[tier]))
            # A store from the first page may be the report of a hit.
            copies.update((tier, name) for name in names if parent or not copies[tier, name])
            chain = ids_of(prompt, page_size, 16)
            parents |= zip(chain, [NO_PARENT, *chain], strict=False)
        else:
            names = [
                prompt[:end] for end in range(rng.randint(2, 20), len(prompt) + 1 - rng.choice([0, 0, 3]))
            ]
            apply(mirror, *(removed(name, medium=MEDIA[tier]) for name in names[:: rng.choice([1, -1])]))
            copies -= Counter((tier, name) for name in names)
        if rng.random() < 0.5:
            replay(told, events := mirror.blocks.take_events())
            whole = [(tier, name) for tier, name in copies if (len(name) - 1) * page_size % 16 == 0]
            expected = {(tier, ids_of(name, page_size, 16)[-1]) for tier, name in whole}
            snapshot = mirror.blocks.snapshot()
            assert told == pairs(snapshot) == expected
            assert sum(len(split_ids(run.ids)) for run in snapshot) == len(expected)
            for run in [*(event.run for event in events), *snapshot]:
                ids = split_ids(run.ids)
                assert [parents[each] for each in ids] == [run.parent, *ids[:-1]]


@pytest.mark.parametrize(("dialect", "page_size"), [("vllm", 16), ("sglang", 1)])
def test_ordinary_traffic_never_needs_a_record_of_each_block(dialect, page_size):
    rng, mirror = random.Random(0), Mirror("m", page_size)
    cache = PagedCache(dialect, page_size, 400 // page_size, lambda events: apply(mirror, *events))
    for _ in range(100):
        cache.serve([token for _ in range(rng.randint(1, 6)) for token in [rng.randrange(2)] * 23])
    assert mirror.blocks._runs.joined() == mirror.blocks.snapshot() != []


@pytest.mark.parametrize("dialect", ["vllm", "vllm-arrays", "sglang"])
def test_a_prompt_that_evicts_another_is_two_runs_however_many_events_it_took(dialect):
    mirror = Mirror("m", 16)
    cache = PagedCache(dialect, 16, 50, lambda events: mirror.apply(msgspec.msgpack.encode([0.0, events])))
    cache.serve([1] * 800)
    mirror.blocks.take_events()
    cache.serve([2] * 800)
    events = mirror.blocks.take_events()
    assert [(type(each), len(split_ids(each.run.ids))) for each in events] == [(Removed, 50), (Stored, 50)]
