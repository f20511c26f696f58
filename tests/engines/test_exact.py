"""On every API, the router predicts what the engine then counts."""

import json
import secrets

import anthropic
import pytest

from kvroute.diagnosis.doctor import examine
from kvroute.diagnosis.settings import ClientSettings
from kvroute_protocols.bus.settings import BusSettings
from kvroute_router.settings.engines import EngineSettings
from tests.support.any_engine import ask, cached_tokens, fresh_ids, fresh_text
from tests.support.conversations import (
    APIS,
    AWKWARD,
    CHAT,
    COMPLETIONS,
    RESPONSES,
    billing_line,
    conversation,
    parts,
)
from tests.support.waiting import eventually

WAIT_S = 60


def fresh(words=40):
    return f"{secrets.token_hex(4)} {fresh_text(words)}"


async def attach(site, *engines):
    await site.attach(*engines)

    def is_ready():
        states = site.states()
        return len(states) == len(engines) and "resyncing" not in states and tokens_settled(site)

    await eventually(is_ready, WAIT_S)


def tokens_settled(site):
    is_loaded = all(model.text for model in site.router.catalog.served())
    return is_loaded and site.router.pipeline.outside.tokens.is_settled


async def dry_run(site, engine, path, body):
    reply = await site.post(f"/admin/route?path={path}", {"model": engine.model, **body})
    assert reply.status == 200, reply.body
    return json.loads(reply.body)


async def events_arrive(site, engine):
    """Events come in order, so once those of one more prompt are here, all are."""
    marker = {"prompt": fresh_ids(max(16, engine.page_size) + 1), "max_tokens": 1}
    await ask(engine, COMPLETIONS, marker)

    async def is_indexed():
        return (await dry_run(site, engine, COMPLETIONS, marker))["predicted_cached_tokens"]

    await eventually(is_indexed, WAIT_S)


async def send(site, engine, path, body):
    """The prediction, and the engine's count rounded down to our block."""
    reply = await site.post(path, {"model": engine.model, **body})
    assert reply.status == 200, reply.body
    block = site.router.status.workers()[0].block_size
    return reply.predicted, cached_tokens(json.loads(reply.body)) // block * block


@pytest.mark.parametrize("path", APIS)
@pytest.mark.parametrize("earlier_requests", [0, 3])
async def test_a_prompt_that_went_straight_to_the_engine_is_predicted(site, engine, path, earlier_requests):
    await attach(site, engine)
    for _ in range(earlier_requests):
        await send(site, engine, path, conversation(path, fresh(), fresh()))
        await eventually(lambda: tokens_settled(site), WAIT_S)
    body = conversation(path, fresh(), fresh(200))
    await ask(engine, path, body)
    await events_arrive(site, engine)
    predicted, cached = await send(site, engine, path, body)
    assert predicted == cached > 200
    assert site.traces[-1].request.tokens == ("router" if earlier_requests else "engine")


# SGLang's /tokenize writes the keys of each in another order than SGLang serves them.
_FUNCTION = {"name": "more", "parameters": {"type": "object"}}
_TOOLS_WITH_NULLS = {
    "no description": (RESPONSES, _FUNCTION),
    "no parameters": (RESPONSES, {"name": "more", "description": "More."}),
    "deferred": (CHAT, {"function": _FUNCTION, "defer_loading": True}),
    "a null": (CHAT, {"function": {"description": None, **_FUNCTION}}),
}


@pytest.mark.parametrize("case", _TOOLS_WITH_NULLS)
async def test_a_function_that_lacks_a_field_is_predicted(site, engine, case):
    await attach(site, engine)
    path, tool = _TOOLS_WITH_NULLS[case]
    body = conversation(path, fresh(), fresh(200)) | {"tools": [{"type": "function", **tool}]}
    await ask(engine, path, body)
    await events_arrive(site, engine)
    for _ in range(3):
        predicted, cached = await send(site, engine, path, body)
        assert predicted == cached > 200
    assert site.traces[-1].request.tokens == "router"


