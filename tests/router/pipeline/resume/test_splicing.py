"""A stream that is cut after any event, once or twice, against the same request undisturbed. No sockets."""

import json
import random

import pytest

from kvroute_router.pipeline.resume import transcript
from kvroute_router.pipeline.resume.restart import DivergedError
from tests.support.cut_stream import CutStream
from tests.support.stand_in_writer import PROMPT_END, Writer, byte_tokens, is_whole

CHAT, COMPLETIONS, MESSAGES, RESPONSES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)


LONG = "Hello. " * 300


def body_for(path, prompt="Hello.", limit=200, **fields):
    messages = [{"role": "user", "content": prompt}]
    given = {COMPLETIONS: {"prompt": prompt + PROMPT_END}, RESPONSES: {"input": prompt, "store": False}}
    limits = {"max_output_tokens" if path == RESPONSES else "max_tokens": limit}
    usage = {"stream_options": {"include_usage": True}}
    return {"stream": True, **given.get(path, {"messages": messages}), **limits, **usage, **fields}


async def run(kind, path, body, cuts=(), alter=lambda body: body, **options):
    """The events that the client gets and the ways used, or why there are no more."""
    cut_stream, got, ways = CutStream(kind, path, body, **options), b"", []
    stream = cut_stream.stream
    for cut in [*cuts, None, None, None]:
        if isinstance(plan := cut_stream.begin(random.Random(cut)), str):
            return plan, ways
        ways += [plan.method] * bool(plan.method)
        asked = json.loads(plan.body.encode(plan.edits))
        writer = Writer(kind, byte_tokens)
        for event in [each async for each in writer.stream(plan.api.path, alter(asked) if ways else asked)][
            :cut
        ]:
            got += stream.feed(event, False)
            if isinstance(stream.failure, DivergedError):
                cut_stream.planner.rule_out(plan.method)
                break
        if stream.is_whole:
            return [json.loads(line[6:]) for line in got.splitlines() if line.startswith(b"data: {")], ways
    raise AssertionError("it never ended")


def outline(events):
    """The texts by their fields; and the rest, with each id as the number of its first appearance."""
    texts, rest, ids = {}, [], {}

    def visit(value, name=""):
        if isinstance(value, dict):
            return {
                key: visit(each, key)
                for key, each in value.items()
                if key not in ("sequence_number", "logprobs")
            }
        if isinstance(value, list):
            return [visit(each, name) for each in value]
        return ids.setdefault(value, len(ids)) if name.endswith(("id", "created", "created_at")) else value

    for number, event in enumerate(events):
        assert event.get("sequence_number", number) == number
        event, holders = visit(event), []
        for choice in event.get("choices", ()):
            calls = choice.get("delta", {}).pop("tool_calls", [])
            rest += [call["id"] for call in calls if "id" in call]
            holders += [choice, choice.pop("delta", {}), *(call["function"] for call in calls)]
        if "choices" not in event and "delta" in event and event["type"] != "message_delta":
            delta = event.pop("delta")
            holders.append(delta if isinstance(delta, dict) else {event["type"]: delta})
        for holder in holders:
            for name in [
                key
                for key, value in holder.items()
                if isinstance(value, str) and key not in ("type", "finish_reason")
            ]:
                texts[name] = texts.get(name, "") + holder.pop(name)
        if event not in rest:
            rest.append(event)
    return {name: text for name, text in texts.items() if text}, rest


def without_letters(value):
    """For sampled replies. Only a sampled letter comes before an é."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return "".join("?" if after == "é" else each for each, after in zip(text, text[1:] + " ", strict=True))


def with_fields_of(model, value):
    """Leave out the fields that only the router's own events have, and the status of an item."""
    if isinstance(model, dict) and isinstance(value, dict):
        names = model.keys() & value.keys() - {"status"} if "role" in model else model.keys() & value.keys()
        kept = {name: with_fields_of(model[name], value[name]) for name in names}
        return kept | {name: model[name] for name in model.keys() & value.keys() - names}
    if isinstance(model, list | tuple) and len(model) == len(value):
        return list(map(with_fields_of, model, value))
    return value


