"""The official clients, on our own workers and on a stand-in for vLLM alike."""

import asyncio
import json
from pathlib import Path

import anthropic
import openai
import pytest

from kvroute_router.pipeline.request import stored_turns
from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.worker import WorkerSettings
from tests.router.pipeline.forward.test_relay import answer
from tests.support.assembled import APIS, SCHEMA
from tests.support.engine_site import open_site
from tests.support.fleet import NAMESPACE, build_settings
from tests.support.stand_in_writer import Writer, is_whole, words
from tests.support.waiting import eventually

WORDS = words().replace("?", "a")
CALL = f'<tool_call>{{"name": "f", "arguments": {{"a": "{WORDS}"}}}}</tool_call>'
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
TOOLS = {
    "chat": [{"type": "function", "function": FUNCTION}],
    "messages": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
    "responses": [{"type": "function", **FUNCTION}],
}
FINISHES = {
    "chat": ("stop", "length", "tool_calls"),
    "messages": ("end_turn", "max_tokens", "tool_use"),
    "responses": ("completed", "incomplete", "completed"),
}
AGENT_REQUESTS = (Path(__file__).parents[2] / "support/agent-requests.jsonl").read_text().splitlines()


async def add_workers(site, **settings):
    echo = {} if "engine" in settings else {"engine": "echo", "echo_delay_ms": 0}
    settings = build_settings(WorkerSettings, **echo | {"model_name": "m"} | settings)
    group = await start_workers(settings, site.bus, NAMESPACE)
    site._stack.push_async_callback(group.close)
    await eventually(lambda: [each for each in site.router.catalog.served() if each.ready])
    return group


@pytest.fixture
async def empty_site(tmp_path):
    async with open_site(tmp_path) as site:
        site.anthropic = anthropic.AsyncAnthropic(base_url=site.url, api_key="none", max_retries=0)
        site._stack.push_async_callback(site.anthropic.close)
        yield site


@pytest.fixture
async def own(empty_site):
    """Its echo workers say the last user message back, so a prompt is the reply that is wanted."""
    await add_workers(empty_site)
    return empty_site


@pytest.fixture(params=["own workers", "stand-in"])
async def site(request, empty_site):
    site = empty_site
    if request.param == "stand-in":
        [engine] = await site.serve()
        site.prompts = {"text": "Hello.", "reasoning": "THINK", "call": "CALL"}
        site.script = lambda: setattr(engine, "script", Writer("vllm", engine.prompts.tokens_of))
    else:
        await add_workers(site)
        site.prompts = {"text": WORDS, "reasoning": f"<think>{WORDS}</think>{WORDS}", "call": WORDS + CALL}
        site.script = lambda: None
    return site


@pytest.mark.parametrize("api", FINISHES)
async def test_a_stream_has_its_text_reasoning_calls_and_counts(site, api):
    site.script()
    stopped, cut, called = FINISHES[api]
    reply = await APIS[api](site, site.prompts["text"], 200, model="m")
    assert is_whole(reply.text) and (reply.reasoning, reply.calls, reply.finish) == ("", [], stopped)
    assert reply.usage[0] == len(site.prompts["text"].encode()) + 3
    reply = await APIS[api](site, site.prompts["text"], 4, model="m")
    assert (len(reply.text), reply.finish, reply.usage[1]) == (3, cut, 4)
    reply = await APIS[api](site, site.prompts["reasoning"], 200, model="m")
    assert is_whole(reply.reasoning) and is_whole(reply.text)
    reply = await APIS[api](site, site.prompts["call"], 200, model="m", tools=TOOLS[api])
    [(name, arguments)] = reply.calls
    assert (
        is_whole(reply.text)
        and is_whole(json.loads(arguments)["a"])
        and (name, reply.finish) == ("f", called)
    )


async def test_a_whole_message_has_the_counted_prompt_and_then_hits_the_cache(site):
    request = {"model": "m", "system": "Be brief. " * 20, "messages": [{"role": "user", "content": "Hi"}]}
    count = (await site.anthropic.beta.messages.count_tokens(**request)).input_tokens
    for is_warm in (False, True):
        message = await site.anthropic.beta.messages.create(**request, max_tokens=9)
        cached = message.usage.cache_read_input_tokens or 0
        assert (message.content[0].type, message.usage.input_tokens + cached) == ("text", count)
        assert cached == is_warm * (count - 1) // 16 * 16


