import random

import msgspec
import pytest

from kvroute_protocols.blocks import Tier, hash_blocks, pack_tokens, root_id, split_ids, unpack_tokens
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.media import media_token
from kvroute_protocols.messages import Cleared, Stored
from kvroute_worker.sidecar import mirror as mirror_module
from kvroute_worker.sidecar import recent_prompts
from kvroute_worker.sidecar.mirror import Mirror
from tests.support.engine_site import blocks_in
from tests.support.stand_in_events import DIALECTS, PagedCache

TOKENS = list(range(64))


def apply(mirror, *events):
    mirror.apply(msgspec.msgpack.encode([0.0, list(events)]))


def stored(hashes, parent=None, tokens=None, **fields):
    tokens = TOKENS[: 16 * len(hashes)] if tokens is None else tokens
    chain = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return {"type": "BlockStored", "block_size": 16, **chain, **fields}


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, **fields}


def matched(mirror, tokens=TOKENS, salt="", adapter="", tier=Tier.DEVICE):
    size, held = mirror.block_size, blocks_in(mirror)
    ids = split_ids(hash_blocks(root_id("m", size, salt, adapter), pack_tokens(tokens), size))
    return next((at for at, block in enumerate(ids) if (tier, block) not in held), len(ids))


@pytest.mark.parametrize("page_size", [1, 6, 16, 32])
@pytest.mark.parametrize("dialect", sorted(DIALECTS.keys() - {"openai"}))
def test_every_encoding_gives_the_hits_of_the_engines_own_cache(dialect, page_size):
    rng, mirror, told = (
        random.Random(page_size),
        Mirror("m", page_size, events=ENGINES[DIALECTS[dialect][0]].events),
        set(),
    )
    cache = PagedCache(dialect, page_size, 400 // page_size, lambda events: apply(mirror, *events))
    size, hits = mirror.block_size, 0
    for step in range(120):
        tokens = [token for _ in range(rng.randint(1, 5)) for token in [rng.randrange(2)] * 23]
        salt = rng.choice(["", "", "a"])
        # That release of SGLang names no adapters.
        adapter = "" if dialect == "sglang-arrays" else rng.choice(["", "", "a"])
        predicted = min(matched(mirror, tokens, salt, adapter), (len(tokens) - 1) // size)
        assert predicted == cache.serve(tokens, salt, adapter) // size, step
        hits += predicted
        if step == 60:
            cache.reset()
        for event in mirror.blocks.take_events():
            blocks = (
                told
                if isinstance(event, Cleared)
                else {(event.run.tier, each) for each in split_ids(event.run.ids)}
            )
            told = told | blocks if isinstance(event, Stored) else told - blocks
        assert told == blocks_in(mirror)
    assert hits > 20
    assert (mirror.gap, mirror.unreadable_events) == ("", 0)


def test_a_page_held_twice_lasts_until_its_second_removal():
    mirror = Mirror("m", 16)
    apply(mirror, stored([1, 2]), stored([2], 1, TOKENS[16:32]), removed(2))
    assert matched(mirror) == 2
    apply(mirror, removed(2), removed(2), removed(99))
    assert matched(mirror) == 1


@pytest.mark.parametrize("medium", ["CPU", "CPU_PINNED"])
def test_a_copy_to_host_memory_needs_no_tokens_and_outlives_the_devices(medium):
    mirror = Mirror("m", 16)
    apply(mirror, stored([1, 2], medium="GPU"), stored([1, 2], tokens=[], block_size=0, medium=medium))
    apply(mirror, removed(2, 1, medium="GPU"), removed(1, medium="GPU"))
    assert (matched(mirror), matched(mirror, tier=Tier.HOST)) == (0, 2)
    apply(mirror, removed(2, medium=medium))
    assert matched(mirror, tier=Tier.HOST) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"medium": "DISK"},
        {"medium": "CPU", "locality": "REMOTE"},
        {"ownership": "elsewhere"},
        {"parent_block_hash": 77},
        {"token_ids": TOKENS[:48]},
        {"token_ids": TOKENS[:16], "block_size": 8},
        {"lora_id": 3},
        {"kv_cache_spec_kind": "mamba"},
    ],
)
def test_stores_that_cannot_be_believed_match_nothing(fields):
    mirror = Mirror("m", 16)
    apply(mirror, stored([1, 2]) | fields)
    assert matched(mirror) == matched(mirror, tier=Tier.HOST) == 0


def test_a_match_ends_at_an_image_and_two_images_stay_apart():
    mirror = Mirror("m", 16)
    for hashes, image in (([1, 2, 3], "cat"), ([1, 4, 5], "dog")):
        apply(mirror, stored(hashes, extra_keys=[["salt"], [[image, 3]], None]))
    assert (matched(mirror, salt="salt"), matched(mirror), len(blocks_in(mirror))) == (1, 0, 5)


@pytest.mark.parametrize(("tier", "fields"), [(Tier.DEVICE, {}), (Tier.HOST, {"medium": "cpu"})])
def test_an_image_stands_in_its_first_token_and_embeddings_match_no_prompt(tier, fields):
    mirror, keys = Mirror("m", 16), [None, [["cat", 3]], [["cat", -13], ["dog", 15]], [b"embeddings"]]
    apply(mirror, stored([1, 2, 3], extra_keys=keys[:3], **fields))
    apply(mirror, stored([4], 3, TOKENS[48:], extra_keys=keys[3:], **fields))
    prompt = TOKENS.copy()
    prompt[19], prompt[47] = unpack_tokens(media_token("cat") + media_token("dog"))
    assert (matched(mirror, prompt, tier=tier), matched(mirror, tier=tier)) == (3, 1)


