"""The `latency` policy in a whole fleet, on virtual time."""

import asyncio
from collections import Counter
from itertools import pairwise

import pytest

from kvroute_protocols.messages import EventBatch, Generate, Heartbeat
from tests.support.fleet import MODEL, Fleet, read_all, tokens
from tests.support.memory_network import MemoryNetwork
from tests.support.tap import Tap, drop
from tests.support.virtual_time import on_virtual_time

SYSTEM = tokens(3072, seed=-1)
# Pools of 2**17 and 2**20 tokens, and a worker as slow as a CPU.
FLEETS = [
    {"block_size": 32, "num_blocks": 4096},
    {"block_size": 64, "num_blocks": 16384},
    {"block_size": 32, "num_blocks": 4096, "speedup": 0.01},
]


def workers_of(generations):
    return Counter(generation.trace.worker_id for generation in generations)


async def converse(fleet, seed, turns):
    history, replies = list(SYSTEM), []
    for turn in range(turns):
        history += tokens(100, 1000 * seed + turn + 2)
        replies.append(await fleet.ask(history, 20 + seed % 16))
        history += replies[-1].tokens
    return replies


def share_at_home(conversations):
    pairs = [pair for replies in conversations for pair in pairwise(replies)]
    return sum(b.trace.cached_tokens > a.request.num_prompt_tokens - 64 for a, b in pairs) / len(pairs)


@pytest.mark.parametrize("workers", FLEETS)
@pytest.mark.parametrize("warm", [False, True])
@on_virtual_time
async def test_a_shared_system_prompt_does_not_pull_conversations_onto_one_worker(workers, warm):
    async with Fleet() as fleet:
        await fleet.add_router(policy="latency")
        await fleet.add_mock_workers(4, **workers)
        if warm:
            await fleet.ask(SYSTEM)
        conversations = await asyncio.gather(*(converse(fleet, seed, 3) for seed in range(64)))
        assert max(workers_of(replies[0] for replies in conversations).values()) <= 0.4 * 64
        assert share_at_home(conversations) >= 0.9


@on_virtual_time
async def test_one_saturated_worker_leaves_the_conversations_on_the_others_where_they_are():
    async with Fleet() as fleet:
        await fleet.add_router(policy="latency")
        swamped, *_ = await fleet.add_mock_workers(4, block_size=64, num_blocks=16384)
        talking = asyncio.gather(*(converse(fleet, seed, 4) for seed in range(64)))
        await asyncio.sleep(0.3)
        flood = [await fleet.start(tokens(8000, -2 - n), 50, worker_id=swamped.id) for n in range(40)]
        others = [replies for replies in await talking if replies[0].trace.worker_id != swamped.id]
        assert len(others) >= 40
        assert all(len(workers_of(replies)) == 1 for replies in others)
        await asyncio.gather(*map(read_all, flood))


@pytest.mark.parametrize("workers", FLEETS[:2])
@on_virtual_time
async def test_bursts_and_trickles_spread_while_load_reports_are_frozen(workers):
    async with Fleet() as fleet:
        await fleet.add_router(policy="latency", liveness_timeout=10**5, stall_timeout=10**5)
        await fleet.add_mock_workers(4, **workers)
        frozen = Tap(fleet.bus, Heartbeat, lambda beat: None if beat.beat == 1 else ())
        burst = workers_of(await asyncio.gather(*(fleet.ask(tokens(200, seed)) for seed in range(100))))
        assert len(burst) == 4 and all(20 <= count <= 30 for count in burst.values())
        trickle = workers_of([await fleet.ask(tokens(200, 100 + seed), 1) for seed in range(100)])
        assert len(trickle) == 4

        load = [await fleet.start(tokens(200, 200 + seed), 100) for seed in range(40)]
        [newcomer] = await fleet.add_mock_workers(**workers)
        burst = workers_of(await asyncio.gather(*(fleet.ask(tokens(200, 300 + seed)) for seed in range(50))))
        assert 10 <= burst[newcomer.id] <= 35
        frozen.stop()
        await asyncio.gather(*map(read_all, load))


