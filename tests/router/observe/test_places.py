"""An explanation names the part of a request in which a character was changed, on every API."""

import copy
import json
import random

import pytest

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.body import Body
from kvroute_protocols.apis.outline import MAX_BODY_BYTES, MAX_PARTS, outline_of
from tests.support.applications import PATHS, Prompt, prose, system_place, tool
from tests.support.tenant_traffic import on_an_engine, on_own_workers, smol_model
from tests.support.virtual_time import run_virtual

CHAT, MESSAGES, RESPONSES, PLAIN = PATHS
# Each part has this once, far enough from its ends for a block to lie wholly within it.
MARK = "@"


def marked(rng):
    return f"{prose(rng, 150)} {MARK} {prose(rng, 150)}"


def agent_request(rng, path):
    """It has tools, and calls that make its messages or items differ from the converted chat's."""
    tools = [(name, marked(rng), schema) for name, _, schema in (tool(rng, f"tool_{n}") for n in range(3))]
    body = Prompt(f"Prefer tool_2. {marked(rng)}", tools, [marked(rng) for _ in range(3)]).on(path)
    said, results = marked(rng), [marked(rng), marked(rng)]
    if path == CHAT:
        call = {"type": "function", "function": {"name": "tool_1", "arguments": '{"tool_1_0": "x"}'}}
        calls = {"role": "assistant", "content": said, "tool_calls": [call | {"id": "a"}, call | {"id": "b"}]}
        body["messages"] += [calls]
        body["messages"] += [{"role": "tool", "tool_call_id": "ab"[n], "content": results[n]} for n in (0, 1)]
    elif path == MESSAGES:
        calls = [{"type": "tool_use", "id": each, "name": "tool_1", "input": {}} for each in "ab"]
        results[1] = results[1].replace(MARK, "")
        answers = [{"type": "tool_result", "tool_use_id": "ab"[n], "content": results[n]} for n in (0, 1)]
        body["messages"] += [{"role": "assistant", "content": [{"type": "text", "text": said}, *calls]}]
        body["messages"] += [{"role": "user", "content": answers}]
    else:
        call = {"type": "function_call", "name": "tool_1", "arguments": "{}"}
        body["input"] += [
            {"role": "assistant", "content": said},
            *(call | {"call_id": each} for each in "ab"),
        ]
        body["input"] += [
            {"type": "function_call_output", "call_id": "ab"[n], "output": results[n]} for n in (0, 1)
        ]
    return body


def variants(body):
    """Yields each place, and the body with a character changed there."""
    for field, value in body.items():
        for index, part in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if MARK in (written := json.dumps(part)):
                changed, part = copy.deepcopy(body), json.loads(written.replace(MARK, "#"))
                if index is None:
                    yield field, changed | {field: part}
                else:
                    changed[field][index] = part
                    yield f"{field}[{index}]", changed


async def check_places(traffic, seed, *, is_approximate=False):
    for path in (CHAT, MESSAGES, RESPONSES):
        body = agent_request(random.Random(seed), path)
        await traffic.send(path, body, tenant := f"{path}{seed}")
        places = []
        for place, changed in variants(body):
            record = await traffic.explained(path, changed, tenant)
            end, field = record["match_end"], "input" if path == RESPONSES else "messages"
            assert (end["place"], end["through_place"], end["is_approximate"]) == (
                place,
                place,
                is_approximate,
            )
            assert end["num_messages"] == len(body[field])
            assert end["message"] == (int(place[len(field) + 1 : -1]) if place.startswith(field) else None)
            assert any(f"in {place}" in note for note in record["notes"])
            places.append(place)
        assert {system_place(path), "tools[0]", "tools[2]", f"{field}[2]"} < set(places)


@pytest.mark.parametrize("is_real", [False, True], ids=["tools first", "system prompt first"])
def test_on_our_own_workers(is_real):
    async def test():
        async with on_own_workers(**(smol_model() if is_real else {})) as traffic:
            for seed in range(3):
                await check_places(traffic, seed)
            plain = await traffic.explained(PLAIN, {"prompt": "word " * 100, "max_tokens": 1})
            text = await traffic.explained(RESPONSES, {"input": "word " * 100, "max_output_tokens": 1})
            assert (plain["match_end"]["place"], text["match_end"]["place"]) == ("prompt", "input")

    run_virtual(test())


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "openai"])
async def test_on_an_outside_engine_also_without_any_tokens(tmp_path, dialect):
    options = {"tokenizes": False, "events": False, "root": None, "state": "approximate"}
    async with on_an_engine(tmp_path, dialect, **(options if dialect == "openai" else {})) as traffic:
        await check_places(traffic, 0)


def test_a_change_in_the_arguments_of_a_call_is_in_the_message_that_calls():
    async def test():
        async with on_own_workers() as traffic:
            rng = random.Random(0)
            body = Prompt("Be brief.", [], ["Go."]).on(CHAT)
            call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": ""}}
            body["messages"] += [{"role": "assistant", "tool_calls": [call]}]
            body["messages"] += [{"role": "tool", "tool_call_id": "a", "content": "Done."}]
            text = marked(rng)
            for mark in MARK, "#":
                call["function"]["arguments"] = json.dumps({"text": text.replace(MARK, mark)})
                record = await traffic.explained(CHAT, body)
            assert record["match_end"]["place"] == "messages[2]"

    run_virtual(test())


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_a_malformed_or_huge_request_is_left_to_be_judged_elsewhere(path):
    odd = [None, 1, "text", [], {}, {"role": []}, {"type": 1}, {"content": [1, None]}, {"tool_calls": [1]}]
    odd += [{"name": 1, "input": 2}, {"function": {"name": {}}}, {"role": "user", "content": {"text": 5}}]
    for value in (odd, *odd):
        fields = dict.fromkeys(
            ("system", "instructions", "tools", "input" if path == RESPONSES else "messages"), value
        )
        outline = outline_of(APIS[path], Body(json.dumps(fields).encode()))
        for index in range(len(outline.parts)):
            assert outline.place(index) and (index in outline.tools or isinstance(outline.text(index), bytes))
    assert outline_of(APIS[path], Body(b'{"messages": ["\xff"]}')) is None
    assert outline_of(APIS[path], Body(json.dumps({"messages": [{}] * (MAX_PARTS + 1)}).encode())) is None
    assert outline_of(APIS[path], Body(b'{"messages": ["%b"]}' % (b"a" * MAX_BODY_BYTES))) is None
