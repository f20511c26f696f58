import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from kvroute_protocols.apis.prompt_format import Chat
from kvroute_protocols.cards import TextFiles
from kvroute_router.text import model, windows
from kvroute_router.text.model import TextModel
from kvroute_router.text.tokenizer import Tokenizer
from kvroute_router.text.turn_cache import TurnCache
from kvroute_router.text.windows import PromptTooLongError, encode_in_windows
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually

PIECES = [*"ab<>  \né数.", "<s>", "</s>", "<|im_end|>", "'s", "e\u0301", "123", " the", "\r\n", "🙂"]
# Digits go in threes from the start of their run, and punctuation takes the line breaks after it.
LLAMA_3_WORDS = (
    r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def chat(*contents):
    return Chat(messages=[{"role": "user", "content": content} for content in contents])


def awkward_text(rng, pieces=300):
    """With runs that are longer than a window."""
    return "".join(rng.choice(PIECES) * rng.choices([1, 3, 90], [40, 4, 1])[0] for _ in range(pieces))


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "OVERLAP_CHARS", 16)
    for module in (windows, model):
        monkeypatch.setattr(module, "WINDOW_CHARS", 64)
    monkeypatch.setattr(model, "_INLINE_TOKENIZE_CHARS", 8)


@pytest.fixture
def counted(smol, monkeypatch):
    """The length of each text that is tokenized, and the thread that does it."""
    calls, encode = [], smol.tokenizer.encode

    def count(text, **options):
        calls.append((len(text), threading.current_thread().name))
        return encode(text, **options)

    monkeypatch.setattr(smol.tokenizer, "encode", count)
    return calls


@pytest.mark.parametrize("legacy", [False, True])
@on_virtual_time
async def test_sentencepiece_gives_the_ids_of_a_whole_encode(sentencepiece_json, small_windows, legacy):
    rng = random.Random(0)
    for _ in range(20):
        added = [{"content": "<a>", "lstrip": rng.random() < 0.5, "rstrip": rng.random() < 0.5}]
        text_model, text = (
            TextModel(TextFiles(tokenizer_json=sentencepiece_json(added, legacy))),
            awkward_text(rng),
        )
        for adds in (False, True):
            whole = text_model.tokenizer.encode(text, add_special_tokens=adds)
            assert await text_model.encode_text(text, None, add_special_tokens=adds) == whole, repr(text)


@on_virtual_time
async def test_a_chat_has_the_ids_of_a_whole_encode(smol, small_windows):
    rng = random.Random(1)
    for _ in range(20):
        prompt = await smol.encode_chat(chat(awkward_text(rng), "short", awkward_text(rng, 40)), None)
        assert prompt.tokens == smol.tokenizer.encode(prompt.text)


@on_virtual_time
async def test_a_text_that_goes_on_from_an_earlier_one_has_the_ids_of_a_whole_encode(
    smol, small_windows, counted
):
    rng, turns = random.Random(3), TurnCache(2**30)
    text = opening = awkward_text(rng, 1500)
    await smol.encode_text(text, None, turns=turns)
    for _ in range(40):
        text = text[: rng.randint(max(len(opening), len(text) - 200), len(text))] + awkward_text(rng, 30)
        counted.clear()
        ids = await smol.encode_text(text, None, turns=turns)
        assert sum(chars for chars, _ in counted) < len(opening)
        assert ids == smol.tokenizer.encode(text)


@pytest.mark.skipif(not hasattr(tokenizers.Tokenizer, "train_from_iterator"), reason="It cannot train.")
@on_virtual_time
async def test_words_that_reach_across_punctuation_are_not_cut_apart(small_windows):
    from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers

    rng, trained = random.Random(2), tokenizers.Tokenizer(models.BPE())
    trained.normalizer = normalizers.NFC()
    trained.pre_tokenizer = pre_tokenizers.Split(Regex(LLAMA_3_WORDS), "isolated")
    trained.train_from_iterator(
        [awkward_text(rng, 5000)], trainers.BpeTrainer(vocab_size=400, show_progress=False)
    )
    tokenizer = Tokenizer(trained.to_str().encode(), {})
    for _ in range(40):
        text = awkward_text(rng)
        assert (await encode_in_windows(tokenizer, text, None, None)).ids == tokenizer.encode(text), repr(
            text
        )


@on_virtual_time
async def test_a_cut_that_later_text_proves_wrong_is_taken_back(small_windows):
    class Hindsight:
        """A `!` changes the ids of the 20 characters before it, which is more than a cut looks ahead."""

        def encode(self, text):
            return b"".join(b"LOUD" if "!" in text[at : at + 20] else b"calm" for at in range(len(text)))

    for at in range(90, 110):
        text = ("a " * 100)[:at] + "!" + "a " * 100
        assert (await encode_in_windows(Hindsight(), text, None, None)).ids == Hindsight().encode(text)


@pytest.mark.parametrize(
    "text, words, most_chars",
    [
        ("word " * 50_000, "has more", 3 * windows.WINDOW_CHARS),
        ("word " * 800_000, "limit of 320,000", 0),
        ("<|im_end|>" * 30_000, "has more", 0),
    ],
    ids=["words", "many words", "special tokens"],
)
async def test_a_prompt_that_cannot_fit_is_not_read_to_its_end(smol, counted, text, words, most_chars):
    with pytest.raises(PromptTooLongError, match=words):
        await smol.encode_chat(chat(text), None, limit=10_000)
    assert sum(chars for chars, _ in counted) <= most_chars


async def test_a_huge_text_may_have_fewer_characters_for_each_token(smol, counted):
    with pytest.raises(PromptTooLongError, match="limit of 8,388,608"):
        await smol.encode_chat(chat("word " * 2_000_000), None, limit=1_000_000)
    assert not counted


@pytest.mark.parametrize("text", [" " * 2**21, "数" * 2**19], ids=["spaces", "wide"])
async def test_a_stretch_with_no_break_has_a_limit_whatever_the_context(smol, counted, text):
    with pytest.raises(PromptTooLongError, match="without a break"):
        await smol.encode_text(text, None, limit=2**22)
    assert not counted


async def test_tokenizing_stops_when_nobody_waits_for_it(smol, counted):
    with ThreadPoolExecutor(1) as executor:
        task = asyncio.create_task(smol.encode_chat(chat("some words " * 400_000), executor))
        await eventually(lambda: counted)
        task.cancel()
        await asyncio.wait([task])
    assert sum(chars for chars, _ in counted) < 2**20


async def test_long_prompts_leave_the_threads_of_short_ones_alone(smol, counted):
    await smol.encode_chat(chat("long " * 10_000, "x" * 100_000), None)
    long_threads = {name for _, name in counted}
    counted.clear()
    await smol.encode_chat(chat("short " * 1000), None)
    assert all(name.startswith("kvroute-") for name in long_threads)
    assert counted and not any(name.startswith("kvroute-") for _, name in counted)