def is_alike(events, whole):
    texts, rest = json.loads(without_letters(outline(events)))
    whole_texts, whole_rest = json.loads(without_letters(outline(whole)))
    return (texts, with_fields_of(whole_rest, rest)) == (whole_texts, whole_rest)


def cuts_in(events, rng):
    """Most can go wrong near the ends."""
    return [*range(5), *rng.sample(range(len(events)), 6), *range(len(events) - 5, len(events) + 1)]


REPEATABLE = [
    (kind, path, prompt, fields)
    for kind in ("vllm", "sglang")
    for path in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
    for prompt, fields in [("Hello.", {"temperature": 0}), ("THINK and CALL", {"temperature": 0})]
]
REPEATABLE += [
    ("vllm", CHAT, "Hello.", {"temperature": 0, "stop": ["4 no", " 5"]}),
    ("vllm", CHAT, "Hello.", {"temperature": 0, "frequency_penalty": 1}),
    ("vllm", CHAT, "Hello.", {"temperature": 0, "limit": 14}),
    ("vllm", CHAT, "THINK", {"seed": 3}),
    ("vllm", RESPONSES, "CALL", {"seed": 3, "store": True}),
]


@pytest.mark.parametrize(("kind", "path", "prompt", "fields"), REPEATABLE)
async def test_a_repeatable_reply_comes_out_as_it_would_have(kind, path, prompt, fields):
    body, rng = body_for(path, prompt, **fields), random.Random(0)
    whole, _ = await run(kind, path, body)
    for cut in cuts_in(whole, rng):
        events, _ = await run(kind, path, body, [cut, rng.randrange(len(whole))])
        assert outline(events) == outline(whole), cut


@pytest.mark.parametrize(
    ("kind", "path", "prompt", "fields", "way"),
    [
        ("vllm", CHAT, "Hello.", {}, "ids"),
        ("vllm", CHAT, "THINK", {}, "ids"),
        ("vllm", CHAT, "Hello.", {"stop": ["4 no", " 5"]}, "ids"),
        ("vllm", CHAT, "Hello.", {"frequency_penalty": 1}, "restart"),
        ("sglang", COMPLETIONS, "Hello.", {"limit": 14}, "ids"),
        pytest.param("vllm", CHAT, LONG, {"stop": ["4 no", " 5"]}, "ids", id="unechoed chat"),
        pytest.param("sglang", COMPLETIONS, LONG, {"limit": 14}, "ids", id="unechoed completion"),
        ("sglang", CHAT, "Hello.", {}, "text"),
        ("sglang", CHAT, "Hello.", {"limit": 14}, "text"),
        ("vllm", MESSAGES, "Hello.", {}, "text"),
        ("vllm", MESSAGES, "Hello.", {"limit": 14}, "text"),
        ("vllm", RESPONSES, "Hello.", {}, "text"),
        ("vllm", RESPONSES, "Hello.", {"limit": 14}, "text"),
        ("vllm", RESPONSES, "Hello.", {"store": True}, "restart"),
    ],
)
async def test_a_sampled_reply_goes_on_with_no_gap_or_repeat(kind, path, prompt, fields, way):
    body, rng, used = body_for(path, prompt, **fields), random.Random(0), set()
    whole, _ = await run(kind, path, body)
    for cut in cuts_in(whole, rng):
        events, ways = await run(kind, path, body, [cut, rng.randrange(len(whole))])
        assert is_alike(events, whole), cut
        used.update(ways)
    assert way in used


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_sampled_reply_can_go_on_with_a_call_but_not_from_inside_one(path):
    body = body_for(path, "CALL")
    whole, _ = await run("vllm", path, body)
    replies = [(await run("vllm", path, body, [cut]))[0] for cut in range(20, 80)]
    moved = [events for events in replies if events not in ("not_repeatable", "diverged")]
    assert 5 < len(moved) < len(replies)
    assert all(is_alike(events, whole) for events in moved)


