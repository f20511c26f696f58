"""Tests for both the stand-in and real engines: `make test-vllm`, `test-sglang`, `test-llama`.

A real engine starts once in a run, and keeps its cache. TEST_VLLM_URLS, TEST_SGLANG_URLS and TEST_LLAMA_URLS
name servers, separated by commas, that `python -m tests.support.real_engines` already runs.
"""

import os
from contextlib import AsyncExitStack, ExitStack

import pytest

from tests.support.any_engine import REAL, STAND_INS, engine_params
from tests.support.engine_site import open_site
from tests.support.random_model import MODEL, default_model_folder
from tests.support.real_engines import POOL_TOKENS, SERVERS
from tests.support.stand_in_engine import StandInEngine


@pytest.fixture(scope="session")
def real_engines(tmp_path_factory):
    """Gives `count` ready servers of a name in SERVERS."""
    running = {}

    def get(name, count=1):
        urls = os.environ.get(f"TEST_{name.upper().replace('-', '_')}_URLS", "")
        servers = running.setdefault(name, [SERVERS[name].at(url) for url in urls.split(",") if url])
        while len(servers) < count:
            log = stack.enter_context((tmp_path_factory.mktemp(name) / "engine.log").open("wb"))
            servers.append(SERVERS[name](log=log).start())
            stack.callback(servers[-1].kill)
        return [server.wait_ready() for server in servers[:count]]

    with ExitStack() as stack:
        yield get


@pytest.fixture(params=engine_params(*STAND_INS, *REAL))
def engine_name(request):
    return request.param


@pytest.fixture
async def start_engines(engine_name, real_engines):
    """Either kind has `kind`, `url`, `model`, `root`, `page_size` and `pool_tokens`, which are alike."""

    async def start(count):
        if not engine_name.startswith("stand-in-"):
            return real_engines(engine_name, count)
        real = SERVERS[engine_name.removeprefix("stand-in-")]
        sizes = {"page_size": real.page_size, "num_pages": POOL_TOKENS // real.page_size}
        options = {"model": MODEL, "root": default_model_folder(), **sizes}
        return [await stack.enter_async_context(StandInEngine(real.kind, **options)) for _ in range(count)]

    async with AsyncExitStack() as stack:
        start.stop_stand_ins = stack.aclose
        yield start


@pytest.fixture
async def engine(start_engines):
    return (await start_engines(1))[0]


@pytest.fixture
async def engine_pair(start_engines):
    return await start_engines(2)


@pytest.fixture
async def site(tmp_path, start_engines):
    """A router on the in-memory bus, for `await site.attach(engine)`. It stops before the engines do."""
    async with open_site(tmp_path) as site:
        # The site ends by looking for leaked tasks, and a stand-in has tasks.
        site._stack.push_async_callback(start_engines.stop_stand_ins)
        yield site
