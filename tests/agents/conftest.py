"""The real coding agents and the real engines: `make test-agents`."""

from contextlib import ExitStack

import pytest

from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.agent_model import CONTEXT_TOKENS, MODEL, write_agent_model
from tests.support.engine_site import open_site
from tests.support.fleet import NAMESPACE
from tests.support.real_engines import SERVERS, VllmServer
from tests.support.waiting import eventually

# Enough that nothing is evicted in a run.
_POOL_TOKENS = 2**19
_FLAGS = {
    "vllm": f"--max-model-len {CONTEXT_TOKENS}",
    "trainers-vllm": f"--max-model-len {CONTEXT_TOKENS} --enable-scale-out --enable-lora --max-lora-rank 8",
    "sglang": f"--context-length {CONTEXT_TOKENS} --chunked-prefill-size 2048",
}


class _TrainersVllm(VllmServer):
    environment = VllmServer.environment | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return write_agent_model(tmp_path_factory.mktemp("agents") / "model")


@pytest.fixture(scope="session")
def real_engine(request, model_folder, tmp_path_factory):
    """Gives a ready engine by its name in `_FLAGS`. Those that the chosen tests name start together."""
    running = {}

    def start(name):
        if name not in running:
            log = stack.enter_context((tmp_path_factory.mktemp(name) / "engine.log").open("wb"))
            flags = ("--served-model-name", MODEL, *_FLAGS[name].split())
            server = SERVERS.get(name, _TrainersVllm)
            engine = running[name] = server(
                None, *flags, root=model_folder, pool_tokens=_POOL_TOKENS, log=log
            )
            stack.callback(engine.start().kill)
        return running[name]

    with ExitStack() as stack:
        named = {
            item.callspec.params.get("backend") for item in request.session.items if hasattr(item, "callspec")
        }
        for name in named & _FLAGS.keys():
            start(name)
        yield lambda name: start(name).wait_ready()


@pytest.fixture
async def site(backend, real_engine, model_folder, tmp_path):
    """A router with the aliases of docs/agents.md, in front of an engine or of our own torch worker."""
    (aliases := tmp_path / "aliases.toml").write_text(
        f'[aliases]\n"claude-*" = "{MODEL}"\n"gpt-*" = "{MODEL}"\n'
    )
    engine = None if backend == "own" else real_engine(backend)
    async with open_site(tmp_path, model_aliases=str(aliases)) as site:
        site.engine = engine
        if engine:
            await site.attach(engine, heartbeat_interval_s=0.5)
        else:
            settings = WorkerSettings(model=model_folder, model_name=MODEL, num_gpu_blocks=8192)
            site._stack.push_async_callback((await start_workers(settings, site.bus, NAMESPACE)).close)
        tokens, catalog = site.router.pipeline.outside.tokens, site.router.catalog
        await eventually(
            lambda: site.states() == ["exact"] and catalog.served()[0].text and tokens.is_settled, 60
        )
        yield site
