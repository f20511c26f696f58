"""Cache events of vLLM and SGLang, from their bytes to the events that a sidecar publishes."""

import msgspec

from kvroute_protocols.blocks import pack_tokens
from kvroute_protocols.engines import ENGINES
from kvroute_worker.sidecar.mirror import Mirror
from tests.support.stand_in_events import DIALECTS, PagedCache
from tests.support.stand_in_hybrid import HybridCache, group
from tests.worker.rig import pairs, replay


def run(mutator):
    rng, batches = mutator.rng, []
    page_size = rng.choice((1, 4, 16))
    cache = PagedCache(rng.choice(list(DIALECTS)), page_size, 80 // page_size, batches.append)
    if rng.random() < 0.4:
        page_size, others = 16, [group("sliding_window", rng.choice((8, 16, 32)), 20), group("mamba", 16)]
        cache = HybridCache([*others, group("full_attention", 16)], 20, batches.append)
    mirror, published = Mirror("m", page_size, cache.num_pages, ENGINES[cache.kind].events), set()
    for _ in range(4):
        prompt = [rng.randrange(2)] * 16 + rng.choices(range(1000), k=rng.randrange(32))
        salt, adapter = rng.choice((("", ""), ("", ""), ("salt", ""), ("", "adapter")))
        cache.serve(prompt, salt, adapter)
        mirror.recent_prompts.add(mutator.sometimes(0.1, pack_tokens(prompt)), salt)
    for events in batches:
        copies = [_copy_to_host(event, rng) for event in events[:2] if isinstance(event, dict)]
        mirror.apply(
            mutator.sometimes(0.6, msgspec.msgpack.encode([1.0, events + copies, 0]), msgspec.msgpack)
        )
        replay(published, mirror.blocks.take_events())
    # Whatever the engine said, routers have heard exactly what the sidecar holds.
    assert published == pairs(mirror.blocks.snapshot())


def _copy_to_host(event, rng):
    """With or without tokens, or as one chunk in the way of LMCache."""
    chunk = {"medium": "cpu", "block_hashes": event["block_hashes"][-1:]}
    return event | rng.choice(({"medium": "CPU"}, {"medium": "CPU", "token_ids": []}, chunk))
