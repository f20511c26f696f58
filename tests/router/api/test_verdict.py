"""The verdict against an oracle that knows only what the clients got, over seeded mixes of faults.

The clients call the router's HTTP application on a virtual clock, and keep their own notes.
"""

import asyncio
import functools
import json
import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from kvroute_router.api.connection import ClientConnection
from kvroute_router.observe.worker_page import WorkerQuery
from kvroute_worker.engines.mock import MockEngine
from tests.support.crowd import Crowd
from tests.support.fleet import Fleet
from tests.support.memory_network import MemoryNetwork
from tests.support.virtual_time import on_virtual_time, run_virtual

MODELS = ("busy", "quiet")
# The router's default targets, in seconds.
TTFT_S, TPOT_S = 2.0, 0.05
LEVELS = ("ok", "warning", "failure")
FAULTS = ("none", "slow", "hang", "errors", "kill_one", "kill_all", "wrong_name", "fickle")
SEEDS = range(24)


class FaultyEngine(MockEngine):
    """`faults` is shared by a model's engines, and says how they misbehave at present."""

    def __init__(self, faults, **options):
        super().__init__(**options)
        self._faults = faults

    async def run(self, step):
        while "hang" in self._faults:
            await asyncio.sleep(0.5)
        await asyncio.sleep(0.15 * ("slow" in self._faults))
        if "errors" in self._faults:
            raise RuntimeError("The device is lost.")
        return await super().run(step)


async def call(app, note, body, patience_s):
    """Sends one completion, and notes its status and when its bytes came. It leaves after `patience_s`."""
    loop, data = asyncio.get_running_loop(), json.dumps(body).encode()
    connection = ClientConnection(SimpleNamespace(get_write_buffer_size=lambda: 0))
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
    connection.received = scope = scope | {"state": {"connection": connection}}

    async def receive():
        return {"type": "http.request", "body": data}

    async def send(message):
        note.status = message.get("status", note.status)
        piece = message.get("body", b"")
        if b'"error"' in piece and note.status == 200:
            note.status = 500
        elif b'"text"' in piece:
            note.output_at.append(loop.time())

    def leave():
        note.has_left = True
        connection.on_connection_lost()

    timer = loop.call_later(patience_s, leave)
    await app(scope, receive, send)
    timer.cancel()
    note.ended_at = loop.time()


def experience(note):
    """What one client would say of its call, which has ended."""
    took_s = note.ended_at - note.sent_at
    first_s = note.output_at[0] - note.sent_at if note.output_at else math.inf
    if note.has_left:
        is_on_time = first_s <= TTFT_S and took_s - first_s <= TPOT_S * len(note.output_at)
        return "changed its mind" if took_s < 1 or is_on_time else "gave up"
    if note.status != 200:
        return "failed" if note.status >= 500 else "refused"
    writing_s = TPOT_S * (note.tokens - 1)
    is_slow = (
        first_s > TTFT_S or took_s - first_s > writing_s if note.streams else took_s > TTFT_S + writing_s
    )
    return "slow" if is_slow else "content"


def mildest_fair_verdict(notes, now, window_s):
    """The verdict may be worse than this, but a milder one would mislead."""
    ended = [each for each in notes if each.ended_at and each.ended_at > now - window_s]
    stranded = [each for each in notes if not (each.ended_at or each.output_at) and now - each.sent_at > 12]
    said = Counter(map(experience, ended))
    for model in MODELS:
        own = Counter(experience(each) for each in ended if each.model == model)
        waiting = sum(each.model == model for each in stranded)
        if own["failed"] + own["gave up"] >= max(3, own.total() / 4):
            return "failure"
        if not own["content"] + own["slow"] and own["failed"] + own["gave up"] + waiting >= 3:
            return "failure"
    if said["failed"] and said["failed"] >= len(ended) / 100:
        return "failure"
    is_amiss = max(said["gave up"], said["refused"]) > len(ended) / 20 or said["failed"] or stranded
    return "warning" if is_amiss or said["slow"] > (said["slow"] + said["content"]) / 10 else "ok"


