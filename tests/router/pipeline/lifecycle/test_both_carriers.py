"""The lifecycle's rules, each on our own workers and on outside engines."""

import asyncio
import itertools
from contextlib import AsyncExitStack, aclosing

import pytest
from aiohttp import web

from kvroute_protocols.messages import Cancel, EventBatch, Generate
from kvroute_router.errors import RequestError
from kvroute_router.fleet.member import FAILURES_TO_SIDELINE
from kvroute_router.pipeline.lifecycle.leases import Leases
from kvroute_router.pipeline.request.caller import Caller
from kvroute_worker.engines.mock import MockEngine
from tests.support.engine_site import open_site
from tests.support.fleet import Fleet, tokens
from tests.support.stand_in_writer import PROMPT_END, Writer
from tests.support.tap import Tap, drop
from tests.support.waiting import eventually


class Rig:
    """Workers are known by their ids. `fault` is None, "error" or "busy"."""

    def __init__(self):
        self._seeds = itertools.count()

    async def ask(self, prompt=None, **fields):
        """The request's trace, however it ended."""
        fields = {"model": "m", "prompt": prompt or tokens(100, next(self._seeds)), "max_tokens": 3, **fields}
        try:
            async for _ in self.stream(**fields):
                pass
        except RequestError as error:
            self.error = error
        return self.traces[-1]

    def stream(self, **fields):
        return self.router.pipeline.deltas("/v1/completions", fields, Caller(request_id="r"))

    async def favouring(self, worker):
        """A prompt that is placed on this worker first."""
        fault, prompt = self.faults.pop(worker, None), tokens(2000, next(self._seeds))
        member = self.router.membership.members[worker]
        failures = member._failures
        await self.ask(prompt, nvext={"backend_instance_id": worker})
        self.faults[worker], member._failures = fault, failures
        return prompt

    def failures_of(self, worker):
        return self.router.membership.members[worker]._failures


class OwnWorkers(Rig):
    async def open(self, stack, _, **settings):
        self.fleet = await stack.enter_async_context(Fleet())
        self.fleet.excuse_predictions("failed attempts leave blocks behind")
        self.router, self.traces = await self.fleet.add_router(**settings), self.fleet.traces
        self.bus, self.faults, self.workers = self.fleet.bus, {}, {}
        self._sent = Tap(self.bus, Generate).seen
        return self

    async def add(self):
        rig = self

        class Engine(MockEngine):
            async def run(self, step):
                if rig.faults.get(worker.id) == "error":
                    raise RuntimeError("out of order")
                return await super().run(step)

        [worker] = await self.fleet.add_mock_workers(engine=Engine, speedup=10)
        self.workers[worker.id] = worker
        return worker.id

    async def make_busy(self, stack):
        [worker] = await self.fleet.add_mock_workers(max_num_seqs=1, max_waiting=0)
        stack.callback((await self.fleet.start(tokens(10), 10_000, worker_id=worker.id)).close)

    async def remove(self, worker):
        self.fleet.workers.remove(self.workers[worker])
        await self.workers[worker].drain(0)

    def attempts(self):
        return len(self._sent)


class OutsideEngines(Rig):
    async def open(self, stack, folder, **settings):
        self.site = await stack.enter_async_context(open_site(folder, **settings))
        self.router, self.traces, self.bus = self.site.router, self.site.traces, self.site.bus
        self.faults, self.workers = {}, {}
        return self

    async def add(self):
        [engine] = await self.site.serve()
        worker, generate = self.site.id_of(engine), engine._generate

        async def script(request, body):
            status = {"error": 500, "busy": 503}.get(self.faults.get(worker))
            return (
                web.json_response({"message": "no"}, status=status)
                if status
                else await generate(request, body)
            )

        engine.script, self.workers[worker] = script, (engine, self.site.groups[-1])
        return worker

    async def make_busy(self, _):
        self.faults[await self.add()] = "busy"

    async def remove(self, worker):
        engine, sidecar = self.workers[worker]
        await engine.stop()
        await sidecar.close()
        await eventually(lambda: worker not in self.router.membership.members)

    def attempts(self):
        return sum(len(engine.requests) for engine in self.site.engines)


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture(params=[OwnWorkers, OutsideEngines])
def make_rig(request, stack, tmp_path):
    return lambda **settings: request.param().open(stack, tmp_path, **settings)


@pytest.fixture
async def rig(make_rig):
    return await make_rig()


def leave_after_placement(monkeypatch, rig):
    """The first request's worker leaves between its placement and its first attempt."""
    place, left = Leases.place, asyncio.Event()

    async def place_and_leave(*args):
        lease = await place(*args)
        monkeypatch.undo()
        await rig.remove(lease.member.id)
        await eventually(lambda: lease.member.worker.gone)
        left.set()
        return lease

    monkeypatch.setattr(Leases, "place", place_and_leave)
    return left


