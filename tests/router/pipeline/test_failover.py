"""A stream is the reference text or an explicit error, whatever happens to its worker or its frames."""

import asyncio
import random

import pytest

from kvroute_protocols.messages import Frame, Generate, Grant, Heartbeat
from kvroute_router.core.retry import RetryLimits
from kvroute_router.errors import RequestError
from kvroute_worker.engines.mock import MockEngine
from tests.support.fleet import Fleet, read_all, tokens
from tests.support.memory_network import MemoryNetwork
from tests.support.tap import Tap, drop, once
from tests.support.traffic import expected_reply
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually

LONG_PROMPT = tokens(1000)


class FaultyEngine(MockEngine):
    broken = False
    thaw = None

    async def run(self, step):
        if self.thaw is not None:
            await self.thaw.wait()
        if self.broken:
            raise RuntimeError("out of order")
        return await super().run(step)


def worker_of(fleet, stream):
    return next(worker for worker in fleet.workers if worker.id == stream.trace.worker_id)


def now():
    return asyncio.get_running_loop().time()


@pytest.mark.parametrize("which", ["first", "middle", "last"])
@pytest.mark.parametrize("delays", [(), (0, 0), (0.05,)], ids=["dropped", "repeated", "swapped"])
@on_virtual_time
async def test_a_damaged_frame_leaves_no_hole(which, delays):
    offset = {"first": 0, "middle": 9, "last": 19}[which]
    async with Fleet() as fleet:
        fleet.excuse_predictions("the report of cached tokens may be in the frame that is lost")
        await fleet.add_router()
        await fleet.add_mock_workers()
        Tap(fleet.bus, Frame, once(delays, lambda frame: frame.outputs[0].offset == offset))
        assert (await fleet.ask(tokens(50), 20)).tokens == expected_reply(tokens(50), 20)


@pytest.mark.parametrize("seed", range(30))
@on_virtual_time
async def test_many_damaged_frames_give_the_reference_or_an_error(seed):
    rng = random.Random(seed)
    async with Fleet() as fleet:
        fleet.excuse_predictions("the report of cached tokens may be in a frame that is lost")
        await fleet.add_router()
        await fleet.add_mock_workers(2)
        Tap(fleet.bus, Frame, lambda frame: rng.choices([None, (), (0, 0.1), (0.02,)], [12, 1, 3, 1])[0])
        stream, expected = await fleet.start(tokens(50), 40), expected_reply(tokens(50), 40)
        try:
            assert (await read_all(stream)).tokens == expected
        except RequestError as error:
            assert (error.status, stream.trace.retries, stream.finish) == (
                503,
                RetryLimits(moves=0).retries,
                None,
            )
            assert stream.tokens == expected[: len(stream.tokens)]


@pytest.mark.parametrize("after_tokens", [0, 1, 17])
@on_virtual_time
async def test_a_killed_workers_stream_goes_on_elsewhere_within_three_seconds(after_tokens):
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(2)
        stream = await fleet.start(tokens(50), 40)
        if after_tokens:
            await stream.wait(after_tokens - 1)
        victim, killed_at = worker_of(fleet, stream), now()
        await fleet.kill(victim)
        await stream.wait(after_tokens)
        assert now() - killed_at < 3
        assert (await read_all(stream)).tokens == expected_reply(tokens(50), 40)
        assert stream.trace.migrations == [(victim.id, "gone", after_tokens)]


@on_virtual_time
async def test_a_request_leaves_a_worker_that_is_heard_but_does_not_hear():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(2)
        deaf = []

        def one_way(subject, payload):
            deaf.extend([subject] if ".worker." in subject and not deaf else [])
            return () if subject in deaf else (0,)

        fleet.bus.faults = one_way
        reply = await fleet.ask(tokens(50), 20)
        assert (reply.tokens, len(reply.trace.migrations)) == (expected_reply(tokens(50), 20), 1)
        assert reply.trace.ended_at_s - reply.trace.received_at_s < 4


@on_virtual_time
async def test_frames_from_a_worker_that_was_given_up_are_ignored():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(2)
        stream = await fleet.start(tokens(50), 600)
        await stream.wait(5)
        first = stream.trace.worker_id
        cut = Tap(fleet.bus, Frame | Heartbeat, lambda message: () if message.worker == first else None)
        await eventually(lambda: stream.trace.worker_id != first)
        cut.deliver_dropped()
        assert (await read_all(stream)).tokens == expected_reply(tokens(50), 600)


