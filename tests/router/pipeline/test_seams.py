"""A new API and a new engine each take one folder and one line of registration, and cost others nothing."""

import asyncio
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.engine_site import open_site

ROOT, TOYS = Path(__file__).parents[3], Path(__file__).parent / "toy"
# Python calls inside kvroute for one streamed chat of 16 tokens, from its first byte to its record.
CALLS_OF_A_CHAT = 740


def test_a_toy_api_and_a_toy_engine_are_placed_and_resumed(tmp_path):
    copy = shutil.copytree(ROOT / "protocols/kvroute_protocols", tmp_path / "kvroute_protocols")
    for package, name, line in (
        ("apis", "TOY_API", "APIS[TOY_API.path] = TOY_API"),
        ("engines", "ToyEngine", "ENGINES[ToyEngine.name] = ToyEngine()"),
    ):
        shutil.copytree(TOYS / f"toy_{package[:-1]}", copy / package / "toy")
        with (copy / package / "__init__.py").open("a") as registry:
            registry.write(f"from kvroute_protocols.{package}.toy import {name}\n{line}\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", TOYS / "streams.py"]
    ran = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True
    )
    assert "2 passed" in ran.stdout, ran.stdout + ran.stderr


@pytest.mark.parametrize(
    "line",
    [
        'if card.engine == "vllm": pass',
        'if api.path.startswith("/v1/messages"): pass',
        "from kvroute_protocols.apis.chat import CHAT",
        "from kvroute_protocols.engines import sglang",
    ],
)
def test_lint_finds_a_name_that_the_pipeline_must_not_know(line):
    names_in = runpy.run_path(str(ROOT / "scripts/check-seams.py"))["names_in"]
    assert len(list(names_in(f"from kvroute_protocols.apis.base import Api\n{line}"))) == 1


async def test_the_python_calls_of_a_forwarded_chat_do_not_grow(tmp_path):
    async with open_site(tmp_path) as site:
        calls = await calls_of_a_chat(site)
    assert 0.8 * CALLS_OF_A_CHAT < calls <= 1.1 * CALLS_OF_A_CHAT


async def calls_of_a_chat(site):
    [engine] = await site.serve()
    chunk = 'data: {"choices":[{"index":0,"delta":%s,"finish_reason":%s}]}\n\n'
    events = [chunk % ('{"role":"assistant"}', "null"), *[chunk % ('{"content":"x"}', "null")] * 16]

    async def sixteen_tokens(request, _):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for event in [*events, chunk % ("{}", '"length"') + "data: [DONE]\n\n"]:
            await response.write(event.encode())
            for _ in range(4):
                await asyncio.sleep(0)
        return response

    async def count_calls(number):
        calls = []

        def note(frame, event, _):
            name = frame.f_code.co_filename
            if event == "call" and ("kvroute_router" in name or "kvroute_protocols" in name):
                calls.append(name)

        sys.setprofile(note)
        try:
            await site.post(
                "/v1/chat/completions",
                {"messages": [{"role": "user", "content": f"{number}"}], "stream": True},
            )
            site.router.monitor.catch_up()
        finally:
            sys.setprofile(None)
        return len(calls)

    engine.script = sixteen_tokens
    # The least leaves out the first requests' checks, and the ticks and heartbeats that fall into others.
    return min([await count_calls(number) for number in range(30)])
