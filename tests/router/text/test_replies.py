import itertools
import json
import random

import pytest

from kvroute_router.text.reasoning import THINK_TAGS, ReasoningSplitter
from kvroute_router.text.tool_calls.formats import CALL_FORMATS, HERMES, detect_format
from kvroute_router.text.tool_calls.grammar import call_grammar
from tests.support.call_writers import AWKWARD, WRITERS, random_calls

LLAMA, MISTRAL, QWEN = CALL_FORMATS["llama3_json"], CALL_FORMATS["mistral"], CALL_FORMATS["qwen3_coder"]
TYPES = {"s": "string", "i": "integer", "n": "number", "b": "boolean", "a": "array", "o": "object"}
FUNCTIONS = {"f": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}, "g": {}}
ARGS = r'{"text": "a } \" </tool_call> \\", "deep": {"list": [{}]}}'
F = f'{{"name": "f", "arguments": {ARGS}}}'
G = '{"name": "g", "parameters": {}}'
BOTH = [["f", ARGS], ["g", "{}"]]


def cuts(text, count=30):
    rng = random.Random(0)
    yield [text]
    yield list(text)
    for _ in range(count):
        marks = sorted(rng.choices(range(len(text) + 1), k=6))
        yield [text[start:end] for start, end in zip([0, *marks], [*marks, len(text)], strict=True)]


def parse(call_format, pieces, parallel=True, functions=FUNCTIONS, is_cut=False):
    parser, text, calls = call_format.new_parser(functions, parallel=parallel), "", []
    for more, deltas in [*map(parser.feed, pieces), parser.flush(is_cut=is_cut)]:
        text += more
        for delta in deltas:
            if delta.name:
                calls.append([delta.name, ""])
            calls[delta.index][1] += delta.arguments
    return text, calls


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
        (QWEN, "Write <tool_call> first, then <function=name> and </tool_call>\n"),
        (CALL_FORMATS["pythonic"], "[f(x) for x in xs]"),
        (CALL_FORMATS["pythonic"], "[f(s=open('a'))]"),
        (CALL_FORMATS["xlam"], '[{"name": "Ada"}, 2]'),
    ],
)
def test_what_is_no_call_stays_text(call_format, reply):
    for pieces in cuts(reply):
        assert parse(call_format, pieces) == (reply, []), pieces


def test_every_format_has_a_writer():
    assert {CALL_FORMATS[name] for name in WRITERS} == set(CALL_FORMATS.values())


@pytest.mark.parametrize("name", WRITERS)
def test_written_calls_are_read_back_however_the_text_is_cut(name):
    for seed in range(20):
        calls = random_calls(random.Random(seed))
        prose = "" if name in ("llama3_json", "xlam", "pythonic") or seed % 2 else "I will <look>."
        for pieces in cuts(f"{prose}\n{WRITERS[name](calls)}\n", 3):
            text, found = parse(CALL_FORMATS[name], pieces)
            # Compared as JSON, where true is not 1.
            assert json.dumps([(each, json.loads(given)) for each, given in found]) == json.dumps(calls), (
                pieces
            )
            assert text == prose, pieces


@pytest.mark.parametrize("name", WRITERS)
def test_damaged_calls_read_the_same_however_the_text_is_cut(name):
    call_format = CALL_FORMATS[name]
    for seed in range(60):
        rng = random.Random(seed)
        reply = WRITERS[name](random_calls(rng))
        for _ in range(rng.randint(1, 3)):
            at, insert = rng.randrange(len(reply) + 1), rng.choice([*AWKWARD, *call_format.markers, "", ""])
            reply = reply[:at] + insert + reply[at + rng.choice([0, 1, 12, 999]) :]
        whole = parse(call_format, [reply])
        assert all(parse(call_format, pieces) == whole for pieces in cuts(reply, 2)), reply
        assert whole[1] or whole[0] == reply


@pytest.mark.parametrize(
    "schema, text, value",
    [
        ({"type": "string"}, "3", "3"),
        ({"type": "string"}, "  indented\n", "  indented\n"),
        ({}, "3", "3"),
        ({"type": "integer"}, " 3.0", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "1", True),
        ({"type": "object"}, "{'a': (True, null, '\\d')}", {"a": [True, None, "\\d"]}),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": "array"}, "['\\ud800']", "['\\ud800']"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "3", "3"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/count"}, "3", 3),
        ({"$ref": "#/properties/x", "anyOf": 5, "type": [[]]}, "3", "3"),
    ],
    ids=itertools.count(),
)
def test_a_value_takes_its_type_from_the_schema(schema, text, value):
    functions = {"f": {"properties": {"x": schema}, "$defs": {"count": {"type": "integer"}}}}
    reply = WRITERS["qwen3_coder"]([("f", {"x": text})])
    assert parse(QWEN, [reply], functions=functions) == ("", [["f", json.dumps({"x": value})]])


@pytest.mark.parametrize(
    "reply, is_cut, arguments",
    [
        ("<function=f>\n<parameter=s>\na\n<parameter=i>\n3\n</function>", False, '{"s": "a", "i": 3}'),
        ("<tool_call><function=f><parameter=i>3</parameter></tool_call>", False, '{"i": 3}'),
        ("<tool_call><function=f><parameter=s>a", False, '{"s": "a"}'),
        ("<tool_call><function=f><parameter=s>a", True, '{"s": "a'),
        ("<tool_call><function=f><parameter=i>3", True, '{"i": '),
    ],
)
def test_forgotten_tags_are_forgiven_but_a_cut_call_does_not_look_whole(reply, is_cut, arguments):
    for pieces in cuts(reply):
        assert parse(QWEN, pieces, is_cut=is_cut) == ("", [["f", arguments]])


def test_a_string_between_tags_is_passed_on_before_it_ends():
    _, [call] = QWEN.new_parser(FUNCTIONS, parallel=True).feed("<tool_call><function=f><parameter=s>\nab")
    assert call.arguments == '{"s": "ab'


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in WRITERS
        if name not in ("llama3_json", "granite-20b-fc", "phi4_mini_json", "xlam") and "pythonic" not in name
    ],
)
def test_a_template_that_writes_a_format_chooses_it(name):
    assert detect_format(WRITERS[name]([("f", {"s": "a"})])) == CALL_FORMATS[name]


def test_only_the_first_call_is_kept_when_calls_may_not_be_parallel():
    for name, write in WRITERS.items():
        reply = write([("f", {"i": 1}), ("g", {})])
        assert parse(CALL_FORMATS[name], reply, parallel=False) == ("", [["f", '{"i": 1}']])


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