@pytest.mark.parametrize(("settings", "workers"), [({"migration_limit": 0}, 2), ({"failover_timeout": 5}, 1)])
@on_virtual_time
async def test_a_stream_that_cannot_move_ends_with_an_error_by_a_deadline(settings, workers):
    async with Fleet() as fleet:
        await fleet.add_router(**settings)
        await fleet.add_mock_workers(workers)
        stream = await fleet.start(tokens(50), 40)
        await stream.wait(5)
        killed_at = now()
        await fleet.kill(worker_of(fleet, stream))
        with pytest.raises(RequestError) as caught:
            await read_all(stream)
        assert (caught.value.status, stream.finish) == (503, None)
        assert now() - killed_at < 2.2 + settings.get("failover_timeout", 0)


@on_virtual_time
async def test_a_stream_waits_for_its_only_worker_to_restart():
    async with Fleet() as fleet:
        await fleet.add_router()
        [worker] = await fleet.add_mock_workers()
        stream = await fleet.start(tokens(50), 40)
        await stream.wait(5)
        await fleet.kill(worker)
        await asyncio.sleep(10)
        await fleet.add_mock_workers(block_size=8)
        assert (await read_all(stream)).tokens == expected_reply(tokens(50), 40)


@on_virtual_time
async def test_a_failing_worker_is_sidelined_unseen_and_returns_once_repaired():
    async with Fleet() as fleet:
        await fleet.add_router()
        bad, good = await fleet.add_mock_workers(2, engine=FaultyEngine)
        bad._engine.broken = True
        for seed in range(20):
            assert (await fleet.ask(tokens(50, seed))).trace.worker_id == good.id
        assert bad.counters.outcomes["engine"] == 3
        assert [worker.state for worker in fleet.router.status.workers()] == ["sidelined", "serving"]
        bad._engine.broken = False
        await eventually(lambda: fleet.router.status.workers()[0].state == "serving")
        assert (await fleet.ask(tokens(50, 99))).trace.worker_id == bad.id


@on_virtual_time
async def test_retries_are_capped_when_every_worker_fails():
    async with Fleet() as fleet:
        await fleet.add_router()
        workers = await fleet.add_mock_workers(5, engine=FaultyEngine)
        for worker in workers:
            worker._engine.broken = True
        with pytest.raises(RequestError, match="may not move again"):
            await fleet.ask(tokens(50))
        assert sorted(worker.counters.outcomes["engine"] for worker in workers) == [0, 0, 1, 1, 1]


@on_virtual_time
async def test_clients_mistakes_and_busy_replies_sideline_nobody():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(max_num_seqs=1, max_waiting=0)
        stream = await fleet.start(tokens(50), 1000)
        for prompt, status in [(tokens(5), 503)] * 50 + [([10**6], 400)] * 50:
            if status == 400:
                stream.close()
                await eventually(fleet.check_zero)
            with pytest.raises(RequestError) as caught:
                await fleet.ask(prompt)
            assert (caught.value.status, fleet.router.status.workers()[0].state) == (status, "serving")


@pytest.mark.parametrize("after_tokens", [0, 5])
@on_virtual_time
async def test_requests_leave_a_wedged_engine_which_rejoins_when_it_thaws(after_tokens):
    async with Fleet() as fleet:
        await fleet.add_router(stall_timeout=5)
        await fleet.add_mock_workers(2, engine=FaultyEngine)
        stream = await fleet.start(tokens(50), 40)
        if after_tokens:
            await stream.wait(after_tokens)
        wedged, wedged_at = worker_of(fleet, stream), now()
        wedged._engine.thaw = asyncio.Event()
        assert (await read_all(stream)).tokens == expected_reply(tokens(50), 40)
        assert now() - wedged_at < 7
        others = await asyncio.gather(*(fleet.ask(tokens(50, seed)) for seed in range(1, 5)))
        assert wedged.id not in {reply.trace.worker_id for reply in others}
        wedged._engine.thaw.set()
        await eventually(lambda: {worker.state for worker in fleet.router.status.workers()} == {"serving"})


@on_virtual_time
async def test_a_slow_prefill_that_makes_progress_is_left_alone():
    async with Fleet() as fleet:
        await fleet.add_router(stall_timeout=5)
        await fleet.add_mock_workers(2, speedup=0.005, max_num_batched_tokens=100)
        reply = await fleet.ask(LONG_PROMPT, 1)
        assert reply.trace.first_token_at_s - reply.trace.received_at_s > 30
        assert reply.trace.migrations == []


