"""Engines and sidecars that come and go while a router serves."""

import asyncio
import time
from functools import partial

import msgspec
import pytest

from kvroute.diagnosis.status import print_status
from kvroute_protocols.errors import UserError
from kvroute_router.observe.overview import Overview
from kvroute_worker.sidecar.discovery import file, watch
from kvroute_worker.sidecar.discovery.source import Engine, Listing
from tests.support.metrics import Scrape
from tests.support.steady_load import Pace, SteadyLoad
from tests.support.waiting import eventually
from tests.worker.sidecar.rig import put_on_the_list, start_sidecars

PROMPT = "All that the engine has cached. " * 20


@pytest.fixture
async def site(site, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "POLL_S", 0.02)
    monkeypatch.setattr(watch, "RETRY_S", 0.02)
    site.file = tmp_path / "engines"
    yield site
    for group in site.groups:
        await group.close()


async def add_engines(site, count):
    engines = [await site.add_engine() for _ in range(count)]
    for engine in engines:
        engine.generating = Pace(0.03)
    return engines


async def admin(site):
    async with site.http.get("/admin/workers") as reply:
        return await reply.json()


def states(site):
    return {each.engine_url: each.state for each in site.router.status.workers()}


async def serves_on(site, *engines):
    before = [len(engine.requests) for engine in engines]
    await eventually(lambda: states(site) == {engine.url: "serving" for engine in engines})
    await eventually(lambda: all(len(e.requests) > n for e, n in zip(engines, before, strict=True)))


async def test_engines_go_from_two_to_six_to_three_and_are_replaced_with_no_error(site):
    engines = await add_engines(site, 9)
    put_on_the_list(site, *engines[:2])
    await start_sidecars(site)
    await start_sidecars(site)
    async with SteadyLoad(site.url, clients=8):
        for listed in (engines[:2], engines[:6], engines[2:5], engines[2:5] + engines[6:], engines[6:]):
            put_on_the_list(site, *listed)
            await serves_on(site, *listed)
            assert len(site.router.status.workers()) == len(listed)
    assert not any(trace.migrations for trace in site.traces)
    assert (await admin(site))["down"] == []
    await eventually(lambda: [len(group.sidecars) for group in site.groups] == [3, 3])


async def test_an_engine_that_leaves_the_list_finishes_its_stream_and_can_come_back_meanwhile(site):
    engine, fixed = await site.add_engine(), await site.add_engine()
    put_on_the_list(site, engine, fixed)
    await start_sidecars(site, engine_url=(fixed.url,))
    engine.generating.clear()
    name = {"x-worker-instance-id": str(site.id_of(engine))}
    stream = asyncio.create_task(site.post("/v1/completions", {"prompt": "a", "stream": True}, headers=name))
    await eventually(lambda: engine.running)
    site.file.write_text("# none\n")
    await eventually(lambda: states(site) == {engine.url: "draining", fixed.url: "serving"})
    assert (await site.complete("b")).worker == site.id_of(fixed)
    put_on_the_list(site, engine)
    await eventually(lambda: states(site) == {engine.url: "serving", fixed.url: "serving"})
    engine.generating.set()
    assert (await stream).body.endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("ending", ["dies", "drains"])
async def test_the_other_sidecar_takes_over_with_the_same_worker_and_an_exact_index(site, ending):
    [engine] = await add_engines(site, 1)
    put_on_the_list(site, engine)
    groups = [await start_sidecars(site), await start_sidecars(site)]
    await site.sees("exact")
    await site.complete(PROMPT)
    [member] = site.router.membership.members.values()
    seen_states = set()
    site.router.membership.on_beat.append(lambda member: seen_states.add(member.state))
    async with SteadyLoad(site.url, clients=2):
        await eventually(lambda: engine.running and sum(group.stands_by for group in groups) == 1)
        first, second = sorted(groups, key=lambda group: group.stands_by)
        if ending == "dies":
            first.line.is_cut = True
        else:
            await first.drain()
        await eventually(lambda: second.workers and member.worker.sync.snapshots)
        await serves_on(site, engine)
    # It comes back, as after a pause, and gives way.
    first.line.is_cut = False
    await eventually(lambda: not first.workers)
    await site.settled()
    assert list(site.router.membership.members.values()) == [member] and seen_states == {"serving"}
    reply = await site.complete(PROMPT)
    assert reply.predicted == reply.cached > 0 and (await site.router.indexer.audit()).ok