def test_eagles_token_pairs_and_ids_outside_any_vocabulary_are_read():
    mirror = Mirror("m", 16)
    apply(
        mirror,
        stored([1], tokens=[[token, token + 1] for token in range(16)]),
        stored([2], 1, [-(2**40)] * 16),
    )
    assert (matched(mirror), len(blocks_in(mirror))) == (1, 2)


def test_unknown_events_are_passed_over_and_broken_ones_counted():
    mirror = Mirror("m", 16)
    apply(mirror, {"type": "BlockMoved"}, ["BlockMoved", 1], stored([1]))
    assert (matched(mirror), mirror.gap) == (1, "")
    mirror.apply(b"\xc1 not MessagePack")
    assert matched(mirror) == 0
    apply(mirror, 7, ["BlockStored"], removed(1.5), stored([1, 2]))
    assert (matched(mirror), mirror.unreadable_events) == (2, 4)
    assert "could not be read" in mirror.gap
    apply(mirror, ["AllBlocksCleared"])
    assert (matched(mirror), mirror.gap) == (0, "")


def test_an_engine_that_never_reports_removals_cannot_fill_our_memory(monkeypatch):
    monkeypatch.setattr(mirror_module, "MAX_PAGES", 3)
    mirror = Mirror("m", 16)
    apply(mirror, stored([1, 2, 3, 4]))
    assert (blocks_in(mirror), bool(mirror.gap)) == (set(), True)


@pytest.mark.parametrize(("dialect", "page_size"), [("vllm", 16), ("sglang", 1), ("sglang", 32)])
@pytest.mark.parametrize("seed", range(5))
def test_after_a_gap_nothing_is_overcounted_and_each_prompt_is_exact_once_used(dialect, page_size, seed):
    rng, listeners, pages = random.Random(seed), [], 640 // page_size
    cache = PagedCache(dialect, page_size, pages, lambda events: [apply(each, *events) for each in listeners])
    mirror, closed_at = Mirror("m", page_size, pages, ENGINES[dialect].events), None
    size, conversations = mirror.block_size, [[] for _ in range(5)]

    def truly_held(tokens, salt):
        trial = PagedCache(dialect, page_size, 10**6, lambda _: None)
        trial.pages = cache.pages.copy()
        return trial.serve([*tokens, 0], salt) // size

    for step in range(80):
        if step == 20:
            mirror.clear("a gap")
            listeners.append(mirror)
        number = rng.randrange(5)
        tokens, salt = conversations[number], "s" * (number % 2)
        if len(tokens) > 200:
            tokens.clear()
        tokens += rng.choices(range(1000), k=40)
        if mirror.gap:
            mirror.recent_prompts.add(pack_tokens(tokens), salt)
        cache.serve(tokens, salt, report_hits=bool(mirror.gap))
        for other, each in enumerate(conversations if listeners else ()):
            believed, held = matched(mirror, each, "s" * (other % 2)), truly_held(each, "s" * (other % 2))
            assert believed == held if other == number or not mirror.gap else believed <= held, step
        closed_at = closed_at or (step >= 20 and not mirror.gap and step)
    assert 20 < closed_at < 50


def test_a_prefix_that_is_used_but_never_shown_keeps_the_gap_open():
    mirror = Mirror("m", 16, pool_pages=4)
    apply(mirror, stored([2], 1))
    assert "had not shown" in mirror.gap
    apply(mirror, stored([3, 4, 5]), stored([6], 1), stored([7], tokens=[7] * 16))
    assert mirror.gap
    apply(mirror, stored([8, 9, 10], tokens=[8] * 48))
    assert not mirror.gap


def test_a_reported_hit_is_no_second_copy():
    mirror = Mirror("m", 16)
    apply(mirror, stored([1, 2]), stored([1, 2]), removed(2))
    assert matched(mirror) == 1


def test_only_so_many_prompts_are_kept(monkeypatch):
    monkeypatch.setattr(recent_prompts, "MAX_TOKENS", 100)
    prompts, events = recent_prompts.RecentPrompts(16, ENGINES["sglang"].events), []
    for first in (1, 2):
        PagedCache("sglang", 16, 9, events.append).serve([first, *TOKENS])
        prompts.add(pack_tokens([first, *TOKENS]), "")
    found = [prompts.find(batch[-1]["block_hashes"][0], 16) for batch in events]
    assert (found[0], found[1][0].token_ids) == (None, [2, *TOKENS[:63]])


@pytest.mark.parametrize("medium", ["cpu", "CPU"])
def test_chunks_in_host_memory_are_cut_into_blocks_and_expire_if_never_removed(medium):
    mirror, chunk = Mirror("m", 16), {"medium": medium, "block_size": 32}
    apply(mirror, stored([7], None, TOKENS[:32], **chunk), stored([8], 7, TOKENS[32:], **chunk))
    assert (matched(mirror, tier=Tier.HOST), mirror.other_page_size) == (4, None)
    assert mirror.host_hides_removals == (medium == "cpu")
    mirror.chunks.expire(300)
    apply(mirror, stored([7], None, TOKENS[:32], **chunk))
    mirror.chunks.expire(601)
    assert matched(mirror, tier=Tier.HOST) == (2 if medium == "cpu" else 4)
    apply(mirror, removed(7, 8, medium=medium))
    assert blocks_in(mirror) == set()


@pytest.mark.parametrize(("named", "hides"), [((2, 4), True), ((1, 2, 3, 4), False), ((3, 1, 2), False)])
def test_copies_that_name_only_a_chunks_last_page_are_told_from_those_of_single_pages(named, hides):
    mirror = Mirror("m", 16)
    apply(mirror, stored([1, 2, 3, 4]))
    apply(mirror, *(stored([page], tokens=[], block_size=0, medium="CPU") for page in named))
    assert mirror.host_hides_pages is hides
