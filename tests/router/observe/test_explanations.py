import asyncio
import functools
import gc
import inspect
import json
import logging
import random
import tracemalloc
from itertools import takewhile

import prometheus_client
import pytest
from msgspec.structs import replace

from kvroute_protocols.blocks import ID_BYTES, hash_blocks, pack_tokens, root_id, split_ids
from kvroute_protocols.messages import EventBatch, Heartbeat, Sampling
from kvroute_router.errors import RequestError
from kvroute_router.observe.calls import Call
from kvroute_router.observe.counts import count_call, count_request
from kvroute_router.observe.explanation import Misses, Summary
from kvroute_router.observe.history import History, Totals
from kvroute_router.observe.instruments import Histogram
from kvroute_router.observe.past_blocks import PastBlocks
from kvroute_router.observe.placement import DecisionCapture
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_worker.models import builtin_model
from tests.support.fleet import MODEL, Fleet, read_all, tokens
from tests.support.memory_network import MemoryNetwork
from tests.support.tap import Tap, drop
from tests.support.virtual_time import run_virtual
from tests.support.waiting import eventually


def in_virtual_fleet(test):
    """The test's first argument is a fleet on a virtual clock."""

    async def run(**parameters):
        async with Fleet() as fleet:
            await test(fleet, **parameters)

    wrapper = functools.wraps(test)(lambda **parameters: run_virtual(run(**parameters)))
    wrapper.__signature__ = inspect.signature(functools.partial(test, None))
    return wrapper


async def record_of(router, generation):
    return json.loads(await router.monitor.find(generation.request.request_id))


async def explained(fleet, *args, **kwargs):
    record = await record_of(fleet.router, await fleet.ask(*args, **kwargs))
    assert record["cached_tokens"] + sum(record["misses"].values()) == record["prompt_tokens"]
    return record


def causes(record):
    return {cause: count for cause, count in record["misses"].items() if count}


@in_virtual_fleet
async def test_a_first_prompt_is_new_and_a_repeat_misses_only_its_tail(fleet):
    await fleet.add_router()
    await fleet.add_mock_workers(2)
    assert causes(await explained(fleet, tokens(100))) == {"new": 96, "tail": 4}
    assert causes(await explained(fleet, tokens(100))) == {"tail": 4}
    assert causes(await explained(fleet, tokens(96))) == {"tail": 16}
    assert causes(await explained(fleet, tokens(1))) == {"tail": 1}
    assert causes(await explained(fleet, tokens(100) + tokens(40, seed=1))) == {"new": 32, "tail": 12}


@in_virtual_fleet
async def test_what_a_full_pool_pushed_out_is_evicted_even_if_another_router_sent_it(fleet):
    await fleet.add_router()
    other = await fleet.add_router()
    await fleet.add_mock_workers(1, num_blocks=16)
    await fleet.ask(tokens(100), router=other)
    await fleet.ask(tokens(200, seed=1), router=other)
    await fleet.check()
    record = await explained(fleet, tokens(100) + tokens(30, seed=2))
    assert (record["cached_tokens"], causes(record)) == (48, {"evicted": 48, "new": 32, "tail": 2})


@in_virtual_fleet
async def test_what_died_with_its_worker_is_evicted(fleet):
    await fleet.add_router()
    first, _ = await fleet.add_mock_workers(2)
    await fleet.ask(tokens(100), worker_id=first.id)
    await fleet.kill(first)
    await fleet.check()
    assert causes(await explained(fleet, tokens(100))) == {"evicted": 96, "tail": 4}


@in_virtual_fleet
async def test_a_prediction_that_lost_events_made_wrong_is_stale(fleet):
    await fleet.add_router()
    (worker,) = await fleet.add_mock_workers(1)
    await fleet.ask(tokens(100))
    taps = Tap(fleet.bus, EventBatch, drop), Tap(fleet.bus, Heartbeat, drop)
    worker.clear_cache()
    record = await explained(fleet, tokens(100))
    assert (record["predicted_cached_tokens"], causes(record)) == (96, {"stale": 96, "tail": 4})
    for tap in taps:
        tap.stop()
    fleet.excuse_predictions("events were dropped")


