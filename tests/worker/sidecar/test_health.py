"""Hung, slow and unwell engines, and draining."""

import asyncio
import errno
import itertools
from contextlib import AsyncExitStack

import aiohttp
import pytest

from kvroute_worker.sidecar import service
from tests.support.engine_site import open_site
from tests.support.fleet import tokens
from tests.support.stand_in_pages import add_talkative_engine
from tests.support.waiting import eventually

STALL_S = 0.9
STREAM = {"prompt": "x", "stream": True}


@pytest.fixture
async def site(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "SILENCE_S", 0.5)
    monkeypatch.setattr(service, "ANSWER_WAIT_S", 0.2)
    async with AsyncExitStack() as stack:
        site = await stack.enter_async_context(open_site(tmp_path, stall_timeout=STALL_S))
        # In place of the carrier's, so that the requests stay where they are.
        site.stalls = []
        site.router.membership.on_stall[:] = [site.stalls.append]
        yield site


def states(site):
    return sorted(each.state for each in site.router.status.workers())


async def outlast_the_stall_timeout(site, meanwhile=lambda: None):
    loop = asyncio.get_running_loop()
    end_s = loop.time() + 1.7 * STALL_S
    await eventually(lambda: meanwhile() or loop.time() > end_s)


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_a_hung_engine_stalls_is_tried_if_it_is_the_last_and_returns_by_itself(site, dialect):
    (engine,) = await site.serve(1, dialect)
    engine.generating.clear()
    async with site.http.post("/v1/completions", json=STREAM):
        await eventually(lambda: len(site.stalls) == 2)
        assert states(site) == ["stalled"]
        async with site.http.post("/v1/completions", json=STREAM) as reply:
            assert reply.status == 200
    engine.generating.set()
    await eventually(lambda: states(site) == ["serving"])


@pytest.mark.parametrize(
    ("dialect", "sign"),
    [
        ("vllm", "steps"),
        ("sglang", "steps"),
        ("vllm", "events"),
        ("vllm", "no counts"),
        ("openai", "nothing"),
    ],
)
async def test_a_slow_engine_or_one_that_cannot_be_judged_does_not_stall(site, dialect, sign):
    engine = await site.add_engine(dialect, events=sign == "events")
    engine.failing = {"/metrics": 404} if sign == "no counts" else {}
    await site.attach(engine)
    await eventually(lambda: states(site))
    engine.generating.clear()

    def work():
        engine.steps += sign == "steps"
        if sign == "events":
            engine.publishers[0].publish([])

    async with site.http.post("/v1/completions", json=STREAM):
        await outlast_the_stall_timeout(site, work)
    assert (site.stalls, states(site)) == ([], ["serving"])


async def test_an_engine_that_passes_the_real_probe_has_only_a_slow_request(site):
    (engine,) = await site.serve()
    generate = engine._generate

    async def hold_the_clients(request, body):
        return await (asyncio.Event().wait() if body.get("stream") else generate(request, body))

    engine.script = hold_the_clients
    waiting = asyncio.create_task(site.http.post("/v1/completions", json=STREAM).__aenter__())
    await outlast_the_stall_timeout(site)
    waiting.cancel()
    assert site.stalls == []
    assert 1 < len(engine.requests) < 9


PAUSES = [("vllm", "/is_sleeping"), ("vllm", "/is_paused"), ("vllm", "gauge"), ("sglang", None)]


@pytest.mark.parametrize(("dialect", "sign"), PAUSES)
async def test_a_paused_engine_gets_no_new_requests_until_it_resumes(site, dialect, sign):
    paused, other = [await add_talkative_engine(site, dialect, pause_sign=sign) for _ in range(2)]
    await site.attach(paused, other)
    await site.sees("exact", "exact")
    await site.complete(tokens(65), {"x-worker-instance-id": str(site.id_of(paused))})
    paused.pause()
    await eventually(lambda: states(site) == ["paused", "serving"])
    assert {(await site.complete(tokens(65, seed))).worker for seed in range(1, 9)} == {site.id_of(other)}
    assert not site.router.status.missing.down()
    paused.resume()
    await eventually(lambda: states(site) == ["serving"] * 2)
    reply = await site.complete(tokens(65))
    assert (reply.worker, reply.predicted) == (site.id_of(paused), 64)


