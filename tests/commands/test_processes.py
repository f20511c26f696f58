"""`kvroute router --processes 2`, as real processes on a real NATS server."""

import asyncio
import json
import signal
import socket
from contextlib import AsyncExitStack

import aiohttp
import psutil
import pytest

from tests.support.applications import Prompt
from tests.support.metrics import Scrape
from tests.support.processes import Deployment
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
KEYS = """keys = [
    {key = "admin", tenant = "ops", admin = true},
    {key = "few", tenant = "few", max_concurrent = 3},
]"""


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Rig:
    def __init__(self, deployment, stack):
        self.deployment, self._stack = deployment, stack

    async def start(self, *flags):
        (keys := self.deployment.folder / "keys.toml").write_text(KEYS)
        self.router = self.deployment.router("--processes", 2, "--api-keys", keys, *flags)
        self.deployment.worker("--engine", "echo", "--echo-delay-ms", 10)
        await self.router.says("Serving")

    def children(self):
        return psutil.Process(self.router.popen.pid).children()

    def connect(self):
        """One connection, and so one process."""
        options = {"connector": aiohttp.TCPConnector(limit=1), "headers": {"x-api-key": "admin"}}
        session = aiohttp.ClientSession(self.router.url, **options)
        self._stack.push_async_callback(session.close)
        return session

    async def connect_to(self, child):
        async def reaches_it():
            async with (session := self.connect()).get("/health") as reply:
                await reply.read()
            port = next(iter(session.connector._conns.values()))[0][0].transport.get_extra_info("sockname")[1]
            if reply.ok and any(
                each.raddr and each.raddr.port == port for each in child.net_connections("tcp")
            ):
                return session
            await session.close()
            return None

        return await eventually(reaches_it, 60)

    async def connect_to_each(self):
        return [await self.connect_to(child) for child in self.children()]


@pytest.fixture
async def rig(nats, tmp_path):
    with Deployment(tmp_path, nats.url) as deployment:
        async with AsyncExitStack() as stack:
            yield Rig(deployment, stack)


async def call(session, path, body=None, **options):
    async with session.request("POST" if body else "GET", path, json=body, **options) as reply:
        assert reply.ok, await reply.text()
        return Scrape(await reply.text()) if path == "/metrics" else await reply.json()


async def test_two_processes_are_one_router_also_when_one_is_replaced(rig, nats, tmp_path):
    await rig.start("--record", tmp_path / "traffic.jsonl", "--record-block-size", 4)
    first, second = await rig.connect_to_each()
    ids, tokens = [f"r{number}" for number in range(5)], 0
    for name, session in zip(ids, (first, second, first, second, first), strict=True):
        reply = await call(session, CHAT, chat("the same words"), headers={"x-request-id": name})
        tokens += reply["usage"]["completion_tokens"]
    await call(first, "/admin/policy", {"policy": "random"})
    await call(first, "/busy_threshold", {"model": "echo", "active_prefill_tokens_threshold": 99_999})

    async def check_counts(session):
        scrape = await call(session, "/metrics")
        assert scrape("kvroute_frontend_requests_total") == 5
        assert scrape("kvroute_frontend_request_duration_seconds_bucket", le="+Inf") == 5
        assert scrape("kvroute_router_tenant_tokens_total", tenant="ops", kind="output") == tokens
        assert scrape("kvroute_router_workers") == scrape("kvroute_router_ready") == 1
        assert (await call(session, "/admin/overview"))["policy"] == "random"
        (thresholds,) = (await call(session, "/busy_threshold"))["thresholds"]
        assert thresholds["active_prefill_tokens_threshold"] == 99_999

    for session in (first, second):
        await check_counts(session)
        overview = await call(session, "/admin/overview")
        assert overview["last_minute"]["requests"] == 5
        assert [each["id"] for each in overview["requests"]] == ids[::-1]
        assert [each["id"] for each in (await call(session, "/admin/requests?limit=2"))["requests"]] == [
            "r4",
            "r3",
        ]
        assert (await call(session, "/admin/requests/r1"))["outcome"] == "ok"

    async def open_stream(session):
        return await session.post(CHAT, json=chat("x" * 9000, stream=True), headers={"x-api-key": "few"})

    doomed, survivor = rig.children()
    streams = [await open_stream(await rig.connect_to(child)) for child in (doomed, survivor, doomed)]
    assert [(await open_stream(each)).status for each in (first, second)] == [429, 429]
    assert (await call(second, "/admin/overview"))["running_requests"] == 3

    doomed.kill()
    await rig.router.says(f"Router process {doomed.pid} ended by signal 9")
    assert (await call(rig.connect(), "/health"))["status"] == "healthy"
    (replacement,) = await eventually(lambda: set(rig.children()) - {survivor, doomed})
    third = await rig.connect_to(replacement)
    streams += [await open_stream(await rig.connect_to(replacement)) for _ in range(3)]
    assert [each.status for each in streams] == [200] * 5 + [429]
    scrape = await call(third, "/metrics")
    assert scrape("kvroute_frontend_requests_total", status="success") == 5
    assert scrape("kvroute_frontend_inflight_requests") == 3
    assert (await call(third, "/admin/overview"))["policy"] == "random"
    assert (await call(third, "/busy_threshold"))["thresholds"]

    # A scrape needs neither NATS nor every process.
    nats.kill()
    survivor.suspend()
    assert (await call(third, "/metrics"))("kvroute_frontend_requests_total", status="success") == 5
    survivor.resume()

    children = rig.children()
    rig.router.signal(signal.SIGINT)
    assert await rig.router.exit_status() == 0 and all(map(is_gone, children))
    (recording,) = tmp_path.glob("traffic*")
    lines = [line for line in map(json.loads, recording.read_text().splitlines()) if line["outcome"] == "ok"]
    assert len(lines) == 5 and len({tuple(line["hash_ids"]) for line in lines}) == 1
    assert rig.router.log.count("Listening on") == 1


