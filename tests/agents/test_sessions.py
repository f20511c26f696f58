"""Each real client, under its default model name, works through a session of tool calls."""

import asyncio
import math
import re
from contextlib import suppress

import pytest

from kvroute_protocols.apis import APIS
from kvroute_router.api import exchange
from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.worker import WorkerSettings
from tests.agents.clients import AGENTS
from tests.support.agent_model import CONTEXT_TOKENS, DONE, MODEL, NUM_CALLS
from tests.support.engine_site import open_site
from tests.support.fleet import NAMESPACE
from tests.support.waiting import eventually

pytestmark = [pytest.mark.agents, pytest.mark.timeout(1200), pytest.mark.parametrize("name", AGENTS)]
IDLE_LIMIT_S = 10


def generations(site):
    return [trace for trace in site.traces if trace.request.runs_model]


@pytest.mark.parametrize("backend", ["own", "vllm", "sglang"])
async def test_a_session_is_finished_and_every_turn_is_predicted(site, name, backend, tmp_path):
    status, printed = await AGENTS[name](tmp_path / "home", site.url, CONTEXT_TOKENS).run()
    assert status == 0 and DONE in printed, printed
    # The command itself has the word `echo` before it.
    assert len(set(re.findall(r"(?<!echo )result-of-step-\d", printed))) == NUM_CALLS, printed
    await eventually(site.is_idle)

    turns, block = generations(site), site.router.status.workers()[0].block_size
    assert [turn.outcome for turn in turns] == ["ok"] * (NUM_CALLS + 1)
    for turn in turns:
        assert turn.request.tokens != "estimate"
        assert turn.prompt_tokens in (None if backend == "own" else 0, turn.request.num_prompt_tokens)
    for turn in turns[1:]:
        assert turn.predicted_cached_tokens == turn.cached_tokens // block * block
        assert turn.cached_tokens > 0.9 * turn.request.num_prompt_tokens
    async with site.http.get("/metrics") as reply:
        counts = re.findall(
            r'^kvroute_frontend_requests_total.*status="(\w+)".* ([1-9]\d*)', await reply.text(), re.M
        )
    assert counts == [("success", str(NUM_CALLS + 1))]


async def held_session(site, name, home):
    """Holds the first turn far beyond the client's idle limit, or until the client gives it up."""
    queue = site.router.catalog.get(MODEL).queue
    queue.suspend(math.inf)
    session = asyncio.create_task(AGENTS[name](home, site.url, CONTEXT_TOKENS, 1000 * IDLE_LIMIT_S).run())
    await eventually(lambda: len(queue), 60)
    with suppress(AssertionError):
        await eventually(lambda: generations(site), 2.5 * IDLE_LIMIT_S)
    queue.suspended_until_s = 0
    await session
    return [turn.outcome for turn in generations(site)]


@pytest.fixture
def _short_times(monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_AFTER_S", 1)
    monkeypatch.setattr(exchange, "KEEP_ALIVE_EVERY_S", 2)


@pytest.mark.usefixtures("_short_times")
@pytest.mark.parametrize("backend", ["own", "vllm"])
async def test_a_hold_is_waited_out_without_sending_the_turn_again(site, name, tmp_path):
    assert await held_session(site, name, tmp_path / "home") == ["ok"] * (NUM_CALLS + 1)


@pytest.mark.usefixtures("_short_times")
@pytest.mark.parametrize("backend", ["own"])
async def test_the_same_hold_is_given_up_without_signs_of_life(site, name, tmp_path, monkeypatch):
    monkeypatch.setattr(APIS[AGENTS[name].path].keep_alive, "sign", lambda _: b"")
    assert (await held_session(site, name, tmp_path / "home"))[0] == "cancelled"


async def test_a_prompt_that_is_too_long_is_understood(name, tmp_path):
    words = {
        "claude-code": "Prompt is too long",
        "codex": "ran out of room",
        "opencode": "maximum context length",
    }
    (aliases := tmp_path / "aliases.toml").write_text(f'[aliases]\n"*" = "{MODEL}"')
    async with open_site(tmp_path, model_aliases=str(aliases)) as site:
        settings = WorkerSettings(engine="echo", model="builtin", model_name=MODEL, num_gpu_blocks=128)
        site._stack.push_async_callback((await start_workers(settings, site.bus, NAMESPACE)).close)
        await site.sees("exact")
        status, printed = await AGENTS[name](tmp_path / "home", site.url, CONTEXT_TOKENS).run()
    assert status and words[name] in printed, printed
