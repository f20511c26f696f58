import re
from pathlib import Path

import aiohttp
import pytest

from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.errors import UserError
from kvroute_worker.reporting.metrics import serve_metrics
from kvroute_worker.settings.metrics import MetricsSettings
from tests.support.fleet import Fleet, tokens
from tests.support.metrics import Scrape
from tests.support.waiting import eventually

ANY_PORT = MetricsSettings(worker_metrics_port=0)


async def get(metrics, path):
    async with aiohttp.request("GET", f"http://127.0.0.1:{metrics.port}{path}") as response:
        return response.status, await response.text()


async def test_a_scrape_has_each_workers_own_counts_under_the_documented_names(fleet):
    await fleet.add_router()
    model = 'a "model"\nname'
    used, idle = await fleet.add_mock_workers(2, speedup=0, num_blocks=16, model=model)
    for seed in (0, 0, 1, 2):
        await fleet.ask(tokens(100, seed), 5, worker_id=used.id, model=model)
    async with serve_metrics(ANY_PORT, fleet.bus) as metrics:
        metrics.group = fleet
        metric = Scrape((await get(metrics, "/metrics"))[1])
    own = {"model": model, "worker_id": str(used.id)}
    assert metric("kvroute_worker_requests_total", **own, outcome="length") == 4
    assert metric("kvroute_worker_output_tokens_total", **own) == 20
    assert metric("kvroute_worker_queried_tokens_total", **own) == 400
    assert metric("kvroute_worker_hit_tokens_total", **own) == 96
    assert (
        metric("kvroute_worker_evicted_blocks_total", **own)
        == 18 - metric("kvroute_worker_cached_blocks")
        > 0
    )
    assert metric("kvroute_worker_output_tokens_total", worker_id=str(idle.id)) == 0
    assert metric("kvroute_component_total_blocks") == 32
    page = (Path(__file__).parents[3] / "docs/observability.md").read_text()
    for name in re.findall(r"# TYPE kvroute_(?:worker|component)_(\w+)", metric.text):
        assert f"`{name}`" in page


async def test_health_waits_for_the_model_and_follows_nats(nats):
    fleet = Fleet(nats.url)
    bus = await fleet.connect()
    async with serve_metrics(ANY_PORT, bus) as metrics:
        assert (await get(metrics, "/live"))[0] == 200
        assert await get(metrics, "/health") == (503, '{"status": "starting"}')
        await fleet.add_mock_workers(1, bus=bus)
        metrics.group = fleet
        assert (await get(metrics, "/health"))[0] == 200
        nats.kill()
        await eventually(lambda: not bus.connected)
        assert await get(metrics, "/health") == (503, '{"status": "no_nats"}')
    await fleet.close()


async def test_a_port_in_use_is_named():
    async with serve_metrics(ANY_PORT, MemoryBus()) as first:
        with pytest.raises(UserError, match=f"{first.port}.*--worker-metrics-port"):
            async with serve_metrics(MetricsSettings(worker_metrics_port=first.port), MemoryBus()):
                pass
