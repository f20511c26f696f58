import random

import pytest

from kvroute_protocols.apis.prompt_format import Chat
from kvroute_router.text.turn_cache import CONTINUED_TTL_S, FIRST_TTL_S, MIN_LENGTH, PROTECTED_S, TurnCache


def take_turn(cache, data, size_bytes=10_000):
    match = cache.find("", data)
    cache.keep("", data, data, size_bytes, match)
    return match.length


@pytest.mark.parametrize("letters", ["ab", "a数🙂"])
def test_the_longest_common_prefix_is_found(letters):
    rng, cache, texts = random.Random(0), TurnCache(2**30), ["a" * 40_000]
    for _ in range(150):
        base = rng.choice(texts)
        text = base[: rng.randint(MIN_LENGTH, len(base))] + "".join(
            rng.choices(letters, k=rng.randrange(900))
        )
        match = cache.find("", text)
        if len(texts) > 1:
            before = [each for each in texts[1:] if each[: match.length + 1] == text[: match.length + 1]]
            assert match.value[: match.length] == text[: match.length]
            assert match.length == len(text) or not before
        # Without its match, so that it replaces nothing.
        cache.keep("", text, text, 1, cache.find("other", text))
        texts.append(text)


def test_agents_that_take_turns_in_a_full_cache_keep_their_places_until_they_idle():
    cache = TurnCache(20 * 10_512)

    def hits(agents, turn):
        return sum(take_turn(cache, b"%03d" % agent * (2000 + turn)) > 5000 for agent in agents)

    assert [hits(range(60), turn) for turn in range(4)] == [0, 20, 20, 20]
    assert cache.size_bytes == cache.capacity_bytes
    cache.on_tick(PROTECTED_S)
    assert [hits(range(100, 110), turn) for turn in range(2)] == [0, 10]


def test_a_turn_replaces_the_last_and_the_cache_empties_with_the_working_set():
    cache = TurnCache(2**30)
    take_turn(cache, b"once" * 2000)
    one_bytes = cache.size_bytes
    for turn in range(5):
        take_turn(cache, b"agent" * (2000 + turn) + b"tail")
    assert cache.size_bytes == 2 * one_bytes
    cache.on_tick(FIRST_TTL_S)
    assert cache.size_bytes == one_bytes and cache.find("", b"agent" * 2000).length == 10_000
    cache.on_tick(CONTINUED_TTL_S)
    assert cache.size_bytes == 0


async def test_a_text_that_changes_at_any_point_has_the_ids_of_a_whole_encode(smol):
    rng, cache, texts = random.Random(0), TurnCache(2**30), ["Rules. " * 600, "a", "b"]
    words = ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", " ", "  ", "\n", "12", "'s", "the", "数"]
    for _ in range(300):
        del texts[rng.randint(3, len(texts) + 4) :]
        texts[-1] = texts[-1][: rng.randrange(40)] + "".join(rng.choices(words, k=3))
        texts += ["".join(rng.choices(words, k=6))] * rng.randrange(2)
        chat = Chat(messages=[{"role": "user", "content": text} for text in texts])
        prompt = await smol.encode_chat(chat, None, turns=cache)
        assert prompt.tokens == smol.tokenizer.encode(prompt.text) and prompt.text == smol.templates.render(
            chat
        )
    assert cache.size_bytes
