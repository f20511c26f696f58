"""Prefill and decode engines on a virtual clock, whose leases expire, under seeded faults.

python -m tests.faults.splits FIRST_SEED [COUNT]
"""

import asyncio
import errno
import itertools
import json
import random
import re
from collections import Counter
from contextlib import aclosing, asynccontextmanager

import aiohttp
from msgspec.structs import replace

from kvroute_protocols.apis import APIS
from kvroute_protocols.messages import Load
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.caller import Caller
from tests.faults import engines
from tests.faults.simulation import run_seeds
from tests.support.fleet import MODEL, Fleet, check_router_is_idle
from tests.support.stand_in_transfers import SIDES, EngineError, now
from tests.support.stand_in_writer import PROMPT_END, Writer, byte_tokens
from tests.support.virtual_time import VirtualLoop
from tests.support.waiting import eventually

NUM_REQUESTS, BURSTS_AT_S, HANG_S = 5, (0, 45), 900.0
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def text_in(data):
    return "".join(map(json.loads, re.findall(r'"(?:text|content)": ?("[^"]*")', data.decode())))


class Engine(engines.Engine):
    """With its sidecar. `requests` has each body that it was sent."""

    beat_s = 1.0

    def __init__(self, number, kind, role, bus, rng, network, lease_s):
        super().__init__(number, kind, bus, rng)
        self.kind, self.role, self.requests = kind, role, []
        # Seconds for which its server prepares a request, and how many it is preparing. No count shows them.
        self.prepare_s = self._preparing = 0
        self.side = SIDES[kind](role, network, lease_s=lease_s)
        self.side.prefill_s, self.side.queue_s = 0.3, 0.1
        self._answered_at_s, self._load = 0.0, Load()
        is_apart = kind == "sglang" and role != "agg"
        self.change_card(
            role=role,
            kv_layout="nixl" if kind == "vllm" else "mooncake" * is_apart,
            kv_lease_s=lease_s,
            cannot_prefill=is_apart and role == "decode",
            cannot_decode=is_apart and role == "prefill",
            bootstrap_port=self.side.port,
        )

    def change_card(self, **fields):
        self._card = replace(self._card, **fields)

    def report(self):
        if self.side.running.is_set():
            waiting = self.side.waiting
            self._answered_at_s, self._load = (
                now(),
                Load(running=len(self.responses) - waiting - self._preparing, waiting=waiting),
            )
        is_silent = now() - self._answered_at_s > 10
        return {"load": self._load, "is_silent": is_silent, "problem": "it answers nothing" * is_silent}

    def freeze(self):
        self.side.running.clear(), self.writer.stepping.clear()

    def thaw(self):
        self.side.running.set(), self.writer.stepping.set()

    def kill(self):
        self.is_up = False
        self.side.kill(), self.cut()

    def restart(self):
        self.is_up, self.epoch = True, self.epoch + 1
        self.side.restart()

    async def answer(self, path, body):
        """The status and the type, and then the pieces."""
        self.requests.append(body)
        self._preparing += 1
        try:
            await asyncio.sleep(self.prepare_s)
        finally:
            self._preparing -= 1
        if is_streamed := body.get("stream"):
            yield 200, "text/event-stream"
        try:
            kv = await self.side.serve(body, self.writer._prompt(path, body))
        except EngineError as error:
            data = json.dumps({"error": {"message": str(error), "code": error.status}}).encode()
            if not is_streamed:
                yield error.status, "application/json"
            yield b"data: %b\n\ndata: [DONE]\n\n" % data if is_streamed else data
            return
        events = self.writer.stream(path, body | {"max_tokens": 1} if self._card.cannot_decode else body)
        events = (each.replace(b"\\u00e9", b"!") if kv.is_wrong else each async for each in events)
        if is_streamed:
            async for event in events:
                yield event
            return
        text = text_in(b"".join([each async for each in events]))
        yield 200, "application/json"
        yield json.dumps({"choices": [{"text": text}], "kv_transfer_params": kv.handle}).encode()


class Session(engines.Session):
    async def request(self, method, url, *, data=None, **_):
        engine = self._connect(str(url.origin()))
        if not url.path.endswith("completions"):
            raise aiohttp.ClientConnectionError
        response = engines.Response(engine, engine.answer(url.path, json.loads(data)))
        try:
            response.status, response.content_type = await response.readany()
            await engine.side.running.wait()
        except BaseException:
            response.close()
            raise
        response.total_bytes = 0
        return response

    @asynccontextmanager
    async def get(self, url, *, timeout=None, **_):
        engine = self._connect(url[: url.index("/", len("http://"))])
        await asyncio.wait_for(engine.side.running.wait(), timeout and timeout.total)
        yield

    def _connect(self, origin):
        if not (engine := self._engines[origin]).is_up:
            refusal = OSError(errno.ECONNREFUSED, "Connection refused")
            raise aiohttp.ClientConnectorError(aiohttp.client_reqrep.ConnectionKey(*[None] * 7), refusal)
        return engine

    def post(self, *_, **__):
        raise aiohttp.ClientConnectionError


