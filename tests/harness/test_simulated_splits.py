"""Splits in the simulator: times worked by hand, what a prefill worker holds, and our rule against others."""

import asyncio
import statistics
from collections import Counter

import pytest
from msgspec.structs import replace

from benchmarks.simulated.split import rule_in_force
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.simulator.run import GAVE_UP, Simulation
from kvroute_harness.sources import load_workload
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import NO_TIME
from tests.harness.test_simulator import CHAT, workload_of
from tests.support.fleet import Fleet, tokens
from tests.support.memory_network import MemoryNetwork
from tests.support.virtual_time import on_virtual_time

# A step takes 10 ms and 0.1 ms a token. A transfer takes 0.2 ms a token.
TIMING = replace(NO_TIME, step_base_ms=10, step_token_ms=0.1)
PAIR = FleetSpec(
    workers=2,
    prefill_workers=1,
    min_remote_prefill_tokens=0,
    kv_transfer_bandwidth=1,
    kv_bytes_per_token=200_000,
)


def simulate(workload, fleet=PAIR):
    simulation = Simulation(workload, fleet, PlacementSettings(admission="off"), timing=TIMING)
    list(simulation.run())
    return simulation


def first_tokens_ms(*requests, **fleet):
    return [result.ttft_ms for result in simulate(workload_of(*requests), replace(PAIR, **fleet)).results]


def test_a_split_takes_a_prefill_a_transfer_of_what_the_decoder_lacks_and_one_step():
    cold, warm = first_tokens_ms((0, 1200, 2, (1, 2)), (9000, 1700, 2, (1, 2, 3)))
    assert (cold, warm) == pytest.approx((130 + 240 + 10.1, 80 + 140 + 10.1))


def test_transfers_from_one_prefill_worker_take_turns():
    times_ms = first_tokens_ms((0, 1000, 1, (1, 2)), (0, 1000, 1, (3, 4)), workers=3)
    assert times_ms == pytest.approx([210 + 200 + 10.1, 210 + 400 + 10.1])


def test_a_prefill_worker_has_no_room_until_the_decoder_has_read_its_blocks():
    first, second = first_tokens_ms((0, 1000, 1, (1, 2)), (0, 1000, 1, (3, 4)), pool_tokens=1500)
    assert (first, second) == pytest.approx((110 + 200 + 10.1, 2 * (110 + 200 + 10.1)))


def test_clients_that_leave_at_any_stage_leave_nothing_held():
    requests = [replace(each, patience_s=0.05 * (1 + n % 40)) for n, each in enumerate(CHAT.requests)]
    fleet = replace(PAIR, workers=4, prefill_workers=2, pool_tokens=32_768, kv_bytes_per_token=50_000)
    simulation = simulate(replace(CHAT, requests=requests), fleet)
    assert {result.error for result in simulation.results} == {"", GAVE_UP}
    assert not simulation.placer.table.requests.any() and not simulation.placer.table.prefill_tokens.any()
    for scheduler in (worker.scheduler for worker in simulation.workers):
        assert not (scheduler.running or scheduler.waiting or any(scheduler.cache.leaks().values()))


def test_with_too_few_prefill_workers_our_rule_serves_far_more_than_a_threshold():
    workload = load_workload("shared-prefix:requests=200,prefix=0,input=12000,output=8,block=2048")
    with rule_in_force("ours", workload, 2) as ours:
        assert replace(ours, speedup=1.5).run().summary.in_slo > 0.9
    with rule_in_force("above 2,048", workload, 2) as threshold:
        assert replace(threshold, speedup=0.75).run().summary.in_slo < 0.8


@on_virtual_time
async def test_it_agrees_with_a_running_fleet_whose_prefill_worker_is_too_small():
    workload = load_workload("shared-prefix:requests=120,rate=12,prefix=0,input=6000,output=10")
    simulation = Simulation(workload, FleetSpec(workers=3, prefill_workers=1), PlacementSettings())
    simulated = list(simulation.run())
    simulated_tokens = simulation.workers[0].record.prefilled_tokens

    async def ask(number, request):
        await asyncio.sleep(request.timestamp_ms / 1000)
        return (await fleet.ask(tokens(request.input_length, number), request.output_length)).trace

    async with Fleet() as fleet:
        await fleet.add_router()
        options = {"block_size": 64, "num_blocks": 16_384, "network": MemoryNetwork()}
        [prefill] = await fleet.add_mock_workers(role="prefill", **options)
        await fleet.add_mock_workers(2, role="decode", **options)
        traces = await asyncio.gather(*(ask(*each) for each in enumerate(workload.requests)))
    commonest = Counter(each.split.reason for each in traces).most_common(2)
    assert [reason for reason, _ in commonest] == ["worth_it", "prefill_queue"]
    split_tokens = sum(
        each.request.num_prompt_tokens for each in traces if each.prefill_worker_id == prefill.id
    )
    ttft_ms = 1000 * statistics.mean(each.first_token_at_s - each.received_at_s for each in traces)
    assert simulated_tokens == pytest.approx(split_tokens, rel=0.1)
    # As with vLLM, a simulated transfer starts at once. Our own workers send blocks only between two steps.
    assert 0 < ttft_ms - statistics.mean(each.ttft_ms for each in simulated) < 150
