"""The bus, and a fleet on it, against a real server that misbehaves."""

import asyncio
import random
import signal
import subprocess

import pytest

from kvroute_protocols.blocks import Run
from kvroute_protocols.bus import nats as nats_bus
from kvroute_protocols.bus.nats import NatsBus
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.errors import UserError
from kvroute_router.errors import RequestError
from tests.support.fleet import Fleet, read_all, tokens
from tests.support.waiting import eventually

LIMIT = 8192


async def test_messages_around_the_payload_limit_arrive_whole_and_in_order(make_nats):
    async with Fleet(make_nats(f"max_payload: {LIMIT}").start().url) as fleet:
        bus, heard = await fleet.connect(), []
        await bus.subscribe("kvroute.*.events", heard.append)
        sizes = [*range(LIMIT - 40, LIMIT + 40), *range(2 * LIMIT - 40, 2 * LIMIT), 1_000_000]
        sent = [random.Random(size).randbytes(size) for size in sizes]
        for payload in sent:
            bus.publish("kvroute.a.events", payload)
        await eventually(lambda: len(heard) == len(sent))
        assert heard == sent


async def test_prompts_events_and_snapshots_above_the_payload_limit_are_served(make_nats):
    async with Fleet(make_nats(f"max_payload: {LIMIT}").start().url) as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(block_size=2, num_blocks=20_000, speedup=10)
        neighbour = await fleet.start(tokens(10, seed=1), 200)
        await fleet.ask(tokens(10_001))
        assert fleet.router.workers()[0].snapshots == 0
        late = await fleet.add_router()
        assert late.workers()[0].snapshots == 1
        assert (await fleet.ask(tokens(10_001), router=late)).trace.predicted_cached_tokens == 10_000
        assert (await read_all(neighbour)).trace.migrations == []


async def test_a_slow_subscriber_counts_its_losses_and_resynchronises_once(nats):
    async with Fleet(nats.url) as fleet:
        bus = await fleet.connect(max_pending_messages=64)
        router = await fleet.add_router(bus=bus)
        flooder, steady = await fleet.add_mock_workers(2, block_size=2, num_blocks=30_000)
        stream = await fleet.start(tokens(10), 5000, worker_id=steady.id)
        # Stall the one task that hands events to the router.
        events = next(each for each in bus._listeners if each.subject.endswith("events")).subscription
        resume, receive = asyncio.Event(), events._cb

        async def stalled(message):
            await resume.wait()
            await receive(message)

        events._cb = stalled
        for number in range(10_000):
            block_id = random.Random(number).randbytes(16)
            [block] = flooder.cache.allocate(1)
            flooder.cache.register(block, [block_id], 0)
            flooder.cache.commit()
            flooder.cache.release([block])
            flooder._announcer.publish_events()
        await eventually(lambda: bus.dropped > 9000)
        await stream.wait(len(stream.tokens) + 10)
        resume.set()
        stream.close()
        await eventually(fleet.check_index)
        assert stream.trace.migrations == []
        repairs = {worker.id: worker.snapshots for worker in router.workers()}
        assert 1 <= repairs[flooder.id] <= 2
        assert router.placer.index.count_held(
            router.membership.members[flooder.id].worker.follower.slot, Run(b"", block_id)
        )


@pytest.mark.parametrize("outage", ["brief", "twice", "beyond sixty tries", "frozen"])
async def test_everything_recovers_from_an_outage_with_no_restart(nats, outage, monkeypatch):
    monkeypatch.setattr(nats_bus, "RECONNECT_WAIT_S", 0.01)
    async with Fleet(nats.url) as fleet:
        router = await fleet.add_router()
        await fleet.add_mock_workers(2)
        expected = (await fleet.ask(tokens(50), 150)).tokens
        stream = await fleet.start(tokens(50), 150)
        await stream.wait(5)
        tries, connect = [], router.bus._connect
        monkeypatch.setattr(router.bus, "_connect", lambda *args: tries.append(1) or connect(*args))
        for _ in range(2 if outage == "twice" else 1):
            nats.process.send_signal(signal.SIGSTOP) if outage == "frozen" else nats.kill()
            await eventually(lambda: not router.ready)
            await eventually(lambda: outage != "beyond sixty tries" or len(tries) > 60)
            nats.process.send_signal(signal.SIGCONT) if outage == "frozen" else nats.start()
            await eventually(lambda: router.ready)
        assert (await asyncio.wait_for(read_all(stream), 30)).tokens == expected
        await eventually(fleet.check_index)
        assert (await fleet.ask(tokens(50))).trace.predicted_cached_tokens == 48


async def test_an_open_request_fails_by_its_deadline_if_nats_stays_away(nats):
    async with Fleet(nats.url) as fleet:
        await fleet.add_router(failover_timeout=0.2)
        await fleet.add_mock_workers()
        stream = await fleet.start(tokens(50), 10_000)
        await stream.wait(5)
        nats.kill()
        with pytest.raises(RequestError, match="no other could take over"):
            await asyncio.wait_for(read_all(stream), 15)
        nats.start()


async def test_router_and_workers_may_start_before_nats(make_nats, caplog):
    server = make_nats()
    async with Fleet(server.url) as fleet:
        router = await fleet.add_router()
        await fleet.add_mock_workers(wait=False)
        assert not router.ready
        assert f"Cannot reach NATS at {server.url}" in caplog.text
        server.start()
        await fleet.discovered()
        assert (await fleet.ask(tokens(50))).finish == "length"


async def connects(**settings):
    bus = NatsBus(BusSettings(**settings))
    await bus.start()
    connected = bus.connected
    await bus.close()
    return connected


async def test_passwords_work_and_are_never_logged(make_nats, caplog):
    port = make_nats('authorization { user: kv, password: "s3cret" }').start().port
    assert await connects(nats=f"nats://kv:s3cret@127.0.0.1:{port}")
    assert not await connects(nats=f"nats://kv:wr0ng@127.0.0.1:{port}")
    assert "Authorization" in caplog.text
    assert "s3cret" not in caplog.text and "wr0ng" not in caplog.text


async def test_tls_checks_both_sides(make_nats, tmp_path):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=kv -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    config = f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}'
    url = f"tls://127.0.0.1:{make_nats(config).start().port}"
    assert await connects(nats=url, nats_tls_ca=cert, nats_tls_cert=cert, nats_tls_key=key)
    assert not await connects(nats=url, nats_tls_ca=cert)
    assert not await connects(nats=url, nats_tls_cert=cert, nats_tls_key=key)


async def test_a_tls_address_never_falls_back_to_plain_text(nats):
    assert not await connects(nats=f"tls://127.0.0.1:{nats.port}")


async def test_the_next_server_of_a_list_is_tried(make_nats, nats):
    assert await connects(nats=f"{make_nats().url},{nats.url}")


@pytest.mark.parametrize("url", ["http://127.0.0.1:4222", "nats://", "nats://u:hidden@127.0.0.1:port"])
def test_a_bad_address_is_refused_at_once(url):
    with pytest.raises(UserError, match="not a NATS address") as caught:
        NatsBus(BusSettings(nats=url))
    assert "hidden" not in str(caught.value)
