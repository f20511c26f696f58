"""Outside engines on a virtual clock, under seeded faults. The router is real down to its HTTP library.

python -m tests.faults.engines FIRST_SEED [COUNT]
"""

import asyncio
import itertools
import json
import random
import re
from collections import Counter
from contextlib import aclosing

import aiohttp

from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.codec import Reader, encode
from kvroute_protocols.messages import Files, FilesRequest, Heartbeat, ToWorker
from kvroute_protocols.subjects import Subjects
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.caller import Caller
from kvroute_worker.models import builtin_model
from tests.faults.simulation import run_seeds
from tests.support.fleet import MODEL, NAMESPACE, Fleet, check_router_is_idle
from tests.support.stand_in_writer import PROMPT_END, Writer, byte_tokens, is_whole
from tests.support.virtual_time import VirtualLoop
from tests.support.waiting import eventually

NUM_REQUESTS, FAULTS_LAST_S, HANG_S = 16, 6.0, 300.0
SUBJECTS = Subjects(NAMESPACE)


class Response:
    """As much of aiohttp's as the router uses."""

    status, raw_headers, content_type, total_bytes = 200, (), "text/event-stream", 0

    def __init__(self, engine, events):
        self.content, self._pieces, self._engine = self, asyncio.Queue(), engine
        self._task, self._ended = asyncio.create_task(self._fill(events)), False
        engine.responses[self] = None

    async def _fill(self, events):
        async for event in events:
            self._pieces.put_nowait(event)
        self._pieces.put_nowait(b"")

    async def readany(self):
        if isinstance(piece := await self._pieces.get(), Exception):
            raise piece
        self._ended = not piece
        self.total_bytes += len(piece)
        return piece

    def at_eof(self):
        return self._ended

    def set_exception(self, error):
        self._task.cancel()
        self._pieces.put_nowait(error)

    def close(self):
        self._task.cancel()
        self._engine.responses.pop(self, None)


class Engine:
    """With its sidecar."""

    beat_s = 0.5

    def __init__(self, number, kind, bus, rng):
        self.id, self.url, self.responses = number, f"http://engine-{number}", {}
        self.writer = Writer(kind, byte_tokens, token_s=0.03, rng=rng)
        self.is_up, self.epoch, self._bus = True, 1, bus
        sizes = {"block_size": 16, "num_blocks": 1024}
        card = builtin_model.builtin_card(MODEL)
        self._card = WorkerCard(model=card, engine=kind, namespace=NAMESPACE, engine_url=self.url, **sizes)

    async def announce(self):
        unsubscribe = await self._bus.subscribe(SUBJECTS.worker(self.id), Reader(ToWorker, self._on_message))
        try:
            for beat in itertools.count():
                progress = 1 + (beat if self.writer.stepping.is_set() else 0)
                fields = {"epoch": self.epoch, "beat": beat, "interval_s": self.beat_s, "progress": progress}
                fields |= self.report()
                if self.is_up:
                    heartbeat = Heartbeat(
                        worker=self.id, card=self._card, approximate_reason="No events.", **fields
                    )
                    self._bus.publish(SUBJECTS.heartbeats, encode(heartbeat))
                await asyncio.sleep(self.beat_s)
        finally:
            await unsubscribe()

    def report(self):
        """Further fields of a heartbeat."""
        return {}

    def cut(self):
        for response in self.responses:
            response.set_exception(aiohttp.ClientPayloadError())

    def _on_message(self, message):
        if isinstance(message, FilesRequest):
            self._bus.publish(SUBJECTS.router_bulk(message.router), encode(Files(files=builtin_model.FILES)))


class Session:
    def __init__(self, engines):
        self._engines = {engine.url: engine for engine in engines}

    async def request(self, method, url, *, data=None, **_):
        engine = self._engines[str(url.origin())]
        if not engine.is_up or not url.path.endswith("completions"):
            raise aiohttp.ClientConnectorError(aiohttp.client_reqrep.ConnectionKey(*[None] * 7), OSError())
        return Response(engine, engine.writer.stream(url.path, json.loads(data)))

    def get(self, *_, **__):
        raise aiohttp.ClientConnectionError

    post = get

    async def close(self):
        pass


