"""Whatever happens to the events, the index ends up equal to the pools."""

import asyncio
import random

import pytest

from kvroute_protocols.blocks import Run
from kvroute_protocols.messages import Cleared, EventBatch, Heartbeat, Removed, Snapshot, SnapshotRequest
from tests.support.fleet import Fleet, tokens
from tests.support.tap import Tap, drop, once
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually

TWO_HEARTBEATS_S = 1.0


def has(event_type):
    return lambda batch: any(isinstance(event, event_type) for event in batch.events)


def sync_of(router, worker):
    return router.membership.members[worker.id].worker.sync


@pytest.mark.parametrize("lost", ["store", "removal", "thousands"])
@on_virtual_time
async def test_a_gap_is_counted_and_repaired_by_one_snapshot(lost):
    async with Fleet() as fleet:
        await fleet.add_router()
        [worker] = await fleet.add_mock_workers(num_blocks=16, block_size=2)
        requests = Tap(fleet.bus, SnapshotRequest)
        rule = {"store": once(()), "removal": once((), has(Removed))}.get(lost, drop)
        events = Tap(fleet.bus, EventBatch, rule)
        if lost == "thousands":
            # The router hears nothing meanwhile, and is told to be patient.
            beats = Tap(fleet.bus, Heartbeat, drop)
            fleet.router.membership.timeout_s = lambda member: 1e9
            for seed in range(500):
                await fleet.ask(tokens(4, seed), 20)
            assert len(events.seen) > 4096
            events.stop(), beats.stop()
        for seed in range(1000, 1040):
            await fleet.ask(tokens(20, seed))
        await eventually(fleet.check_index)
        sync = sync_of(fleet.router, worker)
        assert (sync.gaps, sync.snapshots, len(requests.seen)) == (1, 1, 1)


@pytest.mark.parametrize("last", ["removal lost", "clear lost", "clear delivered"])
@on_virtual_time
async def test_the_last_event_before_idling_cannot_go_unnoticed(last):
    async with Fleet() as fleet:
        await fleet.add_router()
        worker, other = await fleet.add_mock_workers(2, num_blocks=8)
        for each in (worker, other):
            await fleet.ask(tokens(100), worker_id=each.id)
        events = Tap(fleet.bus, EventBatch, drop if "lost" in last else lambda batch: None)
        if last == "removal lost":
            await fleet.ask(tokens(100, seed=1), worker_id=worker.id)
        else:
            worker.clear_cache()
        assert any(has(Removed | Cleared)(batch) for batch in events.seen)
        await eventually(fleet.check_index, TWO_HEARTBEATS_S)
        assert sync_of(fleet.router, worker).snapshots == ("lost" in last)
        assert sync_of(fleet.router, other).snapshots == 0
        assert len(other.cache.contents()) == 6


@pytest.mark.parametrize("seed", range(100))
@on_virtual_time
async def test_repeated_and_swapped_events_end_like_ordered_ones(seed):
    rng = random.Random(seed)
    async with Fleet() as fleet:
        fleet.excuse_predictions("evictions are reported late")
        await fleet.add_router()
        [worker] = await fleet.add_mock_workers(num_blocks=4)
        Tap(fleet.bus, EventBatch, lambda batch: [rng.uniform(0, 0.2) for _ in range(rng.randint(1, 3))])
        # Each prompt evicts the other, so the same blocks are stored, removed and stored again.
        for prompt_seed in (0, 1, 0, 1, 0):
            await fleet.ask(tokens(60, prompt_seed), 1)
        await asyncio.sleep(1)
        fleet.check_index()
        assert sync_of(fleet.router, worker).snapshots == 0


@on_virtual_time
async def test_a_wrong_index_is_caught_by_the_digest():
    async with Fleet() as fleet:
        await fleet.add_router()
        [worker] = await fleet.add_mock_workers()
        await fleet.ask(tokens(100))
        sync = sync_of(fleet.router, worker)
        fleet.router.placer.index.store(sync.slot, Run(b"", b"x" * 16))
        await fleet.ask(tokens(100, seed=1))
        await eventually(fleet.check_index, TWO_HEARTBEATS_S)
        assert (sync.gaps, sync.digest_mismatches, sync.snapshots) == (0, 1, 1)


@on_virtual_time
async def test_the_audit_counts_missing_and_extra_blocks_and_repairs_them():
    async with Fleet() as fleet:
        await fleet.add_router()
        [worker] = await fleet.add_mock_workers()
        await fleet.ask(tokens(100))
        assert (await fleet.router.indexer.audit()).ok
        index, slot = fleet.router.placer.index, sync_of(fleet.router, worker).slot
        index.store(slot, Run(b"", b"x" * 16 + b"y" * 16))
        index.remove(slot, Run(b"", min(worker.cache.contents())[1]))
        report = await fleet.router.indexer.audit()
        assert (report.ok, report.workers[0].missing, report.workers[0].extra) == (False, 1, 2)
        assert (await fleet.router.indexer.audit()).ok


