"""The release's routers and workers beside today's, as processes on a real NATS server."""

import asyncio
import os
import re
import signal
from contextlib import asynccontextmanager

import aiohttp
import pytest

from tests.compatibility import release
from tests.support.ports import free_port
from tests.support.processes import Deployment, stream_text
from tests.support.stand_in_engine import StandInEngine, byte_model
from tests.support.steady_load import Pace, SteadyLoad
from tests.support.waiting import eventually

# The slow worker keeps a stream open for as long as a step needs it, and the fast one finishes it at once.
SLOW, FAST = 1, 2
BLOCK_SIZE = 16
# No step waits for a silence, so on a busy machine none should be taken for a death.
PATIENT = ("--liveness-timeout", 20)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    if not release.is_in_history():
        reason = f"This clone lacks the commit {release.COMMIT}. `git fetch --unshallow` gets it."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return {"released": release.unpack(tmp_path_factory.mktemp("released")), "current": release.REPOSITORY}


@pytest.mark.parametrize(("one", "other"), [("released", "current"), ("current", "released")])
async def test_two_versions_work_as_one_fleet(one, other, sources, make_nats, tmp_path):
    """`router` and the fast worker are of one version, `peer` and the slow worker of the other."""
    # So small that a long prompt travels in parts.
    server = make_nats("max_payload: 4096").start()
    program, fast_metrics_port = release.write_program(tmp_path), free_port()
    as_one, as_other = ({"program": program, "env": release.environment(sources[v])} for v in (one, other))
    with Deployment(tmp_path, server.url) as fleet:
        mock = ("builtin", "--engine", "mock", "--block-size", BLOCK_SIZE, "--drain-timeout", 0)
        slow = fleet.worker(*mock, "--worker-id", SLOW, "--speedup-ratio", 0.2, **as_other)
        fast = fleet.worker(
            *mock,
            "--worker-id",
            FAST,
            "--speedup-ratio",
            0,
            "--worker-metrics-port",
            fast_metrics_port,
            **as_one,
        )
        router = fleet.router(*PATIENT, **as_one)
        await fleet.ready(router, 2)
        await check_streams(fleet, router)
        await check_transfer(fleet, router, fast_metrics_port)

        peer = fleet.router(*PATIENT, **as_other)
        await fleet.ready(peer, 2)
        await check_snapshots(fleet, router, peer)
        await check_shared_bookings(fleet, router, peer)
        await check_move_from_behind_a_cordon(fleet, router, peer, slow)

        for each in (router, peer):
            await fleet.check(each)
            async with aiohttp.request("GET", f"{each.url}/metrics") as metrics:
                assert "kvroute_router_bus_refused_total 0.0" in await metrics.text()
        for process, version in ((router, one), (fast, one), (peer, other), (slow, other)):
            imported = [line for line in process.log.splitlines() if line.startswith("Imported ")]
            assert len(imported) == 4 and all(f" {sources[version]}/" in line for line in imported), imported
            assert "Refused a message" not in process.log


@pytest.mark.parametrize(("one", "other"), [("released", "current"), ("current", "released")])
async def test_a_router_works_with_the_other_versions_sidecar(one, other, sources, nats, tmp_path):
    program = release.write_program(tmp_path)
    as_one, as_other = ({"program": program, "env": release.environment(sources[v])} for v in (one, other))
    async with StandInEngine(root=byte_model()) as engine:
        with Deployment(tmp_path, nats.url) as fleet:
            sidecar = fleet.worker(
                *("--engine", "vllm", "--engine-url", engine.url, "--heartbeat-interval", 0.1), **as_other
            )
            router = fleet.router(*PATIENT, "--stall-timeout", 0.3, **as_one)
            [worker] = await fleet.ready(router, 1)
            body = {"model": engine.model, "messages": [{"role": "user", "content": "Hello. " * 20}]}
            # Neither pair can tell a hang, so neither may take this pause for one.
            engine.generating.clear()
            reply = asyncio.create_task(fleet.ask(router, **body))
            await eventually(lambda: engine.running)
            assert not (await asyncio.wait([reply], timeout=1))[0]
            await shows(fleet, router, worker, state="serving")
            engine.generating.set()
            await reply

            engine.healthy = False

            async def is_left_out():
                return not await fleet.workers(router)

            await eventually(is_left_out)
            engine.healthy = True
            await fleet.ready(router, 1)
            await shows(fleet, router, worker, indexed_blocks=len(engine.caches[0].pages))
            await fleet.ask(router, **body)
            await fleet.check(router)
            sidecar.signal(signal.SIGTERM)
            assert await sidecar.exit_status(10) == 0
            assert "Refused a message" not in router.log + sidecar.log


def chat(topic, max_tokens=4, **nvext):
    messages = [{"role": "user", "content": f"Tell me about {topic}. " * 80}]
    extra_body = {"nvext": nvext, "cache_salt": "salt"}
    return {"model": "builtin", "messages": messages, "max_tokens": max_tokens, "extra_body": extra_body}


async def stream(fleet, router, body, **options):
    async with fleet.client(router) as client:
        return await stream_text(client, **options, **body)


