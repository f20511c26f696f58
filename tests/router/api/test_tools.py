import json
from typing import get_args

import openai
import pydantic
import pytest

from kvroute_protocols.blocks import unpack_tokens
from kvroute_protocols.cards import ModelCard, ReasoningParser, TextFiles, ToolCallParser
from kvroute_router.text.reasoning import REASONING_TAGS
from kvroute_router.text.tool_calls.formats import CALL_FORMATS
from kvroute_worker.models import builtin_model


class Weather(pydantic.BaseModel):
    city: str


TOOLS = [
    openai.pydantic_function_tool(Weather, name="weather"),
    {"type": "function", "function": {"name": "time"}},
]
WEATHER, TIME = '{"name": "weather", "arguments": {"city": "Köln"}}', '{"name": "time", "arguments": {}}'
HERMES = f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>"
CALLS = [("weather", '{"city": "Köln"}'), ("time", "{}")]


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


@pytest.mark.parametrize(
    "parser, script",
    [(None, HERMES), ("llama3_json", f"{WEATHER}; {TIME}"), ("mistral", f"[TOOL_CALLS][{WEATHER}, {TIME}]")],
)
async def test_the_client_rebuilds_streamed_calls_as_the_whole_reply_has_them(serve, parser, script):
    site = await serve({"tool_call_parser": parser})
    [whole] = (await site.chat(script, tools=TOOLS)).choices
    assert (calls_of(whole.message), whole.message.content, whole.finish_reason) == (
        CALLS,
        None,
        "tool_calls",
    )

    tools = [TOOLS[0], {"type": "function", "function": {"name": "time", "strict": True}}]
    async with site.client.chat.completions.stream(**site.body(script, tools=tools)) as stream:
        choices = [event.chunk.choices[0] async for event in stream if event.type == "chunk"]
        [rebuilt] = (await stream.get_final_completion()).choices
    assert calls_of(rebuilt.message) == CALLS
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]
    fragments = [call for choice in choices for call in choice.delta.tool_calls or ()]
    ids = [fragment.id for fragment in fragments if fragment.id]
    assert (
        len(fragments) > 10 and len(set(ids)) == 2 and ids == [call.id for call in rebuilt.message.tool_calls]
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "parser, script",
    [
        (
            "qwen3_coder",
            "<tool_call>\n<function=agenda>\n<parameter=day>\nMonday\n</parameter>\n"
            "<parameter=count>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
        ("pythonic", "[agenda(day='Monday', count=3)]"),
    ],
)
async def test_a_call_that_is_not_json_gets_the_types_of_its_tool(serve, parser, script, stream):
    site = await serve({"tool_call_parser": parser})
    schema = {"properties": {"day": {"type": "string"}, "count": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "agenda", "parameters": schema}}]
    if stream:
        async with site.client.chat.completions.stream(**site.body(script, tools=tools)) as events:
            [choice] = (await events.get_final_completion()).choices
    else:
        [choice] = (await site.chat(script, tools=tools)).choices
    assert calls_of(choice.message) == [("agenda", '{"day": "Monday", "count": 3}')]
    assert (choice.message.content or None, choice.finish_reason) == (None, "tool_calls")


@pytest.mark.parametrize("arguments", ['{"day": "Mon', "", "[1]", '"text"', "null", None])
async def test_a_history_with_a_broken_call_is_served_with_the_call_and_its_result(site, arguments):
    template = (
        "{% for m in messages %}{% for call in m.tool_calls %}{{ call.function.name }}("
        "{% for key, value in call.function.arguments | items %}{{ key }}{% endfor %})"
        "{% endfor %}{{ m.content }}{% endfor %}"
    )
    files = TextFiles(tokenizer_json=builtin_model.FILES.tokenizer_json, chat_templates={"default": template})
    card = ModelCard(name="m", context_length=100, files_digest=files.digest(), vocab_size=261)
    await site.fleet.add_mock_workers(model=card, files=files, speedup=0)
    call = {"id": "1", "type": "function", "function": {"name": "agenda", "arguments": arguments}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Failed."},
    ]
    await site.chat(model="m", messages=messages, max_tokens=1)
    assert bytes(unpack_tokens(site.sent[0].prompt)) == b"agenda()Failed."


