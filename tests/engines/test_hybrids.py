"""Tiny hybrid models on real vLLM. `python -m benchmarks.engines.hybrids` runs these and more at length."""

import pytest

from kvroute.diagnosis.doctor import examine
from kvroute.diagnosis.settings import ClientSettings
from kvroute_protocols.bus.settings import BusSettings
from kvroute_router.settings.engines import EngineSettings
from tests.support.any_engine import on_engines
from tests.support.hybrid_models import hybrid_server, write_model
from tests.support.hybrid_traffic import MixedChats
from tests.support.random_model import MODEL


@pytest.fixture(params=["gemma3", "qwen3-next"])
def hybrid(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    with (folder / "engine.log").open("wb") as log:
        server = hybrid_server("vllm", request.param, write_model(request.param, folder), log=log).start()
        try:
            yield server.wait_ready()
        finally:
            server.kill()


@on_engines("vllm")
async def test_predictions_are_the_engines_own_counts_and_the_doctor_passes(hybrid, site):
    await site.attach(hybrid, heartbeat_interval_s=0.5)
    await site.sees("exact")
    results = await MixedChats(site, MODEL, seed=1).run(100)
    # An eviction's event can come just after the next request is placed.
    assert sum(each.predicted != each.cached for each in results) <= 2
    assert sum(each.cached > 0 for each in results) > 50 and site.states() == ["exact"]
    target = ClientSettings(url=site.url)
    checks = examine(target, BusSettings(), EngineSettings(), needs_jetstream=False, wait_s=10)
    assert [each async for each in checks if each.level != "ok"] == []
