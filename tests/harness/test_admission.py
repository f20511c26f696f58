"""Admission in the simulator, on engines that queue and do not state their limit, as vLLM does."""

import functools
import itertools
import random

import msgspec
import pytest
from msgspec.structs import replace

from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload
from kvroute_harness.workload import TraceRequest, Workload
from kvroute_router.core.admission import room
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import MockTiming

SLOW = MockTiming(speedup_ratio=0.25)
# Fourteen of these conversations fit the two pools.
AGENTS = "agents:requests=400,prefixes=1,prefix=0,context=8000,turns=10,input=64,output=4,pause=1,block=512"
ENGINES = FleetSpec(workers=2, outside_engines=True)
TIGHT = replace(ENGINES, pool_tokens=65_536)


def run_agents(count, changes="", fleet=TIGHT, workload=None, **settings):
    return Experiment(
        workload=workload or load_workload(f"{AGENTS},{changes}"),
        fleet=fleet,
        timing=SLOW,
        placement=PlacementSettings(**settings),
        agents=AgentSettings(agents=count, warm_up=20, duration=80),
    ).run()


def gain(count, changes="", **options):
    on, off = (run_agents(count, changes, admission=mode, **options).summary for mode in ("auto", "off"))
    assert not on.errors
    return on.requests_per_s / off.requests_per_s


@pytest.mark.parametrize("changes", ["", "prefix=16384,context=6000"])
def test_twice_the_agents_that_fit_get_far_more_turns_also_behind_a_system_prompt(changes):
    assert gain(28, changes) > 1.6


@pytest.mark.parametrize(
    ("count", "changes", "fleet"),
    [
        (8, "", TIGHT),
        (28, "", replace(TIGHT, host_tokens=2**18)),
        (40, "pause=15", TIGHT),
        (28, "turns=1", TIGHT),
    ],
    ids=["they fit", "they fit the host tier", "long pauses", "no one returns"],
)
def test_nothing_is_lost_where_waiting_for_room_cannot_help(count, changes, fleet):
    assert gain(count, changes, fleet=fleet) > 0.93


def test_a_host_tier_does_not_let_running_requests_overrun_the_pool():
    fleet = replace(TIGHT, host_tokens=2**18)
    on, off = (run_agents(28, "output=10", fleet, admission=mode).summary for mode in ("auto", "off"))
    assert on.ttft_p50_ms < off.ttft_p50_ms / 2 and on.requests_per_s > off.requests_per_s


def test_the_policies_that_model_peers_admit_everything_unless_told_otherwise():
    auto, off, on = (run_agents(28, policy="affinity", admission=mode) for mode in ("auto", "off", "on"))
    assert auto == off and on.summary.requests_per_s > 1.4 * off.summary.requests_per_s


def test_conversations_that_never_end_take_turns(monkeypatch):
    assert run_agents(28, "turns=100,requests=2800,input=1").summary.ttft_max_ms > 60_000
    monkeypatch.setattr(room, "TURN_AFTER_S", 10)
    monkeypatch.setattr(room, "LEAST_STAY_S", 15)
    summary = run_agents(28, "turns=100,requests=2800,input=1").summary
    assert summary.ttft_max_ms < 40_000 and summary.hit_rate > 0.6


def test_a_prompt_goes_without_room_rather_than_time_out():
    summary = run_agents(40, router_queue_timeout_secs=30).summary
    assert summary.ttft_max_ms < 40_000 and not summary.errors


def request(at_s, tokens=2000, **fields):
    fields = {"output_length": 4} | fields
    return TraceRequest(timestamp_ms=1000 * at_s, input_length=tokens, hash_ids=(), **fields)


def test_short_prompts_do_not_wait_for_room():
    agents = load_workload(AGENTS)
    short = [request(0, 100, session=1000 + number) for number in range(40)]
    mixed = [each for pair in zip(agents.requests[::10], short, strict=True) for each in pair]
    run = run_agents(28, workload=replace(agents, requests=mixed + agents.requests))
    waits_ms = [result.ttft_ms for result in run.results if result.input_tokens == 100]
    assert len(waits_ms) > 5 and max(waits_ms) < 6000 < run.summary.ttft_max_ms / 3


def replay(requests, fleet=ENGINES, **options):
    workload = Workload(name="test", requests=sorted(requests, key=lambda each: each.timestamp_ms))
    return Experiment(workload=workload, fleet=fleet, timing=SLOW, **options).run()


@functools.cache
def capacity():
    return replay(
        [request(0)] * 400, placement=PlacementSettings(policy="least-loaded")
    ).summary.requests_per_s


