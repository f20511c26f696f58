"""Two versions of a model, v1 and v2, and routers in front of them."""

import asyncio
import signal
import tempfile
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import aiohttp

from tests.support.cutter import Cutter
from tests.support.live_fleet import deployment
from tests.support.processes import START_TIMEOUT_S
from tests.support.real_engines import VllmServer
from tests.support.stand_in_engine import StandInEngine
from tests.support.teams import PATHS, Conversation, replace_file, rollout
from tests.support.waiting import eventually

VERSIONS = ("v1", "v2")
ADMIN = {"x-api-key": "sk-ops"}
KEYS = '[[keys]]\nkey = "sk-ops"\ntenant = "ops"\nadmin = true\n[[keys]]\nkey = "sk-team"\ntenant = "team"\n'


@contextmanager
def vllm_servers():
    """Start a real vLLM for each version. They serve every scenario of a run."""
    with ExitStack() as stack:
        folder, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name in VERSIONS:
            log = stack.enter_context((folder / name).open("wb"))
            servers.append(VllmServer(pool_tokens=16384, log=log))
            servers[-1].model = name
            stack.callback(servers[-1].start().kill)
        yield servers


class Fleet:
    """`engines` is "mock", "stand-in", or the real servers. With `can_break`, `break_replies` works."""

    def __init__(self, stack, engines, can_break):
        self.processes = stack.enter_context(deployment())
        self.folder = self.processes.folder
        self.aliases, self.keys, self.log = (self.folder / name for name in ("aliases", "keys", "usage"))
        replace_file(self.aliases, rollout(0))
        replace_file(self.keys, KEYS)
        self._stack, self._engines, self._can_break = stack, engines, can_break
        self._cuts, self._breaks = [], 0

    async def start(self):
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self.http = await self._stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        if (engines := self._engines) == "mock":
            self._mocks = [self._mock(name) for name in VERSIONS * (1 + self._can_break)]
            self._num_workers = len(self._mocks)
            return self
        if engines == "stand-in":
            engines = [await self._stack.enter_async_context(StandInEngine(model=name)) for name in VERSIONS]
        else:
            engines = [await asyncio.to_thread(each.wait_ready) for each in engines]
        if self._can_break:
            engines = [await self._stack.enter_async_context(Cutter(each, self._cuts)) for each in engines]
        self.processes.worker("--engine", "vllm", "--engine-url", ",".join(each.url for each in engines))
        self._num_workers = len(engines)
        return self

    def _mock(self, name):
        flags = ("--engine", "mock", "--model-name", name, "--speedup-ratio", 2, "--drain-timeout", 0)
        return self.processes.worker("builtin", *flags)

    async def router(self, *flags):
        """Start a router, and return it once it knows every worker."""
        files = ("--model-aliases", self.aliases, "--api-keys", self.keys, "--usage-log", self.log)
        router = self.processes.router("--drain-delay", 0, *files, *flags)

        async def knows_all():
            assert router.popen.poll() is None, router.log
            status, health = await self.processes.call(router, "/health")
            return status == 200 and len(health["instances"]) == self._num_workers

        await eventually(knows_all, START_TIMEOUT_S, interval_s=0.2)
        return router

    def break_replies(self):
        """Make some replies move: cut the next streams from the engines, or replace a mock worker."""
        if self._engines == "mock":
            self._mocks.pop(0).signal(signal.SIGTERM)
            self._mocks.append(self._mock(VERSIONS[self._breaks % 2]))
            self._breaks += 1
        else:
            self._cuts += [0.5] * 6


@asynccontextmanager
async def open_fleet(engines, *, can_break=False):
    async with AsyncExitStack() as stack:
        yield await Fleet(stack, engines, can_break).start()


def new_conversation(rng, **fields):
    """Return a conversation on any API, with a system prompt that all have in common."""
    return Conversation(
        rng.choice(PATHS), "claude-opus", "You are a careful assistant. " * 20, "sk-team", **fields
    )