@on_virtual_time
async def test_an_audit_under_load_compares_at_one_sequence_number():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(2, num_blocks=64, block_size=2)
        Tap(fleet.bus, Snapshot, lambda snapshot: [0.1])
        traffic = asyncio.gather(*(fleet.ask(tokens(20, seed), 40) for seed in range(30)))
        audits = 0
        while not traffic.done():
            assert (await fleet.router.indexer.audit()).ok
            audits += 1
        assert audits > 10


@on_virtual_time
async def test_an_audit_says_so_when_a_worker_does_not_answer():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers()
        Tap(fleet.bus, Snapshot, drop)
        report = await fleet.router.indexer.audit()
        assert not report.ok and "no snapshot" in report.workers[0].note
        await fleet.ask(tokens(100))


@pytest.mark.parametrize("batches_in_new_life", [1, 8])
@on_virtual_time
async def test_a_restarted_worker_starts_empty_and_its_old_messages_are_ignored(batches_in_new_life):
    async with Fleet() as fleet:
        await fleet.add_router()
        [old] = await fleet.add_mock_workers(worker_id=7)
        await fleet.ask(tokens(100))
        late = Tap(fleet.bus, EventBatch | Heartbeat, drop)
        for seed in (1, 2, 3):
            await fleet.ask(tokens(100, seed))
        await eventually(lambda: any(isinstance(message, Heartbeat) for message in late.seen))
        await fleet.kill(old)
        late.stop()
        [new] = await fleet.add_mock_workers(worker_id=7)
        for seed in range(batches_in_new_life):
            await fleet.ask(tokens(100, 10 + seed))
        late.deliver_dropped()
        await asyncio.sleep(0.01)
        fleet.check_index()
        assert (await fleet.ask(tokens(100, 10))).trace.predicted_cached_tokens == 96
        assert (await fleet.ask(tokens(100))).trace.predicted_cached_tokens == 0
        assert sync_of(fleet.router, new).snapshots == 0


@on_virtual_time
async def test_late_messages_do_not_bring_back_a_worker_that_left():
    async with Fleet() as fleet:
        await fleet.add_router()
        [worker] = await fleet.add_mock_workers()
        late = Tap(fleet.bus, EventBatch | Heartbeat, drop)
        await fleet.ask(tokens(100), 100)
        late.stop()
        await worker.close()
        fleet.workers.clear()
        await eventually(lambda: not fleet.router.membership.members)
        late.deliver_dropped()
        await asyncio.sleep(0.01)
        fleet.check_index()


@on_virtual_time
async def test_a_late_router_catches_up_while_events_race_its_snapshots():
    async with Fleet() as fleet:
        await fleet.add_router()
        *answering, mute = await fleet.add_mock_workers(3, num_blocks=64, block_size=4)
        await asyncio.gather(*(fleet.ask(tokens(50, seed)) for seed in range(12)))
        snapshots = Tap(fleet.bus, Snapshot, lambda snapshot: () if snapshot.worker == mute.id else [1.0])
        traffic = asyncio.gather(*(fleet.ask(tokens(50, 100 + seed), 60) for seed in range(60)))
        late = await fleet.add_router(wait=False)

        def states():
            return {worker.id: worker.index for worker in late.status.workers()}

        await eventually(lambda: states() == {mute.id: "resyncing"} | {w.id: "exact" for w in answering}, 2)
        assert not traffic.done()
        await traffic
        assert [sync_of(late, worker).snapshots for worker in answering] == [1, 1]
        snapshots.stop()
        await eventually(fleet.check_index, 60)


@on_virtual_time
async def test_one_workers_flood_delays_only_its_own_lane():
    async def flood_applied_before_neighbour(queues):
        async with Fleet() as fleet:
            router = await fleet.add_router(router_event_threads=queues)
            flooder, neighbour = await fleet.add_mock_workers(2, num_blocks=20_000, block_size=2)
            events = Tap(fleet.bus, EventBatch, drop)
            await fleet.ask(tokens(30_000), 1, worker_id=flooder.id)
            await fleet.ask(tokens(10, seed=1), 1, worker_id=neighbour.id)
            for batch in events.seen:
                router.indexer.on_batch(batch)
            while not sync_of(router, neighbour).seq:
                await asyncio.sleep(0)
            return router.placer.index.num_blocks

    assert await flood_applied_before_neighbour(1) >= 15_000
    assert await flood_applied_before_neighbour(2) < 3_000
