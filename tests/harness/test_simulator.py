"""The simulator against times worked by hand, against itself step by step, and against a running fleet."""

import asyncio
import json
import statistics
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from kvroute.cli import main
from kvroute_harness.calibration.timeline import Limits
from kvroute_harness.measures import RequestResult, Slo, summarize
from kvroute_harness.report.figures import figure_rows
from kvroute_harness.simulator.experiment import CAPACITY_PRECISION, Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.simulator.run import Simulation
from kvroute_harness.simulator.worker import SimulatedWorker
from kvroute_harness.sources import load_workload
from kvroute_harness.workload import TraceRequest, Workload
from kvroute_router.core.load.ledger import Ledger
from kvroute_router.core.placer import POLICIES
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import MockTiming
from tests.support.fleet import Fleet, tokens
from tests.support.virtual_time import on_virtual_time

CHAT = load_workload("chat:requests=150,rate=20,context=3000,turns=5,pause=1,output=60,block=128")
# Small enough to evict, and to make requests wait for room.
TIGHT = FleetSpec(workers=3, pool_tokens=32_768)
DYNAMO = PlacementSettings(policy="dynamo")


def workload_of(*requests, block_size=500):
    lines = [
        TraceRequest(timestamp_ms=at_ms, input_length=size, output_length=output, hash_ids=ids)
        for at_ms, size, output, ids in requests
    ]
    return Workload(name="test", requests=lines, block_size=block_size)


def summary_of(workload=CHAT, fleet=TIGHT, **settings):
    return Experiment(workload=workload, fleet=fleet, placement=PlacementSettings(**settings)).run().summary


def test_the_measures_count_a_failure_as_out_of_slo_and_leave_it_out_of_the_latencies():
    def result(first_s, end_s, **fields):
        fields = {"output_tokens": 11, "cached_tokens": 25} | fields
        return RequestResult(
            arrived_at_s=1, input_tokens=100, first_token_at_s=first_s, ended_at_s=end_s, **fields
        )

    results = [result(2, 2.25), result(4, 4.25), result(3, 4, cached_tokens=None), result(9, 9, error="502")]
    summary = summarize("p", results, Slo())
    assert (summary.in_slo, summary.hit_rate, summary.errors) == (0.25, 0.25, {"502": 1})
    assert (summary.ttft_mean_ms, summary.tpot_mean_ms) == (2000, 50)


@pytest.mark.parametrize("speed", [1, 0.5])
def test_a_cold_and_a_warm_request_take_the_times_worked_by_hand(speed):
    workload = workload_of((0, 1000, 101, (1, 2)), (9000, 2000, 1, (1, 2, 3, 4)), (9999, 10**6, 1, ()))
    fleet = FleetSpec(workers=1, pool_tokens=10**6, worker_speeds=(speed,))
    cold, warm, huge = Experiment(workload=workload, fleet=fleet).run().results
    times_ms = [speed * ms for ms in (cold.ttft_ms, cold.tpot_ms, warm.ttft_ms)]
    assert times_ms == pytest.approx([32.106 + 5.794, 5.797, 32.106 + 5.848], abs=0.001)
    assert (cold.cached_tokens, warm.cached_tokens, huge.error) == (0, 1000, "context_length_exceeded")


def test_an_id_matches_only_behind_the_same_ids_and_one_worker_reaches_the_ceiling():
    workload = workload_of((0, 1501, 1, (1, 2, 3)), (900, 1501, 1, (9, 2, 3)), (1800, 1000, 1, (1, 2)))
    assert summary_of(workload, FleetSpec(workers=1)).hit_rate == workload.hit_rate_ceiling() == 500 / 4002


@pytest.mark.parametrize(
    ("fleet", "policy"),
    [(TIGHT, policy) for policy in POLICIES]
    + [(replace(TIGHT, host_tokens=65_536), "latency"), (replace(TIGHT, prefill_workers=1), "latency")],
)
def test_skipping_uneventful_steps_changes_nothing(fleet, policy, monkeypatch):
    experiment = Experiment(workload=CHAT, fleet=fleet, placement=PlacementSettings(policy=policy))
    quick = experiment.run()
    monkeypatch.setattr(SimulatedWorker, "coast", lambda worker, now: [])
    assert experiment.run() == quick


@pytest.mark.parametrize("prefill_workers", [0, 1])
@pytest.mark.parametrize(
    "settings", [{}, {"router_peer_pull": True, "policy": "random"}, {"router_queue_threshold": 0.01}]
)
def test_a_run_repeats_and_ends_with_an_exact_index_and_nothing_held(prefill_workers, settings):
    fleet = replace(TIGHT, prefill_workers=prefill_workers, host_tokens=8192)
    runs = [Simulation(CHAT, fleet, PlacementSettings(**settings)) for _ in range(2)]
    first, second = (list(simulation.run()) for simulation in runs)
    assert first == second
    assert [result.output_tokens for result in runs[0].results] == [r.output_length for r in CHAT.requests]
    placer = runs[0].placer
    assert not placer.table.requests.any() and not placer.table.prefill_tokens.any()
    for worker in runs[0].workers:
        assert placer.index.blocks_of(worker.record.sync.slot) == worker.scheduler.cache.contents()
        assert not any(worker.scheduler.cache.leaks().values())


