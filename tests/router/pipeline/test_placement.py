"""Where requests go, and that what was booked for them is given back."""

import asyncio
from collections import Counter

import msgspec
import pytest

from kvroute_protocols.blocks import derive_salt
from kvroute_protocols.messages import Cancel, EventBatch, Generate, Heartbeat, Sampling
from kvroute_protocols.peer_messages import BookingNews
from kvroute_router.errors import RequestError
from kvroute_router.fleet.replicas import ENDS_WAIT_S
from kvroute_worker.models import builtin_model
from tests.support.fleet import MODEL, Fleet, read_all, tokens
from tests.support.tap import Tap, drop, once
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually

BLOCK = 16
POLICIES = ["dynamo", "latency"]


def spread(generations):
    return sorted(Counter(generation.trace.worker_id for generation in generations).values())


def active_requests(router):
    return sum(worker.active_requests for worker in router.status.workers())


async def refusal(awaitable):
    with pytest.raises(RequestError) as caught:
        await awaitable
    return caught.value


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 4 * BLOCK])
@on_virtual_time
async def test_prompts_at_block_edges_hit_all_but_their_last_token(length):
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(3)
        cold, warm = [await fleet.ask(tokens(length), 1) for _ in range(2)]
        assert warm.tokens == cold.tokens
        assert (cold.trace.cached_tokens, warm.trace.cached_tokens) == (0, (length - 1) // BLOCK * BLOCK)


@on_virtual_time
async def test_a_follow_up_goes_to_its_history_and_reuses_the_generated_blocks():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(4)
        first = await fleet.ask(tokens(40), 41)
        second = await fleet.ask(tokens(40) + first.tokens + tokens(10, seed=1))
        assert (second.trace.worker_id, second.trace.cached_tokens) == (first.trace.worker_id, 80)


@on_virtual_time
async def test_equal_tokens_match_only_under_the_same_prefix_model_and_salt():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers()
        await fleet.add_mock_workers(model="other.* >\n")
        tail = tokens(64, seed=9)
        variants = [
            (tokens(BLOCK) + tail, {}),
            (tokens(BLOCK, seed=1) + tail, {}),
            (tokens(BLOCK) + tail, {"model": "other.* >\n"}),
            (tokens(BLOCK) + tail, {"salt": derive_salt("ab", "c")}),
            (tokens(BLOCK) + tail, {"salt": derive_salt("a", "bc")}),
        ]
        for expected in (0, 64):
            for prompt, fields in variants:
                assert (await fleet.ask(prompt, **fields)).trace.cached_tokens == expected


@on_virtual_time
async def test_workers_of_one_model_may_differ_in_block_size():
    async with Fleet() as fleet:
        await fleet.add_router()
        workers = [(await fleet.add_mock_workers(block_size=size))[0] for size in (16, 24)]
        for seed, (worker, cached) in enumerate(zip(workers, (112, 96), strict=True)):
            await fleet.ask(tokens(115, seed), worker_id=worker.id)
            again = await fleet.ask(tokens(115, seed))
            assert (again.trace.worker_id, again.trace.cached_tokens) == (worker.id, cached)


@on_virtual_time
async def test_a_worker_with_another_template_is_kept_apart_until_the_others_are_gone():
    async with Fleet() as fleet:
        await fleet.add_router()
        [first] = await fleet.add_mock_workers()
        files = msgspec.structs.replace(builtin_model.FILES, chat_templates={"default": "other"})
        card = msgspec.structs.replace(builtin_model.builtin_card(MODEL), files_digest=files.digest())
        [second] = await fleet.add_mock_workers(model=card, files=files)
        replies = await asyncio.gather(*(fleet.ask(tokens(50, seed)) for seed in range(6)))
        assert {reply.trace.worker_id for reply in replies} == {first.id}
        assert [worker.state for worker in fleet.router.status.workers()] == ["serving", "kept_apart"]
        await fleet.kill(first)
        await eventually(fleet.check_index)
        assert (await fleet.ask(tokens(50))).trace.worker_id == second.id


@pytest.mark.parametrize(("prefix", "seen"), [(None, 1), ("test", 2), ("", 4)])
@on_virtual_time
async def test_namespaces_match_exactly_unless_a_prefix_is_given(prefix, seen):
    async with Fleet() as fleet:
        await fleet.add_router(namespace_prefix=prefix)
        for namespace in ("test", "test.v2", "*", "other >"):
            await fleet.add_mock_workers(namespace=namespace)
        replies = await asyncio.gather(*(fleet.ask(tokens(50, seed)) for seed in range(8)))
        assert len(fleet.router.status.workers()) == len(spread(replies)) == seen


@on_virtual_time
async def test_the_modes_that_ignore_the_cache():
    async with Fleet() as fleet:
        workers = await fleet.add_mock_workers(3)
        turns, chance, direct = [
            await fleet.add_router(router_mode=mode) for mode in ("round-robin", "random", "direct")
        ]
        order = [(await fleet.ask(tokens(100), router=turns)).trace.worker_id for _ in range(9)]
        assert len(set(order)) == 3 and order == order[:3] * 3
        drawn = [(await fleet.ask(tokens(100), router=chance)).trace.worker_id for _ in range(60)]
        assert min(Counter(drawn).values()) >= 10 and drawn != drawn[:3] * 20
        named = await fleet.ask(tokens(100), router=direct, worker_id=workers[1].id)
        assert named.trace.worker_id == workers[1].id
        assert (await refusal(fleet.ask(tokens(100), router=direct))).status == 400
        assert (await refusal(fleet.ask(tokens(100), router=direct, worker_id=999))).status == 404


@pytest.mark.parametrize("policy", POLICIES)
@on_virtual_time
async def test_bursts_and_trickles_spread_without_any_load_report(policy):
    async with Fleet() as fleet:
        await fleet.add_router(policy=policy, liveness_timeout=600)
        await fleet.add_mock_workers(4)
        frozen = Tap(fleet.bus, Heartbeat, lambda beat: None if beat.beat == 1 else ())
        burst = spread(await asyncio.gather(*(fleet.ask(tokens(200, seed)) for seed in range(100))))
        assert len(burst) == 4 and burst[0] >= 20 and burst[-1] <= 30
        assert len(spread([await fleet.ask(tokens(200, 100 + seed)) for seed in range(100)])) == 4

        load = [await fleet.start(tokens(200, 200 + seed), 300) for seed in range(40)]
        [newcomer] = await fleet.add_mock_workers()
        burst = await asyncio.gather(*(fleet.ask(tokens(200, 300 + seed)) for seed in range(50)))
        assert 10 <= sum(reply.trace.worker_id == newcomer.id for reply in burst) <= 30
        frozen.stop()
        await asyncio.gather(*map(read_all, load))


@on_virtual_time
async def test_a_prompt_counts_as_cached_where_it_was_sent_before_any_event_arrives():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers()
        Tap(fleet.bus, EventBatch, lambda batch: [0.5])
        prompts = [tokens(4000) + tokens(20, 10 + n) for n in range(8)]
        replies = await asyncio.gather(*(fleet.ask(prompt, 1) for prompt in prompts))
        assert [reply.trace.predicted_cached_tokens for reply in replies] == [0] + [4000] * 7
        assert fleet.router.placer.index.num_blocks == 0
        assert (await fleet.ask(prompts[0], 1)).trace.predicted_cached_tokens == 4016

        Tap(fleet.bus, Generate, drop)
        for generation in [await fleet.start(tokens(4000, 99) + tokens(20, n)) for n in range(8)]:
            generation.close()
        model = fleet.router.catalog.get(MODEL)
        assert (await fleet.router.leases.preview(model, generation.request)).cached_tokens == 0


@on_virtual_time
async def test_a_prompt_too_big_for_a_pool_goes_to_a_larger_one_or_is_refused():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(num_blocks=16)
        error = await refusal(fleet.ask(tokens(20 * BLOCK)))
        assert (error.status, error.code) == (400, "context_length_exceeded")
        assert (await fleet.ask(tokens(10))).finish == "length"
        [large] = await fleet.add_mock_workers(num_blocks=64)
        replies = await asyncio.gather(*(fleet.ask(tokens(20 * BLOCK, seed)) for seed in (1, 2, 3)))
        assert {reply.trace.worker_id for reply in replies} == {large.id}


@on_virtual_time
async def test_generations_that_outgrow_the_pool_together_all_equal_their_references():
    async with Fleet() as fleet:
        await fleet.add_router()
        [small], [roomy] = await fleet.add_mock_workers(num_blocks=16), await fleet.add_mock_workers()
        crowded = await asyncio.gather(*(fleet.ask(tokens(20, n), 100, worker_id=small.id) for n in range(8)))
        for n, reply in enumerate(crowded):
            assert reply.tokens == (await fleet.ask(tokens(20, n), 100, worker_id=roomy.id)).tokens
        assert small.counters.preemptions > 0


@on_virtual_time
async def test_a_conversation_returns_from_the_host_tier_as_predicted():
    async with Fleet() as fleet:
        await fleet.add_router()
        [worker] = await fleet.add_mock_workers(num_blocks=8, num_host_blocks=32)
        first = await fleet.ask(tokens(100), 8)
        await fleet.ask(tokens(120, seed=1), 8)
        again = await fleet.ask(tokens(100), 8)
        assert (again.tokens, again.trace.cached_tokens) == (first.tokens, 96)
        assert again.trace.decision.candidates.host_tokens.tolist() == [96]
        assert worker.counters.restored_blocks == 6


@on_virtual_time
async def test_a_stream_counts_as_one_request_for_as_long_as_it_runs():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(2, speedup=0.01)
        stream = await fleet.start(tokens(50), 2000)
        assert active_requests(fleet.router) == 1
        Tap(fleet.bus, Generate, once(()))
        retried = await fleet.ask(tokens(50, seed=1))
        assert retried.trace.retries == 1
        while stream.finish is None:
            assert active_requests(fleet.router) == 1
            await stream.wait(len(stream.tokens))
        assert stream.trace.ended_at_s > 15 * 60


@pytest.mark.parametrize("fault", ["none", "cancel overtakes", "cancel lost", "cleanup raises"])
@on_virtual_time
async def test_a_cancelled_request_stops_within_a_second(fault):
    def explode(message):
        raise OSError("the bus broke")

    async with Fleet() as fleet:
        await fleet.add_router()
        [worker] = await fleet.add_mock_workers()
        Tap(fleet.bus, Generate, lambda request: [0.1] if fault == "cancel overtakes" else None)
        Tap(
            fleet.bus,
            Cancel,
            {"cancel lost": drop, "cleanup raises": explode}.get(fault, lambda cancel: None),
        )
        stream = await fleet.start(tokens(50), 10_000)
        if fault != "cancel overtakes":
            await stream.wait(3)
        if fault == "cleanup raises":
            with pytest.raises(OSError, match="broke"):
                stream.close()
        stream.close()
        await asyncio.sleep(1)
        fleet.check_zero()
        assert (worker.counters.output_tokens == 0) == (fault == "cancel overtakes")
        assert [trace.outcome for trace in fleet.traces] == ["cancelled"]


@on_virtual_time
async def test_overload_fills_the_queue_to_its_bound_and_refuses_the_rest_at_once():
    async with Fleet() as fleet:
        router = await fleet.add_router(router_queue_threshold=0.1, router_queue_size=5)
        await fleet.add_mock_workers(num_blocks=4096)
        await fleet.ask(tokens(2000))
        # Every other prompt is half cached; the cold ones must get their turn all the same.
        prompts = [tokens(2000, n % 2 * n) + tokens(2000, 100 + n) for n in range(30)]
        tasks = [asyncio.create_task(fleet.ask(prompt)) for prompt in prompts]
        await asyncio.sleep(0.001)
        queue = router.catalog.get(MODEL).queue
        assert len(queue) == 5
        assert {(task.exception().status, task.exception().retry_after_s) for task in tasks[6:]} == {(503, 1)}
        tasks[3].cancel()
        await asyncio.sleep(0)
        assert len(queue) == 4
        served = await asyncio.gather(*tasks[:3], *tasks[4:6])
        starts = [reply.trace.placed_at_s for reply in served]
        assert starts == sorted(set(starts))


@pytest.mark.parametrize("sync", [True, False])
@on_virtual_time
async def test_routers_place_by_each_others_load(sync):
    async with Fleet() as fleet:
        routers = [await fleet.add_router(router_replica_sync=sync) for _ in range(2)]
        await fleet.add_mock_workers(4)
        await asyncio.sleep(1)
        streams = []
        for seed in range(100):
            streams.append(await fleet.start(tokens(100, seed), 200, router=routers[seed % 2]))
            await asyncio.sleep(0.0001)
        assert [active_requests(router) for router in routers] == [100 if sync else 50] * 2
        assert spread(streams)[0] >= 20 and spread(streams)[-1] <= 30
        await asyncio.gather(*map(read_all, streams))


@on_virtual_time
async def test_a_dead_routers_work_stops_and_its_load_is_dropped():
    async with Fleet() as fleet:
        doomed = await fleet.add_router()
        [worker] = await fleet.add_mock_workers()
        news = Tap(fleet.bus, BookingNews)
        stream = await fleet.start(tokens(100), 10_000)
        await stream.wait(200)
        assert news.seen and not any(each.booked or each.live for each in news.seen), (
            "alone, it shares nothing"
        )
        survivor = await fleet.add_router()
        await eventually(lambda: active_requests(survivor) == 1)
        await fleet.remove_router(doomed)
        await eventually(
            fleet.check_zero, doomed.settings.liveness_timeout + worker._announcer._interval_s + 0.1
        )


@on_virtual_time
async def test_a_lost_release_between_routers_is_repaired():
    async with Fleet() as fleet:
        _, other = await fleet.add_router(), await fleet.add_router()
        await fleet.add_mock_workers()
        await asyncio.sleep(1)
        Tap(fleet.bus, BookingNews, once((), lambda news: news.released))
        await fleet.ask(tokens(100))
        await asyncio.sleep(2 * ENDS_WAIT_S)
        assert active_requests(other) == 1
        await eventually(fleet.check_zero, 1)


@on_virtual_time
async def test_an_end_travels_with_the_next_booking_and_is_taken_to_come_before_it():
    async with Fleet() as fleet:
        _, other = await fleet.add_router(), await fleet.add_router()
        await fleet.add_mock_workers(speedup=0)
        await asyncio.sleep(1.01)
        news = Tap(fleet.bus, BookingNews)
        await fleet.ask(tokens(100))
        await asyncio.sleep(0.001)
        await fleet.ask(tokens(100) + tokens(50, 1))
        await asyncio.sleep(ENDS_WAIT_S + 0.001)
        told = [(len(each.booked), each.released) for each in news.seen if each.live is None]
        assert told == [(1, []), (1, [0]), (0, [1])] and active_requests(other) == 0
        # The other router has seen the pause between the two turns end.
        (pause,) = other.placer.ledger.sessions.pauses[MODEL, False]._samples
        assert pause.length_s < ENDS_WAIT_S


@on_virtual_time
async def test_a_router_that_stops_first_tells_of_its_last_ends():
    async with Fleet() as fleet:
        leaving, other = await fleet.add_router(), await fleet.add_router()
        await fleet.add_mock_workers(speedup=0)
        await asyncio.sleep(1.01)
        await fleet.ask(tokens(100))
        await fleet.remove_router(leaving)
        await asyncio.sleep(0.001)
        assert active_requests(other) == 0


@pytest.mark.parametrize("allowed", [True, False])
@on_virtual_time
async def test_a_pinned_prompt_outlasts_eviction_if_the_router_allows_pins(allowed):
    async with Fleet() as fleet:
        await fleet.add_router(enable_cache_control=allowed)
        await fleet.add_mock_workers(num_blocks=32)
        await fleet.ask(tokens(100))
        await fleet.ask(tokens(100), pin_ttl_s=300)
        for seed in range(1, 10):
            await fleet.ask(tokens(100, seed))
        assert (await fleet.ask(tokens(100))).trace.cached_tokens == (96 if allowed else 0)
        await asyncio.sleep(301)


@pytest.mark.parametrize("events", [True, False])
@on_virtual_time
async def test_nothing_piles_up_while_prompts_and_workers_come_and_go(events):
    async with Fleet() as fleet:
        router = await fleet.add_router(use_kv_events=events, router_ttl_secs=1)
        await fleet.add_mock_workers(2, num_blocks=32, speedup=0)
        burst = 125
        for cycle in range(100):
            await fleet.add_mock_workers(num_blocks=32, speedup=0)
            await asyncio.gather(*(fleet.ask(tokens(40, burst * cycle + n), 1) for n in range(burst)))
            fleet.check_predictions()
            fleet.traces.clear()
            await fleet.workers.pop(0).close()
            await asyncio.sleep(1)
            assert router.placer.index.num_nodes <= router.placer.index.num_blocks <= 3 * 32
            assert router.placer.unconfirmed.trie.num_entries <= 2 * burst
        assert len(router.placer.table.by_row) <= 4 and len(router.placer.index.digests) <= 6
        assert len(asyncio.all_tasks()) <= 4


@on_virtual_time
async def test_a_lost_booking_between_routers_is_repaired():
    async with Fleet() as fleet:
        _, other = await fleet.add_router(), await fleet.add_router()
        await fleet.add_mock_workers()
        await asyncio.sleep(1)
        Tap(fleet.bus, BookingNews, once((), lambda news: news.booked))
        stream = await fleet.start(tokens(100), 1000)
        await asyncio.sleep(0.001)
        assert active_requests(other) == 0
        await eventually(lambda: active_requests(other) == 1, 1)
        stream.close()


@on_virtual_time
async def test_a_routers_context_length_also_ends_a_reply_with_no_limit():
    async with Fleet() as fleet:
        await fleet.add_router(context_length=100)
        await fleet.add_mock_workers()
        reply = await fleet.ask(tokens(60), sampling=Sampling())
        assert (len(reply.tokens), reply.finish) == (40, "length")


@on_virtual_time
async def test_under_lasting_overload_a_tenant_with_a_backlog_gets_its_share():
    async with Fleet() as fleet:
        await fleet.add_router(router_queue_threshold=0.01)
        await fleet.add_mock_workers(max_num_batched_tokens=512)
        served, seeds = Counter(), iter(range(400))

        async def client(tenant):
            for seed in seeds:
                await fleet.ask(tokens(500, seed), 1, tenant=tenant)
                served[tenant] += 1

        await asyncio.gather(*map(client, "bcdaaaa"))
        assert len(served) == 4 and min(served.values()) >= 80