@pytest.mark.parametrize(("dialect", "sign"), [PAUSES[0], PAUSES[-1]])
async def test_a_pause_of_every_engine_is_no_hang_and_their_requests_go_on_after_it(site, dialect, sign):
    engine = await add_talkative_engine(site, dialect, pause_sign=sign)
    await site.attach(engine)
    await site.sees("exact")
    engine.generating.clear()
    async with site.http.post("/v1/completions", json=STREAM) as begun:
        engine.pause()
        await eventually(lambda: states(site) == ["paused"])
        async with site.http.post("/v1/completions", json=STREAM) as sent_meanwhile:
            await outlast_the_stall_timeout(site)
            engine.resume()
            for reply in (begun, sent_meanwhile):
                assert (await reply.read()).endswith(b"[DONE]\n\n")
    assert (site.stalls, len(engine.requests)) == ([], 2)


async def test_sglangs_several_http_processes_are_not_taken_for_restarts(site, caplog):
    engine = await site.add_engine("sglang")
    engine.facts, pages, answers = {"tokenizer_worker_num": 4}, engine._sglang_pages, []
    start_times = itertools.cycle(range(1, 8))

    def pages_of_any_process():
        engine._started_at = float(next(start_times))
        answers.append(None)
        return pages()

    engine._sglang_pages = pages_of_any_process
    await site.attach(engine)
    await eventually(lambda: len(answers) > 30)
    assert "restarted" not in caplog.text
    await site.complete(tokens(65))
    await eventually(lambda: site.router.status.workers()[0].hit_rate is not None)
    engine.queried = 0
    await eventually(lambda: "has restarted" in caplog.text)


@pytest.mark.parametrize("path", ["/metrics", "/health"])
async def test_a_slow_route_costs_only_its_figures(site, path):
    engine = await site.add_engine(page_size=32)
    engine.delays = {path: 1.0}
    await site.attach(engine)
    await eventually(lambda: states(site))
    assert (await site.complete("hello")).status == 200
    await eventually(lambda: [each.block_size for each in site.router.status.workers()] == [32])
    seen = set()
    await outlast_the_stall_timeout(site, lambda: seen.update(states(site) or ["gone"]))
    assert seen == {"serving"}


async def test_an_unwell_engine_is_the_last_resort(site):
    first, second = await site.serve(2)
    first.healthy = False
    await eventually(lambda: states(site) == ["serving", "sidelined"])
    assert {each.problem for each in site.router.status.workers()} == {None, "/health answered 503"}
    assert {(await site.complete(f"{n}")).worker for n in range(6)} == {site.id_of(second)}
    second.healthy = False
    await eventually(lambda: states(site) == ["sidelined"] * 2)
    await site.complete("hello")
    first.healthy = True
    await eventually(lambda: states(site) == ["serving", "sidelined"])


async def test_a_good_reply_refutes_silence_towards_the_sidecar(site):
    (engine,) = await site.serve(events=False, state="approximate")
    engine.delays = dict.fromkeys(("/health", "/metrics", "/v1/models"), 100)
    await eventually(lambda: states(site) == ["sidelined"])
    await site.complete("hello")
    await eventually(lambda: states(site) == ["serving"])


async def test_the_sidecars_own_lack_of_sockets_is_not_the_engines_fault(site, monkeypatch):
    await site.serve()
    (sidecar,) = site.groups[0].sidecars

    def no_socket(*_, **__):
        raise aiohttp.ClientOSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(sidecar._http.session, "request", no_socket)
    await eventually(lambda: sidecar.problem)
    assert (await site.complete("hello")).status == 200


async def test_sglang_is_probed_when_an_earlier_probe_has_left_it_unready(site):
    (engine,) = await site.serve(1, "sglang")
    engine.generating.clear()
    engine.failing = {"/ready": 503}
    await eventually(lambda: states(site) == ["sidelined"])
    engine.generating.set()
    await eventually(lambda: states(site) == ["serving"])


@pytest.mark.parametrize("ends_by", ["the reply", "the timeout"])
async def test_a_sidecar_drains_until_its_last_request_ends_or_the_time_is_up(site, ends_by):
    engine = await site.add_engine()
    group = await site.attach(engine, drain_timeout_s=3600 if ends_by == "the reply" else 1.0)
    await site.sees("exact")
    engine.generating.clear()
    async with site.http.post("/v1/completions", json=STREAM) as reply:
        draining = asyncio.create_task(group.drain())
        await eventually(lambda: states(site) == ["draining"])
        assert not (await asyncio.wait([draining], timeout=0.8))[0]
        if ends_by == "the timeout":
            await asyncio.wait_for(draining, 10)
        engine.generating.set()
        assert (await reply.read()).endswith(b"[DONE]\n\n")
    await asyncio.wait_for(draining, 10)
    await site.sees()