async def test_with_no_worker_to_move_to_a_request_waits_for_one(rig, monkeypatch):
    await rig.add()
    left = leave_after_placement(monkeypatch, rig)
    asking = asyncio.create_task(rig.ask())
    await left.wait()
    newcomer = await rig.add()
    assert ((await asking).outcome, asking.result().worker_id) == ("ok", newcomer)


async def test_the_wait_for_another_worker_has_a_limit(make_rig, monkeypatch):
    rig = await make_rig(failover_timeout=0.1)
    await rig.add()
    leave_after_placement(monkeypatch, rig)
    assert (await rig.ask()).error_code == "no_workers"


async def test_an_error_counts_against_a_worker_only_once_another_succeeds(rig):
    first, second = await rig.add(), await rig.add()
    prompt = await rig.favouring(first)
    rig.faults = {first: "error", second: "error"}
    for _ in range(FAILURES_TO_SIDELINE):
        assert (await rig.ask()).outcome == "error"
    assert (rig.failures_of(first), rig.failures_of(second)) == (0, 0)
    del rig.faults[second]
    assert (await rig.ask(prompt)).migrations == [(first, "engine", 0)]
    assert (rig.failures_of(first), rig.failures_of(second)) == (1, 0)


async def test_where_nothing_may_move_an_error_counts_at_once_unless_it_is_an_answer(make_rig):
    rig = await make_rig(migration_limit=0)
    worker = await rig.add()
    rig.faults[worker] = "error"
    assert (await rig.ask()).outcome == "error"
    assert rig.failures_of(worker) == isinstance(rig, OwnWorkers)


async def test_every_reply_that_ends_well_clears_past_failures(rig):
    worker, prompt = await rig.add(), tokens(100)
    text = "".join([delta.text async for delta in rig.stream(prompt=prompt, max_tokens=40, seed=1)])
    rig.router.membership.blame(rig.router.membership.members[worker], 0.0)
    cancels = Tap(rig.bus, Cancel).seen
    # Our own worker is stopped by the router here, and so sends no last frame.
    assert (await rig.ask(prompt, max_tokens=4000, seed=1, stop=text[:2])).outcome == "ok"
    assert (rig.failures_of(worker), len(cancels)) == (0, isinstance(rig, OwnWorkers))


async def test_nothing_is_sent_to_a_worker_that_left_after_placement(rig, monkeypatch, caplog):
    await rig.add(), await rig.add()
    caplog.set_level("INFO")
    leave_after_placement(monkeypatch, rig)
    trace = await rig.ask()
    assert (trace.outcome, [kind for _, kind, _ in trace.migrations], rig.attempts()) == ("ok", ["gone"], 1)
    assert "could not be reached" not in caplog.text


async def test_our_own_exception_while_placing_is_recorded_as_an_error(rig, monkeypatch):
    await rig.add()
    monkeypatch.setattr(rig.router.placer, "choose", lambda *_: 1 / 0)
    trace = await rig.ask()
    assert (trace.outcome, trace.error_code, rig.error.status) == ("error", "internal_error", 500)


async def test_being_turned_away_is_a_retry_on_our_workers_and_a_move_on_engines(rig, stack):
    for _ in range(4):
        await rig.make_busy(stack)
    trace = await rig.ask()
    assert rig.error.status == 503
    assert (trace.retries, len(trace.migrations)) == ((8, 0) if isinstance(rig, OwnWorkers) else (0, 2))


async def test_the_only_worker_is_tried_again_unless_it_has_answered(rig):
    rig.faults[await rig.add()] = "error"
    await rig.ask()
    assert (rig.attempts(), rig.error.status) == ((3, 503) if isinstance(rig, OwnWorkers) else (1, 500))


async def test_a_failure_in_mid_reply_moves_it(rig):
    await rig.add(), await rig.add()
    for engine in rig.site.engines if isinstance(rig, OutsideEngines) else ():
        engine.script = Writer("vllm", engine.prompts.tokens_of, token_s=0.001, num_words=100)
    fields = {"prompt": "x" * 100 + PROMPT_END, "max_tokens": 300, "temperature": 0}
    async with aclosing(rig.stream(**fields)) as deltas:
        first = await anext(deltas)
        [trace] = rig.router.monitor.running
        await rig.remove(trace.worker_id)
        text = first.text + "".join([delta.text async for delta in deltas])
    assert (len(trace.migrations), trace.continuations) == (1, ["ids"])
    assert text == "".join([delta.text async for delta in rig.stream(**fields)])


async def test_a_finished_prompt_counts_as_cached_before_its_events_come(rig):
    await rig.add(), await rig.add()
    held = Tap(rig.bus, EventBatch, drop)
    first, second = await rig.ask(tokens(200)), await rig.ask(tokens(200))
    assert (second.worker_id, second.predicted_cached_tokens) == (first.worker_id, 192)
    assert not rig.router.placer.index.num_blocks
    held.deliver_dropped()