@pytest.mark.parametrize("reason", ["cost", "busy", "cordoned", "not_named", "too_small"])
@in_virtual_fleet
async def test_a_prefix_on_a_worker_that_was_passed_over_is_elsewhere_with_the_reason(fleet, reason):
    policy = "round-robin" if reason == "cost" else "dynamo"
    router = await fleet.add_router(policy=policy, active_decode_blocks_threshold=0.2)
    (holder,) = await fleet.add_mock_workers(1, num_blocks=32)
    (other,) = await fleet.add_mock_workers(1)
    await fleet.ask(tokens(100), worker_id=holder.id)
    load = await fleet.start(tokens(200, seed=1), 50, worker_id=holder.id) if reason == "busy" else None
    router.controls.cordon(holder.id, reason == "cordoned")
    named = other.id if reason == "not_named" else None
    record = await explained(fleet, tokens(100), 500 if reason == "too_small" else 4, worker_id=named)
    assert (record["worker"], causes(record)) == (other.id, {"elsewhere": 96, "tail": 4})
    assert record["elsewhere"] == {"worker": holder.id, "cached_tokens": 96, "reason": reason}
    assert record["filtered"] == ([] if reason in ("cost", "busy") else [record["elsewhere"]])
    if load:
        await read_all(load)


@in_virtual_fleet
async def test_a_worker_that_is_left_out_is_credited_only_with_the_blocks_that_it_would_reuse(fleet):
    router = await fleet.add_router()
    holder, _ = await fleet.add_mock_workers(2)
    await fleet.ask(tokens(100), worker_id=holder.id)
    router.controls.cordon(holder.id, True)
    table = router.placer.table
    table.dropped_blocks[:], table.has_shortened_hits = 1, True
    record = await explained(fleet, tokens(100))
    assert record["filtered"] == [{"worker": holder.id, "cached_tokens": 80, "reason": "cordoned"}]


@in_virtual_fleet
async def test_causes_are_those_of_the_moment_of_placement(fleet):
    router = await fleet.add_router()
    first, second, third = await fleet.add_mock_workers(3, num_blocks=32)
    router.controls.cordon(third.id, True)
    slow = await fleet.start(tokens(100), 300, worker_id=first.id)
    running = await record_of(router, slow)
    assert (running["outcome"], running["misses"], running["chosen"]) == ("running", None, first.id)
    router.controls.cordon(third.id, False)
    await fleet.ask(tokens(100), worker_id=second.id)
    await fleet.ask(tokens(490, seed=1), worker_id=second.id)
    assert slow.finish is None
    record = await record_of(router, await read_all(slow))
    assert causes(record) == {"new": 96, "tail": 4}
    assert [each["reason"] for each in record["filtered"]] == ["not_named", "cordoned"]


@pytest.mark.parametrize("seed", range(8))
@in_virtual_fleet
async def test_causes_agree_with_reading_every_pool(fleet, seed):
    rng, once_cached, seen = random.Random(seed), set(), set()
    await fleet.add_router(policy="random")
    workers = await fleet.add_mock_workers(3, num_blocks=12, block_size=4, speedup=0)
    for _ in range(60):
        prompt = [token for _ in range(8) for token in [rng.random() < 0.15] * 4][: rng.randint(1, 32)]
        ids = split_ids(hash_blocks(root_id(MODEL, 4), pack_tokens(prompt[:-1]), 4))
        pools = [{block for _, block in worker.cache.contents()} for worker in workers]
        once_cached = once_cached.union(*pools)
        *held, known = (4 * len(list(takewhile(pool.__contains__, ids))) for pool in [*pools, once_cached])
        record = await explained(fleet, prompt, 1)
        assert record["misses"] == {
            "stale": 0,
            "elsewhere": max(held) - record["cached_tokens"],
            "unusable": 0,
            "disabled": 0,
            "evicted": known - max(held),
            "new": 4 * len(ids) - known,
            "tail": len(prompt) - 4 * len(ids),
        }
        seen |= causes(record).keys()
        await eventually(fleet.check_index)
    assert seen == {"elsewhere", "evicted", "new", "tail"}


@in_virtual_fleet
async def test_a_large_fleet_shows_its_eight_cheapest_with_the_winner_and_the_longest_prefix(fleet):
    router = await fleet.add_router(policy="round-robin")
    workers = await fleet.add_mock_workers(20)
    holder = (await explained(fleet, tokens(100)))["worker"]
    record = await explained(fleet, tokens(100))
    shown = {each["worker"]: each for each in record["candidates"]}
    assert (len(shown), record["num_candidates"]) == (8, len(workers))
    assert shown[holder]["cached_tokens"] == 96 and record["worker"] in shown

    router.controls.switch_policy("dynamo")
    record = await explained(fleet, tokens(100))
    costs = [each["cost"] for each in record["candidates"]]
    assert costs == sorted(costs) == sorted(fleet.traces[-1].decision.costs)[:8]
    assert costs == [pytest.approx(sum(each["terms"].values())) for each in record["candidates"]]


