"""Sidecars that divide a fleet among themselves."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.codec import encode
from kvroute_protocols.subjects import Subjects
from kvroute_worker.reporting.metrics import WorkerMetrics
from kvroute_worker.sidecar import service
from kvroute_worker.sidecar.shares import Shares, _weight
from tests.support.fleet import NAMESPACE, tokens
from tests.support.waiting import eventually
from tests.worker.sidecar.rig import put_on_the_list, start_sidecars

URLS = [f"http://10.0.0.{number // 8}:{8000 + number % 8}" for number in range(1000)]


@pytest.fixture
async def site(site, tmp_path, monkeypatch):
    # On a stalled machine an engine could join half described, and again once the rest is known.
    for name in ("ANSWER_WAIT_S", "_TOKENIZER_WAIT_S"):
        monkeypatch.setattr(service, name, 60)
    site.file = tmp_path / "engines"
    yield site
    for group in site.groups:
        await group.close()


@pytest.fixture
def newcomers_first(monkeypatch):
    """Each sidecar comes before all that were started earlier."""
    order = {}
    monkeypatch.setattr(
        "kvroute_worker.sidecar.shares._weight", lambda sidecar, _: order.setdefault(sidecar, len(order))
    )


async def warm_fleet(site, num_engines, num_sidecars, **options):
    engines = [await site.add_engine(**options) for _ in range(num_engines)]
    put_on_the_list(site, *engines)
    await asyncio.gather(*(start_sidecars(site) for _ in range(num_sidecars)))
    await divided(engines, site.groups)
    await eventually(lambda: all(empty_for_all(site, engine) for engine in engines))
    for seed, engine in enumerate(engines):
        engine.caches[0].serve(tokens(65, seed))
    await holds_all(site, engines)
    site.departures = []
    site.router.membership.on_leave.append(site.departures.append)
    return engines


def empty_for_all(site, engine):
    """Resets the cache, and returns whether each follower has heard of it. A first try may be too soon."""
    followers = [each for group in site.groups for each in group.sidecars if each.url == engine.url]
    engine.caches[0].reset()
    return all(rank.feed.positioned for each in followers for rank in each.ranks.values())


async def divided(engines, groups):
    """Until each engine has one speaker and one spare, which both have all its events."""

    def check():
        followed = [sidecar for group in groups for sidecar in group.sidecars]
        assert Counter(each.url for each in followed) == {engine.url: 2 for engine in engines}
        assert all(each.knows_cache for each in followed)
        return sum(len(group.workers) for group in groups) == len(engines)

    await eventually(check)


async def holds_all(site, engines):
    def known():
        return [(each.index, each.indexed_blocks) for each in site.router.status.workers()]

    await eventually(lambda: known() == [("exact", 4)] * len(engines))


async def test_three_sidecars_divide_a_fleet_and_lose_no_engine_when_one_dies_or_another_comes(site):
    engines = await warm_fleet(site, 6, 3)
    *others, busiest = sorted(site.groups, key=lambda group: len(group.workers))
    busiest.line.is_cut = True
    await divided(engines, others)
    await holds_all(site, engines)
    await divided(engines, [*others, await start_sidecars(site)])
    await holds_all(site, engines)
    await site.settled()
    assert site.departures == []


async def test_a_sidecar_keeps_an_engine_until_those_that_displace_it_know_the_cache(site, newcomers_first):
    [engine] = await warm_fleet(site, 1, 2, replay=False)
    earlier, engine.queried = site.groups.copy(), 65
    later = [await start_sidecars(site) for _ in range(2)]

    def reasons():
        ranks = [rank for group in later for each in group.sidecars for rank in each.ranks.values()]
        return ["already serving" in rank.inexactness().reason for rank in ranks]

    await eventually(lambda: reasons() == [True, True])
    beats = []
    site.router.membership.on_beat.append(beats.append)
    await eventually(lambda: len(beats) > 10)
    assert [len(group.sidecars) for group in earlier] == [1, 1]
    await eventually(lambda: empty_for_all(site, engine))
    await eventually(lambda: not any(group.sidecars for group in earlier) and later[1].workers)
    assert site.departures == []


async def test_a_sidecar_with_no_share_is_healthy_and_takes_over_when_both_followers_stop(site, monkeypatch):
    monkeypatch.setattr("kvroute_worker.sidecar.launch._HAND_OVER_BEATS", 300)
    engines = await warm_fleet(site, 1, 3)
    idle, *followers = await eventually(
        lambda: (
            (groups := sorted(site.groups, key=lambda each: len(each.sidecars)))[0].sidecars == [] and groups
        )
    )
    metrics = WorkerMetrics(site.bus)
    metrics.group = idle
    assert metrics.health().status == 200
    await asyncio.gather(*(group.drain() for group in followers))
    await eventually(lambda: idle.workers)
    await holds_all(site, engines)
    assert site.departures == []


async def test_a_spare_does_not_take_a_pause_of_its_own_for_the_speakers_death(site):
    await warm_fleet(site, 2, 2)
    speakers = set()
    site.router.membership.on_beat.append(lambda each: speakers.add((each.id, each.heartbeat.sidecar)))
    for _ in range(3):
        time.sleep(0.25)
        await asyncio.sleep(0.03)
    await eventually(lambda: len(speakers) >= 2)
    assert len(speakers) == 2


async def test_a_speaker_that_is_displaced_takes_its_share_back_with_no_restart(site):
    engines = await warm_fleet(site, 1, 3)
    first = max(site.groups, key=lambda each: _weight(each.outside._others.own_id, engines[0].url))
    await eventually(lambda: first.workers)
    [member] = site.router.membership.members.values()
    await eventually(lambda: member.heartbeat.sidecar == first.outside._others.own_id)
    # As a spare would send that had missed two heartbeats.
    other = min(site.groups, key=lambda each: _weight(each.outside._others.own_id, engines[0].url))
    rival = replace(member.heartbeat, beat=member.heartbeat.beat + 1000, sidecar=other.outside._others.own_id)
    site.bus.publish(Subjects(NAMESPACE).heartbeats, encode(rival))
    await eventually(lambda: member.heartbeat.beat > rival.beat or site.departures)
    await holds_all(site, engines)
    assert site.departures == []


async def test_a_spare_that_knows_the_cache_replaces_a_speaker_that_has_lost_it(site):
    engines = await warm_fleet(site, 1, 2)
    speaker, spare = sorted(site.groups, key=lambda group: group.stands_by)
    speaker.workers[0].mirror.clear("It has lost events.")
    await eventually(lambda: spare.workers and not speaker.workers)
    await holds_all(site, engines)
    assert site.departures == []


async def test_a_newcomer_that_pauses_as_it_joins_takes_over_without_a_restart(
    site, monkeypatch, newcomers_first
):
    wait_for_events = service.Sidecar._wait_for_events
    await warm_fleet(site, 1, 2)

    async def then_pause(sidecar):
        await wait_for_events(sidecar)
        time.sleep(0.3)

    monkeypatch.setattr(service.Sidecar, "_wait_for_events", then_pause)
    newcomer = await start_sidecars(site)
    await eventually(lambda: newcomer.workers)
    beats = []
    site.router.membership.on_beat.append(beats.append)
    await eventually(lambda: len(beats) > 2)
    assert site.departures == []


async def test_one_event_port_for_two_engines_is_noticed_across_sidecars(site):
    first, second = await site.add_engine(), await site.add_engine()
    second.publishers[0].port = first.publishers[0].port
    await site.attach(first)
    await site.attach(second)
    await eventually(
        lambda: str([each.index_reason for each in site.router.status.workers()]).count("also") == 2
    )


async def exchange(lists):
    for shares, urls in lists.items():
        shares.on_interval(urls, [], [])
    # The memory bus delivers in the loop's next turns.
    for _ in range(5):
        await asyncio.sleep(0)


def share_of(shares):
    return {url for url in URLS if shares.place(url) < 2}


async def test_shares_are_even_and_a_sidecar_that_goes_moves_only_its_own():
    bus = MemoryBus()
    everyone = [Shares(bus, "n", number, [], 1.0) for number in range(5)]
    for shares in everyone:
        await shares.start()
    await exchange(dict.fromkeys(everyone, URLS))
    before = list(map(share_of, everyone))
    assert Counter(url for share in before for url in share) == dict.fromkeys(URLS, 2)
    assert all(350 < len(share) < 450 for share in before)
    # The last cannot reach one of its engines, so another follows that too.
    unreachable = min(before[4])
    await exchange({everyone[4]: set(URLS) - {unreachable}})
    assert sum(unreachable in share_of(each) for each in everyone[:4]) == 2
    for _ in range(7):
        await exchange(dict.fromkeys(everyone[:4], URLS))
    after = list(map(share_of, everyone[:4]))
    assert Counter(url for share in after for url in share) == dict.fromkeys(URLS, 2)
    assert all(old <= new <= old | before[4] for old, new in zip(before, after, strict=False))


async def test_an_outage_of_the_bus_does_not_give_a_sidecar_the_whole_fleet():
    bus = MemoryBus()
    line = SimpleNamespace(connected=True, publish=bus.publish, subscribe=bus.subscribe)
    everyone = [Shares(line, "n", number, [], 1.0) for number in range(3)]
    for shares in everyone:
        await shares.start()
    await exchange(dict.fromkeys(everyone, URLS))
    before, line.connected = share_of(everyone[0]), False
    for _ in range(20):
        await exchange({everyone[0]: URLS})
    assert share_of(everyone[0]) == before != set(URLS)