@on_virtual_time
async def test_a_draining_worker_finishes_or_hands_over_and_gets_nothing_new():
    async with Fleet() as fleet:
        await fleet.add_router()
        leaving, staying = await fleet.add_mock_workers(1) + await fleet.add_mock_workers(1, wait=False)
        short, long = [await fleet.start(tokens(50, count), count) for count in (20, 1000)]
        await fleet.discovered()
        assert short.trace.worker_id == long.trace.worker_id == leaving.id
        fleet.workers.remove(leaving)
        drain = asyncio.create_task(leaving.drain(timeout_s=1))
        fresh = await asyncio.gather(*(fleet.ask(tokens(50, seed)) for seed in range(6)))
        assert {(reply.trace.worker_id, len(reply.trace.migrations)) for reply in fresh} == {(staying.id, 0)}
        assert (await read_all(short)).trace.worker_id == leaving.id
        assert (await read_all(long)).tokens == expected_reply(tokens(50, 1000), 1000)
        assert [kind for _, kind, _ in long.trace.migrations] == ["draining"]
        await drain


async def split_fleet(fleet, decoders=1, **router_settings):
    network = MemoryNetwork()
    await fleet.add_router(**router_settings)
    [prefill] = await fleet.add_mock_workers(role="prefill", network=network, engine=FaultyEngine)
    return prefill, *await fleet.add_mock_workers(decoders, role="decode", network=network)


@on_virtual_time
async def test_a_long_prompt_is_prefilled_on_one_worker_and_decoded_on_another():
    async with Fleet() as fleet:
        prefill, decode = await split_fleet(fleet)
        reply = await fleet.ask(LONG_PROMPT, 30)
        assert reply.tokens == expected_reply(LONG_PROMPT, 30)
        assert (reply.trace.prefill_worker_id, reply.trace.worker_id) == (prefill.id, decode.id)
        assert (reply.trace.cached_tokens, prefill.counters.output_tokens) == (0, 1)
        assert decode.counters.received_blocks == 62


@pytest.mark.parametrize("enforced", [False, True])
@on_virtual_time
async def test_short_or_cached_prompts_stay_with_the_decoder_unless_the_split_is_enforced(enforced):
    async with Fleet() as fleet:
        prefill, decode = await split_fleet(fleet, enforce_disagg=enforced)
        await fleet.ask(LONG_PROMPT)
        for prompt in (tokens(100, seed=1), LONG_PROMPT + tokens(50)):
            assert (await fleet.ask(prompt)).trace.prefill_worker_id == (prefill if enforced else decode).id


@pytest.mark.parametrize("enforced", [False, True])
@pytest.mark.parametrize("fault", ["prefill fails", "prefill killed", "killed before transfer", "grant lost"])
@on_virtual_time
async def test_a_failed_prefill_or_transfer_falls_back_unless_the_split_is_enforced(fault, enforced):
    async with Fleet() as fleet:
        prefill, _ = await split_fleet(fleet, enforce_disagg=enforced, failover_timeout=2)
        prefill._engine.broken = fault == "prefill fails"
        grants = Tap(
            fleet.bus, Grant, drop if fault in ("grant lost", "killed before transfer") else once(None)
        )
        stream, began = await fleet.start(LONG_PROMPT, 30), now()
        if fault == "killed before transfer":
            await eventually(lambda: grants.seen)
        if "killed" in fault:
            await fleet.kill(prefill)
        if enforced:
            with pytest.raises(RequestError):
                await read_all(stream)
        else:
            assert (await read_all(stream)).tokens == expected_reply(LONG_PROMPT, 30)
        assert now() - began < 10


@on_virtual_time
async def test_a_decoder_killed_during_the_prefill_is_replaced():
    async with Fleet() as fleet:
        await split_fleet(fleet, decoders=2)
        stream = await fleet.start(LONG_PROMPT, 30)
        await fleet.kill(worker_of(fleet, stream))
        assert (await read_all(stream)).tokens == expected_reply(LONG_PROMPT, 30)
        await eventually(fleet.check_zero, 1)


