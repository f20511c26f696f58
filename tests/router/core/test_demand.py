"""The autoscaling signal, judged by what becomes of simulated fleets that follow it."""

import asyncio

import pytest

from benchmarks.simulated.autoscaling import (
    Autoscaler,
    ScaledSimulation,
    Schedule,
    make_wave,
    run_agents,
    run_wave,
)
from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload
from kvroute_router.observe.worker_page import WorkerQuery
from kvroute_worker.engines.timing import MockTiming
from tests.support.fleet import MODEL, Fleet, tokens
from tests.support.metrics import Scrape
from tests.support.virtual_time import run_virtual

# Slow prefill and short replies load a worker with few events to simulate.
SLOW_PREFILL = MockTiming(prefill_linear_ms=0.1)
PROMPTS = "shared-prefix:requests=300,rate=1,prefix=0,input=4096,output=1,spread=0,block=512"


def needed(workload, workers, until_s=200, **options):
    fleet = FleetSpec(workers=workers, **options.pop("fleet", {}))
    simulation = ScaledSimulation(workload, fleet, Schedule([workers]), until_s, **options)
    list(simulation.run())
    return simulation.demand.needed


def test_the_answer_follows_the_traffic_and_not_the_size_of_the_fleet():
    workload = load_workload(PROMPTS.replace("300", "900"))
    by_size = [needed(workload, workers, speedup=4, timing=SLOW_PREFILL).workers for workers in (3, 12)]
    # Four prompts a second at about 0.43 s each, on workers that are 80% full.
    assert by_size == pytest.approx([4 * 0.43 / 0.8] * 2, rel=0.3)
    assert needed(workload, 3, speedup=2, timing=SLOW_PREFILL).workers == pytest.approx(
        by_size[0] / 2, rel=0.25
    )
    assert needed(workload, 3, until_s=500, speedup=4, timing=SLOW_PREFILL).workers == 1


def test_a_model_that_is_too_slow_for_the_target_does_not_ask_for_a_worker_beyond_each_request():
    workload = load_workload("shared-prefix:requests=60,rate=0.2,prefix=0,input=512,output=20,spread=0")
    slow = needed(workload, 2, timing=MockTiming(decode_base_ms=200), fleet={"pool_tokens": 1024})
    assert slow.workers < 2.5


def test_an_autoscaler_keeps_the_slo_through_a_fourfold_wave_for_less_than_a_fleet_sized_for_the_peak():
    wave = make_wave(load_workload(PROMPTS), 2, 1500)
    in_slo, hours, replicas = run_wave(wave, FleetSpec(workers=2), Autoscaler(), 1500, timing=SLOW_PREFILL)
    assert in_slo >= 0.9 and 2 * replicas[0] < max(replicas) > replicas[-1]
    assert hours < 0.85 * max(replicas) * 1500 / 3600


def test_agents_past_the_cliff_get_enough_workers_to_end_the_waiting():
    workload = load_workload(
        "agents:requests=400,prefix=0,context=24000,input=256,output=4,pause=5,block=512"
    )
    fleet, agents = (
        FleetSpec(workers=1, pool_tokens=2**18),
        AgentSettings(agents=24, warm_up=420, duration=540),
    )
    stuck, stuck_waiting, _ = run_agents(workload, fleet, Schedule([1]), agents, timing=SLOW_PREFILL)
    scaled, waiting, replicas = run_agents(workload, fleet, Autoscaler(), agents, timing=SLOW_PREFILL)
    assert stuck_waiting > 10 and waiting < 0.1 and scaled.requests > 3 * stuck.requests
    assert 3 <= replicas[-1] <= 6 and scaled.hit_rate > 0.85


def test_every_router_publishes_the_whole_fleets_need_and_keeps_it_when_the_workers_die():
    async def gauge(router):
        return Scrape(await router.whole.metrics())("kvroute_router_workers_needed", model=MODEL)

    async def scenario():
        async with Fleet() as fleet:
            routers = [await fleet.add_router(), await fleet.add_router()]
            (worker,) = await fleet.add_mock_workers(1, num_blocks=4096, max_num_seqs=2)
            assert await gauge(routers[0]) == 1

            async def keep_asking(client):
                for turn in range(40):
                    await fleet.ask(tokens(64, seed=100 * client + turn), 64, router=routers[client % 2])

            await asyncio.gather(*map(keep_asking, range(8)))
            first, second = [await gauge(router) for router in routers]
            # Eight at once, on workers that run two.
            assert 3 < first < 5 and second == pytest.approx(first, rel=0.1)
            assert (await routers[0].whole.overview(WorkerQuery())).workers_needed[MODEL].workers == first
            await fleet.kill(worker)
            await asyncio.sleep(120)
            assert await gauge(routers[0]) > 2

    run_virtual(scenario())