@in_virtual_fleet
async def test_a_remote_prefill_is_explained_by_the_choice_of_its_prefill_worker(fleet):
    await fleet.add_router(min_remote_prefill_tokens=1)
    network = MemoryNetwork()
    (prefill,) = await fleet.add_mock_workers(1, role="prefill", network=network)
    (decode,) = await fleet.add_mock_workers(1, role="decode", network=network)
    record = await explained(fleet, tokens(100))
    assert (record["chosen"], record["worker"], causes(record)) == (
        prefill.id,
        decode.id,
        {"new": 96, "tail": 4},
    )
    assert record["filtered"] == [{"worker": decode.id, "cached_tokens": 0, "reason": "role"}]


@in_virtual_fleet
async def test_a_worker_with_other_files_is_listed_as_kept_apart(fleet):
    await fleet.add_router()
    await fleet.add_mock_workers(1)
    files = replace(builtin_model.FILES, chat_templates={})
    model = replace(builtin_model.builtin_card(MODEL), files_digest=files.digest())
    (odd,) = await fleet.add_mock_workers(1, files=files, model=model)
    record = await explained(fleet, tokens(100))
    assert record["filtered"] == [{"worker": odd.id, "cached_tokens": 0, "reason": "kept_apart"}]


@in_virtual_fleet
async def test_a_migration_is_recorded_counted_and_logged(fleet, caplog):
    router = await fleet.add_router()
    workers = {worker.id: worker for worker in await fleet.add_mock_workers(2)}
    generation = await fleet.start(tokens(100), 40)
    await generation.wait(5)
    dead = generation.trace.worker_id
    await fleet.kill(workers[dead])
    record = await record_of(router, await read_all(generation))
    assert [move["from_worker"] for move in record["migrations"]] == [dead] == [record["chosen"]]
    assert record["worker"] != dead and record["output_tokens"] == 40
    assert b'migration_type="ongoing_request",model="m"} 1.0' in await router.whole.metrics()
    (line,) = [each for each in caplog.records if each.name.endswith("monitor")]
    assert (line.levelno, line.request_id) == (logging.WARNING, record["id"])


@in_virtual_fleet
async def test_a_refused_request_has_a_record_and_its_wait(fleet):
    router = await fleet.add_router(router_queue_threshold=0.01, router_queue_size=1)
    await fleet.add_mock_workers(1)
    first = await fleet.start(tokens(2000))
    waiting = asyncio.create_task(explained(fleet, tokens(100, seed=1)))
    await eventually(lambda: router.leases.waiting)
    with pytest.raises(RequestError):
        await fleet.start(tokens(100, seed=2))
    (refused,) = router.monitor.recent(5)
    assert (refused.outcome, refused.error, refused.misses) == ("error", "queue_full", None)
    await read_all(first)
    assert (await waiting)["queue_ms"] == pytest.approx((await record_of(router, first))["ttft_ms"], abs=1)


@in_virtual_fleet
async def test_any_router_finds_anothers_record_until_it_is_pushed_out(fleet):
    first, second = await fleet.add_router(explained_requests=2), await fleet.add_router()
    await fleet.add_mock_workers(1)
    oldest = await fleet.ask(tokens(10))
    assert await record_of(second, oldest) == await record_of(first, oldest)
    assert (await record_of(second, oldest))["router"] == first.id
    await fleet.ask(tokens(10))
    await fleet.ask(tokens(10))
    assert await second.monitor.find(oldest.request.request_id) is None


@in_virtual_fleet
async def test_a_cordon_holds_on_every_router_and_across_restarts_until_it_is_released(fleet):
    first, second = await fleet.add_router(), await fleet.add_router()
    cordoned, other = await fleet.add_mock_workers(2)
    await fleet.ask(tokens(100), worker_id=cordoned.id)

    def is_everywhere(state):
        return {router.membership.members[cordoned.id].state for router in fleet.routers} == {state}

    first.controls.cordon(cordoned.id, True)
    await eventually(lambda: is_everywhere("cordoned"))
    assert (await fleet.ask(tokens(100), router=second)).trace.worker_id == other.id
    await fleet.remove_router(first)
    late = await fleet.add_router()
    await eventually(lambda: is_everywhere("cordoned"), 1.1)
    await fleet.kill(cordoned)
    await fleet.add_mock_workers(1, worker_id=cordoned.id)
    assert is_everywhere("cordoned")
    late.controls.cordon(cordoned.id, False)
    await asyncio.sleep(5)
    assert is_everywhere("serving")


