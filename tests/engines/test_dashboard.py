"""Incidents with outside engines, read in a real browser on a desktop and on a phone.

`make test-vllm ARGS="-k dashboard"` runs them on real vLLM.
"""

import asyncio
import contextlib
import json
import os
import signal
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.any_engine import fresh_text, on_engines
from tests.support.browser import needs_chromium, start_chromium
from tests.support.dashboard import NEVER_S, PATIENT, column, each_size, look_up, open_dashboard
from tests.support.engine_site import Front, open_site
from tests.support.metrics import Scrape
from tests.support.real_engines import VllmServer
from tests.support.waiting import eventually

pytestmark = needs_chromium

CHAT = "/v1/chat/completions"
on_both = on_engines("stand-in-vllm", "vllm")


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as port_file:
        yield port_file


@pytest.fixture
def front_of(tmp_path, start_engines):
    @contextlib.asynccontextmanager
    async def front(engine, **settings):
        async with open_site(tmp_path, **PATIENT | settings) as site:
            site._stack.push_async_callback(start_engines.stop_stand_ins)
            if engine is not None:
                await site.attach(engine)
                await eventually(
                    lambda: site.router.status.ready and site.router.pipeline.outside.tokens.is_settled, 60
                )
            yield site

    return front


def chat(engine, text, **fields):
    return {"model": engine.model, "messages": [{"role": "user", "content": text}], "max_tokens": 2, **fields}


async def open_call(site, body):
    """Returns a socket's writer, which hangs up when it is closed."""
    _, writer = await asyncio.open_connection("127.0.0.1", site.port)
    data = json.dumps(body).encode()
    writer.write(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data)
    return writer


@contextlib.contextmanager
def hung(engine):
    """Its HTTP server goes on answering, and what computes does not."""
    if not isinstance(engine, VllmServer):
        engine.generating.clear()
        yield
        engine.generating.set()
        return
    threads = Path(f"/proc/{engine.pid}/task").glob("*/children")
    children = [int(pid) for each in threads for pid in each.read_text().split()]
    try:
        for pid in children:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in children:
            os.kill(pid, signal.SIGCONT)


@on_both
async def test_the_dashboard_fails_an_engine_that_passes_its_health_check_and_hangs(
    front_of, engine, chromium
):
    async with front_of(engine) as site, open_dashboard(chromium, site.url) as page:
        running, now = site.router.monitor.running, asyncio.get_running_loop().time
        with hung(engine):
            clients = [await open_call(site, chat(engine, fresh_text(9))) for _ in range(5)]
            await eventually(lambda: len(running) == 5)
            last = max(each.received_at_s for each in running)
            await eventually(lambda: now() > last + 1.1)
            for client in clients:
                client.close()
            await eventually(lambda: not running)
            async with aiohttp.request("GET", f"{engine.url}/health") as reply:
                assert reply.status == 200
            async for _ in each_size(page):
                await page.shows("#verdict", "Failing")
                await page.shows(
                    "#summary", "served 0 of 5 requests in the last minute: 5 had clients that gave"
                )


@contextlib.asynccontextmanager
async def plain_server(engine, cached_tokens):
    """The engine behind only OpenAI's routes, with `cached_tokens[0]` in its usage unless that is None."""

    async def models(_):
        return web.json_response({"data": [{"id": "plain"}]})

    async def complete(request):
        body = await request.json() | {"model": engine.model}
        async with aiohttp.request("POST", engine.url + CHAT, json=body) as reply:
            answer = await reply.json() | {"id": f"own-{os.urandom(4).hex()}"}
        stated = cached_tokens[0]
        answer["usage"]["prompt_tokens_details"] = None if stated is None else {"cached_tokens": stated}
        return web.json_response(answer)

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post(CHAT, complete)])
    async with TestServer(app) as server:
        server.url, server.kind, server.model = str(server.make_url("")), "openai", "plain"
        yield server