async def test_of_two_sidecars_that_learn_of_an_engine_at_once_only_one_announces_it(site, caplog):
    first, *later = await add_engines(site, 4)
    put_on_the_list(site, first)
    groups = [await start_sidecars(site, heartbeat_interval_s=0.5) for _ in range(2)]
    for group in groups:
        # As over a network, what one says reaches the other a little later.
        group.line.publish = partial(asyncio.get_running_loop().call_later, 0.05, site.bus.publish)
    put_on_the_list(site, first, *later)
    await eventually(lambda: all(len(group.sidecars) == 4 for group in groups) and len(states(site)) == 4)
    await eventually(lambda: sum(len(group.workers) for group in groups) == 4)
    assert "restarted" not in caplog.text


async def test_an_engine_stays_while_either_sidecar_lists_it(site, tmp_path):
    [engine] = await add_engines(site, 1)
    put_on_the_list(site, engine)
    first = await start_sidecars(site)
    second = await start_sidecars(site, engine_discovery=(), engine_url=(engine.url,))
    site.file.write_text("# none\n")
    await eventually(
        lambda: second.workers and not first.sidecars and states(site) == {engine.url: "serving"}
    )


async def test_what_is_down_is_listed_with_why_and_since_when(site, capsys):
    well, dead = await add_engines(site, 2)
    put_on_the_list(site, well, dead)
    groups = [await start_sidecars(site), await start_sidecars(site)]
    await site.sees("exact", "exact")
    died_at = time.time()
    await dead.stop()
    site.file.write_text("nonsense")

    async def reported():
        answer = await admin(site)
        return answer["down"] and answer["failing_sources"] and answer

    answer = await eventually(reported)
    [down], [failing], [worker] = answer["down"], answer["failing_sources"], answer["workers"]
    assert down["url"] == dead.url and down["reason"] and died_at <= down["since"] <= time.time()
    assert failing["source"] == f"file:{site.file}" and "line 1" in failing["reason"]
    async with site.http.get("/metrics") as reply:
        scrape = Scrape(await reply.text())
    assert [scrape("kvroute_router_engine_up", engine_url=each.url) for each in (well, dead)] == [1, 0]
    assert scrape("kvroute_router_worker_info", worker_id=str(worker["id"]), engine_url=well.url) == 1
    assert scrape("kvroute_router_discovery_failing", source=failing["source"]) == 1
    async with site.http.get("/admin/overview") as reply:
        print_status(site.url, msgspec.json.decode(await reply.read(), type=Overview))
    page = capsys.readouterr().out
    assert well.url in page and f"{dead.url} has been down since" in page and "line 1" in page

    await dead.start()
    put_on_the_list(site, well, dead)
    missing = site.router.status.missing
    await eventually(lambda: len(states(site)) == 2 and not missing.down() and not missing.failing_sources())
    # An engine that is not heard again after another has joined counts as replaced by it.
    lives = missing._losses._lives.values()
    await eventually(
        lambda: len(lives) == 2 and all(a.last_beat > b.first_beat for a in lives for b in lives)
    )
    for group in groups:
        group.line.is_cut = True
    await eventually(lambda: [each.reason for each in missing.down()] == ["its sidecar has gone silent"] * 2)


async def test_a_new_pod_at_an_old_address_is_a_new_worker(site, monkeypatch, caplog):
    caplog.set_level("INFO")
    [engine], listings = await add_engines(site, 1), asyncio.Queue()

    async def from_the_queue(_):
        while True:
            yield await listings.get()

    async def worker_of(pod):
        workers = (await admin(site))["workers"]
        return [each["pod"] for each in workers] == [pod] and workers[0]["id"]

    monkeypatch.setattr(file.FileSource, "listings", from_the_queue)
    put_on_the_list(site)
    loading = Engine("http://127.0.0.1:1", "vllm-c", "3")
    listings.put_nowait(Listing(frozenset([Engine(engine.url, "vllm-a", "1")]), frozenset([loading])))
    await start_sidecars(site)
    first = await eventually(lambda: worker_of("vllm-a"))
    [down] = await eventually(site.router.status.missing.down)
    assert (down.pod, down.reason) == ("vllm-c", "its Pod is not ready")
    listings.put_nowait(Listing(frozenset([Engine(engine.url, "vllm-b", "2")])))
    assert await eventually(lambda: worker_of("vllm-b")) != first
    assert f"Worker {first} at {engine.url} (Pod vllm-a) left" in caplog.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"worker_id": 1}, "--worker-id"), ({"engine_events": ("tcp://a:5557",)}, r"like tcp://\*:5557")],
)
async def test_flags_that_count_engines_are_refused_with_discovery(site, settings, words):
    with pytest.raises(UserError, match=words):
        await start_sidecars(site, **settings)