def test_a_long_prompt_is_echoed_only_if_resuming_needs_the_ids(monkeypatch):
    def asks_for_ids(prompt=LONG, *, is_known=True, **fields):
        cut_stream = CutStream("vllm", CHAT, body_for(CHAT, prompt, **fields))
        cut_stream.planner._prompt.is_known = is_known
        return "return_token_ids" in cut_stream.begin().edits

    assert not asks_for_ids()
    assert asks_for_ids("Hello.") and asks_for_ids(temperature=0) and asks_for_ids(is_known=False)
    monkeypatch.setattr("tests.support.cut_stream.TEXT.may_reason", True)
    assert asks_for_ids()


async def test_without_an_echo_an_engine_that_ignores_the_ids_is_still_noticed():
    def older(body):
        return {name: value for name, value in body.items() if name != "kv_transfer_params"}

    events, ways = await run("vllm", CHAT, body_for(CHAT, LONG), [12], older)
    assert (is_whole(outline(events)[0]["content"]), ways) == (True, ["ids", "text"])


async def test_a_restart_that_differs_is_given_up():
    def penalised(body):
        return body | {"frequency_penalty": 1}

    assert await run("sglang", CHAT, body_for(CHAT, temperature=0), [20], penalised) == (
        "diverged",
        ["restart"],
    )


async def test_an_engine_that_ignores_the_ids_is_noticed_and_given_text():
    def older(body):
        return {name: value for name, value in body.items() if name != "kv_transfer_params"}

    events, ways = await run("vllm", CHAT, body_for(CHAT), [12], older)
    assert (is_whole(outline(events)[0]["content"]), ways) == (True, ["ids", "text"])
    assert await run("vllm", MESSAGES, body_for(MESSAGES), [12], older) == ("diverged", ["text"])


@pytest.mark.parametrize(
    ("stop", "before", "after"), [("é 2", "1aé", " 2b"), ("Observation:", "Observ", "ation:")]
)
def test_a_stop_string_across_the_seam_is_not_missed(stop, before, after):
    def chunk(text):
        return f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': text}}]})}\n\n".encode()

    cut_stream = CutStream("sglang", CHAT, body_for(CHAT, stop=stop))
    cut_stream.stream.feed(chunk(before), False)
    assert cut_stream.begin().method == "text"
    assert cut_stream.stream.feed(chunk(after), False) == b""
    assert "stop string" in str(cut_stream.stream.failure)


@pytest.mark.parametrize(
    ("kind", "defaults"),
    [
        ("vllm", {"presence_penalty": 1.5}),
        ("vllm", {"frequency_penalty": 1}),
        ("sglang", {"repetition_penalty": 1.1}),
    ],
)
async def test_a_penalty_that_the_engine_applies_by_default_rules_out_resuming(kind, defaults):
    body, options = body_for(CHAT), {"seeds": "never", "sampling_defaults": defaults}
    assert await run(kind, CHAT, body, [12], **options) == ("not_repeatable", [])
    neutral = {name: int(name == "repetition_penalty") for name in defaults}
    assert (await run(kind, CHAT, body | neutral, [12], **options))[1] in (["ids"], ["text"])


async def test_the_engines_default_limit_holds_for_the_whole_reply():
    body = body_for(CHAT, limit=None)
    events, ways = await run("vllm", CHAT, body, [8], sampling_defaults={"max_new_tokens": 14})
    assert (events[-1]["usage"]["completion_tokens"], ways) == (14, ["ids"])


async def test_a_seed_that_the_engine_ignores_is_neither_added_nor_relied_on():
    cut_stream = CutStream("sglang", CHAT, body_for(CHAT, frequency_penalty=1), ignores_seeds=True)
    assert "seed" not in cut_stream.begin().edits
    assert (await run("sglang", CHAT, body_for(CHAT, seed=3), [12], ignores_seeds=True))[1] == ["text"]


async def test_a_long_reply_is_kept_compressed_and_only_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(transcript, "MAX_PLAIN_BYTES", 500)
    body = body_for(CHAT, "THINK")
    assert is_whole(outline((await run("vllm", CHAT, body, [70]))[0])[0]["content"])
    monkeypatch.setattr(transcript, "MAX_COMPRESSED_BYTES", 500)
    assert (await run("vllm", CHAT, body, [70]))[0] == "too_long"
    assert is_whole(outline((await run("vllm", CHAT, body))[0])[0]["content"])