@on_both
async def test_the_dashboard_has_a_servers_own_count_of_hits_and_marks_an_estimate(
    front_of, engine, chromium
):
    stated = [0]
    async with front_of(None) as site, plain_server(engine, stated) as server:
        await site.attach(server)
        await eventually(lambda: site.router.status.ready and site.router.pipeline.outside.tokens.is_settled)
        body = chat(server, fresh_text(300))
        replies = [await site.post(CHAT, body) for _ in range(3)]
        last = json.loads(replies[-1].body)
        assert replies[-1].predicted > 0
        async with open_dashboard(chromium, site.url) as page:
            async for _ in each_size(page):
                assert await page.texts("#tile-hits .figure") == ["0.0%"]
                assert await column(page, "requests", "Cached") == ["0%"] * 3
                await look_up(page, last["id"])
                await page.shows("dialog h3", f"{last['usage']['prompt_tokens']} prompt tokens")
                assert "estimates" not in (await page.texts("dialog"))[0]
            assert Scrape(await site.router.whole.metrics())("kvroute_router_hit_tokens_total") == 0

            stated[0] = None
            uncounted = await site.post(CHAT, body)
            async for _ in each_size(page):
                await page.shows("#tile-hits", "an estimate for")
                shown = [*await page.texts("#tile-hits .figure"), *await column(page, "models", "Hit rate")]
                assert [each[0] for each in (*shown, (await column(page, "requests", "Cached"))[0])] == [
                    "≈"
                ] * 3
                await look_up(page, uncounted.headers["x-request-id"])
                await page.shows("dialog h3", "by an estimate")
        assert Scrape(await site.router.whole.metrics())("kvroute_router_estimated_tokens_total") > 0


@on_both
async def test_the_dashboard_finds_unstreamed_replies_slow(front_of, engine, chromium):
    # No engine meets these targets.
    async with front_of(engine, target_ttft_ms=0.01, target_tpot_ms=0.01) as site:
        reply = json.loads((await site.post(CHAT, chat(engine, fresh_text(9)))).body)
        async with open_dashboard(chromium, site.url) as page:
            async for _ in each_size(page):
                await page.shows("#verdict", "Needs attention")
                await page.shows("#summary", "1 of 1 served request was slow")
                await page.shows("#tile-duration .toned", "s")
                assert await column(page, "requests", "Outcome") == ["slow"]
                assert (await column(page, "requests", "Duration"))[0].endswith("s")
                await look_up(page, reply["id"])
                await page.shows("dialog .lead", "That is slow: the targets allow")


@on_both
async def test_the_dashboard_shows_an_engines_cordon_on_a_router_that_never_heard_of_it(
    front_of, engine, chromium
):
    async with front_of(engine) as site:
        (member,) = site.router.membership.members.values()
        site.router.controls.cordon(member.id, True)
        await eventually(lambda: member.heartbeat.cordon)
        # It says no more, as if it had stopped.
        site.router.controls.close()
        restarted = await Front().start(site._stack, site.bus, liveness_timeout=NEVER_S)
        async with open_dashboard(chromium, restarted.url) as page:
            async for _ in each_size(page):
                await page.shows("#summary", "is down: its workers are all cordoned")
                assert await column(page, "workers", "Engine") == [engine.url.removeprefix("http://")]


@on_engines("vllm")
async def test_the_dashboard_counts_those_that_wait_inside_an_engine(front_of, engine, chromium):
    async with front_of(engine, policy="dynamo") as site, open_dashboard(chromium, site.url) as page:
        body = {"stream": True, "max_tokens": 1900, "ignore_eos": True}
        clients = [
            await open_call(site, chat(engine, fresh_text(9), **body)) for _ in range(engine.max_seqs + 14)
        ]

        async def agree():
            shown = "document.querySelector('#tile-waiting .figure').innerText"
            figure, reported = await page.evaluate(f"[{shown}, live.overview.workers[0].waiting_requests]")
            return int(figure) == reported >= 14

        async for _ in each_size(page):
            await eventually(agree)
        for client in clients:
            client.close()


@on_engines("vllm")
async def test_the_dashboard_fails_a_paused_engine(front_of, engine, chromium):
    async with front_of(engine) as site, open_dashboard(chromium, site.url) as page:
        async with aiohttp.ClientSession(engine.url, raise_for_status=True) as http:
            await http.post("/pause")
            try:
                async for _ in each_size(page):
                    await page.shows("#summary", "is down: its workers are all paused")
            finally:
                await http.post("/resume")
        await page.shows("#verdict", "All is well")


@on_engines("vllm")
async def test_the_dashboard_says_that_an_engines_caching_is_off(front_of, chromium, tmp_path):
    with (tmp_path / "engine.log").open("wb") as log:
        engine = VllmServer(None, "--no-enable-prefix-caching", events=False, log=log).start()
        try:
            async with front_of(engine.wait_ready()) as site, open_dashboard(chromium, site.url) as page:
                body = chat(engine, fresh_text(300), max_tokens=1)
                for _ in range(21):
                    await site.post(CHAT, body)
                async for _ in each_size(page):
                    await page.shows("#summary", "mostly because prefix caching is off")
                    assert await column(page, "workers", "Index") == ["caching off"]
        finally:
            engine.kill()
