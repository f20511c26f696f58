"""A reply that a real engine aborts never passes for whole, and one that it drains never fails.

vLLM's responses and SGLang's messages end in the same way in both cases, so the router has to ask.
"""

import asyncio
import json
import os
import signal
from functools import partial

import pytest

from tests.support.any_engine import REAL, on_engines
from tests.support.conversations import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.engine_site import open_site
from tests.support.real_engines import SERVERS
from tests.support.waiting import eventually

LAST_CHARACTER = "~"
# This makes the random model write a long reply and then end it by itself. One that ended at its limit
# could not be taken for an aborted one.
_SCHEMA = {"type": "string", "enum": ["0123456789" * 30 + LAST_CHARACTER]}
_FORMAT = {"type": "json_schema", "schema": _SCHEMA}
_CHOICES = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}}
_USER = [{"role": "user", "content": "Count."}]
BODIES = {
    CHAT: {"messages": _USER, "max_tokens": 600, **_CHOICES},
    COMPLETIONS: {"prompt": "Count.", "max_tokens": 600, **_CHOICES},
    MESSAGES: {"messages": _USER, "max_tokens": 600, "output_config": {"format": _FORMAT}},
    RESPONSES: {"input": _USER, "max_output_tokens": 600, "text": {"format": {"name": "s", **_FORMAT}}},
}
ADMIN_KEY = "test"
REQUESTS = [(path, is_streamed) for path in BODIES for is_streamed in (True, False)]


@pytest.fixture
def start_engine(engine_name, tmp_path):
    """Starts a server of the test's own, which has room for all the requests at once."""
    servers = []
    with (tmp_path / "engine.log").open("wb") as log:

        async def start(*flags):
            servers.append(SERVERS[engine_name](None, *flags, pool_tokens=8192, log=log).start())
            return await asyncio.to_thread(servers[-1].wait_ready)

        yield start
        for server in servers:
            server.kill()


@pytest.fixture
async def site(tmp_path):
    # With one engine, a request that would move ends in an error after this time.
    async with open_site(tmp_path, failover_timeout=2, stall_timeout=10) as site:
        yield site


async def outcome_of(site, engine, path, is_streamed):
    """Returns "error", "whole", or "cut short" for a part of a reply that ends as if it were whole."""
    streaming = {"stream": True} if is_streamed else {}
    reply = await site.post(path, {"model": engine.model, "temperature": 0, **BODIES[path], **streaming})
    lines = [line[6:] for line in reply.body.splitlines() if line.startswith(b"data: {")] or [reply.body]
    events = list(map(json.loads, lines))
    if not reply.ok or events[-1].get("error") or events[-1].get("type") in ("error", "response.failed"):
        return "error"
    # A response repeats its request's schema.
    said = events[-1].get("response", events[-1])["output"] if path == RESPONSES else events
    return "whole" if LAST_CHARACTER in json.dumps(said) else "cut short"


async def is_in_state(site, state):
    await eventually(lambda: [each.state for each in site.router.status.workers()] == [state], 60)


async def stop(engine):
    """Signals only the engine's first process, as Kubernetes does."""
    os.kill(engine.pid, signal.SIGTERM)


async def outcomes_of(disturb, site, engine):
    """Calls `disturb` while the engine is in mid-reply on every API, streamed and not."""
    await is_in_state(site, "serving")
    await eventually(lambda: not site.router.status.workers()[0].running_requests, 60)
    replies = asyncio.gather(*(outcome_of(site, engine, *request) for request in REQUESTS))
    await eventually(lambda: site.router.status.workers()[0].running_requests == len(REQUESTS), 60)
    await disturb()
    return dict(zip(REQUESTS, await asyncio.wait_for(replies, 60), strict=True))


@on_engines(*REAL)
async def test_a_pause_or_a_stop_cuts_no_reply_short_in_silence(engine_name, start_engine, site):
    is_vllm = engine_name == "vllm"
    # SGLang can be paused only with an admin's key.
    engine = await start_engine(*("--shutdown-timeout", "0") if is_vllm else ("--admin-api-key", ADMIN_KEY))
    await site.attach(engine)
    pause, resume = (
        ("/pause?mode=abort", "/resume") if is_vllm else ("/pause_generation", "/continue_generation")
    )

    async def post(path):
        headers = {"authorization": f"Bearer {ADMIN_KEY}"}
        async with site.http.post(engine.url + path, json={"mode": "abort"}, headers=headers) as reply:
            assert reply.ok

    async def pause_for_a_while():
        running = list(site.router.monitor.running)
        await post(pause)
        await is_in_state(site, "paused")
        # Every request has noticed. One that has moved to this same engine waits for it to go on.
        await eventually(lambda: all(each.outcome or each.migrations for each in running), 60)
        await post(resume)

    paused = await outcomes_of(pause_for_a_while, site, engine)
    assert set(paused.values()) <= {"error", "whole"}, paused
    # With no time to drain, vLLM leaves its requests hanging when it is stopped. SGLang finishes them.
    stopped = await outcomes_of(partial(stop, engine), site, engine)
    assert stopped == dict.fromkeys(REQUESTS, "error" if is_vllm else "whole")


@on_engines("vllm")
async def test_replies_that_vllm_finishes_while_it_stops_are_whole(start_engine, site):
    engine = await start_engine("--shutdown-timeout", "120")
    await site.attach(engine)
    assert await outcomes_of(partial(stop, engine), site, engine) == dict.fromkeys(REQUESTS, "whole")