@on_virtual_time
async def test_a_client_that_leaves_between_prefill_and_decode_leaves_nothing_held():
    async with Fleet() as fleet:
        prefill, _ = await split_fleet(fleet)
        requests = Tap(fleet.bus, Generate, lambda request: [0.5] if request.pull else None)
        stream = await fleet.start(LONG_PROMPT, 30)
        await eventually(lambda: len(requests.seen) == 2 and prefill.leaks())
        stream.close()
        await eventually(fleet.check_zero, 1)


async def staggered_fleet(fleet, **settings):
    """Eight workers whose heartbeats are spread out, as those of separate machines are, and their streams."""
    await fleet.add_router(**settings)
    for _ in range(8):
        await fleet.add_mock_workers(speedup=0.2, wait=False)
        await asyncio.sleep(0.0625)
    await fleet.discovered()
    streams = [await fleet.start(tokens(200, seed), 100) for seed in range(32)]
    await asyncio.sleep(1)
    return streams


async def all_are_whole(streams):
    for seed, stream in enumerate(streams):
        assert (await read_all(stream)).tokens == expected_reply(tokens(200, seed), 100)


@pytest.mark.parametrize("migration_limit", [0, 2])
@on_virtual_time
async def test_streams_outlast_a_bus_outage_and_spread_out_again(migration_limit):
    async with Fleet() as fleet:
        streams = await staggered_fleet(fleet, migration_limit=migration_limit)
        fleet.bus.faults, fleet.bus.connected = lambda *_: (), False
        await asyncio.sleep(3)
        fleet.bus.faults, fleet.bus.connected = None, True
        await all_are_whole(streams)
        assert {len(stream.trace.migrations) for stream in streams} == {0}
        assert len({stream.trace.worker_id for stream in streams}) == 8


@on_virtual_time
async def test_when_most_workers_die_together_each_stream_moves_once():
    async with Fleet() as fleet:
        streams = await staggered_fleet(fleet)
        for worker in fleet.workers[:6]:
            await fleet.kill(worker)
        await all_are_whole(streams)
        assert {len(stream.trace.migrations) for stream in streams} == {0, 1}


@on_virtual_time
async def test_a_stream_that_names_its_worker_waits_for_that_one():
    async with Fleet() as fleet:
        await fleet.add_router()
        named, _ = await fleet.add_mock_workers(2)
        stream = await fleet.start(tokens(50), 40, worker_id=named.id)
        await stream.wait(5)
        await fleet.kill(named)
        await asyncio.sleep(5)
        await fleet.add_mock_workers(worker_id=named.id)
        assert (await read_all(stream)).tokens == expected_reply(tokens(50), 40)
        assert stream.trace.worker_id == named.id


@on_virtual_time
async def test_a_moved_stream_keeps_its_salt():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(2)
        stream = await fleet.start(tokens(100), 40, salt="tenant")
        await stream.wait(5)
        await fleet.kill(worker_of(fleet, stream))
        await read_all(stream)
        hits = [
            (await fleet.ask(tokens(100), salt=salt)).trace.cached_tokens for salt in ("", "other", "tenant")
        ]
        assert hits == [0, 0, 96]


@on_virtual_time
async def test_a_frozen_process_loses_its_stream_in_time_and_frees_it_on_thawing():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(2)
        stream = await fleet.start(tokens(50), 2000)
        await stream.wait(5)
        frozen, frozen_at = worker_of(fleet, stream), now()
        silence = Tap(fleet.bus, Frame | Heartbeat, lambda sent: () if sent.worker == frozen.id else None)
        await eventually(lambda: stream.trace.worker_id != frozen.id)
        assert now() - frozen_at < 3
        silence.stop()
        await eventually(lambda: len(fleet.router.status.workers()) == 2 and not frozen.leaks(), 2)
        stream.close()


@on_virtual_time
async def test_a_request_leaves_an_engine_that_never_takes_it():
    class Stuck(MockEngine):
        async def admit(self, sequence):
            await asyncio.Event().wait()

    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(engine=Stuck)
        stream = await fleet.start(tokens(50), 10)
        await fleet.add_mock_workers()
        assert (await read_all(stream)).tokens == expected_reply(tokens(50), 10)


@on_virtual_time
async def test_a_failed_prefill_falls_back_even_when_nothing_may_move():
    async with Fleet() as fleet:
        prefill, decode = await split_fleet(fleet, migration_limit=0)
        prefill._engine.broken = True
        assert (await fleet.ask(LONG_PROMPT)).trace.prefill_worker_id == decode.id