class SplitFleet:
    """Routers and engines, with the checks that end every use of them. `ask` checks each reply's text."""

    def __init__(self, kind, roles, *, seed=0, lease_s=30.0, num_routers=1, **settings):
        self.rng, self.fleet, network = random.Random(seed), Fleet(seed=seed), {}
        self.engines = [
            Engine(number, kind, role, self.fleet.bus, self.rng, network, lease_s)
            for number, role in enumerate(roles, 1)
        ]
        self.traces, self._errors = self.fleet.traces, []
        self._num_routers, self._settings = num_routers, {"min_remote_prefill_tokens": 0} | settings

    async def __aenter__(self):
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: self._errors.append(context))
        self.routers = [
            await self.fleet.add_router(wait=False, **self._settings) for _ in range(self._num_routers)
        ]
        self._sidecars = [asyncio.create_task(engine.announce()) for engine in self.engines]
        for router in self.routers:
            router.pipeline.outside.client._session = Session(self.engines)
        for router in self.routers:
            await eventually(lambda router=router: (model := router.catalog.find(MODEL)) and model.text, 60)
        return self

    async def __aexit__(self, kind, *_):
        for engine in self.engines:
            engine.thaw()
        if kind is None:
            for router in self.routers:
                # A lone leg is meant to wait for its engine's timeout.
                await eventually(lambda router=router: not router.pipeline.outside.client._unattended, 320, 1)
            for router in self.routers:
                await eventually(lambda router=router: check_router_is_idle(router) is None, 5)
                assert not router.pipeline.outside.client.calls
            await eventually(lambda: not any(engine.responses for engine in self.engines), 5)
            uses = sum((getattr(engine.side, "uses", Counter()) for engine in self.engines), Counter())
            assert set(uses.values()) <= {1}, "A handle was used twice."
        for sidecar in self._sidecars:
            sidecar.cancel()
        await asyncio.wait(self._sidecars)
        await self.fleet.close()
        assert not self._errors, self._errors[0]

    async def ask(self, topic="Tell me all about it", path=COMPLETIONS, *, stream=True, router=0, **fields):
        prompt, pipeline = f"{topic}, and then some more{PROMPT_END}", self.routers[router].pipeline
        given = (
            {"prompt": prompt} if path == COMPLETIONS else {"messages": [{"role": "user", "content": prompt}]}
        )
        fields, caller = (
            {"model": MODEL, "max_tokens": 100, "temperature": 0} | given | fields,
            Caller(request_id="r"),
        )
        if stream:
            async with aclosing(pipeline.deltas(path, fields, caller)) as deltas:
                text = "".join([delta.text async for delta in deltas])
        else:
            async with await pipeline.open(APIS[path], json.dumps(fields).encode(), caller) as relay:
                text = text_in(body := await relay.read())
            if relay.status != 200:
                raise RequestError(relay.status, body.decode())
        expected = text_in(
            b"".join([each async for each in Writer("vllm", byte_tokens).stream(path, fields)])
        )
        assert text == expected, "The text is wrong."


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.kind = rng.choice(("vllm", "vllm", "sglang"))
        decoder, ordinary = ("agg", 0) if self.kind == "vllm" else ("decode", rng.randint(0, 1))
        roles = ["prefill"] * rng.randint(1, 2) + [decoder] * rng.randint(1, 2) + ["agg"] * ordinary
        self.is_enforced, self.outcomes = rng.random() < 0.15, Counter()
        self.site = SplitFleet(
            self.kind,
            roles,
            seed=seed,
            lease_s=rng.choice((6.0, 30.0)) if self.kind == "vllm" else 30.0,
            num_routers=2,
            enforce_disagg=self.is_enforced,
            migration_limit=8,
            stall_timeout=15.0,
            # Longer than any fault, so that only a fault of ours leaves a request without an engine.
            admission_timeout_secs=120.0,
        )

    async def run(self):
        rng = self.rng
        async with self.site as site:
            # One engine is always left.
            faults = [self.fault(engine) for engine in rng.sample(site.engines, len(site.engines) - 1)]
            clients = itertools.starmap(self.client, itertools.product(BURSTS_AT_S, range(NUM_REQUESTS)))
            await asyncio.wait_for(asyncio.gather(*faults, *clients), HANG_S)
        for trace in site.traces:
            self.outcomes["split"] += trace.outcome == "ok" and bool(trace.split and trace.split.prefill)
            self.outcomes["fell back"] += trace.outcome == "ok" and trace.failed_splits > 0
            self.outcomes["moved"] += bool(trace.continuations)
        self.outcomes["late reads"] = sum(bool(engine.side.poisoned) for engine in site.engines)
        return self.outcomes

    async def fault(self, engine):
        await asyncio.sleep(self.rng.uniform(0, 2))
        kind, side = self.rng.choice(("kill", "freeze", "freeze", "cut", "backlog")), engine.side
        lasts_s = self.rng.choice((0.1, 3, 8, 15, 25, 40))
        if kind == "backlog":
            side.prefill_s = side.queue_s = lasts_s
            engine.prepare_s = self.rng.choice((0, 6))
        {"kill": engine.kill, "freeze": engine.freeze, "cut": engine.cut}.get(kind, lambda: None)()
        await asyncio.sleep(lasts_s)
        side.prefill_s, side.queue_s, engine.prepare_s = 0.3, 0.1, 0
        (engine.restart if kind == "kill" else engine.thaw)()

    async def client(self, burst_at_s, number):
        """The second burst repeats the prompts of the first, and so finds any blocks that were read late."""
        rng = self.rng
        await asyncio.sleep(burst_at_s + rng.uniform(0, 2))
        path, options = (
            (COMPLETIONS, CHAT)[number % 2],
            {"stream": rng.random() < 0.7, "router": rng.randrange(2)},
        )
        try:
            async with asyncio.timeout(rng.uniform(0, 2) if rng.random() < 0.15 else None):
                await self.site.ask(f"{number} is the topic of this prompt", path, **options)
        except TimeoutError:
            self.outcomes["disconnected"] += 1
        except RequestError as error:
            assert (self.kind == "sglang" or self.is_enforced) and error.status in (500, 503), error
            self.outcomes["explicit error"] += 1
        else:
            self.outcomes["served"] += 1


def simulate(seed):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(Simulation(seed).run())


if __name__ == "__main__":
    run_seeds(simulate)