async def shows(fleet, router, worker_id, **fields):
    async def check():
        [worker] = [each for each in await fleet.workers(router) if each["id"] == worker_id]
        assert {name: worker[name] for name in fields} == fields
        return True

    await eventually(check, 30)


@asynccontextmanager
async def open_stream(fleet, router, body):
    """The task that reads a stream, once some text has come."""
    texts = []
    task = asyncio.create_task(stream(fleet, router, body, on_text=texts.append))
    try:
        await eventually(lambda: any(texts) or (task.done() and task.result()), 30)
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


async def check_streams(fleet, router):
    """Both versions give the same text, and name blocks alike, so the router predicts the hit."""
    replies = [
        await stream(fleet, router, chat("streams", backend_instance_id=each)) for each in (SLOW, FAST)
    ]
    assert replies[0] == replies[1] and len(replies[0][0]) == 4
    await fleet.check(router)
    reply, _ = await fleet.ask(router, **chat("streams", backend_instance_id=SLOW))
    assert reply.usage.prompt_tokens_details.cached_tokens > 1500


async def check_transfer(fleet, router, fast_metrics_port):
    """The mock engine's text comes from its blocks, so one that travels wrongly changes the text."""
    moved = await stream(fleet, router, chat("transfers", prefill_worker_id=SLOW, decode_worker_id=FAST))
    assert moved == await stream(fleet, router, chat("transfers", backend_instance_id=SLOW))
    async with aiohttp.request("GET", f"http://127.0.0.1:{fast_metrics_port}/metrics") as metrics:
        [received] = re.findall(r"^kvroute_worker_received_blocks_total{.*} (.+)", await metrics.text(), re.M)
    assert float(received) == moved[-1][0] // BLOCK_SIZE


async def check_snapshots(fleet, router, peer):
    """The peer started after the blocks were stored, so only snapshots can have told it of them."""
    for worker in await fleet.workers(router):
        assert worker["indexed_blocks"] > 0
        await shows(fleet, peer, worker["id"], snapshots=1, indexed_blocks=worker["indexed_blocks"])
    reply, _ = await fleet.ask(peer, **chat("streams", backend_instance_id=FAST))
    assert reply.usage.prompt_tokens_details.cached_tokens > 1500


async def check_shared_bookings(fleet, router, peer):
    async with open_stream(fleet, router, chat("streams", 10_000, backend_instance_id=SLOW)):
        await shows(fleet, peer, SLOW, active_requests=1, active_prefill_tokens=0, running_requests=1)
    await shows(fleet, peer, SLOW, active_requests=0, running_requests=0)


async def check_move_from_behind_a_cordon(fleet, router, peer, slow):
    """The peer's cordon sends the router's stream to the slow worker, which then shuts down."""
    whole = await stream(fleet, router, chat("moves", 2000, backend_instance_id=FAST))
    await fleet.call(peer, f"/admin/workers/{FAST}/cordon", "POST")
    await shows(fleet, router, FAST, state="cordoned")
    async with open_stream(fleet, router, chat("moves", 2000)) as moving:
        await fleet.call(peer, f"/admin/workers/{FAST}/release", "POST")
        await shows(fleet, router, FAST, state="serving")
        slow.signal(signal.SIGTERM)
        assert await moving == whole
    for each in (router, peer):
        await fleet.ready(each, 1)
    # Asked of the peer, which has to ask the router.
    [request] = (await fleet.call(router, "/admin/requests?limit=1"))[1]["requests"]
    _, explanation = await fleet.call(peer, f"/admin/requests/{request['id']}")
    assert (explanation["worker"], len(explanation["migrations"])) == (FAST, 1)


async def test_the_released_router_counts_an_engine_once_and_outlives_its_sidecar(sources, nats, tmp_path):
    as_released = {
        "program": release.write_program(tmp_path),
        "env": release.environment(sources["released"]),
    }
    async with StandInEngine(root=byte_model()) as engine:
        engine.generating = Pace(0.1)
        # The second is down, so the sidecars report it all along.
        (tmp_path / "engines").write_text(f"{engine.url}\nhttp://127.0.0.1:1\n")
        flags = ("--engine", "vllm", "--engine-discovery", f"file:{tmp_path / 'engines'}")
        with Deployment(tmp_path, nats.url) as fleet:
            router = fleet.router(*PATIENT, **as_released)
            first = fleet.worker(*flags)
            ids = await fleet.ready(router, 1)
            second = fleet.worker(*flags)
            await second.says("serves 'm'")
            async with SteadyLoad(router.url, clients=2):
                first.kill()
                await second.says("now speaks")

                async def has_loaded_a_snapshot():
                    return [
                        each for each in await fleet.workers(router) if each["gaps"] and each["snapshots"]
                    ]

                await eventually(has_loaded_a_snapshot)
                assert await fleet.ready(router, 1) == ids
            await fleet.check(router)
            async with aiohttp.request("GET", f"{router.url}/metrics") as metrics:
                assert "kvroute_router_bus_refused_total 0.0" in await metrics.text()
            assert router.log.count("joined") == 1