async def test_a_request_is_sent_before_its_placement_is_captured(fleet, monkeypatch):
    router = await fleet.add_router()
    await fleet.add_mock_workers(2)
    take, attempts_sent = DecisionCapture.take, []

    def take_and_look(*arguments):
        attempts_sent.append(router.dispatch.num_attempts)
        return take(*arguments)

    monkeypatch.setattr(DecisionCapture, "take", take_and_look)
    request = TokenRequest(request_id="r", prompt=pack_tokens(tokens(100)), sampling=Sampling(max_tokens=4))
    await read_all(await router.pipeline.own.generate(router.catalog.get(MODEL), request))
    assert attempts_sent == [1]
    assert json.loads(await router.monitor.find("r"))["num_candidates"] == 2


async def test_records_keep_no_prompt_alive(fleet):
    router = await fleet.add_router()
    await fleet.add_mock_workers(12, speedup=0, block_size=512, num_blocks=256)
    router.monitor.listeners.remove(fleet.traces.append)
    prompt = pack_tokens(tokens(100_000))

    async def ask(count):
        for number in range(count):
            copy = bytes(bytearray(prompt))
            request = TokenRequest(
                request_id=f"{count}-{number}", prompt=copy, sampling=Sampling(max_tokens=1)
            )
            await read_all(await router.pipeline.own.generate(router.catalog.get(MODEL), request))
        await fleet.check()
        await eventually(lambda: not router.monitor._unrecorded)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    await ask(1)
    tracemalloc.start()
    try:
        before, after = await ask(2), await ask(20)
    finally:
        tracemalloc.stop()
    assert len(router.monitor.recent(100)) == 23 and not router.monitor.running
    assert (after - before) / 20 < 10_000


@pytest.mark.parametrize("length", [10, 30, 50])
def test_a_full_table_forgets_old_blocks_and_invents_none(length):
    rng, past = random.Random(0), PastBlocks(4096)
    old, recent, unknown = (rng.randbytes(length * ID_BYTES) for _ in range(3))
    past.add(old)
    assert past.depth(old + unknown) == length
    for _ in range(100):
        past.add(rng.randbytes(1000 * ID_BYTES))
    past.add(recent)
    past.add(rng.randbytes(1000 * ID_BYTES))
    assert past.depth(old) == past.depth(unknown) == 0
    assert length - 3 <= past.depth(recent + unknown) <= length


def test_past_blocks_are_kept_while_their_table_grows_to_its_limit():
    rng, past = random.Random(0), PastBlocks(3_000_000)
    chains = [rng.randbytes(20 * ID_BYTES) for _ in range(500)]
    for chain in chains:
        past.add(chain)
    first_size = past._size
    for _ in range(8):
        past.add(rng.randbytes(30_000 * ID_BYTES))
    assert (first_size, past._size) == (375_000, 3_000_000)
    assert min(map(past.depth, chains)) >= 15


def test_histograms_read_as_those_of_prometheuss_own_client():
    rng, bounds = random.Random(0), (0, 1, 2.5, 16)
    ours, theirs = (
        Histogram("h", "", ("model",), bounds),
        prometheus_client.Histogram("h", "", ["model"], buckets=bounds, registry=None),
    )
    ours.start(("m",))
    for _ in range(200):
        value = rng.choice([*bounds, rng.uniform(0, 20)])
        ours.observe(("m",), value)
        theirs.labels("m").observe(value)
    assert ours.family().samples == [each for each in theirs.collect()[0].samples if each.name != "h_created"]


def test_history_keeps_five_minutes_and_totals_the_last_one():
    history = History(now=1000.0)
    fields = dict.fromkeys(Summary.__struct_fields__) | {
        "prompt_tokens": 100,
        "output_tokens": 11,
        "migrations": [],
        "continuations": [],
    }
    for second in range(400):
        misses = Misses(stale=0, elsewhere=10, evicted=0, new=80 if second < 300 else 20, tail=5)
        summary = Summary(**fields | {"misses": misses, "ttft_ms": second, "duration_ms": second + 50})
        history.add_request(summary, count_request(summary), 1000.0 + second)
        call = Call(request_id="", path="", status=200)
        history.add_call(call, count_call(call), 1000.0 + second)
    minute = Totals([history], 400.0).last_minute()
    assert (minute.requests / minute.seconds, minute.hit_rate, minute.possible_hit_rate) == (1, 0.65, 0.75)
    assert (minute.ttft_p50_ms, minute.ttft_p99_ms, minute.tpot_p50_ms) == (370, 399, 5)
    assert [each.requests for each in Totals([history], 410.0).series()] == [2] * 145 + [0] * 5
    assert Totals([history], 500.0).last_minute().hit_rate is None