async def test_a_stored_response_is_fetched_and_continued(site):
    first = await site.client.responses.create(model="m", input="Say this again. " * 9)
    assert (await site.client.responses.retrieve(first.id)).output_text == first.output_text
    second = await site.client.responses.create(model="m", input="Go on.", previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.input_tokens + len(first.output_text)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 16
    with pytest.raises(openai.NotFoundError):
        await site.client.responses.retrieve("resp_unknown")


async def test_an_error_on_messages_has_anthropics_shape(site):
    for engine in site.engines:
        # The router asks vLLM about a name that it has not seen.
        engine.script = answer(404)
    with pytest.raises(anthropic.NotFoundError) as raised:
        await site.anthropic.messages.create(
            model="x", max_tokens=1, messages=[{"role": "user", "content": "Hi"}]
        )
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "not_found_error")


async def test_every_event_and_reply_of_ours_is_valid_by_the_clients_own_types(own):
    prompt = f"<think>{WORDS}</think>{WORDS}{CALL}{CALL}"
    strict = own.client.copy(_extra_kwargs={"_strict_response_validation": True}).responses
    request = {"model": "m", "input": prompt, "tools": [TOOLS["responses"][0] | {"strict": False}]}
    *_, last = [event async for event in await strict.create(**request, stream=True)]
    for response in (last.response, await strict.create(**request)):
        assert [item.type for item in response.output] == ["reasoning", "message", *["function_call"] * 2]
        assert response.usage.output_tokens_details.reasoning_tokens
    strict = own.anthropic.copy(_extra_kwargs={"_strict_response_validation": True}).messages
    request = {"model": "m", "messages": [{"role": "user", "content": prompt}], "tools": TOOLS["messages"]}
    async with strict.stream(**request, max_tokens=999) as stream:
        streamed = await stream.get_final_message()
    for message in (streamed, await strict.create(**request, max_tokens=999)):
        assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
        assert message.content[-1].input == {"a": WORDS}