@pytest.mark.parametrize("path", APIS)
async def test_a_prompt_that_is_half_evicted_is_predicted(site, engine, path):
    await attach(site, engine)
    opening = fresh(300)
    body = conversation(path, opening, fresh(400))
    await send(site, engine, path, body)
    await events_arrive(site, engine)
    whole, _ = await send(site, engine, path, body)
    # A served prompt is credited until the router has looked for it in the events.
    await eventually(lambda: not site.router.placer.unconfirmed.trie.num_entries, WAIT_S)
    # Another prompt keeps the first half in use, while others push out all the rest.
    for _ in range(3):
        await ask(engine, path, conversation(path, opening, fresh(10)))
        await ask(engine, COMPLETIONS, {"prompt": fresh_ids(engine.pool_tokens // 3), "max_tokens": 1})
    await events_arrive(site, engine)
    predicted, cached = await send(site, engine, path, body)
    assert 0.3 * whole < predicted == cached < 0.7 * whole


async def test_the_doctor_proves_every_api(site, engine):
    await attach(site, engine)
    checks = examine(
        ClientSettings(url=site.url), BusSettings(), EngineSettings(), needs_jetstream=False, wait_s=WAIT_S
    )
    findings = [finding async for finding in checks]
    assert {finding.level for finding in findings} == {"ok"}, findings
    assert all(path in findings[-1].message for path in APIS)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_is_part_of_the_next_prompt(site, engine, stream):
    await attach(site, engine)
    options = {"model": engine.model, "instructions": fresh(), "max_output_tokens": 16, "stream": stream}
    previous = None
    for turn in range(4):
        made = await site.client.responses.create(
            input=f"{AWKWARD} {fresh(100)}", previous_response_id=previous, **options
        )
        response = [event async for event in made][-1].response if stream else made
        await eventually(lambda count=turn + 1: len(site.traces) == count)
        await events_arrive(site, engine)
        previous, trace, block = response.id, site.traces[-1], max(16, engine.page_size)
        assert trace.request.num_prompt_tokens == response.usage.input_tokens
        assert trace.predicted_cached_tokens == (trace.cached_tokens or 0) // block * block >= 100 * turn


@pytest.mark.parametrize("path", APIS)
async def test_the_billing_line_costs_no_hit(site, engine, path):
    await attach(site, engine)
    opening, rest = fresh(), fresh(200)
    for number in range(2):
        predicted, cached = await send(
            site, engine, path, conversation(path, f"{billing_line(number)}\n{opening}", rest)
        )
        await events_arrive(site, engine)
    assert predicted == cached > 200


async def messages_turn(front, model, state, text):
    history = state.setdefault("history", [])
    history.append({"role": "user", "content": parts(text)})
    system = parts(billing_line(secrets.randbelow(2**20)), state["system"])
    client = anthropic.AsyncAnthropic(base_url=front.url, api_key="none", max_retries=0)
    async with (
        client,
        client.messages.stream(model=model, max_tokens=4, system=system, messages=history) as stream,
    ):
        said = "".join([piece async for piece in stream.text_stream])
    history.append({"role": "assistant", "content": parts(said or "Yes.")})


async def responses_turn(front, model, state, text):
    history = state.setdefault("history", [{"role": "developer", "content": AWKWARD}])
    history.append({"role": "user", "content": parts(text, kind="input_text")})
    response = await front.client.responses.create(
        model=model, instructions=state["system"], input=history, max_output_tokens=16, store=False
    )
    history += [item.model_dump(exclude_none=True) for item in response.output]


async def stored_turn(front, model, state, text):
    response = await front.client.responses.create(
        model=model,
        instructions=state["system"],
        input=text,
        previous_response_id=state.get("id"),
        max_output_tokens=16,
    )
    state["id"] = response.id


@pytest.mark.parametrize("take_turn", [messages_turn, responses_turn, stored_turn])
async def test_agents_keep_their_engines_and_hits_over_a_restart_and_a_long_pause(
    site, engine_pair, take_turn
):
    await attach(site, *engine_pair)
    agents = [{"system": fresh(100), "homes": set()} for _ in range(4)]

    async def round_through(front):
        """Each agent's cached tokens."""
        for state in agents:
            count = len(front.traces)
            await take_turn(front, engine_pair[0].model, state, fresh(30))
            await eventually(lambda count=count: len(front.traces) > count)
            state["homes"].add(front.traces[-1].worker_id)
        return [trace.cached_tokens or 0 for trace in front.traces[-len(agents) :]]

    # Spread over both engines, which a policy need not do with so little load.
    await round_through(await site.add_front(router_mode="round-robin"))
    restarted = await site.add_front(router_ttl_secs=0.05)
    for _ in range(2):
        await eventually(lambda: restarted.router.placer.unconfirmed.trie.num_entries == 0, WAIT_S)
        assert min(await round_through(restarted)) >= 128
    assert [len(state["homes"]) for state in agents] == [1] * 4
    assert len(set.union(*(state["homes"] for state in agents))) == 2
