import asyncio
import random
from collections import Counter

import msgspec
import pytest

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.body import Body
from kvroute_router.aliases import conversations as conversations_module
from kvroute_router.aliases.conversations import MAX_FORKS, Conversations
from kvroute_router.pipeline.request.caller import Caller
from tests.support.engine_site import open_site
from tests.support.teams import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PATHS,
    RESPONSES,
    Conversation,
    replace_file,
    rollout,
)
from tests.support.waiting import eventually

HALVES, ONLY_NEW = {"v1": 0.5, "v2": 0.5}, {"v1": 1e-9, "v2": 1.0}


@pytest.fixture
async def versions(serve, fleet, aliases):
    """Two routers, in front of a worker for each version."""
    sites = [await serve(None, model_aliases=str(aliases)) for _ in range(2)]
    for name in ("v1", "v2"):
        await fleet.add_mock_workers(model=name, speedup=1000, num_blocks=16384)
    return sites


async def test_weights_apply_to_new_conversations_and_others_stay_on_any_router(versions, aliases):
    rng, placed = random.Random(0), []
    for percent in (0, 50, 100, 50, 0):
        replace_file(aliases, rollout(percent))
        weights = {"v1": 100 - percent, "v2": percent}
        for number, (conversation, model) in enumerate(placed):
            now = (await conversation.say(rng.choice(versions).http, "Go on.", stream=number % 3 == 0)).model
            assert (now == model) == bool(weights[model])
            placed[number] = conversation, now
        for path in PATHS:
            new = [Conversation(path) for _ in range(12)]
            models = [(await each.say(versions[0].http, f"Task {rng.random()}")).model for each in new]
            assert set(models) == set(filter(weights.get, weights))
            placed += zip(new[:4], models, strict=False)


async def test_a_later_router_knows_conversations_that_began_before_there_was_an_alias(
    versions, serve, aliases
):
    replace_file(aliases, "[aliases]")
    conversations = [Conversation(path, "v1") for path in PATHS]
    for each in conversations:
        await each.say(versions[0].http, "Begin.")
    replace_file(aliases, "[aliases]\nv1 = { v1 = 1, v2 = 9999 }")
    late = await serve(None, model_aliases=str(aliases))
    assert [(await each.say(late.http, "Go on.")).model for each in conversations] == ["v1"] * 4
    assert (await Conversation(model="v1").say(late.http, "Another.")).model == "v2"


async def test_a_conversation_leaves_a_version_without_workers_and_stays_away(versions, fleet, aliases):
    http, conversation = versions[0].http, Conversation()
    await conversation.say(http, "Begin.")
    replace_file(aliases, rollout(1))
    await fleet.kill(fleet.workers[0])
    await eventually(lambda: not versions[0].router.names.is_ready("v1"))
    assert (await conversation.say(http, "Go on.")).model == "v2"
    await fleet.add_mock_workers(model="v1", speedup=1000)
    assert (await conversation.say(http, "Go on.")).model == "v2"


async def test_a_router_that_has_just_started_waits_to_hear_of_every_version(serve, fleet, aliases):
    replace_file(aliases, "[aliases]\ncoder = { v1 = 1, v2 = 9999 }")
    site = await serve(None, model_aliases=str(aliases))
    await fleet.add_mock_workers(model="v1", speedup=1000)
    asking = asyncio.create_task(Conversation().say(site.http, "Begin."))
    await eventually(lambda: asking.done() or site.router.pipeline.memory.held.used_bytes)
    await fleet.add_mock_workers(model="v2", speedup=1000)
    assert (await asking).model == "v2"


async def test_a_reply_does_not_go_on_with_another_version(tmp_path, aliases):
    replace_file(aliases, "[aliases]\ncoder = { v1 = 9999, v2 = 1 }")
    async with open_site(tmp_path, model_aliases=str(aliases), failover_timeout=0.1) as site:
        [old], [new] = await site.serve(model="v1"), await site.serve(model="v2")
        old.generating.clear()
        asking = asyncio.create_task(Conversation().say(site.http, "Begin.", stream=True, temperature=0))
        await eventually(lambda: any(trace.output_tokens for trace in site.router.monitor.running))
        await old.stop()
        told = await asking
        assert told.error and told.models == {"v1"} and not new.requests


@pytest.mark.parametrize("is_http", [True, False])
async def test_a_request_whose_version_dies_before_its_first_token_goes_to_another(
    tmp_path, aliases, is_http
):
    replace_file(aliases, "[aliases]\ncoder = { v1 = 9999, v2 = 1 }")
    async with open_site(tmp_path, model_aliases=str(aliases), failover_timeout=3600) as site:
        [old], [new] = await site.serve(model="v1"), await site.serve(model="v2")
        old.script = lambda *_: asyncio.Event().wait()

        async def ask():
            if is_http:
                return (await Conversation().say(site.http, "Begin.", stream=True)).text
            deltas = site.router.pipeline.deltas(
                CHAT, {"model": "coder", **chat("Hi")}, Caller(request_id="a")
            )
            return "".join([delta.text async for delta in deltas])

        asking = asyncio.create_task(ask())
        await eventually(lambda: old.running)
        await old.stop()
        assert await asyncio.wait_for(asking, 30) == " ok ok ok"
        assert [trace.model for trace in site.traces] == ["v1", "v2"] and len(new.requests) == 1