def harshest_fair_verdict(notes, now, workers_are_whole):
    """A verdict worse than this would be a false alarm."""
    recent = [each for each in notes if not each.ended_at or each.ended_at > now - 60]
    said = {experience(each) if each.ended_at else "open" for each in recent}
    longest_wait_s = max((now - each.sent_at for each in recent if not each.ended_at), default=0)
    if not workers_are_whole or said & {"failed", "gave up"} or longest_wait_s > 10:
        return "failure"
    if not all(any(each.model == model and each.status == 200 for each in recent) for model in MODELS):
        return "failure"
    return "warning" if said & {"slow", "refused"} or longest_wait_s > 1 else "ok"


class Scenario:
    """Two models under light traffic, and up to two faults that begin and end at random."""

    def __init__(self, fleet, seed):
        self.fleet, self.rng, self.notes, self.calls = fleet, random.Random(seed), [], []
        self.faults, self.workers, self.is_whole = {model: set() for model in MODELS}, {}, True
        self.now = asyncio.get_running_loop().time

    async def start(self):
        self.router = await self.fleet.add_router(failover_timeout=5)
        self.fleet.excuse_predictions("workers fail")
        for model, faults in self.faults.items():
            engine = functools.partial(FaultyEngine, faults)
            self.workers[model] = await self.fleet.add_mock_workers(2, model=model, engine=engine)

    async def send_traffic(self):
        rng, patience_s = self.rng, self.rng.choice((2, 5, 600))
        while True:
            await asyncio.sleep(rng.expovariate(0.7))
            model = MODELS[rng.random() < 0.25]
            faults = self.faults[model]
            name = "unheard-of" if "wrong_name" in faults and rng.random() < 0.5 else model
            note = SimpleNamespace(model=name, tokens=rng.randint(2, 8), streams=rng.random() < 0.6)
            vars(note).update(sent_at=self.now(), ended_at=None, status=None, output_at=[], has_left=False)
            body = {
                "model": name,
                "prompt": f"{rng.random()}",
                "max_tokens": note.tokens,
                "stream": note.streams,
            }
            is_fickle = "fickle" in faults and rng.random() < 0.4
            self.notes.append(note)
            self.calls.append(
                asyncio.create_task(call(self.router.app, note, body, 0.004 if is_fickle else patience_s))
            )

    async def cause(self, fault):
        model = self.rng.choice(MODELS)
        await asyncio.sleep(self.rng.uniform(5, 40))
        self.faults[model].add(fault)
        self.is_whole &= fault not in ("hang", "errors", "kill_one", "kill_all")
        for _ in range({"kill_one": 1, "kill_all": 2}.get(fault, 0)):
            if self.workers[model]:
                await self.fleet.kill(self.workers[model].pop())
        await asyncio.sleep(self.rng.choice((4, 15, 100)))
        self.faults[model].discard(fault)

    async def judge(self):
        """Returns the fair verdicts at this moment, once it is known that the router's is among them."""
        overview, now = await self.router.whole.overview(WorkerQuery()), self.now()
        # The router's minute is made of intervals, so it is 58 to 60 s long.
        mildest = min(
            (mildest_fair_verdict(self.notes, now, each) for each in (58, 59, 60)), key=LEVELS.index
        )
        harshest = harshest_fair_verdict(self.notes, now, self.is_whole)
        fair = LEVELS[LEVELS.index(mildest) : LEVELS.index(harshest) + 1]
        said = Counter(experience(each) for each in self.notes if each.ended_at and each.ended_at > now - 58)
        assert overview.health.level in fair, (now, said, self.faults, overview.health.problems)
        return fair


