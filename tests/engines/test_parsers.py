"""With any of an engine's parsers, a stream that is cut anywhere ends as it would have, or in an error.

Each server is the engine's own code, down to a script in place of the model. To run one:

    make test-vllm ARGS="-k 'test_parsers and llama3_json'"
"""

import asyncio
import itertools
import json
import subprocess
from collections import Counter, defaultdict
from types import SimpleNamespace

import aiohttp
import pytest

from tests.support import real_engines
from tests.support.any_engine import REAL, on_engines
from tests.support.conversations import CHAT, MESSAGES, RESPONSES
from tests.support.engine_site import open_site
from tests.support.scripted.cuts import CASE_HEADER, CUT_HEADER, CuttingFleet, receive
from tests.support.scripted.launcher import MODEL, ScriptedEngine
from tests.support.scripted.models import ARGUMENTS, families, replies_of, write_model
from tests.support.waiting import eventually

# Each is "TOOL_PARSER+REASONING_PARSER", with the reason.
CANNOT_RUN = {
    "vllm": {},
    "sglang": {
        "ergo+ergo": "They read the control tokens of the model's own tokenizer class.",
        "deepseekv4+": "It needs sgl-deepseek-recipe, which these tests do not install.",
        "deepseekv41+": "It needs sgl-deepseek-recipe, which these tests do not install.",
    },
}
# Even undisturbed, these do not give the parts that were written. They must still give the same after a cut.
READ_OTHERWISE = {
    ("vllm", "minimax_m2+minimax_m2_append_think"): "It leaves the reasoning in the text, by design.",
    ("sglang", "minimax-m2+minimax-append-think"): "It leaves the reasoning in the text, by design.",
    ("vllm", "phi4_mini_json+"): "It streams nothing when the request has tools.",
    ("vllm", "xlam+"): "It streams a call's arguments twice.",
}
SERVERS = [
    pytest.param(kind, family, parsers, id=f"{kind}-{parsers}", marks=getattr(pytest.mark, kind))
    for kind in REAL
    for family in families()
    for parsers in getattr(family, kind)
]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
_FUNCTION = {"name": "f", "description": "A tool."}
_TOOLS = {
    CHAT: {"type": "function", "function": {**_FUNCTION, "parameters": _SCHEMA}},
    MESSAGES: {**_FUNCTION, "input_schema": _SCHEMA},
    RESPONSES: {"type": "function", **_FUNCTION, "parameters": _SCHEMA, "strict": False},
}
_LIST_PARSERS = {
    "vllm": "from vllm.tool_parsers import ToolParserManager as T; print(*T.list_registered());"
    "from vllm.reasoning import ReasoningParserManager as R; print(*R.list_registered())",
    "sglang": "from sglang.srt.function_call.parser_names import TOOL_CALL_PARSER_NAMES as T; print(*T);"
    "from sglang.srt.parser.reasoning_parser_names import REASONING_PARSER_NAMES as R; print(*R)",
}
_case_numbers = itertools.count()


@pytest.fixture(scope="module")
def scripted_engines(tmp_path_factory):
    running = {}

    def get(kind):
        if kind not in running:
            running[kind] = ScriptedEngine(kind, tmp_path_factory.mktemp(kind) / "engine.log")
        return running[kind]

    yield get
    for engine in running.values():
        engine.close()


@pytest.fixture(scope="module")
def outcomes(request):
    """Counts outcomes by engine and API, and prints their shares when the module's tests have run."""
    counts = defaultdict(Counter)
    yield counts
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        print()
        for name, counted in sorted(counts.items()):
            shares = (
                f"{outcome} {count / counted.total():.2%}" for outcome, count in sorted(counted.items())
            )
            print(f"{name}: {counted.total()} in all, {', '.join(shares)}")


@pytest.fixture
async def rig(kind, family, parsers, scripted_engines, tmp_path, caplog):
    """A router in front of what it takes for two engines with these parsers."""
    # It warns of each move.
    caplog.set_level("ERROR", "kvroute_router")
    engine, folder, (tool_parser, reasoning_parser) = (
        scripted_engines(kind),
        tmp_path / "model",
        parsers.split("+"),
    )
    replies = replies_of(family, reasons=bool(reasoning_parser), calls=bool(tool_parser))
    is_harmony = kind == "vllm" and family.config.get("model_type") == "gpt_oss"
    write_model(folder, family, replies, reasons=bool(reasoning_parser), harmony=is_harmony)
    await engine.serve(folder, tool_parser, reasoning_parser)
    async with (
        CuttingFleet(engine) as fleet,
        open_site(tmp_path) as site,
        aiohttp.ClientSession(engine.url) as straight,
    ):
        await site.attach(
            *(SimpleNamespace(kind=kind, url=url) for url in fleet.urls), heartbeat_interval_s=0.5
        )
        await eventually(lambda: len(site.states()) == 2 and site.router.catalog.served()[0].text, 60)
        # Each is a reply, and whether the request has tools.
        cases = [(each, False) for each in replies if not each.has_call]
        cases += [(each, True) for each in replies if tool_parser]
        yield SimpleNamespace(site=site, fleet=fleet, straight=straight, cases=cases)


