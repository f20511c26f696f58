"""The stand-in makes the prompts that the real engines make, and caches them as they do."""

import pytest

from tests.support.any_engine import REAL, ask, cached_tokens, fresh_ids, on_engines
from tests.support.stand_in_engine import StandInEngine

AWKWARD = "Rules:\n\n1. Be brief.\nx  1\n   42    7"
PARTS = [{"type": "text", "text": "Read these notes first."}, {"type": "text", "text": AWKWARD}]
BILLING = "x-anthropic-billing-header: cch=09e37;"
SCHEMA = {"type": "object", "properties": {"day": {"type": "string"}}}
TOOL = {"name": "agenda", "description": "What is planned."}
CALL = {"name": "agenda", "arguments": '{"day": "Monday"}'}
USER = {"role": "user", "content": AWKWARD}
CHATS = {
    "plain": {"messages": [USER]},
    "parts": {"messages": [{"role": "system", "content": PARTS}, {"role": "user", "content": PARTS}]},
    "developer": {
        "messages": [{"role": "system", "content": "A."}, USER, {"role": "developer", "content": "B."}, USER]
    },
    "billing": {"messages": [{"role": "system", "content": f"{BILLING}\nBe brief."}, USER]},
    "tools with nulls": {
        "tools": [
            {"type": "function", "function": {"description": None, "name": "a", "parameters": SCHEMA}},
            {"type": "function", "function": {"name": "b", "parameters": SCHEMA}, "defer_loading": True},
        ],
        "messages": [USER],
    },
    "tools": {
        "tools": [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}],
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "1", "content": PARTS},
        ],
    },
}
OTHERS = {
    "/v1/completions": {"prompt": AWKWARD, "max_tokens": 1},
    "/v1/messages": {
        "max_tokens": 1,
        "system": [{"type": "text", "text": BILLING}, *PARTS],
        "tools": [{**TOOL, "input_schema": SCHEMA}],
        "messages": [
            {"role": "user", "content": PARTS},
            {
                "role": "assistant",
                "content": [PARTS[0], {"type": "tool_use", "id": "1", "name": "agenda", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": PARTS}, PARTS[0]],
            },
        ],
    },
    "/v1/responses": {
        "max_output_tokens": 16,
        "instructions": "Be brief.",
        "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
        "input": [
            {"role": "developer", "content": "B."},
            {"role": "user", "content": [{**part, "type": "input_text"} for part in PARTS]},
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": AWKWARD},
        ],
    },
}


@pytest.fixture
async def stand_in(engine):
    async with StandInEngine(engine.kind, model=engine.model, root=engine.root) as stand_in:
        yield stand_in


@on_engines(*REAL)
@pytest.mark.parametrize("shape", CHATS)
async def test_a_chat_has_the_same_tokens(engine, stand_in, shape):
    real, ours = [(await ask(each, "/tokenize", CHATS[shape]))["tokens"] for each in (engine, stand_in)]
    decode = stand_in.prompts.tokenizer.decode
    assert (decode(ours), ours) == (decode(real), real)


@on_engines(*REAL)
@pytest.mark.parametrize("path", OTHERS)
async def test_the_other_apis_have_prompts_of_the_same_length(engine, stand_in, path):
    def length(usage):
        apart = (usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation"))
        return usage.get("prompt_tokens") or usage["input_tokens"] + sum(apart)

    real, ours = [length((await ask(each, path, OTHERS[path]))["usage"]) for each in (engine, stand_in)]
    assert ours == real


async def test_a_repeat_hits_all_whole_pages_before_its_last_token(engine):
    body = {"prompt": fresh_ids(96), "max_tokens": 1}
    replies = [await ask(engine, "/v1/completions", body) for _ in range(2)]
    assert cached_tokens(replies[0]) <= 1
    assert cached_tokens(replies[1]) == 95 // engine.page_size * engine.page_size
