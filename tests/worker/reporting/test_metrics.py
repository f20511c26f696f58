import asyncio
import re
from pathlib import Path

import aiohttp
import pytest

from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.errors import UserError
from kvroute_worker.reporting import small_server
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


async def connect(port, sent=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(sent)
    return reader, writer


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        pytest.param(b"GET /live HTTP/1.1\r\n" + b"x-a: bb\r\n" * 200_000, b"431.*32 KiB", id="many headers"),
        (b"GET /live HTTP/1.1\r\nx-a", b"408.*0.5 s"),
        (b"", b"408"),
        (b"POST /live HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}", b"405"),
        (b"\x16\x03\r\n\r\n", b"400"),
        (b"GET /other HTTP/1.1\r\n\r\n", b"404.*/metrics"),
        (b"HEAD /live?a=b HTTP/1.0\r\n\r\n", b"200.*\r\n\r\n$"),
    ],
)
async def test_an_odd_request_gets_its_answer_and_is_closed(sent, answer, monkeypatch):
    if answer.startswith(b"408"):
        monkeypatch.setattr(small_server, "TIMEOUT_S", 0.5)
    async with serve_metrics(ANY_PORT, MemoryBus()) as metrics:
        reader, writer = await connect(metrics.port, sent)
        assert re.match(b"HTTP/1.1 " + answer, await reader.read(), re.DOTALL)
        writer.close()


async def test_idle_connections_make_way_for_a_probe(monkeypatch):
    monkeypatch.setattr(small_server, "MAX_CONNECTIONS", 3)
    async with serve_metrics(ANY_PORT, MemoryBus()) as metrics:
        idle = [await connect(metrics.port) for _ in range(5)]
        assert (await get(metrics, "/live"))[0] == 200
        assert [await reader.read() for reader, _ in idle[:3]] == [b""] * 3
        for _, writer in idle:
            writer.close()