class Simulation:
    def __init__(self, seed):
        self.rng, self.fleet, self.outcomes, self.errors = (
            random.Random(seed),
            Fleet(seed=seed),
            Counter(),
            [],
        )
        kind, self.seeds = self.rng.choice(("vllm", "sglang")), self.rng.choice(("never", "needed"))
        self.engines = [
            Engine(number, kind, self.fleet.bus, self.rng) for number in range(1, self.rng.choice((2, 3, 4)))
        ]

    async def run(self):
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: self.errors.append(context))
        router = await self.fleet.add_router(
            stall_timeout=2.0, migration_limit=8, engine_seeds=self.seeds, wait=False
        )
        router.pipeline.outside.client._session = Session(self.engines)
        sidecars = [asyncio.create_task(engine.announce()) for engine in self.engines]
        await eventually(lambda: (model := router.catalog.find(MODEL)) and model.text, 60)
        faults = [self.fault(engine) for engine in self.engines]
        await asyncio.wait_for(
            asyncio.gather(*faults, *(self.client(router) for _ in range(NUM_REQUESTS))), HANG_S
        )
        await eventually(lambda: check_router_is_idle(router) is None, 5)
        assert not any(engine.responses for engine in self.engines)
        for sidecar in sidecars:
            sidecar.cancel()
        await asyncio.wait(sidecars)
        await self.fleet.close()
        assert not self.errors, self.errors[0]
        self.outcomes.update(way for trace in self.fleet.traces for way in trace.continuations)
        return self.outcomes

    async def fault(self, engine):
        for _ in range(2):
            await asyncio.sleep(self.rng.uniform(0, FAULTS_LAST_S / 2))
            kind, writer = self.rng.choice(("cut", "kill", "hang", "stop")), engine.writer
            engine.is_up, writer.aborts = kind in ("cut", "hang"), kind == "stop"
            if kind == "hang":
                writer.stepping.clear()
            elif kind != "stop":
                engine.cut()
            await asyncio.sleep(self.rng.choice((0.1, 1, 3)))
            engine.epoch += not engine.is_up
            engine.is_up, writer.aborts = True, False
            writer.stepping.set()

    async def client(self, router):
        rng = self.rng
        await asyncio.sleep(rng.uniform(0, FAULTS_LAST_S))
        prompt = f"Request {rng.random()}{PROMPT_END}"
        path, given = rng.choice(
            [
                ("/v1/completions", {"prompt": prompt}),
                ("/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}]}),
            ]
        )
        sampling = rng.choice(({"temperature": 0}, {"seed": 1}, {}, {"frequency_penalty": 1}))
        fields, text, leaves_after = (
            {"model": MODEL, "max_tokens": 100, **given, **sampling},
            "",
            rng.choice((5, 100, 100, 100)),
        )
        try:
            async with aclosing(router.pipeline.deltas(path, fields, Caller(request_id="r"))) as deltas:
                async for delta in deltas:
                    if len(text := text + delta.text) > leaves_after:
                        self.outcomes["disconnected"] += 1
                        return
        except RequestError as error:
            # Only a penalty without a seed cannot move. Otherwise no engine was there to begin the reply.
            if not ("frequency_penalty" in sampling and self.seeds == "never" and error.status == 502):
                assert (error.status in (500, 503), text) == (True, ""), error
            self.outcomes["explicit error"] += 1
            return
        assert is_whole(text), text
        if "temperature" in sampling or "seed" in sampling:
            events = b"".join(
                [each async for each in Writer("vllm", byte_tokens).stream(path, fields)]
            ).decode()
            assert text == "".join(map(json.loads, re.findall(r'"(?:text|content)":("[^"]*")', events)))
        self.outcomes["served"] += 1


def simulate(seed):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(Simulation(seed).run())


if __name__ == "__main__":
    run_seeds(simulate)