async def test_connections_are_divided_and_a_frozen_process_holds_none_up(rig):
    await rig.start()
    await rig.connect_to_each()
    frozen, _ = rig.children()

    def held():
        port = int(rig.router.url.rpartition(":")[2])
        return [
            sum(each.laddr.port == port and bool(each.raddr) for each in child.net_connections("tcp"))
            for child in rig.children()
        ]

    frozen.suspend()
    await asyncio.gather(*(call(rig.connect(), "/live") for _ in range(30)))
    assert held()[0] <= 2 and held()[1] >= 30
    frozen.resume()
    for _ in range(24):
        await call(rig.connect(), "/live")
    # On a busy machine a process may come too late for some.
    assert held()[0] >= 19


async def test_sigterm_to_every_process_drains_each_once(rig):
    await rig.start("--drain-delay", 0)
    children, sessions = rig.children(), await rig.connect_to_each()
    streams = [await each.post(CHAT, json=chat("x" * 150, stream=True)) for each in sessions]
    rig.router.signal(signal.SIGTERM)
    for child in children:
        child.terminate()
    assert all(
        text.endswith("[DONE]\n\n") for text in await asyncio.gather(*(each.text() for each in streams))
    )
    assert await rig.router.exit_status() == 0 and all(map(is_gone, children))
    assert "ERROR" not in rig.router.log


async def test_a_killed_supervisor_leaves_no_process_and_frees_its_port(rig):
    await rig.start()
    children, (session, _) = rig.children(), await rig.connect_to_each()
    stream = await session.post(CHAT, json=chat("x" * 9000, stream=True))
    rig.router.signal(signal.SIGKILL)
    assert "shutting_down" in await stream.text()
    await eventually(lambda: all(map(is_gone, children)))
    socket.create_server(("127.0.0.1", rig.router.port)).close()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--api-keys", "missing.toml"], "missing.toml"), (["--input", "stdin"], "--processes does not go")],
)
async def test_a_mistake_is_reported_once_and_not_retried(rig, flags, cause):
    router = rig.deployment.router("--processes", 2, *flags)
    assert await router.exit_status() == 1
    assert router.log.count(cause) == 1


async def test_the_report_of_waste_sums_what_each_process_has_found(rig):
    await rig.start()
    sessions = await rig.connect_to_each()
    prefilled = 0
    for number, session in enumerate(sessions * 3):
        reply = await call(
            session, CHAT, Prompt(f"{number} o'clock. " + "Be brief. " * 99, [], ["Hi"]).on(CHAT)
        )
        prefilled += reply["usage"]["prompt_tokens"]
    for session in sessions:
        report = await call(session, "/admin/waste")
        (finding,) = report["findings"]
        assert (finding["tenant"], finding["place"], report["prefilled_tokens"]) == (
            "ops",
            "messages[0]",
            prefilled,
        )
        # The second process's first prompt counts only if it had heard of the first's by then.
        assert finding["requests"] in (4, 5)