async def test_a_stored_response_goes_on_with_its_version(versions, aliases):
    async def turn(site, **fields):
        return await Conversation(RESPONSES, system=str(fields)).say(
            site.http, "Go on.", store=True, **fields
        )

    first = await turn(versions[0])
    replace_file(aliases, rollout(99))
    assert (second := await turn(versions[1], previous_response_id=first.id)).model == "v1"
    replace_file(aliases, rollout(100))
    assert (await turn(versions[0], previous_response_id=second.id)).model == "v2"


async def test_a_response_that_an_engine_has_stored_stays_there_even_at_weight_0(tmp_path, aliases):
    async with open_site(tmp_path, model_aliases=str(aliases)) as site:
        await site.serve(model="v1"), await site.serve(model="v2")
        first = await Conversation(RESPONSES).say(site.http, "Begin.", store=True)
        replace_file(aliases, rollout(100))
        assert (
            await Conversation(RESPONSES).say(site.http, "More.", previous_response_id=first.id)
        ).model == "v1"


class Chooser:
    """One router's choices, with no fleet."""

    def __init__(self):
        self.conversations = Conversations(1, lambda _: None)

    def __call__(self, path, fields, shares=HALVES):
        known = self.conversations
        prints = known.fingerprints("tenant", "coder", APIS[path], Body(msgspec.json.encode(fields)))
        model = known.version_of(prints) or known.draw(prints, shares, shares)
        known.remember(prints, model)
        return model


def chat(*texts, system="Be brief."):
    roles = ["user", "assistant"] * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": [{"role": "system", "content": system}, *turns]}


@pytest.mark.parametrize(
    ("path", "request_of"),
    [
        (CHAT, lambda number: chat(f"Task {number}")),
        (CHAT, lambda number: chat("Sum it up.", system=f"Document {number}")),
        (CHAT, lambda number: chat("Good!", "yes", "Great!", "yes", f"Review {number}")),
        (COMPLETIONS, lambda number: {"prompt": "Preamble. " * 50 + f"Task {number}"}),
        (COMPLETIONS, lambda number: {"prompt": "Preamble. " * 50 + f"Task number {number}" * bool(number)}),
        (COMPLETIONS, lambda number: {"prompt": [7] * 300 + [number]}),
        ("/v1/rerank", lambda number: {"query": f"{number}", "documents": ["a"]}),
        (CHAT, lambda number: {"messages": [number]}),
    ],
    ids=[
        "system",
        "same question",
        "examples",
        "preamble",
        "preamble alone first",
        "ids",
        "no prompt",
        "bad",
    ],
)
def test_new_conversations_follow_the_weights_whatever_they_have_in_common(path, request_of):
    choose = Chooser()
    counts = Counter(choose(path, request_of(n), {"v1": 0.7, "v2": 0.2, "v3": 0.1}) for n in range(2000))
    # This is 3.5 standard deviations, and the few that are taken for turns of a bare preamble.
    assert abs(counts["v2"] - 400) < 63 + MAX_FORKS and abs(counts["v3"] - 200) < 47 + MAX_FORKS


def marked(*texts):
    """As Claude Code sends it: the newest message is a part with a cache mark, and older ones are strings."""
    messages = chat(*texts)["messages"][1:]
    messages[-1]["content"] = [{"type": "text", "text": texts[-1], "cache_control": {"type": "ephemeral"}}]
    return {"system": "Be brief.", "messages": messages}


def with_tool_calls(*texts):
    items = [{"role": "user", "content": texts[0]}]
    for call, result in zip(texts[1::2], texts[2::2], strict=True):
        items.append({"type": "function_call", "call_id": call, "name": "run", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": call, "output": result})
    return {"input": items}


@pytest.mark.parametrize(
    ("path", "request_of", "first_sure_turn"),
    [
        (MESSAGES, marked, 2),
        (RESPONSES, with_tool_calls, 2),
        (COMPLETIONS, lambda *texts: {"prompt": ("." * 100).join(texts)}, 2),
        (COMPLETIONS, lambda *texts: {"prompt": list(" ".join(texts).encode())}, 2),
        (CHAT, lambda *texts: chat(*texts, system=f"The time is {len(texts)}."), 3),
        (CHAT, lambda *texts: chat(*texts[-5:]), 2),
        (CHAT, lambda *texts: chat(*texts[:-1], f"Context: … {texts[-1]}"), 3),
    ],
    ids=["cache marks", "tool calls", "text", "ids", "timestamp", "sliding window", "context in the newest"],
)
def test_a_conversation_is_known_however_its_client_rewrites_it(path, request_of, first_sure_turn):
    choose, texts = Chooser(), [f"Message {number}" for number in range(15)]
    for turn in range(1, 9):
        shares = ONLY_NEW if turn >= first_sure_turn else {"v1": 1.0}
        assert choose(path, request_of(*texts[: 2 * turn - 1]), shares) == "v1", turn


def test_a_router_that_has_forgotten_a_chat_draws_its_version_again(monkeypatch):
    monkeypatch.setattr(conversations_module, "MAX_DIGESTS", 8)
    choose = Chooser()
    first = [choose(CHAT, chat(f"Task {number}")) for number in range(100)]
    assert [choose(CHAT, chat(f"Task {number}", "ok", "More.")) for number in range(100)] == first
    assert len(choose.conversations._models) == 8