async def test_a_message_names_the_stop_sequence_that_ended_it(own):
    messages = [{"role": "user", "content": "one, two, three"}]
    reply = await own.anthropic.messages.create(
        model="m", messages=messages, max_tokens=99, stop_sequences=["tw"]
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one, ", "stop_sequence", "tw")


async def test_calls_of_namespaced_and_custom_tools_come_back_under_their_own_names(own):
    tools = [
        {"type": "namespace", "name": "files", "description": "", "tools": TOOLS["responses"]},
        {"type": "custom", "name": "patch"},
    ]
    prompt = (
        CALL.replace('"f"', '"files__f"')
        + '<tool_call>{"name": "patch", "arguments": {"input": "+x"}}</tool_call>'
    )
    async with own.client.responses.stream(model="m", input=prompt, tools=tools) as stream:
        called, patched = (await stream.get_final_response()).output
    assert (called.type, called.namespace, called.name) == ("function_call", "files", "f")
    assert (patched.type, patched.name, patched.input) == ("custom_tool_call", "patch", "+x")


@pytest.mark.parametrize("api", FINISHES)
async def test_a_call_that_breaks_a_strict_schema_ends_in_an_error(own, api):
    function = {"name": "f", "parameters": SCHEMA, "strict": True}
    tool = {
        "chat": {"type": "function", "function": function},
        "messages": {"name": "f", "input_schema": SCHEMA, "strict": True},
        "responses": {"type": "function", **function},
    }[api]
    assert (await APIS[api](own, CALL.replace(WORDS, WORDS * 2), 999, model="m", tools=[tool])).calls
    with pytest.raises((openai.APIError, anthropic.APIError), match="strict schema"):
        await APIS[api](own, CALL, 999, model="m", tools=[tool])


@pytest.mark.parametrize("api", ["messages", "responses"])
async def test_a_schema_reaches_the_worker(own, api):
    wanted = {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}
    await APIS[api](own, "{}", 9, model="m", **{"output_config" if api == "messages" else "text": wanted})
    assert json.loads(own.traces[-1].request.sampling.json_schema) == SCHEMA


@pytest.mark.parametrize("api", ["messages", "responses"])
async def test_a_stream_moves_to_another_worker(empty_site, api):
    site = empty_site
    first = await add_workers(site, echo_delay_ms=20, drain_timeout_s=0)
    reply = asyncio.create_task(
        APIS[api](site, f"<think>{WORDS}</think>{WORDS}{CALL}", 999, model="m", tools=TOOLS[api])
    )
    await eventually(lambda: any(trace.output_tokens > 10 for trace in site.router.monitor.running))
    await add_workers(site)
    await eventually(lambda: len(site.states()) == 2)
    await first.drain()
    reply = await reply
    assert (reply.reasoning, reply.text, len(reply.calls)) == (WORDS, WORDS, 1)
    assert site.traces[-1].continuations == ["ids"]


async def test_a_stored_response_is_known_to_every_router_until_memory_runs_out(own, monkeypatch):
    other = await own.add_front()
    await eventually(lambda: [each for each in other.router.catalog.served() if each.ready])
    first = await own.client.responses.create(model="m", input="One.")
    second = await other.client.responses.create(model="m", input="Two.", previous_response_id=first.id)
    third = await own.client.responses.create(model="m", input="Three.", previous_response_id=second.id)
    assert first.usage.input_tokens < second.usage.input_tokens < third.usage.input_tokens
    monkeypatch.setattr(stored_turns, "MAX_TURN_BYTES", 3000)
    await own.client.responses.create(model="m", input="x" * 500)
    unstored = await own.client.responses.create(model="m", input="Four.", store=False)
    for unknown in (first, unstored):
        with pytest.raises(openai.BadRequestError) as raised:
            await own.client.responses.create(model="m", input="Five.", previous_response_id=unknown.id)
        assert (raised.value.code, raised.value.param) == (
            "previous_response_not_found",
            "previous_response_id",
        )


async def test_the_requests_of_real_coding_agents_are_served_and_what_is_ignored_is_named(empty_site):
    await add_workers(
        empty_site,
        engine="mock",
        model="builtin",
        model_name="coder",
        speedup_ratio=1e4,
        context_length=2**17,
        num_gpu_blocks=2**13,
    )
    ignored = {}
    for request in map(json.loads, AGENT_REQUESTS):
        async with empty_site.http.post(request["path"], json=request["body"]) as reply:
            assert reply.status == 200, await reply.text()
            ignored.setdefault(request["client"].split()[0], reply.headers.get("x-kvroute-ignored"))
            assert await reply.content.readany()
    assert len(AGENT_REQUESTS) == 6
    assert ignored == {
        "Claude": "context_management",
        "Codex": "client_metadata, include, web_search",
        "opencode": None,
    }


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop_token_ids": []}, "Hi."),
        ({"stop_token_ids": [ord("i")]}, "H"),
        ({"prediction": {"type": "content", "content": "x"}, "prompt_cache_options": {"ttl": "1h"}}, "Hi."),
    ],
)
async def test_a_chat_takes_the_fields_that_vllm_does(own, fields, text):
    earlier = [{"type": "thinking", "thinking": "A greeting."}, {"type": "text", "text": "Hello."}]
    messages = [{"role": "assistant", "content": earlier}, {"role": "user", "content": "Hi."}]
    reply = await own.client.chat.completions.create(model="m", messages=messages, extra_body=fields)
    assert reply.choices[0].message.content == text


async def test_system_messages_are_merged_for_a_template_that_allows_only_one(empty_site, tmp_path):
    template = tmp_path / "chat_template.jinja"
    template.write_text(
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('No') }}"
        "{% endif %}{{ m.content }}|{% endfor %}"
    )
    await add_workers(empty_site, engine="mock", model=str(tmp_path), context_length=99, speedup_ratio=1e4)
    messages = [{"role": role, "content": role[0]} for role in ("system", "developer", "user", "system")]
    reply = await empty_site.post("/tokenize", {"messages": messages})
    assert bytes(json.loads(reply.body)["tokens"]) == b"s\n\nd\n\ns|u|"


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}]}, "`max_tokens` is required"),
        (
            "/v1/messages",
            {"max_tokens": 1, "messages": [{"role": "user", "content": [{"type": "text"}]}]},
            "lacks 'text'",
        ),
        (
            "/v1/messages",
            {"max_tokens": 1, "messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "only text",
        ),
        ("/v1/responses", {"input": 7}, "Invalid `input`"),
        ("/v1/responses", {"input": "Hi", "background": True}, "`background` needs"),
        ("/v1/responses", {"input": "Hi", "conversation": "c"}, "Invalid `conversation`"),
        ("/v1/responses", {"input": [{"role": "user", "content": 7}]}, "wrong type"),
    ],
)
async def test_a_bad_request_is_told_its_fault(own, path, body, words):
    reply = await own.post(path, body)
    assert (reply.status, words in json.loads(reply.body)["error"]["message"]) == (400, True), reply.body
