import json
import random

import pytest

from kvroute_router.text.reasoning import THINK_TAGS, ReasoningSplitter
from kvroute_router.text.tool_calls import HERMES, LLAMA, MISTRAL, CallParser, call_grammar

ARGS = r'{"text": "a } \" </tool_call> \\", "deep": {"list": [{}]}}'
F = f'{{"name": "f", "arguments": {ARGS}}}'
G = '{"name": "g", "parameters": {}}'
BOTH = [["f", ARGS], ["g", "{}"]]


def cuts(text):
    rng = random.Random(0)
    yield [text]
    yield list(text)
    for _ in range(30):
        marks = sorted(rng.choices(range(len(text) + 1), k=6))
        yield [text[start:end] for start, end in zip([0, *marks], [*marks, len(text)], strict=True)]


def parse(call_format, pieces, parallel=True):
    parser, text, calls = CallParser(call_format, {"f", "g"}, parallel=parallel), "", []
    for piece in pieces:
        more, deltas = parser.feed(piece)
        text += more
        for delta in deltas:
            if delta.name:
                calls.append([delta.name, ""])
            calls[delta.index][1] += delta.arguments
    return text + parser.flush(), calls


@pytest.mark.parametrize(
    "call_format, reply, text, calls",
    [
        (HERMES, f"On it.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "On it.", BOTH),
        (HERMES, f"<tool_call>{F}</tool_call> Also <tool_call>{G}</tool_call> Done.", " Also Done.", BOTH),
        (HERMES, f"<tool_call>{F[:-1]}</tool_call><tool_call>{G}", "", BOTH),
        (HERMES, '<tool_call>{"arguments": {"é": 1}, "name": "f"}</tool_call>', "", [["f", '{"é": 1}']]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"cut": "sh', "", [["f", '{"cut": "sh']]),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        (MISTRAL, f"Hm[TOOL_CALLS]f[ARGS]{ARGS}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}", "Hm", BOTH),
        (LLAMA, f" {F}; {G}", "", BOTH),
        (LLAMA, f"<|python_tag|>{G}", "", BOTH[1:]),
    ],
)
def test_calls_are_found_however_the_text_is_cut(call_format, reply, text, calls):
    for pieces in cuts(reply):
        assert parse(call_format, pieces) == (text, calls), pieces


@pytest.mark.parametrize(
    "call_format, reply",
    [
        (HERMES, "Plain <tool words \n"),
        (HERMES, "Write <tool_call> and then {some} JSON. " * 12),
        (HERMES, "a <tool_call>{broken}</tool_call> b <tool_call>\n" + "long " * 80),
        (HERMES, '<tool_call>{"name": "f'),
        (LLAMA, ' {"name": "Ada", "parameters": {"age": 36}} is JSON'),
        (LLAMA, f"For example {F}"),
        (MISTRAL, "[TOOL_CALLS] no, [sorry]"),
    ],
)
def test_what_is_no_call_stays_text(call_format, reply):
    for pieces in cuts(reply):
        assert parse(call_format, pieces) == (reply, []), pieces


def test_only_the_first_call_is_kept_when_calls_may_not_be_parallel():
    assert parse(LLAMA, F + G, parallel=False) == ("", BOTH[:1])


@pytest.mark.parametrize(
    "prompt, reply, expected",
    [
        ("", "\n<think>a </thin b</think>\n\nc <think>\n", ("a </thin b", "c <think>\n")),
        ("assistant\n<think>\n", "a</think>b", ("a", "b")),
        ("<think>\n\n</think>\n", " <this", ("", " <this")),
        ("", "<think>cut</th", ("cut</th", "")),
        ("", "<thi", ("", "<thi")),
    ],
)
def test_reasoning_is_split_off_however_the_text_is_cut(prompt, reply, expected):
    for pieces in cuts(reply):
        splitter = ReasoningSplitter(THINK_TAGS, prompt)
        parts = [("", piece) if splitter.finished else splitter.feed(piece) for piece in pieces]
        assert tuple(map("".join, zip(*parts, splitter.flush(), strict=True))) == expected


def test_whatever_the_forcing_grammar_allows_is_parsed_as_a_valid_call(smol, hub_folder):
    llguidance = pytest.importorskip("llguidance")
    tokenizer = llguidance.LLTokenizer(
        str(hub_folder("SmolLM2-135M-Instruct") / "tokenizer.json"), eos_token=2
    )
    schema = {"properties": {"unit": {"$ref": "#/$defs/u"}}, "$defs": {"u": {"enum": ["C", "F"]}}}
    closed = {"additionalProperties": False}
    grammar = call_grammar({"f": {**schema, "required": ["unit"]}, "g": closed}, parallel=False)
    seen = set()
    for seed in range(12):
        matcher, rng, ids = llguidance.LLMatcher(tokenizer, grammar), random.Random(seed), []
        while not matcher.is_stopped():
            ids.append(
                rng.choice(
                    [token for token, ok in enumerate(matcher.compute_logit_bias()[:300]) if ok]
                    or matcher.compute_ff_tokens()[:1]
                )
            )
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        text, [[name, arguments]] = parse(HERMES, smol.tokenizer.decode(ids))
        seen.add((text, name, *json.loads(arguments).values()))
    assert seen == {("", "f", "C"), ("", "f", "F"), ("", "g")}