def flood(times, seconds, **fields):
    rng = random.Random(0)
    times_s = itertools.accumulate(rng.expovariate(times * capacity()) for _ in itertools.count())
    return [request(at_s, **fields) for at_s in itertools.takewhile(lambda at_s: at_s < seconds, times_s)]


@pytest.mark.parametrize(("times", "streamed"), [(2, True), (5, True), (5, False)])
def test_a_flood_is_served_at_capacity_refused_early_and_kept_from_another_tenant(times, streamed):
    trickle = [request(second + 0.5, tenant="calm", streamed=streamed) for second in range(45)]
    results = replay(flood(times, 45, patience_s=20, streamed=streamed) + trickle).results
    assert sum(not r.error and 20 <= r.ended_at_s < 45 for r in results) / 25 > 0.9 * capacity()
    unserved = [r for r in results if r.error and r.arrived_at_s >= 20]
    assert sum(r.error == "overloaded" and r.ended_at_s - r.arrived_at_s < 5 for r in unserved) > 0.9 * len(
        unserved
    )
    idle_ms = replay([request(0)]).summary.ttft_mean_ms
    # The end of an unstreamed prefill is only predicted, so a batch may be sent a step too early.
    most_ms = (3 if streamed else 4) * idle_ms
    assert max(r.ttft_ms for r in results if r.tenant == "calm" and r.arrived_at_s >= 20) < most_ms


def test_fewer_run_at_once_when_a_flood_makes_replies_slower_than_clients_will_wait():
    # With a prefill in every step, such a reply takes 25 s.
    results = replay(flood(2, 50, patience_s=20, output_length=64)).results
    assert sum(not r.error and 25 <= r.ended_at_s < 50 for r in results) / 25 > 0.7 * capacity()


def test_clients_that_leave_at_once_do_not_lower_how_many_run():
    results = replay(
        flood(2, 40, patience_s=20, output_length=20) + flood(1, 40, patience_s=3, output_length=20)
    )
    assert max(r.tpot_ms or 0 for r in results.results if r.arrived_at_s > 25) > 300


def test_a_burst_is_served_whole_also_soon_after_a_flood_and_a_short_prompt_passes_it():
    burst = [request(60 + number / 200) for number in range(1000)]
    results = replay([*flood(3, 20, patience_s=20), *burst, request(70, 50)]).results
    assert any(r.error == "overloaded" for r in results)
    assert not any(r.error for r in results if r.arrived_at_s >= 60)
    assert results[-1].ttft_ms < 1000 and max(r.ttft_ms or 0 for r in results) > 60_000


def test_a_closed_loop_is_never_refused():
    summary = replay([request(0)], agents=AgentSettings(agents=512, duration=90)).summary
    assert not summary.errors and summary.requests_per_s > 0.9 * capacity()


def test_the_times_of_paced_requests_can_be_written_as_json():
    assert msgspec.json.encode(replay(flood(3, 25)).results)


def test_queue_limits_hold_also_where_they_equal_those_of_the_threshold():
    limits = PlacementSettings(router_queue_size=1024, router_queue_timeout_secs=60)
    errors = replay([request(0)] * 1300, placement=limits).summary.errors
    assert errors.keys() == {"queue_full", "queue_timeout"}


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("keys", [200, 2000])
def test_a_flood_from_many_keys_is_shed_as_early_as_from_one(keys, streamed):
    rng, requests = random.Random(0), flood(5, 40, patience_s=20, streamed=streamed)
    results = replay([replace(each, tenant=str(rng.randrange(keys))) for each in requests]).results
    assert sum(not r.error and 20 <= r.ended_at_s < 40 for r in results) / 20 > 0.9 * capacity()
    unserved = [r for r in results if r.error and r.arrived_at_s >= 20]
    early = [r for r in unserved if r.error == "overloaded" and r.ended_at_s - r.arrived_at_s < 5]
    assert len(early) > 0.9 * len(unserved)


def test_turns_are_taken_also_while_the_admitted_keep_the_workers_busy(monkeypatch):
    monkeypatch.setattr(room, "TURN_AFTER_S", 10)
    monkeypatch.setattr(room, "LEAST_STAY_S", 5)
    monkeypatch.setattr(room, "LEAST_SAVED_PREFILLS", 2)
    fleet = replace(TIGHT, host_tokens=2**16)
    workload = load_workload(f"{AGENTS},turns=100,requests=4000,input=1,output=24,pause=0.1")
    summary = run_agents(32, fleet=fleet, workload=workload).summary
    assert summary.ttft_max_ms < 40_000 and summary.hit_rate > 0.55 and not summary.errors
