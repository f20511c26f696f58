"""The agents' shapes, and what happens when an engine heeds something that the router does not know."""

import json

import pytest

from kvroute_protocols.apis.agent_shapes import agent_requests
from kvroute_protocols.blocks import unpack_tokens
from tests.support.conversations import MESSAGES, RESPONSES
from tests.support.engine_site import open_site
from tests.support.waiting import eventually

_TOOL = {"name": "read", "description": "Reads.", "input_schema": {"type": "object"}}
NEW_THINGS = {
    "field of a request": (MESSAGES, {"novel": 1}),
    "field of a tool": (MESSAGES, {"tools": [_TOOL | {"novel": 1}]}),
    "type of tool": (RESPONSES, {"tools": [{"type": "novel"}]}),
    "field of a function": (RESPONSES, {"tools": [{"type": "function", "name": "read", "novel": 1}]}),
}


@pytest.fixture
async def site(tmp_path):
    async with open_site(tmp_path) as site:
        yield site


def heed_novelties(engine, change):
    """Makes the engine add tokens to the start of a prompt that has something novel, or take some away."""
    usual = engine.prompts.tokens_of

    def tokens_of(path, body, earlier=()):
        made = usual(path, body, earlier)
        return [65] * change + made[max(0, -change) :] if "novel" in json.dumps(body) else made

    engine.prompts.tokens_of = tokens_of


def turn(path, fields, number):
    texts = [f"Message {each}. " * 40 for each in range(2 * number + 1)]
    messages = [{"role": ("user", "assistant")[each % 2], "content": text} for each, text in enumerate(texts)]
    return {"messages" if path == MESSAGES else "input": messages, "max_tokens": 16, **fields}


async def served(site, path, body):
    assert (await site.post(path, body)).status == 200
    await site.settled()
    await eventually(lambda: site.router.pipeline.outside.tokens.is_settled)
    return site.traces[-1]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_the_agents_shapes_get_the_engines_tokens_and_soon_from_the_router(site, dialect):
    [engine] = await site.serve(1, dialect)
    for path, body in agent_requests("Work well.").values():
        requests = [(await served(site, path, body)).request for _ in range(3)]
        assert [each.tokens for each in requests] == ["engine", "engine", "router"]
        served_tokens = engine.prompts.tokens_of(path, json.loads(engine.requests[-1].raw))
        assert all(unpack_tokens(each.prompt) == served_tokens for each in requests)


async def test_tools_in_an_item_reach_the_engine_as_tools(site):
    [engine] = await site.serve()
    run, clock = {"type": "custom", "name": "run"}, {"type": "namespace", "name": "clock", "tools": []}
    tools = [{"type": "namespace", "name": "functions", "tools": [run]}, clock]
    said = {"role": "user", "content": "hi"}
    items = [{"type": "additional_tools", "role": "developer", "tools": tools}, said]
    assert (await served(site, RESPONSES, {"input": items})).request.tokens == "engine"
    sent = json.loads(engine.requests[-1].raw)
    assert (sent["tools"], sent["input"]) == ([run, clock], [said])


@pytest.mark.parametrize("change", [300, 7, -40])
@pytest.mark.parametrize("thing", NEW_THINGS)
async def test_a_conversation_that_the_engine_reads_otherwise_is_predicted_from_its_count(
    site, thing, change
):
    for engine in await site.serve(2):
        heed_novelties(engine, change)
    path, fields = NEW_THINGS[thing]
    traces = [await served(site, path, turn(path, fields, number)) for number in range(4)]
    assert {each.request.tokens for each in traces} == {"estimate"}
    assert len({each.worker_id for each in traces}) == 1
    # On messages the engine is asked for its count beforehand.
    for each in traces[0 if path == MESSAGES else 1 :]:
        assert each.request.num_prompt_tokens == each.prompt_tokens
    for each in traces[1:]:
        assert each.predicted_cached_tokens == each.cached_tokens > 300
    assert "kvroute_router_misread_prompts_total 4.0" in await (await site.http.get("/metrics")).text()
    plain = await served(site, path, turn(path, {}, 3))
    assert (plain.request.tokens, plain.request.num_prompt_tokens) == ("engine", plain.prompt_tokens)


async def test_a_new_field_that_the_engine_ignores_too_costs_one_count(site):
    [engine] = await site.serve()
    engine.tokenizations.clear()
    sources = [
        (await served(site, MESSAGES, turn(MESSAGES, {"novel": n}, 1))).request.tokens for n in range(4)
    ]
    assert sources == ["engine", "engine", "router", "router"]
    assert sum(each.path.endswith("count_tokens") for each in engine.tokenizations) == 1


async def test_a_conversation_with_an_image_is_predicted_from_the_engines_count_without_an_alert(site):
    await site.serve(2)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    traces = []
    for number in range(3):
        body = turn(MESSAGES, {}, number)
        body["messages"][0]["content"] = [image, {"type": "text", "text": body["messages"][0]["content"]}]
        traces.append(await served(site, MESSAGES, body))
    for each in traces[1:]:
        # Where the router goes by bytes, the end of a prompt is not the same token for token.
        assert each.predicted_cached_tokens == pytest.approx(each.cached_tokens, abs=16)
    assert "kvroute_router_misread_prompts_total 0.0" in await (await site.http.get("/metrics")).text()
