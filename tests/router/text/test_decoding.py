import random

import pytest

from kvroute_protocols.blocks import unpack_tokens
from kvroute_protocols.cards import TextFiles
from kvroute_router.text.model import TextModel
from kvroute_router.text.scanner import Scanner


@pytest.fixture(scope="module")
def sentencepiece(sentencepiece_json):
    return TextModel(TextFiles(tokenizer_json=sentencepiece_json()))


def streamed(model, ids, **options):
    detokenizer = model.detokenizer(**options)
    return [detokenizer.step(token) for token in ids] + [detokenizer.flush()]


@pytest.mark.parametrize("name", ["smol", "sentencepiece"])
def test_characters_split_over_tokens_come_out_whole_and_at_once(request, name):
    model, rng = request.getfixturevalue(name), random.Random(0)
    for _ in range(200):
        text = "a" + "".join(rng.choices(["👩‍🔬", "한글", "é", " ", "ab", "\n", "𝔘"], k=8))  # noqa: RUF001
        ids = unpack_tokens(model.tokenizer.encode(text))
        deltas = streamed(model, ids)
        assert "".join(deltas) == text == model.tokenizer.decode(ids)
        assert deltas[-1] == ""


def test_any_byte_level_ids_stream_as_they_decode_in_one_go(smol):
    rng = random.Random(0)
    for _ in range(1000):
        # The low ids are single bytes, so most of these are not valid UTF-8. The highest are not tokens.
        ids = [rng.choice([rng.randrange(17, 270), rng.randrange(17, 49_300)]) for _ in range(8)]
        assert "".join(streamed(smol, ids)) == smol.tokenizer.decode(ids), ids


@pytest.mark.parametrize("name", ["smol", "sentencepiece"])
def test_a_cut_inside_a_character_spoils_only_that_character(request, name):
    model = request.getfixturevalue(name)
    text = "".join(streamed(model, unpack_tokens(model.tokenizer.encode("a🦩🦩"))[:-1]))
    assert text.startswith("a🦩") and set(text[2:]) == {"\ufffd"}


def test_special_tokens_are_hidden_unless_asked_for(smol):
    ids = unpack_tokens(smol.tokenizer.encode("a<|im_start|>b<|im_end|>"))
    assert "".join(streamed(smol, ids)) == "ab"
    assert "".join(streamed(smol, ids, shown=["<|im_start|>", "unknown"])) == "a<|im_start|>b"


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    first, second = unpack_tokens(sentencepiece.tokenizer.encode("a ab"))
    assert "".join(streamed(sentencepiece, [second], context=[first])) == " ab"


def test_the_scanner_agrees_with_searching_all_the_text_so_far():
    rng = random.Random(0)
    for _ in range(3000):
        markers = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        scanner, seen, passed = Scanner(markers), "", ""
        for _ in range(8):
            piece = "".join(rng.choices("abcd", k=rng.randrange(4)))
            seen, passed = seen + piece, passed + scanner.feed(piece)
            if starts := [seen.find(marker) for marker in markers if marker in seen]:
                assert (passed, passed + scanner.found + scanner.rest) == (seen[: min(starts)], seen)
                break
            undecided = [i for i in range(len(seen) + 1) if any(m.startswith(seen[i:]) for m in markers)]
            assert (passed, scanner.found) == (seen[: undecided[0]], None)
        else:
            assert passed + scanner.flush() == seen