def body_for(path, family, reply, has_tools):
    messages = [{"role": "user", "content": reply.question}]
    fields = {
        CHAT: {"messages": messages, "stream_options": {"include_usage": True}},
        MESSAGES: {"messages": messages, "max_tokens": 200},
        RESPONSES: {"input": messages, "store": False},
    }[path]
    if effort := family.reasoning_effort:
        fields |= {
            CHAT: {"reasoning_effort": effort},
            MESSAGES: {"output_config": {"effort": effort}},
            RESPONSES: {"reasoning": {"effort": effort}},
        }[path]
    return {"model": MODEL, "stream": True, **fields} | ({"tools": [_TOOLS[path]]} if has_tools else {})


def is_read_as_written(received, reply):
    """Tells whether the parsers found the reply's parts, without which the cuts would not test them."""
    calls = [(name, json.loads(arguments)) for name, arguments in received.calls.values() if reply.has_call]
    return (
        len(received.finishes) == 1
        and received.reasoning.strip() == reply.reasoning
        and reply.text[:2] in received.text
        and calls == [("f", ARGUMENTS)] * reply.has_call
    )


async def cut_everywhere(rig, path, body):
    """Returns what the client gets and how the router went on, after each count of events up to all."""

    async def attempt(headers):
        case = str(next(_case_numbers))
        received = await receive(rig.site.http, path, body, {CASE_HEADER: case, **headers})
        return case, received

    uncut = await attempt({})
    counts = range(rig.fleet.num_events[uncut[0]])
    cuts = await asyncio.gather(*(attempt({CUT_HEADER: str(count)}) for count in counts))
    return [(received, how_it_went_on(rig.fleet.attempts[case])) for case, received in (*cuts, uncut)]


def how_it_went_on(attempts):
    first, last = attempts[0], attempts[-1]
    if len(attempts) == 1:
        return "not moved"
    changed = [
        name for name in ("kv_transfer_params", "messages", "input") if first.get(name) != last.get(name)
    ]
    return f"resumed by {changed[0]}" if changed else "restarted"


def differences(received, undisturbed):
    pairs = {name: (value, vars(undisturbed)[name]) for name, value in vars(received).items()}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


@pytest.mark.parametrize(("kind", "family", "parsers"), SERVERS)
async def test_a_cut_reply_is_undisturbed_or_ends_in_an_error(kind, family, parsers, rig, outcomes):
    faults, greedy = [], Counter()
    for path, (reply, has_tools) in itertools.product(_TOOLS, rig.cases):
        body = body_for(path, family, reply, has_tools)
        undisturbed = await receive(rig.straight, path, body)
        if path == CHAT and (kind, parsers) not in READ_OTHERWISE:
            assert is_read_as_written(undisturbed, reply), (reply, undisturbed)
        if undisturbed.error or not undisturbed.finishes:
            # Some parsers fail on the other APIs' form of tools.
            outcomes[f"{kind}, left out since the engine itself fails the request"][path] += 1
            continue
        for sampling, temperature in (("greedy", 0), ("sampled", 1)):
            cuts = await cut_everywhere(rig, path, body | {"temperature": temperature})
            for count, (received, way) in enumerate(cuts):
                is_error = bool(received.error) and count < len(cuts) - 1
                outcome = "undisturbed" if received == undisturbed else "error" if is_error else "WRONG"
                for name in (kind, f"{kind}, {path}, {sampling}"):
                    outcomes[name][outcome] += 1
                greedy[outcome] += sampling == "greedy"
                if outcome == "WRONG":
                    faults.append(
                        f"{path} {reply.question!r} tools={has_tools} {sampling} cut={count}, {way}: "
                        f"(got, undisturbed) {differences(received, undisturbed)}"
                    )
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    # A greedy reply can always be restarted, so errors alone must not pass.
    assert greedy["undisturbed"] > 0.8 * greedy.total()


@on_engines(*REAL)
def test_every_parser_of_the_engine_has_a_server_here(engine_name):
    real = real_engines.SERVERS[engine_name]
    command = [real.programs() / "python", "-c", _LIST_PARSERS[engine_name]]
    listed = subprocess.check_output(command, env=real.variables(), text=True).splitlines()[-2:]
    pairs = [*CANNOT_RUN[engine_name], *(pair for each in families() for pair in getattr(each, engine_name))]
    covered = [set(names) - {""} for names in zip(*(pair.split("+") for pair in pairs), strict=True)]
    assert covered == [set(names.split()) for names in listed]
