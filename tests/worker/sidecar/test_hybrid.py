"""Models with sliding-window or state layers, against a cache that finds its hits by trying every length."""

import random

import msgspec
import numpy as np
import pytest

from kvroute_protocols.blocks import hash_blocks, pack_tokens, root_id
from kvroute_protocols.engines import ENGINES
from kvroute_router.core.index.chains import spans_at
from kvroute_router.core.index.sync import IndexSync
from kvroute_router.core.index.tree import PrefixIndex
from kvroute_worker.sidecar.mirror import Mirror
from tests.support.engine_site import blocks_in
from tests.support.fleet import tokens
from tests.support.stand_in_hybrid import HybridCache, chats, group, make_hybrid
from tests.support.stand_in_pages import add_talkative_engine
from tests.support.waiting import eventually

FULL, WINDOW, STATE = group("full_attention", 16), group("sliding_window", 16, 64), group("mamba", 16)
LAYOUTS = {
    "windows": [WINDOW, WINDOW, FULL],
    "states": [STATE, STATE, FULL],
    "all kinds, full attention first and twice": [FULL, group("sliding_window", 16, 34), STATE, FULL],
    "small windows": [group("sliding_window", 8, 64), group("full_attention", 32)],
    "a window within a page": [group("full_attention", 32), group("sliding_window", 4, 10)],
    "large windows": [group("sliding_window", 32, 70), FULL],
    "large states": [FULL, group("mamba", 48)],
}


class Follower:
    """A mirror, and a router's index that is fed only by its events."""

    def __init__(self, page_size, pool_pages, engine="vllm", **options):
        self.mirror = Mirror("m", page_size, pool_pages, ENGINES[engine].events, **options)
        self.index = PrefixIndex()
        self.sync = IndexSync(self.index, lambda _: None)

    def apply(self, events):
        self.mirror.apply(msgspec.msgpack.encode([0.0, events]))
        self.sync.on_batch(self.sync.seq + 1, self.mirror.blocks.take_events())
        self.sync.advance(2**40)

    def predict(self, prompt, salt=""):
        size = self.mirror.block_size
        ids = hash_blocks(root_id("m", size, salt), pack_tokens(prompt[:-1]), size)
        spans = self.index.match_ends(ids)
        return spans_at(spans, len(self.index.digests), np.array([self.sync.slot])).item() * size


def follow(groups, num_pages, **options):
    cache = HybridCache(groups, num_pages, lambda events: cache.follower.apply(events), **options)
    cache.follower = Follower(cache.page_size, num_pages)
    return cache


@pytest.mark.parametrize("keeps_all", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(2))
def test_every_prediction_is_the_caches_own_hit(layout, keeps_all, seed):
    rng, cache = random.Random(seed), follow(LAYOUTS[layout], 200, keeps_all=keeps_all)
    follower, asked, hits, shortened = cache.follower, [], 0, 0
    # Long enough for every group to show itself.
    cache.serve(tokens(100))
    for step, (prompt, salt, reply) in enumerate(chats(rng, 150)):
        asked.append((prompt, salt))
        for each in (asked[-1], rng.choice(asked)):
            assert follower.predict(*each) == cache.hit(*each), step
        shortened += cache.hit(prompt, salt) < cache.hit(prompt, salt, full_only=True)
        hits += bool(cache.serve(prompt, salt, reply=reply, chunk=rng.choice((None, None, 7, 50))))
        if step == 100:
            cache.reset()
    assert follower.index.blocks_of(follower.sync.slot) == blocks_in(follower.mirror)
    assert hits > 30 and (shortened > 5 or keeps_all) and not follower.mirror.gap


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_warm_cache_is_learned_from_the_prompts_that_hit_it(layout):
    rng, cache = random.Random(0), follow(LAYOUTS[layout], 2000)
    system = tokens(100, 99)
    prompts = [system + tokens(rng.randint(50, 200), seed) for seed in range(6)]
    for chat in prompts:
        cache.serve(chat, "tenant")
    cache.follower = follower = Follower(cache.page_size, 2000, is_hybrid=True)
    follower.mirror.clear("It was already serving.")
    for turn in range(3):
        for number, chat in enumerate(prompts):
            chat += tokens(rng.randint(50, 70), 10 * turn + number + 10)
            follower.mirror.recent_prompts.add(pack_tokens(chat), "tenant")
            predicted, cached = follower.predict(chat, "tenant"), cache.serve(chat, "tenant")
            assert predicted == cached > 0 if turn else predicted < cached
    for seed in (50, 51):
        newcomer = system + tokens(60, seed)
        follower.mirror.recent_prompts.add(pack_tokens(newcomer), "tenant")
        predicted, cached = follower.predict(newcomer, "tenant"), cache.serve(newcomer, "tenant")
    assert predicted == cached == 96