async def test_a_call_cut_by_the_limit_ends_with_length(site):
    [choice] = (await site.chat(HERMES, tools=TOOLS, max_tokens=52)).choices
    assert (calls_of(choice.message), choice.finish_reason) == ([("weather", '{"city"')], "length")


async def test_a_tool_loop_sends_the_reply_back_as_it_came(site):
    body = site.body(f"<tool_call>{WEATHER}</tool_call>", tools=TOOLS[:1])
    message = (await site.client.chat.completions.parse(**body)).choices[0].message
    [call] = message.tool_calls
    assert call.function.parsed_arguments == Weather(city="Köln")
    body["messages"] += [message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    body["messages"] += [{"role": "user", "content": "It rains."}]
    assert (await site.client.chat.completions.parse(**body)).choices[0].message.content == "It rains."


async def test_tool_choice_decides_the_grammar_and_whether_calls_are_parsed(site):
    async def ask(**fields):
        message = (await site.chat(HERMES, tools=TOOLS, **fields)).choices[0].message
        return calls_of(message), site.sent[-1].sampling.grammar

    assert await ask(tool_choice="none") == ([], None)
    assert await ask(parallel_tool_calls=False) == (CALLS[:1], None)
    calls, grammar = await ask(tool_choice="required")
    assert calls == CALLS and "weather" in grammar and "time" in grammar and "answer" not in grammar
    _, grammar = await ask(tool_choice={"type": "function", "function": {"name": "weather"}})
    assert "weather" in grammar and "time" not in grammar
    calls, grammar = await ask(response_format={"type": "json_object"})
    assert calls == CALLS and "answer" in grammar


async def test_parse_sends_the_schema_to_the_engine(site):
    reply = await site.client.chat.completions.parse(**site.body('{"city": "Köln"}'), response_format=Weather)
    assert reply.choices[0].message.parsed == Weather(city="Köln")
    assert json.loads(site.sent[0].sampling.json_schema)["required"] == ["city"]


async def test_reasoning_is_apart_from_content_unless_the_workers_say_none(serve):
    site, script = await serve(), "<think>Hm.</think>\n\nYes."
    message = (await site.chat(script)).choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "Yes.")
    deltas = [chunk.choices[0].delta.model_dump() for chunk in await site.chunks(script)]
    assert ["".join(d.get(key) or "" for d in deltas) for key in ("reasoning", "content")] == ["Hm.", "Yes."]
    await site.fleet.add_workers(engine="echo", echo_delay_ms=0, model="raw", reasoning_parser="none")
    assert (await site.chat(script, model="raw")).choices[0].message.content == script


async def test_reasoning_and_template_variables_reach_the_template(site):
    template = "{% for m in messages %}{{ m.reasoning_content }}{% endfor %} {{ enable_thinking }} {{ mood }}"
    files = TextFiles(tokenizer_json=builtin_model.FILES.tokenizer_json, chat_templates={"default": template})
    card = ModelCard(name="m", context_length=100, files_digest=files.digest(), vocab_size=261)
    await site.fleet.add_mock_workers(model=card, files=files, speedup=0)
    messages = [{"role": "assistant", "reasoning": "a"}, {"role": "assistant", "reasoning_content": "b"}]
    fields = {"reasoning_effort": "none", "extra_body": {"chat_template_kwargs": {"mood": "calm"}}}
    await site.chat(model="m", messages=messages, max_tokens=1, **fields)
    assert bytes(unpack_tokens(site.sent[0].prompt)) == b"ab False calm"


def test_workers_may_name_exactly_the_parsers_that_the_router_has():
    assert set(get_args(ToolCallParser)) == CALL_FORMATS.keys()
    assert set(get_args(ReasoningParser)) == REASONING_TAGS.keys()
