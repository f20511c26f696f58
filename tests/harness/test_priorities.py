"""Priorities and fair shares in the simulator, on engines that queue and do not state their limit."""

import itertools
import random
import statistics

import pytest
from msgspec.structs import replace

from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.simulator.run import Simulation
from kvroute_harness.workload import TraceRequest, Workload
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import MockTiming

ENGINES = FleetSpec(workers=2, outside_engines=True, max_num_seqs=8)
SETTLED_S, END_S = 15, 45


def request(tenant, tokens=170, **fields):
    fields = {"timestamp_ms": 0, "output_length": 24, "hash_ids": ()} | fields
    return TraceRequest(input_length=tokens, tenant=tenant, **fields)


def asking(tenant, count, tokens=170, **fields):
    """Return `count` clients, each of which sends one request after another."""
    rng = random.Random(tenant)
    return [
        (request(tenant, tokens, output_length=rng.randint(12, 36), **fields) for _ in itertools.count())
        for _ in range(count)
    ]


def simulate(clients, fleet=ENGINES, end_s=END_S, **settings):
    timing, workload = MockTiming(speedup_ratio=0.25), Workload(name="", requests=[request("")])
    simulation = Simulation(workload, fleet, PlacementSettings(**settings), timing=timing)
    for turns in clients:
        simulation._take_turn(turns)
    list(simulation.run(AgentSettings(duration=end_s)))
    assert not any(result.error for result in simulation.results)
    return simulation


def ended(simulation, tenant):
    return [r for r in simulation.results if r.tenant == tenant and (r.ended_at_s or 0) > SETTLED_S]


def median_ttft_ms(simulation, tenant):
    return statistics.median(each.ttft_ms for each in ended(simulation, tenant))


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(("priority", "share"), [("normal", 1 / 4), ("batch", 1 / 10)])
def test_chats_do_not_wait_behind_another_tenants_open_requests(priority, share, streamed):
    ours, plain = (
        simulate(
            asking("bulk", 128, priority=priority, streamed=streamed) + asking("chat", 2, delay_ms=1000),
            policy=policy,
        )
        for policy in ("latency", "round-robin")
    )
    assert median_ttft_ms(ours, "chat") < share * median_ttft_ms(plain, "chat")
    assert len(ended(ours, "bulk")) > 0.8 * len(ended(plain, "bulk"))


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("slots", [1, 5, 40])
def test_an_engines_limit_is_learned_and_it_is_kept_full(slots, streamed):
    simulation = simulate(
        asking("a", 120, streamed=streamed), replace(ENGINES, max_num_seqs=slots), 60 if slots == 1 else 20
    )
    assert simulation.placer.table.max_num_seqs.tolist() == [slots] * 2
    for worker in simulation.workers:
        assert slots <= len(worker.scheduler.running + worker.scheduler.waiting) <= 1.2 * slots + 1
    assert len(ended(simulation, "a")) > slots


def test_a_pool_that_holds_few_requests_is_a_limit_too():
    fleet = replace(ENGINES, max_num_seqs=256, pool_tokens=10 * 512)
    assert simulate(asking("a", 64, streamed=False), fleet, 30).placer.table.max_num_seqs.max() <= 10


@pytest.mark.parametrize("streamed", [True, False])
def test_requests_that_wait_for_a_long_prefill_show_no_limit(streamed):
    clients = [[request("a", 100_000, streamed=streamed)] for _ in range(8)]
    simulation = simulate(map(iter, clients), replace(ENGINES, max_num_seqs=256), 12, admission="off")
    assert simulation.placer.table.max_num_seqs.min() > 256


@pytest.mark.parametrize("priority", ["normal", "batch"])
def test_a_limit_that_is_too_low_is_outgrown(priority):
    simulation = simulate(asking("a", 100, streamed=False, priority=priority), end_s=15)
    assert simulation.placer.table.max_num_seqs.tolist() == [8, 8]
    for worker in simulation.workers:
        worker.scheduler.config = replace(worker.scheduler.config, max_num_seqs=40)
    list(simulation.run(AgentSettings(duration=25 if priority == "normal" else 95)))
    assert simulation.placer.table.requests.min() >= 30


def test_high_goes_before_normal_and_tenants_share_a_priority():
    tenants = asking("many", 100) + asking("few", 20) + asking("batch", 20, priority="batch")
    simulation = simulate(tenants + asking("high", 6, priority="high"))
    many, few = (len(ended(simulation, name)) for name in ("many", "few"))
    assert 0.8 < few / many < 1.25 and not ended(simulation, "batch")
    assert median_ttft_ms(simulation, "high") < median_ttft_ms(simulation, "few") / 4


@pytest.mark.parametrize(("reply_tokens", "slots_in_use"), [(6, 8), (400, 7)])
def test_batch_work_takes_the_last_slot_only_if_its_replies_end_often(reply_tokens, slots_in_use):
    bulk = [itertools.repeat(request("bulk", priority="batch", output_length=reply_tokens))] * 64
    chats = [iter([request("chat", output_length=100_000, delay_ms=5000)]) for _ in range(4)]
    simulation = simulate(bulk + chats, replace(ENGINES, outside_engines=False), 30)
    assert simulation.placer.table.requests.tolist() == [slots_in_use] * 2


def test_batch_work_is_no_flood_waits_long_and_calls_for_no_workers():
    arriving = [iter([request("a", priority="batch", delay_ms=20 * number)]) for number in range(2000)]
    simulation = simulate(arriving, admission_timeout_secs=5)
    assert len(simulation._queue) > 1000 and simulation._queue.waiting().requests == 0


def test_a_full_queue_refuses_batch_work_first():
    clients = [[request("b", priority="batch", delay_ms=5000)]] * 40 + [[request("a", delay_ms=5001)]] * 30
    simulation = Simulation(
        Workload(name="", requests=[request("")]),
        replace(ENGINES, outside_engines=False),
        PlacementSettings(router_queue_size=40),
    )
    for turns in clients:
        simulation._take_turn(iter(turns))
    assert {result.tenant for result in simulation.run() if result.error} == {"b"}


def conversation(number):
    for turn in itertools.count():
        ids = tuple(range(100 * number, 100 * number + 16))
        yield request("agent", 16 * 512 + 1 + turn, hash_ids=ids, output_length=4, delay_ms=2500)


def test_batch_work_does_not_evict_the_conversations_that_are_in_use():
    def hit_rate(priority):
        bulk = [
            itertools.chain([request("bulk", delay_ms=14_000)], turns)
            for turns in asking("bulk", 16, 4000, priority=priority)
        ]
        fleet = replace(ENGINES, pool_tokens=65_536)
        simulation = simulate([*map(conversation, range(10)), *bulk], fleet, 60)
        turns = [each for each in ended(simulation, "agent") if each.arrived_at_s > 20]
        assert len(ended(simulation, "bulk")) > 50
        return sum(each.cached_tokens for each in turns) / sum(each.input_tokens for each in turns)

    # A few turns miss because the policy moves them to a worker with less load.
    assert hit_rate("batch") > 0.95 > 0.8 > hit_rate("normal")
