"""Every cell of the table in docs/failover.md, with a stream cut at a random point."""

import json
import random
import re
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.support.assembled import APIS, SCHEMA
from tests.support.cutter import Cutter
from tests.support.engine_site import open_site
from tests.support.stand_in_writer import PROMPT_END, Writer, is_whole
from tests.support.waiting import eventually

# The client has deprecated completions.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SAMPLINGS = {
    "Greedy": {"temperature": 0},
    "Seeded": {"temperature": 1, "seed": 7},
    "Unseeded": {"temperature": 1},
}
# The real engines' model has random weights, so it never ends a forced call either. Of a call that the limit
# cuts short, SGLang streams more or less from run to run.
STAND_IN_ONLY = {"vllm": ("Reasoning", "Tool call"), "sglang": ("Reasoning", "Tool call", "Forced call")}
_FUNCTION = {"name": "f", "description": "A tool.", "parameters": SCHEMA}
_TOOLS = {
    "chat": [{"type": "function", "function": _FUNCTION}],
    # Or vLLM lets the random model write any JSON, which Anthropic's client refuses.
    "messages": [{"name": "f", "description": "A tool.", "input_schema": SCHEMA, "strict": True}],
    "responses": [{"type": "function", **_FUNCTION}],
}


def table():
    page = (Path(__file__).parents[2] / "docs/failover.md").read_text()
    head, _, *rows = re.search(r"^\| Engine \| API .*?\n\n", page, re.M | re.S)[0].strip().splitlines()
    names, *cells = ([cell.strip() for cell in row.strip("|").split("|")] for row in (head, *rows))
    return {(row[0].lower(), row[1]): dict(zip(names[2:], row[2:], strict=True)) for row in cells}


def request_for(api, feature):
    """The prompt, and the fields."""
    schema = {"name": "s", "schema": SCHEMA}
    fields = {
        "Penalties": {"frequency_penalty": 0.5},
        "Stop strings": {"stop_sequences" if api == "messages" else "stop": ["5 never", " 5"]},
        "JSON schema": {
            "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            "responses": {"text": {"format": {"type": "json_schema", **schema}}},
        }.get(api, {"response_format": {"type": "json_schema", "json_schema": schema}}),
        "Forced call": {
            "tools": _TOOLS.get(api),
            "tool_choice": {"type": "any"} if api == "messages" else "required",
        },
        "Tool call": {"tools": _TOOLS.get(api)},
    }
    return {"Reasoning": "THINK", "Tool call": "CALL"}.get(
        feature, "Say something."
    ) + PROMPT_END, fields.get(feature, {})


@pytest.fixture
async def rig(engine_name, real_engines, tmp_path):
    is_real, plan = not engine_name.startswith("stand-in-"), []
    kind = engine_name.removeprefix("stand-in-")
    async with open_site(tmp_path) as site, AsyncExitStack() as stack:
        # A Writer caches nothing. Events that lacked its prompts would make the router doubt their tokens.
        engines = (
            real_engines(kind, 2)
            if is_real
            else [await site.add_engine(kind, events=False) for _ in range(2)]
        )
        for engine in () if is_real else engines:
            engine.script = Writer(kind, engine.prompts.tokens_of)
        sidecars = await site.attach(
            *[await stack.enter_async_context(Cutter(each, plan)) for each in engines]
        )
        stack.push_async_callback(sidecars.close)
        await eventually(lambda: len(site.states()) == 2 and site.router.catalog.served()[0].text, 120)
        seeding = await site.add_front(engine_seeds="needed")
        limit = 24 if is_real else 200
        yield SimpleNamespace(
            site=site,
            seeding=seeding,
            plan=plan,
            kind=kind,
            is_real=is_real,
            model=engines[0].model,
            limit=limit,
        )


async def outcome_of(rig, front, api, feature, sampling, rng):
    prompt, fields = request_for(api, feature)

    def ask():
        return APIS[api](front, prompt, rig.limit, model=rig.model, **fields, **SAMPLINGS[sampling])

    undisturbed = await ask()
    # Well into the text, or into the call, or for one reply in two into the reasoning.
    rig.plan.append(rng.uniform(0.7, 0.8) if feature == "Tool call" else rng.uniform(0.3, 0.7))
    try:
        reply = await ask()
    except (openai.APIError, anthropic.APIError) as error:
        assert "mid-reply" in str(error)
        return "error event"
    finally:
        assert not rig.plan
    trace = front.traces[-1]
    assert (len(trace.migrations), trace.outcome) == (1, "ok")
    assert reply.usage[0] == undisturbed.usage[0]
    if rig.is_real:
        assert reply.usage[1] == rig.limit or "Stop" in feature or "call" in feature or "JSON" in feature
    else:
        check_is_whole(reply, feature)
        assert (reply.usage, reply.finish) == (undisturbed.usage, undisturbed.finish)
    return "identical" if reply == undisturbed else "valid"


def check_is_whole(reply, feature):
    assert is_whole(reply.reasoning) if feature == "Reasoning" else not reply.reasoning
    assert [(name, is_whole(json.loads(arguments)["a"])) for name, arguments in reply.calls] == [
        ("f", True)
    ] * ("call" in feature)
    text = json.loads(reply.text)["a"] if feature == "JSON schema" else reply.text
    assert is_whole(text, {"Stop strings": 5, "Forced call": 0}.get(feature, 6)), text


@pytest.mark.parametrize("api", APIS)
async def test_the_table_holds(rig, api):
    row, rng, seen, expected = table()[rig.kind, api], random.Random(api), {}, {}
    features = ["", *(name for name, cell in row.items() if name not in SAMPLINGS and cell != "–")]
    for feature in (each for each in features if not (rig.is_real and each in STAND_IN_ONLY[rig.kind])):
        for sampling in (name for name in SAMPLINGS if row[name] != "–"):
            expected[feature, sampling] = row[feature if feature and sampling == "Unseeded" else sampling]
            outcome = await outcome_of(rig, rig.site, api, feature, sampling, rng)
            if outcome == "error event" and expected[feature, sampling] == "with our seed":
                seeded = await outcome_of(rig, rig.seeding, api, feature, sampling, rng)
                outcome = seeded if seeded == "error event" else "with our seed"
            # Two samples may agree by chance.
            is_chance = outcome == "identical" and expected[feature, sampling] == "valid"
            seen[feature, sampling] = "valid" if is_chance else outcome
    assert seen == expected