@on_virtual_time
async def test_it_agrees_with_a_running_fleet():
    workload = load_workload("shared-prefix:requests=400,rate=25,prefixes=12,prefix=2048,input=512,output=30")
    # Not `latency`, which reads the live requests' max_tokens. The simulator keeps that from the router.
    simulated = summary_of(workload, FleetSpec(workers=3, pool_tokens=32_768), policy="dynamo")

    async def ask(number, request):
        await asyncio.sleep(request.timestamp_ms / 1000)
        prompt = [token for block in request.hash_ids for token in tokens(64, block)] + tokens(64, -number)
        return (await fleet.ask(prompt[: request.input_length], request.output_length)).trace

    async with Fleet() as fleet:
        await fleet.add_router(policy="dynamo")
        await fleet.add_mock_workers(3, block_size=64, num_blocks=512)
        fleet.excuse_predictions("the pools overflow")
        traces = await asyncio.gather(*(ask(*each) for each in enumerate(workload.requests)))
    hit_rate = sum(t.cached_tokens for t in traces) / sum(t.request.num_prompt_tokens for t in traces)
    ttft_ms = 1000 * statistics.mean(t.first_token_at_s - t.received_at_s for t in traces)
    assert simulated.hit_rate == pytest.approx(hit_rate, abs=0.03)
    assert simulated.ttft_mean_ms == pytest.approx(ttft_ms, rel=0.1)


def test_a_slow_worker_is_found_from_replies_that_are_not_streamed(monkeypatch):
    chat = load_workload("chat:requests=400,rate=8,context=3000,turns=2,pause=1,output=60,block=128")
    unstreamed = replace(chat, requests=[replace(request, streamed=False) for request in chat.requests])
    fleet = FleetSpec(workers=2, worker_speeds=(1, 0.15), pool_tokens=2**18)
    learning = summary_of(unstreamed, fleet)
    monkeypatch.setattr(Ledger, "on_finished", lambda *usage: None)
    assert learning.in_slo > summary_of(unstreamed, fleet).in_slo + 0.1


def test_a_host_tier_and_fetching_from_peers_each_raise_the_hit_rate():
    # Without admission, which gets such hits by making conversations wait.
    without, with_tier = (
        summary_of(fleet=replace(TIGHT, host_tokens=size), admission="off") for size in (0, 2**18)
    )
    assert with_tier.hit_rate > without.hit_rate + 0.05
    plain, pulling = (
        summary_of(fleet=FleetSpec(), policy="random", router_peer_pull=on) for on in (False, True)
    )
    assert pulling.hit_rate > plain.hit_rate + 0.1


def test_prefill_workers_keep_long_prompts_from_stalling_replies():
    workload = load_workload("shared-prefix:requests=100,rate=6,prefix=0,input=8000,output=20,block=512")
    joint, split = (
        summary_of(workload, FleetSpec(workers=3, prefill_workers=count), policy="round-robin")
        for count in (0, 2)
    )
    assert split.tpot_p99_ms < joint.tpot_p99_ms / 1.5
    assert split.requests_by_worker == {"2": 100}


def test_the_spread_counts_idle_workers_but_not_those_that_only_prefill():
    workload = workload_of((0, 100, 2, ()), (10, 100, 2, ()))
    for workers, spread in ((3, "1 to 1"), (4, "0 to 1")):
        summary = summary_of(workload, FleetSpec(workers=workers, prefill_workers=1), policy="round-robin")
        assert dict(figure_rows([summary]))["Requests per worker"] == [spread]


def test_the_default_policy_beats_dynamos_when_half_the_workers_are_slow():
    workload = load_workload("agents:requests=400,rate=8,turns=10,output=60,block=512")
    fleet = FleetSpec(workers=4, pool_tokens=2**18, worker_speeds=(1, 0.25))
    ours, theirs = summary_of(workload, fleet), summary_of(workload, fleet, policy="dynamo")
    assert ours.in_slo > theirs.in_slo + 0.1 and ours.ttft_mean_ms < theirs.ttft_mean_ms


