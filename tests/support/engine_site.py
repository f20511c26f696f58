"""A router on a real socket, in front of stand-in engines, with the checks that end every use of it."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import uvicorn

from kvroute_protocols.bus.memory import MemoryBus
from kvroute_router.api.uvicorn_server import HttpServer
from kvroute_router.router import Router
from kvroute_router.settings.router import RouterSettings
from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.clients import openai_client
from tests.support.fleet import NAMESPACE, build_settings, check_router_is_idle
from tests.support.stand_in_engine import MODEL, StandInEngine, write_byte_model
from tests.support.tasks import check_tasks_end, passing_tasks, standing_tasks
from tests.support.waiting import eventually


class Front:
    """One router, and clients of it."""

    async def start(self, stack, bus, **settings):
        self.router = Router(build_settings(RouterSettings, http_port=0, **settings), bus, NAMESPACE)
        self.traces = []
        self.router.monitor.listeners.append(self.traces.append)
        stack.push_async_callback(self.router.close)
        with standing_tasks():
            await self.router.start()
        server = HttpServer(self.router.settings.http)
        stack.push_async_callback(server.stop)
        with standing_tasks():
            await server.start(self.router.app)
        self.url, self.port = server.url, server.port
        connector = aiohttp.TCPConnector(limit=0)
        self.http = await stack.enter_async_context(aiohttp.ClientSession(self.url, connector=connector))
        client = openai_client(self.url)
        self.client = await stack.enter_async_context(client)
        return self

    async def post(self, path, body, **options):
        """The reply, with its `body` read, and the router's own headers as `worker` and `predicted`."""
        data = body if isinstance(body, bytes) else json.dumps({"model": MODEL, **body}).encode()
        async with self.http.post(path, data=data, **options) as reply:
            reply.body = await reply.read()
        reply.worker = int(reply.headers.get("x-kvroute-worker", -1))
        reply.predicted = int(reply.headers.get("x-kvroute-predicted-cached-tokens", -1))
        return reply

    async def complete(self, prompt, headers=None, **fields):
        """Also with the engine's own count, as `cached`."""
        reply = await self.post("/v1/completions", {"prompt": prompt, **fields}, headers=headers)
        assert reply.status == 200, reply.body
        reply.cached = self.traces[-1].cached_tokens
        return reply

    def states(self):
        return sorted(worker.index for worker in self.router.status.workers())

    async def sees(self, *states):
        def check():
            assert self.states() == sorted(states), [
                each.index_reason for each in self.router.status.workers()
            ]
            tokenizers = [model.tokenizer for model in self.router.catalog.served() if model.tokenizer]
            are_loaded = all(each.text or each.error for each in tokenizers)
            return are_loaded and self.router.pipeline.outside.tokens.is_settled

        await eventually(check)

    def is_idle(self):
        check_router_is_idle(self.router)
        assert not passing_tasks(uvicorn), "leaked tasks"
        assert not self.router.pipeline.outside.client.calls
        return True


class Site(Front):
    def __init__(self, stack, folder):
        self.bus = MemoryBus()
        self.root = write_byte_model(folder)
        self.engines, self.groups, self.fronts = [], [], [self]
        self._stack = stack

    async def add_engine(self, dialect="vllm", *, engine_type=StandInEngine, **options):
        engine = engine_type(dialect, **{"root": self.root, **options})
        self.engines.append(await self._stack.enter_async_context(engine))
        return engine

    async def attach(self, *engines, **settings):
        settings = {"engine": getattr(engines[0], "kind", "vllm"), "heartbeat_interval_s": 0.05, **settings}
        settings = WorkerSettings(engine_url=tuple(engine.url for engine in engines), **settings)
        self.groups.append(await start_workers(settings, self.bus, NAMESPACE))
        self._stack.push_async_callback(self.groups[-1].close)
        return self.groups[-1]

    async def serve(self, count=1, dialect="vllm", *, state="exact", **options):
        engines = [await self.add_engine(dialect, **options) for _ in range(count)]
        before = self.states()
        await self.attach(*engines)
        await self.sees(*before, *[state] * count * options.get("ranks", 1))
        return engines

    async def add_front(self, **settings):
        self.fronts.append(await Front().start(self._stack, self.bus, **settings))
        await self.fronts[-1].sees(*self.states())
        return self.fronts[-1]

    def id_of(self, engine):
        return next(each.id for each in self.router.status.workers() if each.engine_url == engine.url)

    async def settled(self):
        """Until the index has all that the engines have published."""

        def check():
            for rank in (rank for group in self.groups for rank in group.workers if rank.feed):
                engine = next(each for each in self.engines if each.url == rank.card.engine_url)
                assert rank.feed.next_seq == engine.publishers[rank.card.data_parallel_rank or 0].seq
                slot = self.router.membership.members[rank.id].worker.sync.slot
                assert self.router.placer.index.blocks_of(slot) == blocks_in(rank.mirror)
            return True

        await eventually(check)


def blocks_in(mirror):
    return {
        (run.tier, run.ids[at : at + 16])
        for run in mirror.blocks.snapshot()
        for at in range(0, len(run.ids), 16)
    }


@asynccontextmanager
async def open_site(folder, **settings):
    earlier_tasks = asyncio.all_tasks()
    async with AsyncExitStack() as stack:
        site = Site(stack, folder)
        await site.start(stack, site.bus, **settings)
        yield site
        for front in site.fronts:
            await eventually(front.is_idle)
        await eventually(lambda: not any(engine.running for engine in site.engines))
    assert site.bus.subscriptions == 0
    await check_tasks_end(earlier_tasks)