@pytest.mark.parametrize("layout", ["windows", "states"])
@pytest.mark.parametrize("seed", range(3))
def test_a_gap_closes_once_the_pool_has_turned_over_and_all_is_exact_again(layout, seed):
    cache, exact = follow(LAYOUTS[layout], 200), 0
    for step, (prompt, salt, reply) in enumerate(chats(random.Random(seed), 250)):
        if step == 40:
            cache.follower.mirror.clear("Events were lost.")
        follower = cache.follower
        if follower.mirror.gap:
            follower.mirror.recent_prompts.add(pack_tokens(prompt), salt)
        elif step > 40:
            assert follower.predict(prompt, salt) == cache.hit(prompt, salt), step
            exact += 1
        cache.serve(prompt, salt, reply=reply)
    assert exact > 50


@pytest.mark.parametrize("layout", ["windows", "states"])
@pytest.mark.parametrize(("length", "turns"), [(120, 1), (120, 3), (400, 4)])
def test_the_usable_pool_is_what_next_turns_can_hit(layout, length, turns):
    cache, prompts = follow(LAYOUTS[layout], 400), [tokens(length, seed) for seed in range(80)]
    for chat in prompts[: 9600 // length]:
        for turn in range(1, turns + 1):
            cache.serve(chat[: length * turn // turns])
    can_hit = sum(cache.hit([*chat, 1]) for chat in prompts)
    assert cache.follower.mirror.usable_pages * 16 == pytest.approx(can_hit, rel=0.15)


@pytest.mark.parametrize("layout", ["windows", "states"])
@pytest.mark.parametrize("length", range(900, 2400, 200))
def test_a_part_of_a_long_conversation_does_not_count_as_usable(layout, length):
    cache, prompts = follow(LAYOUTS[layout], 400), [tokens(length, seed) for seed in range(9600 // length)]
    for chat in prompts:
        for turn in range(1, 4):
            cache.serve(chat[: length * turn // 3])
    can_hit, usable = sum(cache.hit([*chat, 1]) for chat in prompts), cache.follower.mirror.usable_pages * 16
    assert usable == pytest.approx(can_hit, rel=0.15)


def test_old_points_of_a_few_long_conversations_do_not_shrink_the_usable_pool():
    cache, prompts = follow(LAYOUTS["states"], 200), [tokens(900, seed) for seed in range(2)]
    for length in range(100, 900, 20):
        for chat in prompts:
            cache.serve(chat[:length])
    # Each has 54 blocks of full attention, and two states for each of its last two turns.
    assert cache.follower.mirror.usable_pages == pytest.approx(200 * 54 / 58, rel=0.05)


async def serve_hybrids(site, count=1, groups=LAYOUTS["windows"], state="exact", **options):
    engines = [await add_talkative_engine(site, **options) for _ in range(count)]
    for engine in engines:
        make_hybrid(engine, groups, 400)
    await site.attach(*engines)
    await site.sees(*[state] * count)
    return engines


async def test_an_engine_with_a_long_match_that_it_cannot_use_loses_to_one_with_a_short_hit(site):
    long_match, short_hit = await serve_hybrids(site, 2)
    system, shared = tokens(100, 1), tokens(100, 2)
    long_match.caches[0].serve(system + shared + tokens(100, 3))
    for seed in (4, 5):
        short_hit.caches[0].serve(system + tokens(100, seed))
    await site.settled()
    reply = await site.complete(system + shared + tokens(100, 6))
    assert (reply.worker, reply.predicted, reply.cached) == (site.id_of(short_hit), 96, 96)
    await site.settled()
    assert site.states() == ["exact"] * 2 and (await site.router.indexer.audit()).ok


async def test_a_miss_for_want_of_a_window_has_its_own_cause_and_a_remedy(site):
    (engine,) = await serve_hybrids(site)
    engine.caches[0].serve(tokens(200))
    await site.settled()
    reply = await site.complete(tokens(150) + tokens(50, 1))
    record = await (await site.http.get(f"/admin/requests/{reply.headers['x-request-id']}")).json()
    assert {cause: count for cause, count in record["misses"].items() if count} == {
        "unusable": 144,
        "new": 48,
        "tail": 8,
    }
    assert "--prefix-cache-retention-interval" in record["hybrid_remedy"]


async def test_a_later_router_gets_the_ends_in_a_snapshot_and_admission_the_usable_pool(site):
    (engine,) = await serve_hybrids(site)
    engine.caches[0].serve(tokens(200))
    await site.settled()
    later = await site.add_front()
    replies = [await later.complete(prompt) for prompt in (tokens(150) + tokens(50, 1), tokens(220))]
    assert [(each.predicted, each.cached) for each in replies] == [(0, 0), (192, 192)]
    usable = site.groups[0].workers[0].mirror.usable_pages
    await eventually(lambda: later.router.placer.table.cache_blocks.tolist() == [usable])
    assert 0 < usable < 400


async def test_a_request_in_flight_counts_only_up_to_its_prompts_end(site):
    (engine,) = await serve_hybrids(site)
    engine.publishers[0].lose, engine.publishers[0].answers_replays = 100, False
    engine.generating.clear()
    async with site.http.post("/v1/completions", json={"prompt": tokens(200), "stream": True}):
        for prompt, predicted in ((tokens(220), 192), (tokens(150) + tokens(50, 1), 0)):
            route = await site.post("/admin/route", {"prompt": prompt})
            assert msgspec.json.decode(route.body)["predicted_cached_tokens"] == predicted


async def test_a_sidecar_that_comes_late_learns_without_asking_for_a_report_of_hits(site):
    engine = await add_talkative_engine(site, replay=False)
    make_hybrid(engine, LAYOUTS["windows"], 400)
    await site.post(f"{engine.url}/v1/completions", {"prompt": tokens(200)})
    await site.attach(engine)
    await site.sees("approximate")
    await site.complete(tokens(220))
    await site.settled()
    route = await site.post("/admin/route", {"prompt": tokens(240)})
    assert msgspec.json.decode(route.body)["candidates"][0]["indexed_tokens"] == 208
    reply = await site.complete(tokens(240))
    assert (reply.predicted, reply.cached) == (208, 208)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"kv_cache_spec_kind": "chunked_local_attention", "group_idx": 7}, "'chunked_local_attention'"),
        ({"block_size": 4}, "states that end inside"),
        ({"medium": "CPU"}, "host memory"),
    ],
)
async def test_what_cannot_be_followed_is_named_and_keeps_conversations_in_place(site, fields, words):
    (engine,) = await serve_hybrids(site, groups=[STATE, FULL])
    engine.caches[0].serve(tokens(200))
    store = {"type": "BlockStored", "block_hashes": [1], "block_size": 16, "group_idx": 0}
    engine.publishers[0].publish([store | {"kv_cache_spec_kind": "mamba"} | fields])
    await site.sees("approximate")
    await site.settled()
    assert words in site.router.status.workers()[0].index_reason
    assert (await site.complete(tokens(220))).predicted == 192


@pytest.mark.parametrize(
    ("method", "state", "predicted"),
    [("mtp", "exact", 48), ("ngram", "exact", 64), (None, "approximate", 48)],
)
async def test_speculative_decoding_costs_a_block_where_its_method_drops_one(site, method, state, predicted):
    info = method and {"vllm_config": {"speculative_config": {"method": method}}}
    engine = await add_talkative_engine(site, pages={"/server_info": info})
    engine.more_metrics = 'vllm:spec_decode_num_drafts_total{engine="0"} 0.0'
    await site.attach(engine)
    await site.sees(state)
    engine.caches[0].serve(tokens(70))
    await site.settled()
    assert (await site.complete(tokens(70))).predicted == predicted