def test_the_search_for_capacity_stops_where_the_goal_stops_being_met():
    workload = load_workload("shared-prefix:requests=150,prefix=0,input=8000,output=2,block=512")
    experiment = Experiment(workload=workload, fleet=FleetSpec(workers=2), slo=Slo(slo_tpot_ms=10**4))
    found = experiment.find_capacity().summary
    beyond = replace(experiment, speedup=found.capacity * (1 + CAPACITY_PRECISION)).run().summary
    assert beyond.in_slo < 0.9 <= found.in_slo and found.speedup == found.capacity


@pytest.mark.parametrize(("gap_ms", "start"), [(0.1, 0.001), (10**5, 5000)])
def test_a_search_is_as_precise_from_a_far_start(gap_ms, start):
    workload = workload_of((0, 1000, 1, ()), (gap_ms, 1000, 1, ()))
    experiment = Experiment(workload=workload, fleet=FleetSpec(workers=1), slo=Slo(slo_ttft_ms=40))
    capacity = replace(experiment, speedup=start).find_capacity().summary.capacity
    assert replace(experiment, speedup=capacity * (1 + CAPACITY_PRECISION)).run().summary.in_slo < 0.9


def test_requests_that_fit_no_pool_are_named_and_left_out_of_the_ceiling(capsys):
    flags = "simulate chat:requests=8,output=2 --workers 1 --pool-tokens 1800 --find-capacity --json"
    assert main(flags.split()) == 0
    line = json.loads(capsys.readouterr().out)
    assert line["errors"] and line["hit_rate"] == line["hit_rate_ceiling"]
    assert "--pool-tokens" in line["warnings"][0]


def test_a_tenant_flooding_at_five_times_capacity_hardly_delays_another():
    shape, fleet = "shared-prefix:prefix=0,input=8000,output=32,block=512", FleetSpec(workers=4)
    probe = Experiment(workload=load_workload(f"{shape},requests=300,rate=1"), fleet=fleet, speedup=16)
    rate = 5 * probe.find_capacity(stride=1.2).summary.capacity
    calm = load_workload(f"{shape},requests=30,rate=2,seed=1")
    flood = load_workload(f"{shape},requests={int(15 * rate)},rate={rate},seed=2")
    requests = [replace(each, hash_ids=(), tenant="calm") for each in calm.requests] + flood.requests
    both = replace(calm, requests=sorted(requests, key=lambda request: request.timestamp_ms))
    alone_ms = summary_of(calm, fleet).ttft_p50_ms

    def slowdown(**settings):
        run = Experiment(workload=both, fleet=fleet, placement=PlacementSettings(**settings)).run()
        results = [result for result in run.results if result.tenant == "calm"]
        assert len(results) == 30 and not any(result.error for result in results)
        return statistics.median(result.ttft_ms for result in results) / alone_ms

    assert slowdown(router_queue_threshold=0.01, router_queue_size=256) <= 3 < slowdown(admission="off")


def test_the_command_prints_a_line_for_each_policy(capsys):
    flags = "simulate chat:requests=60,output=20 --policy latency,dynamo --workers 2 --speedup 3 --json"
    assert main(flags.split()) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["policy"], line["workers"], line["speedup"]) for line in lines] == [
        ("latency", 2, 3),
        ("dynamo", 2, 3),
    ]
    for line in lines:
        assert 0 < line["hit_rate"] <= line["hit_rate_ceiling"] and line["in_slo"] == 1
        assert line["ttft_p99_ms"] > line["ttft_mean_ms"] > line["tpot_mean_ms"] and "capacity" not in line


def test_a_recording_supplies_the_speeds_and_whichever_sizes_were_left_out(monkeypatch, capsys):
    sizes = {"workers": 3, "limits": Limits(pool_tokens=65_536, step_tokens=512, step_requests=8)}
    slow = MockTiming(speedup_ratio=0.1)
    fit = SimpleNamespace(**sizes, describe=str, findings=[], warnings=list, timing=lambda pool_tokens: slow)
    monkeypatch.setattr("kvroute_harness.calibration.calibrate.calibrate", lambda path: fit)
    for flags in ("", "--calibrate-from file", "--calibrate-from file --workers 8"):
        assert main(f"simulate chat:requests=10,rate=0.1,output=5 --json {flags}".split()) == 0
    plain, fitted, resized = map(json.loads, capsys.readouterr().out.splitlines())
    assert (plain["workers"], fitted["workers"], resized["workers"]) == (8, 3, 8)
    assert fitted["tpot_mean_ms"] > 10 * plain["tpot_mean_ms"]


@pytest.mark.parametrize(
    "flags",
    [
        "--policy best",
        "--workers 0",
        "--prefill-workers 8",
        "--worker-speeds 1,0",
        "--pool-tokens 10",
        "--find-capacity --find-workers",
        "--speedup 0",
    ],
)
def test_the_command_names_a_wrong_flag(flags, capsys):
    assert main(["simulate", "chat:requests=5", *flags.split()]) == 1
    assert flags.split()[0] in capsys.readouterr().err