async def play(seed):
    fleet = Fleet()
    await (scenario := Scenario(fleet, seed)).start()
    faults = (FAULTS[seed % len(FAULTS)], scenario.rng.choice((*FAULTS, *["none"] * 6)))
    tasks = [asyncio.create_task(each) for each in (scenario.send_traffic(), *map(scenario.cause, faults))]
    judged = []
    for _ in range(16):
        await asyncio.sleep(7.3)
        judged.append(await scenario.judge())
    for task in tasks + scenario.calls:
        task.cancel()
    await asyncio.wait(tasks + scenario.calls)
    await fleet.close()
    return judged


def test_the_verdict_follows_from_what_clients_got():
    judged = Counter(fair for seed in SEEDS for fair in run_virtual(play(seed)))
    # The oracle often allows only one verdict, and does so for each of them.
    assert min(judged[(level,)] for level in LEVELS) >= 20, judged


@pytest.mark.parametrize(("paused", "verdict"), [(1, "All is well"), (2, "Failing")])
@on_virtual_time
async def test_a_model_whose_engines_are_all_paused_is_down(paused, verdict):
    async with Fleet() as fleet:
        router = await fleet.add_router()
        (worker,) = await fleet.add_mock_workers()
        crowd = Crowd(fleet.bus, worker.card, 2, ["outside"], engine="vllm", engine_url="http://127.0.0.1:9")
        await crowd.beat()
        await crowd.beat(list(crowd.cards)[:paused], is_paused=True)
        health = (await router.whole.overview(WorkerQuery())).health
        assert health.verdict == verdict
        assert ('"outside" is down: its workers are all paused' in health.summary) == (paused == 2)
        await crowd.beat(state="gone")


@on_virtual_time
async def test_a_workers_hit_rate_is_of_the_last_minute():
    async with Fleet() as fleet:
        router = await fleet.add_router()
        await fleet.add_mock_workers()

        async def rates_after(wait_s):
            await asyncio.sleep(wait_s)
            [worker] = router.status.workers()
            return worker.recent_hit_rate, worker.hit_rate

        await fleet.ask(list(range(100)))
        assert await rates_after(1) == (0, 0)
        assert await rates_after(65) == (None, 0)
        await fleet.ask(list(range(100)))
        assert await rates_after(1) == (0.96, 0.48)


@pytest.mark.parametrize("seed", range(5))
@on_virtual_time
async def test_as_many_workers_are_missing_as_have_crashed_and_not_been_replaced(seed):
    rng, missing = random.Random(seed), 0
    async with Fleet() as fleet:
        router = await fleet.add_router()
        await fleet.add_mock_workers(12)
        await asyncio.sleep(1)
        for _ in range(12):
            match rng.choice(("crash", "crash and replace", "replace", "roll out", "another model")):
                case "crash":
                    await fleet.kill(fleet.workers[0])
                    missing += 1
                case "crash and replace":
                    await fleet.kill(fleet.workers[0])
                    await asyncio.sleep(rng.uniform(0, 4))
                    await fleet.add_mock_workers()
                case "replace" if missing:
                    await fleet.add_mock_workers()
                    missing -= 1
                case "roll out":
                    await fleet.workers.pop(0).close()
                    await fleet.add_mock_workers()
                case "another model":
                    await fleet.add_mock_workers(model="other")
                    await fleet.workers.pop().close()
            await asyncio.sleep(3)
            assert len(router.status.missing.lost()) == missing


@on_virtual_time
async def test_a_split_that_fails_needs_attention_though_its_request_is_served():
    async with Fleet() as fleet:
        router, network, faults = (
            await fleet.add_router(min_remote_prefill_tokens=1),
            MemoryNetwork(),
            {"errors"},
        )
        await fleet.add_mock_workers(
            role="prefill", network=network, engine=functools.partial(FaultyEngine, faults)
        )
        await fleet.add_mock_workers(role="decode", network=network)
        assert (await fleet.ask(list(range(100)))).trace.outcome == "ok"
        health = (await router.whole.overview(WorkerQuery())).health
        assert health.summary.startswith("1 attempt at a split failed")