@pytest.mark.parametrize("workers", [*FLEETS, {}])
@pytest.mark.parametrize("interleaved", [False, True])
@on_virtual_time
async def test_siblings_stay_together_before_any_event_arrives_and_their_groups_spread(workers, interleaved):
    async with Fleet() as fleet:
        router = await fleet.add_router(policy="latency")
        await fleet.add_mock_workers(4, **workers)
        Tap(fleet.bus, EventBatch, lambda batch: [0.5])
        groups = [n % 4 if interleaved else n // 8 for n in range(32)]
        prompts = [tokens(2048, group) + tokens(100, 10 + n) for n, group in enumerate(groups)]
        replies = await asyncio.gather(*(fleet.ask(prompt, 20) for prompt in prompts))
        homes = {(group, reply.trace.worker_id) for group, reply in zip(groups, replies, strict=True)}
        assert len(homes) == len({worker for _, worker in homes}) == 4

        Tap(fleet.bus, Generate, drop)
        for cancelled in [await fleet.start(tokens(2048, 99) + tokens(20, n)) for n in range(8)]:
            cancelled.close()
        assert (await router.leases.preview(router.catalog.get(MODEL), cancelled.request)).cached_tokens == 0


@on_virtual_time
async def test_speeds_are_learned_and_an_idle_fleet_still_sends_a_follow_up_to_its_slow_history():
    async with Fleet() as fleet:
        router = await fleet.add_router(policy="latency")
        [fast], [slow] = await fleet.add_mock_workers(), await fleet.add_mock_workers(speedup=0.01)
        for seed in range(6):
            await asyncio.gather(*(fleet.ask(tokens(4000, seed), 40, worker_id=w.id) for w in (fast, slow)))
        for seed in range(6):
            await fleet.ask(tokens(4000, 6 + seed), 40, worker_id=fast.id)
        table = router.placer.table
        assert table.prefill_token_s[1] > 10 * table.prefill_token_s[0]
        assert table.idle_step_s[1] > 10 * table.idle_step_s[0]
        assert (await fleet.ask(tokens(1000, 50))).trace.worker_id == fast.id

        await fleet.ask(tokens(20, 60), worker_id=slow.id)
        assert (await fleet.ask(tokens(20, 60) + tokens(2000, 61))).trace.worker_id == slow.id


@pytest.mark.parametrize("speedup", [1, 0.01])
@on_virtual_time
async def test_the_predicted_first_token_is_right_after_a_few_requests(speedup):
    async with Fleet() as fleet:
        await fleet.add_router(policy="latency")
        await fleet.add_mock_workers(2, speedup=speedup, num_blocks=16384)
        for seed in range(8):
            trace = (await fleet.ask(tokens(3000 + 100 * seed, seed), 40)).trace
        ttft_s = trace.first_token_at_s - trace.placed_at_s
        assert trace.decision.predicted_ttft_s == pytest.approx(ttft_s, rel=0.2)


@pytest.mark.parametrize("allowed", [True, False])
@on_virtual_time
async def test_a_prefix_is_fetched_from_a_swamped_peer(allowed):
    async with Fleet() as fleet:
        await fleet.add_router(policy="latency", router_peer_pull=allowed)
        holder, other = await fleet.add_mock_workers(2, num_blocks=4096, network=MemoryNetwork())
        first = await fleet.ask(tokens(4001), worker_id=holder.id)
        flood = [await fleet.start(tokens(8000, 1 + n), 1, worker_id=holder.id) for n in range(40)]
        again = await fleet.ask(tokens(4001))
        assert (again.trace.worker_id, again.tokens) == (other.id, first.tokens)
        assert again.trace.cached_tokens == other.counters.received_blocks * 16 == 4000 * allowed
        await asyncio.gather(*map(read_all, flood))


@pytest.mark.parametrize(("block_delay_s", "transfers"), [(1e-4, 2), (1e-2, 1)])
@pytest.mark.parametrize("role", ["agg", "prefill"])
@on_virtual_time
async def test_a_link_that_proved_slower_than_computing_is_not_used_again(role, block_delay_s, transfers):
    async with Fleet() as fleet:
        await fleet.add_router(policy="latency", router_peer_pull=True)
        options = {"num_blocks": 4096, "network": MemoryNetwork(), "transfer_block_delay_s": block_delay_s}
        (holder,), (other,) = [await fleet.add_mock_workers(role=each, **options) for each in (role, "agg")]
        for seed in (100, 200):
            flood = []
            if role == "agg":
                await fleet.ask(tokens(4001, seed), worker_id=holder.id)
                flood = [
                    await fleet.start(tokens(8000, seed + n), 1, worker_id=holder.id) for n in range(1, 41)
                ]
            assert (await fleet.ask(tokens(4001, seed))).trace.worker_id == other.id
            await asyncio.gather(*map(read_all, flood), asyncio.sleep(1))
        assert other.counters.received_blocks == 250 * transfers
