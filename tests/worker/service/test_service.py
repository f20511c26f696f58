import asyncio

import pytest

from kvroute_protocols.blocks import Tier, pack_tokens
from kvroute_protocols.codec import PROTOCOL_VERSION
from kvroute_protocols.messages import Cancel, Failure, FilesRequest, Pin, RouterHeartbeat, SnapshotRequest
from kvroute_worker.engines.mock import MockEngine
from kvroute_worker.launch.group import WorkerGroup
from kvroute_worker.models.builtin_model import FILES
from kvroute_worker.scheduling.step import InvalidRequestError
from tests.support.virtual_time import on_virtual_time
from tests.worker.rig import (
    BLOCK,
    SUBJECTS,
    ids_of,
    pairs,
    prompt_of,
    reference,
    running_rig,
    until,
)


class FaultyEngine(MockEngine):
    """Slow to admit, strict about its contract, and upset by a few first tokens."""

    REFUSED, BREAKS_ADMIT, BREAKS_STEP, BREAKS_ITSELF = range(250, 254)

    def __init__(self):
        super().__init__(block_size=BLOCK, num_blocks=64, vocab_size=261)
        self.admitted, self.in_step = set(), set()

    async def admit(self, sequence):
        await asyncio.sleep(0.05)
        if sequence.tokens[0] == self.REFUSED:
            raise InvalidRequestError("no such grammar")
        if sequence.tokens[0] == self.BREAKS_ADMIT:
            raise OverflowError("private detail")
        self.admitted.add(sequence)

    def forget(self, sequence):
        assert sequence not in self.in_step
        self.admitted.remove(sequence)

    async def run(self, step):
        if any(chunk.sequence.tokens[0] == self.BREAKS_STEP for chunk in step.chunks):
            raise RuntimeError("private detail")
        self.in_step = {chunk.sequence for chunk in step.chunks}
        assert self.in_step <= self.admitted
        results = await super().run(step)
        self.in_step = set()
        for sequence, result in zip(step.sampling, results, strict=True):
            if sequence.tokens[0] == self.BREAKS_ITSELF:
                result.failure = Failure("engine", "no token is allowed")
        return results


@pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 4 * BLOCK])
@on_virtual_time
async def test_a_repeated_prompt_hits_all_but_its_last_token(length):
    async with running_rig() as rig:
        worker, prompt = await rig.add_worker(), prompt_of(length)
        replies = [await rig.generate(worker, prompt, 9) for _ in range(2)]
        assert [reply.tokens for reply in replies] == [reference(prompt, 9)] * 2
        assert [reply.cached_tokens for reply in replies] == [0, (length - 1) // BLOCK * BLOCK]
        assert [output.offset for output in replies[0].outputs] == list(range(9))
        follow_up = await rig.generate(worker, prompt + replies[0].tokens + [1])
        assert follow_up.cached_tokens == (length + 8) // BLOCK * BLOCK


@on_virtual_time
async def test_salts_keep_caches_apart():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        replies = [await rig.generate(worker, prompt_of(9), salt=salt) for salt in ("a", "b", "", "a")]
        assert [reply.cached_tokens for reply in replies] == [0, 0, 0, 8]


@on_virtual_time
async def test_a_conversation_comes_back_from_the_host_tier():
    async with running_rig() as rig:
        worker, prompt = await rig.add_worker(num_blocks=8, num_host_blocks=16), prompt_of(21)
        await rig.generate(worker, prompt, 1)
        await rig.generate(worker, prompt_of(31, 100), 1)
        assert sum(tier is Tier.HOST for tier, _ in worker.cache.contents()) == 5
        reply = await rig.generate(worker, prompt)
        assert (reply.cached_tokens, reply.tokens) == (20, reference(prompt, 4))
        assert worker.counters.restored_blocks == 5


@pytest.mark.parametrize("num_host_blocks", [0, 5, 100])
@on_virtual_time
async def test_requests_that_outgrow_the_pool_together_all_finish(num_host_blocks):
    async with running_rig() as rig:
        worker = await rig.add_worker(num_blocks=16, num_host_blocks=num_host_blocks)
        too_long = rig.generate(worker, prompt_of(20 * BLOCK))
        prompts = [prompt_of(6, 10 * index) for index in range(8)]
        replies = await asyncio.gather(*(rig.generate(worker, prompt, 30) for prompt in prompts))
        assert [reply.tokens for reply in replies] == [reference(prompt, 30) for prompt in prompts]
        assert too_long.end == "invalid"
        assert worker.counters.preemptions > 0


@pytest.mark.parametrize(("num_blocks", "total"), [(16, 64), (500, 1000)])
@on_virtual_time
async def test_a_reply_without_a_limit_ends_with_the_pool_or_the_context(num_blocks, total):
    async with running_rig() as rig:
        worker, prompt = await rig.add_worker(num_blocks=num_blocks), prompt_of(total - 5)
        replies = [await rig.generate(worker, prompt, limit) for limit in (None, 5, 6)]
        assert [(reply.end, len(reply.tokens)) for reply in replies] == [("length", 5)] * 2 + [("invalid", 0)]
        assert "maximum context length" in replies[2].outputs[0].failure.message


@pytest.mark.parametrize("done", [1, 9, 12])
@on_virtual_time
async def test_a_resumed_request_goes_on_where_it_stopped(done):
    async with running_rig() as rig:
        worker, prompt = await rig.add_worker(), prompt_of(6)
        whole = (await rig.generate(worker, prompt, 12)).tokens
        reply = await rig.generate(worker, prompt, 12, output=pack_tokens(whole[:done]))
        assert (reply.tokens, reply.outputs[0].offset, reply.end) == (whole[done:], done, "length")
        assert reply.cached_tokens <= BLOCK


@on_virtual_time
async def test_each_router_gets_one_frame_per_step():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        await asyncio.gather(*(rig.generate(worker, [index], 3, router=1 + index % 2) for index in range(6)))
        assert [len(frame.outputs) for frame in rig.frames] == [3] * 6
        assert (worker.counters.steps, worker.counters.output_tokens) == (3, 18)


@pytest.mark.parametrize("after_s", [0, 0.01, 0.055, 0.1, 0.3], ids=str)
@on_virtual_time
async def test_a_cancel_at_any_stage_stops_the_work(after_s, caplog):
    async with running_rig() as rig:
        engine = FaultyEngine()
        worker = await rig.add_worker(engine, card={"max_num_seqs": 2})
        neighbour = rig.generate(worker, [9], 100)
        running = rig.generate(worker, prompt_of(9), 100)
        await asyncio.sleep(0.001)
        waiting = rig.generate(worker, prompt_of(9), 100)
        await asyncio.sleep(after_s)
        for reply in (waiting, running):
            rig.send(worker, Cancel(router=1, attempt=reply.request.attempt))
        await asyncio.sleep(0.1)
        assert (worker.load.running, worker.load.waiting) == (1, 0)
        assert (await neighbour).tokens == reference([9], 100)
        assert (running.end, waiting.outputs) == (None, [])
        assert worker.counters.outcomes == {"cancelled": 2, "length": 1}
        assert not engine.admitted and not caplog.records


@on_virtual_time
async def test_a_request_runs_once_and_never_after_its_cancel():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        overtaken, repeated = rig.request(worker, [1]), rig.generate(worker, [2])
        rig.send(worker, Cancel(router=1, attempt=overtaken.request.attempt))
        rig.send(worker, overtaken.request)
        rig.send(worker, repeated.request)
        await repeated
        rig.send(worker, repeated.request)
        await rig.generate(worker, [3])
        assert (overtaken.outputs, repeated.tokens) == ([], reference([2], 4))


@on_virtual_time
async def test_a_failing_cleanup_frees_the_blocks_anyway():
    async with running_rig() as rig:
        engine = FaultyEngine()
        engine.forget = lambda sequence: 1 / 0
        worker = await rig.add_worker(engine)
        assert [(await rig.generate(worker, prompt_of(9))).end for _ in range(2)] == ["length"] * 2


@on_virtual_time
async def test_a_routers_heartbeat_repairs_a_lost_cancel_and_a_lost_request():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        abandoned, kept = (rig.generate(worker, [index], 50) for index in range(2))
        lost, newer, foreign = (
            rig.request(worker, [2]),
            rig.generate(worker, [3]),
            rig.request(worker, [4], router=2),
        )
        rig.send(worker, foreign.request)
        listed = [kept.request.attempt, lost.request.attempt]
        rig.send(
            worker,
            RouterHeartbeat(router=1, attempts=listed, next_attempt=newer.request.attempt, timeout_s=9),
        )
        rig.send(worker, lost.request)
        await kept
        assert [reply.end for reply in (abandoned, lost, newer, foreign)] == [
            None,
            "lost",
            "length",
            "length",
        ]
        assert lost.tokens == []


@on_virtual_time
async def test_a_silent_routers_requests_are_cancelled():
    async with running_rig() as rig:
        worker = await rig.add_worker(num_blocks=4000)
        reply = rig.generate(worker, [1], 990)
        for _ in range(3):
            rig.send(
                worker,
                RouterHeartbeat(router=1, attempts=[reply.request.attempt], next_attempt=9, timeout_s=1),
            )
            await asyncio.sleep(0.9)
            assert rig.heartbeats[-1].routers == [1]
        await until(lambda: not worker.leaks(), 0.7)
        assert (reply.end, rig.heartbeats[-1].routers) == (None, [])


@on_virtual_time
async def test_the_waiting_line_is_bounded():
    async with running_rig() as rig:
        worker = await rig.add_worker(card={"max_num_seqs": 2}, max_waiting=3)
        replies = [rig.generate(worker, [index]) for index in range(7)]
        rig.send(worker, Cancel(router=1, attempt=replies[4].request.attempt))
        await asyncio.sleep(0.001)
        replies[4] = rig.generate(worker, [9])
        assert [(await reply).end for reply in replies] == ["length"] * 5 + ["busy"] * 2


@pytest.mark.parametrize(
    ("prompt", "fields", "end"),
    [
        ([], {}, "invalid"),
        (b"abcde", {}, "invalid"),
        ([261], {}, "invalid"),
        ([1], {"output": b"abc"}, "invalid"),
        ([1], {"output": pack_tokens([2**32 - 1])}, "invalid"),
        ([1], {"max_tokens": 0}, "invalid"),
        ([1], {"max_tokens": -5}, "invalid"),
        ([1], {"max_tokens": 2**62}, "invalid"),
        ([1], {"priority": -(2**63), "salt": "*.>\n"}, "length"),
        ([1], {"epoch": 6}, "lost"),
        ([FaultyEngine.REFUSED], {}, "invalid"),
        ([FaultyEngine.BREAKS_ADMIT], {}, "engine"),
        ([FaultyEngine.BREAKS_ITSELF], {}, "engine"),
    ],
)
@on_virtual_time
async def test_a_bad_request_leaves_its_neighbour_alone(prompt, fields, end):
    async with running_rig() as rig:
        engine = FaultyEngine()
        worker = await rig.add_worker(engine)
        neighbour = rig.generate(worker, [7], 20)
        assert (await rig.generate(worker, prompt, **fields)).end == end
        assert (await neighbour).tokens == reference([7], 20)
        assert not engine.admitted


@on_virtual_time
async def test_unreadable_messages_are_counted_and_skipped():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        rig.bus.publish(SUBJECTS.worker(worker.id), bytes([PROTOCOL_VERSION]) + b"\xc1")
        rig.send(worker, Pin(ids=b"odd", ttl_s=1))
        assert (await rig.generate(worker, [1])).end == "length"
        assert worker.counters.refused_messages == 2


@on_virtual_time
async def test_a_failed_step_caches_nothing_and_the_worker_goes_on():
    async with running_rig() as rig:
        engine, prompt = FaultyEngine(), prompt_of(17)
        worker = await rig.add_worker(engine)
        await rig.generate(worker, prompt[:9], 1)
        replies = await asyncio.gather(
            rig.generate(worker, prompt), rig.generate(worker, [engine.BREAKS_STEP])
        )
        assert [reply.end for reply in replies] == ["engine"] * 2
        assert "private" not in replies[0].outputs[0].failure.message
        again = await rig.generate(worker, prompt)
        assert (again.cached_tokens, again.tokens) == (8, reference(prompt, 4))
        assert not engine.admitted


@on_virtual_time
async def test_a_worker_whose_loop_breaks_hands_back_its_requests_and_leaves():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        worker.scheduler.schedule = lambda: 1 / 0
        assert (await rig.generate(worker, [1])).end == "draining"
        assert rig.heartbeats[-1].state == "gone"
        group = WorkerGroup(0)
        group.own += [await rig.add_worker(), worker]
        await asyncio.wait_for(group.wait_broken(), 1)
        await group.close()


@on_virtual_time
async def test_heartbeats_start_at_once_and_report_load_and_progress():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        reply = rig.generate(worker, prompt_of(9), 100)
        await asyncio.sleep(1.01)
        first, _, third = rig.heartbeats
        assert (first.beat, first.seq, first.digest, first.progress, first.epoch) == (1, 0, 0, 0, 7)
        assert (third.beat, third.load.running, third.load.queried_tokens) == (3, 1, 9)
        assert third.progress > 10 and third.load.active_blocks > 3
        await reply


@on_virtual_time
async def test_a_snapshot_taken_during_a_step_agrees_with_the_events_before_it():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        reply = rig.generate(worker, prompt_of(30))
        await asyncio.sleep(0.005)
        rig.send(worker, SnapshotRequest(router=1, nonce=5))
        rig.send(worker, FilesRequest(router=1))
        await until(lambda: len(rig.bulk) == 2)
        snapshot, files = rig.bulk
        assert (snapshot.nonce, snapshot.seq, reply.tokens) == (5, rig.seq[worker.id], [])
        assert pairs(snapshot.runs) == rig.index[worker.id] != set()
        assert files.files == FILES
        await reply


@on_virtual_time
async def test_clearing_the_cache_spares_only_running_requests():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        await rig.generate(worker, prompt_of(9, 100))
        running = rig.generate(worker, prompt_of(9), 20)
        await until(lambda: running.tokens)
        worker.clear_cache()
        assert worker.cache.num_cached == 2
        assert (await running).tokens == reference(prompt_of(9), 20)
        worker.clear_cache()
        assert worker.cache.contents() == set()


@on_virtual_time
async def test_a_drain_finishes_what_it_can_and_hands_back_the_rest():
    async with running_rig() as rig:
        worker = await rig.add_worker(num_blocks=4000)
        short, long = rig.generate(worker, [1], 20), rig.generate(worker, [2], 900)
        await until(lambda: short.tokens)
        drain = asyncio.create_task(worker.drain(1))
        assert (await rig.generate(worker, [3])).end == "draining"
        assert rig.heartbeats[-1].state == "draining"
        await drain
        assert (short.end, (await long).end) == ("length", "draining")
        assert long.outputs[-1].offset == len(long.tokens) > 20


@on_virtual_time
async def test_a_drain_ends_with_its_last_request():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        reply = rig.generate(worker, [1], 20)
        await until(lambda: reply.tokens)
        await asyncio.wait_for(worker.drain(60), 1)
        assert reply.end == "length"


@on_virtual_time
async def test_a_killed_worker_says_nothing_more():
    async with running_rig() as rig:
        worker = await rig.add_worker()
        reply = rig.generate(worker, [1], 200)
        await until(lambda: reply.tokens)
        await rig.workers.pop().kill()
        await asyncio.sleep(5)
        assert (reply.end, len(reply.tokens), len(rig.heartbeats)) == (None, 1, 1)


@pytest.mark.parametrize(
    ("share", "wait_s", "cached_tokens"), [(0.5, 0, 16), (0.125, 0, 8), (0, 0, 0), (0.5, 301, 0)]
)
@on_virtual_time
async def test_a_pin_keeps_a_prefix_within_its_cap_and_time(share, wait_s, cached_tokens):
    async with running_rig() as rig:
        worker, prompt = await rig.add_worker(num_blocks=16, max_pinned_share=share), prompt_of(17)
        await rig.generate(worker, prompt, 1)
        for ttl_s in (300, 1):
            rig.send(worker, Pin(ids=ids_of(prompt), ttl_s=ttl_s))
        await asyncio.sleep(2 + wait_s)
        await asyncio.gather(*(rig.generate(worker, prompt_of(9, 20 * index), 20) for index in range(1, 9)))
        assert (await rig.generate(worker, prompt)).cached_tokens == cached_tokens


@pytest.mark.parametrize(("length", "max_tokens"), [(63, 1), (1, 63)])
@on_virtual_time
async def test_a_pin_gives_way_to_a_request_that_needs_the_whole_pool(length, max_tokens):
    async with running_rig() as rig:
        worker = await rig.add_worker(num_blocks=16)
        await rig.generate(worker, prompt_of(17), 1)
        rig.send(worker, Pin(ids=ids_of(prompt_of(17)), ttl_s=3600))
        prompt = prompt_of(length, 100)
        assert (await rig.generate(worker, prompt, max_tokens)).tokens == reference(prompt, max_tokens)
