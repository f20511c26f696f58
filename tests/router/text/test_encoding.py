import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvroute_protocols.apis.prompt_format import Chat
from kvroute_protocols.blocks import unpack_tokens
from kvroute_protocols.cards import TextFiles
from kvroute_router.text.model import TextModel
from kvroute_router.text.segments import SegmentCache
from kvroute_router.text.template import ChatTemplates, TemplateError
from kvroute_router.text.tokenizer import Tokenizer
from kvroute_router.text.windows import PromptTooLongError


def chat(*contents):
    return Chat(messages=[{"role": "user", "content": content} for content in contents])


@pytest.mark.parametrize("seed", range(150))
def test_segments_give_the_ids_of_a_whole_encode_whatever_the_added_tokens(sentencepiece_json, seed):
    rng = random.Random(seed)
    # Tokens that overlap, contain each other, and reach for the spaces around them.
    contents = rng.sample(["<a>", "<a>b", "a<", "<b", "><", "<<", "b>", " <a", "<a><b", "[x]", "[x] "], 3)
    odds = {"lstrip": 0.25, "rstrip": 0.25, "normalized": 0.15, "single_word": 0.05}
    added = [{"content": c, **{flag: rng.random() < p for flag, p in odds.items()}} for c in contents]
    tokenizer = Tokenizer(sentencepiece_json(added, legacy=seed % 2 == 1), {})
    cache = SegmentCache(tokenizer, " ".join([*contents, "<s>", "</s>"]))
    for _ in range(60):
        text = "".join(rng.choices([*contents, "<s>", "</s>", *"ab<>  \né"], k=rng.randrange(12)))
        assert b"".join(cache.encode(cache.split(text), "")) == tokenizer.encode(text), repr(text)


def test_a_real_tokenizer_is_cut_at_its_chat_markup_without_changing_ids(smol):
    rng = random.Random(0)
    cache = SegmentCache(smol.tokenizer, smol.templates.source)
    assert cache.split("a<|im_end|>\n<|im_start|>b") == ["a", "<|im_end|>\n", "<|im_start|>b"]
    words = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|im_", " ", "  ", "\n", "12", "'s", "the", "数"]
    for _ in range(500):
        text = "".join(rng.choices(words, k=12))
        assert b"".join(cache.encode(cache.split(text), "")) == smol.tokenizer.encode(text), repr(text)


def test_the_cache_is_bounded_and_keeps_salts_apart(smol):
    cache = SegmentCache(smol.tokenizer, smol.templates.source, capacity_bytes=10_000)
    cache.encode(["secret"], "a")
    assert cache.find(["secret"], "a") + cache.find(["secret"], "b") == [smol.tokenizer.encode("secret"), b""]
    for number in range(200):
        cache.encode([f"filler {number}", "often"], "a")
    assert 9_000 < cache.size_bytes <= 10_000
    assert cache.find(["secret", "often"], "a") == [b"", smol.tokenizer.encode("often")]


async def test_saved_truncation_and_padding_are_ignored_and_bos_is_added_once(sentencepiece_json):
    saved = sentencepiece_json(
        truncation={"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        padding={
            "strategy": {"Fixed": 50},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "<unk>",
        },
    )
    files = TextFiles(
        tokenizer_json=b"\xef\xbb\xbf" + saved,
        tokenizer_config_json=b'{"bos_token": {"content": "<s>"}}',
        chat_templates={"default": "{{ bos_token }}{{ messages[0].content }}"},
    )
    model = TextModel(files)
    assert unpack_tokens(await model.encode_text("<<<<", None)) == [1, 259, 262, 262, 262, 262]
    assert unpack_tokens((await model.encode_chat(chat("<<<<"), None)).tokens) == [1, 262, 262, 262, 262]


def test_tokens_listed_only_in_the_configuration_are_known(sentencepiece_json):
    config = b'{"added_tokens_decoder": {"269": {"content": "<tool>", "special": false}}}'
    model = TextModel(TextFiles(tokenizer_json=sentencepiece_json(), tokenizer_config_json=config))
    assert unpack_tokens(model.tokenizer.encode("<tool>")) == [269]


@pytest.mark.parametrize(
    "templates", [{}, {"default": "{% if %}"}, {"default": "{{ ''.__class__.__mro__ }}"}]
)
async def test_a_missing_broken_or_escaping_template_fails_chats_only(sentencepiece_json, templates):
    model = TextModel(TextFiles(tokenizer_json=sentencepiece_json(), chat_templates=templates))
    with pytest.raises(TemplateError, match="chat template"):
        await model.encode_chat(chat("a"), None)
    assert await model.encode_text("a", None)


async def test_the_loop_keeps_turning_while_a_long_prompt_is_tokenized(smol):
    turns = 0
    with ThreadPoolExecutor(1) as executor:
        task = asyncio.create_task(smol.encode_chat(chat("some words, 123 " * 12_000), executor))
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
    assert task.result().tokens == smol.tokenizer.encode(task.result().text)
    # With the GIL held throughout, the loop would get only a handful of turns.
    assert turns > 200


async def test_a_prompt_far_beyond_the_limit_is_refused_from_its_start(smol):
    with pytest.raises(PromptTooLongError):
        await smol.encode_chat(chat("word " * 8_000_000), None, limit=8192)
    assert await smol.encode_text(" " * 300_000, None, limit=10_000)


@pytest.mark.parametrize(
    "arguments, shown",
    [
        ('{"a": 1}', "{'a': 1}"),
        ("", "{}"),
        ('{"cut', "{}"),
        ("[" * 9999, "{}"),
        (f"[{'[],' * 400_000}0]", "unparsed"),
    ],
    ids=["object", "empty", "cut short", "too deep", "too many"],
)
def test_arguments_reach_the_template_as_an_object_unless_parsing_is_costly(arguments, shown):
    source = (
        "{% set a = messages[0].tool_calls[0].function.arguments %}{{ 'unparsed' if a is string else a }}"
    )
    message = {"role": "assistant", "tool_calls": [{"function": {"arguments": arguments}}]}
    assert ChatTemplates({"default": source}, {}).render(Chat(messages=[message])) == shown
