"""The bus, and a fleet on it, against a real server that misbehaves."""

import asyncio
import base64
import json
import os
import random
import signal
import ssl
import subprocess
import time
from contextlib import closing, suppress
from unittest.mock import Mock

import nkeys
import pytest
import uvloop
from nats.errors import ConnectionClosedError

from kvroute.serving import open_bus
from kvroute_protocols.blocks import Run
from kvroute_protocols.bus import nats as nats_bus
from kvroute_protocols.bus import nats_client
from kvroute_protocols.bus.event_log import jetstream_client
from kvroute_protocols.bus.nats import NatsBus
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.errors import UserError
from kvroute_router.errors import RequestError
from tests.support.fleet import Fleet, read_all, tokens
from tests.support.nats_server import cluster_configs, free_port
from tests.support.processes import Deployment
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
        assert fleet.router.status.workers()[0].snapshots == 0
        late = await fleet.add_router()
        assert late.status.workers()[0].snapshots == 1
        assert (await fleet.ask(tokens(10_001), router=late)).trace.predicted_cached_tokens == 10_000
        assert (await read_all(neighbour)).trace.migrations == []


async def test_a_slow_subscriber_counts_its_losses_and_resynchronises_once(make_nats):
    server = make_nats('write_deadline: "50ms"').start()
    async with Fleet(server.url) as fleet:
        bus, other = await fleet.connect(), await fleet.connect()
        await bus.subscribe("ballast", lambda _: None)
        router = await fleet.add_router(bus=bus, liveness_timeout=10.0)
        flooder, steady = await fleet.add_mock_workers(2, block_size=2, num_blocks=30_000)
        stream = await fleet.start(tokens(10), 5000, worker_id=steady.id)
        await stream.wait(0)
        (transport := bus.client._transport._io_writer.transport).pause_reading()
        # More than the sockets will hold for it.
        other.publish("ballast", bytes(16 * 2**20))
        await eventually(lambda: "Slow Consumer" in server.config.with_suffix(".log").read_text())
        for number in range(10_000):
            block_id = random.Random(number).randbytes(16)
            [block] = flooder.cache.allocate(1)
            flooder.cache.register(block, [block_id], 0)
            flooder.cache.commit()
            flooder.cache.release([block])
            flooder._announcer.publish_events()
        await eventually(lambda: not flooder._announcer._bus.client.pending_data_size)
        await flooder._announcer._bus.client.flush()
        transport.resume_reading()
        await eventually(lambda: bus.dropped)
        await stream.wait(len(stream.tokens) + 10)
        stream.close()
        await eventually(fleet.check_index)
        assert stream.trace.migrations == []
        repairs = {worker.id: worker.snapshots for worker in router.status.workers()}
        assert 1 <= repairs[flooder.id] <= 2
        assert router.placer.index.count_held(
            router.membership.members[flooder.id].worker.sync.slot, Run(b"", block_id)
        )


@pytest.mark.parametrize("outage", ["brief", "twice", "beyond sixty tries", "frozen"])
async def test_everything_recovers_from_an_outage_with_no_restart(nats, outage, monkeypatch):
    monkeypatch.setattr(nats_bus, "MAX_RECONNECT_WAIT_S", 0.01)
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
            await eventually(lambda: not router.status.ready)
            await eventually(lambda: outage != "beyond sixty tries" or len(tries) > 60)
            nats.process.send_signal(signal.SIGCONT) if outage == "frozen" else nats.start()
            await eventually(lambda: router.status.ready)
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
        assert not router.status.ready
        assert f"Cannot reach NATS at {server.url}" in caplog.text
        server.start()
        await fleet.discovered()
        assert (await fleet.ask(tokens(50))).finish == "length"


async def connects(**settings):
    bus = NatsBus(BusSettings(**settings))
    await bus.start()
    try:
        if connected := bus.connected:
            async with jetstream_client(bus) as client:
                assert client.is_connected
    finally:
        await bus.close()
    return connected


async def test_passwords_work_and_are_never_logged(make_nats, caplog):
    port = make_nats('authorization { user: kv, password: "s3cret" }').start().port
    assert await connects(nats=f"nats://kv:s3cret@127.0.0.1:{port}")
    assert not await connects(nats=f"nats://kv:wr0ng@127.0.0.1:{port}")
    assert "Authorization" in caplog.text
    assert "s3cret" not in caplog.text and "wr0ng" not in caplog.text


async def test_a_token_and_an_escaped_password_work(make_nats):
    port = make_nats('authorization { token: "t0ken" }').start().port
    assert await connects(nats=f"nats://t0ken@127.0.0.1:{port}")
    assert not await connects(nats=f"nats://127.0.0.1:{port}")
    port = make_nats('authorization { user: kv, password: "a@b/c" }').start().port
    assert await connects(nats=f"nats://kv:a%40b%2Fc@127.0.0.1:{port}")


def new_key(kind):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def issue_jwt(issuer, subject, **claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    unlimited = dict.fromkeys(("subs", "data", "payload", "conn"), -1)
    claims = {"version": 2, "limits": unlimited, **unlimited, **claims}
    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, body
    signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encode(issuer.sign(signed))).decode()


def server_with_an_account(make_nats):
    operator, account = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key(nkeys.PREFIX_BYTE_ACCOUNT)
    account_jwt = issue_jwt(operator, account, type="account")
    server = make_nats(
        f"operator: {issue_jwt(operator, operator, type='operator')}\nresolver: MEMORY\n"
        f"resolver_preload {{ {account.public_key.decode()}: {account_jwt} }}"
    )
    return server.start(), account


def credentials(jwt, key):
    return (
        f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{key.seed.decode()}\n------END USER NKEY SEED------\n"
    )


async def test_a_users_own_payload_limit_is_kept_and_spoilt_credentials_are_an_os_error(make_nats, tmp_path):
    (server, account), user = server_with_an_account(make_nats), new_key(nkeys.PREFIX_BYTE_USER)
    jwt = issue_jwt(account, user, type="user", payload=LIMIT)
    (path := tmp_path / "user.creds").write_text(credentials(jwt, user))
    bus, heard = NatsBus(BusSettings(nats=server.url, nats_creds=str(path))), []
    await bus.start()
    await bus.subscribe("a", heard.append)
    bus.publish("a", bytes(3 * LIMIT))
    await eventually(lambda: heard == [bytes(3 * LIMIT)])
    path.write_text("")
    with pytest.raises(OSError, match="does not hold"):
        async with jetstream_client(bus):
            pass
    await bus.close()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_a_credentials_file_works_with_its_own_seed_only(make_nats, tmp_path, newline):
    server, account = server_with_an_account(make_nats)
    user, stranger = map(new_key, [nkeys.PREFIX_BYTE_USER] * 2)
    jwt, path = issue_jwt(account, user, type="user"), tmp_path / "user.creds"
    for key in (user, stranger):
        path.write_text(credentials(jwt, key), newline=newline)
        assert await connects(nats=server.url, nats_creds=str(path)) == (key is user)
    path.write_text("not that")
    for name, cause in ((path, "does not hold"), (tmp_path / "missing", "No such file")):
        with pytest.raises(UserError, match=f"--nats-creds.*{cause}"):
            NatsBus(BusSettings(nats=server.url, nats_creds=str(name)))


async def test_an_nkey_seed_alone_logs_in(make_nats, tmp_path):
    user, stranger = map(new_key, [nkeys.PREFIX_BYTE_USER] * 2)
    server = make_nats(f"authorization {{ users: [{{nkey: {user.public_key.decode()}}}] }}").start()
    for key in (user, stranger):
        (path := tmp_path / "user.nk").write_text(key.seed.decode() + "\r\n", encoding="utf-8-sig")
        assert await connects(nats=server.url, nats_creds=str(path)) == (key is user)


@pytest.mark.parametrize(("right", "word"), [("publish", "publish"), ("subscribe", "subscription")])
async def test_a_refused_subject_is_named_and_fails_health_until_it_is_granted(
    make_nats, caplog, monkeypatch, right, word
):
    monkeypatch.setattr(nats_bus, "REFUSAL_S", 0.3)
    monkeypatch.setattr(nats_client, "PING_INTERVAL_S", 0.1)
    server = make_nats(
        f'authorization {{ users: [{{user: a, password: b, permissions: {{{right}: "yes"}}}}] }}'
    ).start()
    async with open_bus(BusSettings(nats=f"nats://a:b@127.0.0.1:{server.port}")) as bus:
        heard = []
        for subject in ("no", "yes"):
            await bus.subscribe(subject, heard.append)

        def hears(subject, times):
            bus.publish("no", b"no")
            bus.publish("yes", b"yes")
            return heard.count(subject) >= times

        # For longer than one refusal counts.
        await eventually(lambda: hears(b"yes", 50))
        assert (bus.connected, bus.refusal) == (False, f'permissions violation for {word} to "no"')
        assert (b"no" in heard, caplog.text.count(bus.refusal), bus.dropped) == (False, 1, 0)
        server.config.write_text(server.config.read_text().replace('"yes"', '">"'))
        server.process.send_signal(signal.SIGHUP)
        await eventually(lambda: hears(b"no", 1) and bus.connected)


async def test_subjects_keep_their_order_among_each_other_and_a_failing_handler_stops_nothing(nats):
    async with open_bus(BusSettings(nats=nats.url)) as bus:
        heard, sent = [], [(random.Random(n).choice("abc"), b"%d" % n) for n in range(300)]
        await bus.subscribe("bad", Mock(side_effect=RuntimeError))
        for subject in "abc":
            await bus.subscribe(subject, lambda payload, subject=subject: heard.append((subject, payload)))
        for subject, payload in [("bad", b""), *sent]:
            bus.publish(subject, payload)
        await eventually(lambda: len(heard) == len(sent))
        assert heard == sent


async def test_without_echo_a_process_hears_the_others_and_not_itself(nats):
    settings, heard = BusSettings(nats=nats.url), []
    async with open_bus(settings, echo=False) as bus, open_bus(settings) as other:
        await bus.subscribe("a", heard.append)
        await other.subscribe("a", lambda payload: payload == b"own" and other.publish("a", b"answer"))
        await eventually(lambda: bus.publish("a", b"own") or heard)
        assert set(heard) == {b"answer"}


async def test_closing_sends_what_is_waiting(nats):
    async with open_bus(BusSettings(nats=nats.url)) as listener:
        await listener.subscribe("a", (heard := []).append)
        listener.publish("a", b"ready")
        await eventually(lambda: heard)
        async with open_bus(BusSettings(nats=nats.url)) as bus:
            # The second waits in the client until the socket has taken the first.
            for _ in range(2):
                bus.publish("a", bytes(16 * 2**20))
                await asyncio.sleep(0)
        await eventually(lambda: len(heard) == 3, 5)


async def test_what_waits_for_a_frozen_server_is_bounded_and_never_sent(nats, monkeypatch):
    monkeypatch.setattr(nats_bus, "MAX_UNSENT_BYTES", 40 * 2**20)
    monkeypatch.setattr(nats_client, "PING_INTERVAL_S", 0.1)
    async with open_bus(BusSettings(nats=nats.url)) as bus:
        await bus.subscribe("a", (heard := []).append)
        socket = bus.client._transport._io_writer.get_extra_info("socket")
        nats.process.send_signal(signal.SIGSTOP)
        for _ in range(3):
            bus.publish("a", bytes(16 * 2**20))
        assert bus.dropped == 1
        await eventually(lambda: socket.fileno() < 0 and not bus.connected)
        nats.process.send_signal(signal.SIGCONT)
        await eventually(lambda: bus.connected)
        bus.publish("a", b"new")
        await eventually(lambda: heard == [b"new"])


async def test_a_flush_ends_with_its_connection(nats):
    async with open_bus(BusSettings(nats=nats.url)) as bus:
        nats.process.send_signal(signal.SIGSTOP)
        # The signal takes a moment, in which the server could still answer.
        os.waitid(os.P_PID, nats.process.pid, os.WSTOPPED | os.WNOWAIT)
        asyncio.get_running_loop().call_soon(nats.kill)
        with pytest.raises(ConnectionClosedError):
            await bus.client.flush()


async def test_a_process_that_is_far_behind_keeps_its_connection(nats, monkeypatch):
    monkeypatch.setattr(nats_client, "PING_INTERVAL_S", 0.05)
    async with open_bus(BusSettings(nats=nats.url)) as bus:
        heard = []
        await bus.subscribe("a", lambda payload: heard.append(time.sleep(0.002)))
        for _ in range(400):
            bus.publish("a", bytes(20_000))
        await eventually(lambda: len(heard) == 400)
        assert bus.dropped == 0


async def test_the_pause_between_tries_grows_to_a_limit_and_is_random(make_nats, monkeypatch):
    pauses, sleep = [], asyncio.sleep

    async def note(seconds):
        pauses.extend([seconds] * (seconds > 0.01))
        await sleep(0)

    monkeypatch.setattr(nats_bus, "asyncio", Mock(wraps=asyncio, sleep=note))
    async with open_bus(BusSettings(nats=make_nats().url)):
        await eventually(lambda: len(pauses) > 20)
    assert pauses[0] <= 0.05 and pauses[:6] == sorted(pauses[:6])
    assert all(1 <= pause <= 2 for pause in pauses[6:]) and len(set(pauses)) == len(pauses)


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGUSR2], ids=["killed", "lame duck"])
async def test_the_bus_moves_to_a_server_that_the_cluster_named(make_nats, tmp_path, end):
    cert, key = make_certificate(tmp_path, "DNS:localhost")
    config = f'authorization {{ token: t0ken }}\ntls {{ cert_file: "{cert}", key_file: "{key}" }}\n'
    first, second = (make_nats(config + node) for node in cluster_configs(2))
    first.start()
    async with open_bus(BusSettings(nats=f"tls://t0ken@localhost:{first.port}", nats_tls_ca=cert)) as bus:
        await bus.subscribe("a", (heard := []).append)
        second.start()
        await eventually(lambda: second.port in [each.port for each in bus.client.servers])
        first.process.send_signal(end)

        def has_moved():
            if end == signal.SIGUSR2 and not bus.connected:
                raise ConnectionError("There was a gap.")
            return bus.connected and bus.url == f"tls://127.0.0.1:{second.port}"

        # A lame duck closes its first connection after 10 s.
        await eventually(has_moved, 8)
        bus.publish("a", b"moved")
        await eventually(lambda: heard == [b"moved"])


async def test_a_lame_duck_is_used_while_there_is_no_other_server(nats, caplog):
    async with open_bus(BusSettings(nats=nats.url)) as bus:
        await bus.subscribe("a", (heard := []).append)
        nats.process.send_signal(signal.SIGUSR2)
        await eventually(lambda: bus.problem)
        bus.publish("a", b"still here")
        await eventually(lambda: heard and bus.connected)
    assert "it is shutting down" in caplog.text


@pytest.mark.parametrize("greeting", [b"HTTP/1.1 400 Bad Request\r\n", b"INFO {\r\n", b"MSG a 1 -5\r\n"])
async def test_another_kind_of_server_is_named_as_such(greeting, caplog):
    writers = []
    async with await asyncio.start_server(
        lambda _, w: writers.append(w) or w.write(greeting), "127.0.0.1"
    ) as at:
        assert not await connects(nats=f"nats://127.0.0.1:{at.sockets[0].getsockname()[1]}")
        writers[0].close()
    assert "info message" in caplog.text.lower()


def make_certificate(folder, name="IP:127.0.0.1"):
    cert, key = str(folder / "cert.pem"), str(folder / "key.pem")
    make = f"openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=kv -addext subjectAltName={name}"
    subprocess.run([*make.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    return cert, key


async def test_tls_first_passes_a_proxy_that_ends_tls(nats, tmp_path, monkeypatch):
    cert, key = make_certificate(tmp_path)
    (context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(cert, key)

    async def copy(reader, writer):
        with suppress(OSError), closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def relay(reader, writer):
        from_nats, to_nats = await asyncio.open_connection("127.0.0.1", nats.port)
        await asyncio.gather(copy(reader, to_nats), copy(from_nats, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", ssl=context) as proxy:
        url = f"tls://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        assert await connects(nats=url, nats_tls_ca=cert, nats_tls_first=True)
        assert not await connects(nats=url, nats_tls_first=True)
        monkeypatch.setattr(nats_client, "CONNECT_TIMEOUT_S", 0.2)
        assert not await connects(nats=url, nats_tls_ca=cert)


async def test_tls_checks_both_sides(make_nats, tmp_path):
    cert, key = make_certificate(tmp_path)
    config = f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}'
    url = f"tls://127.0.0.1:{make_nats(config).start().port}"
    assert await connects(nats=url, nats_tls_ca=cert, nats_tls_cert=cert, nats_tls_key=key)
    bus = NatsBus(BusSettings(nats=url, nats_tls_ca=cert, nats_tls_cert=cert, nats_tls_key=key))
    heard, large = [], os.urandom(3 * 2**20)
    await bus.start()
    await bus.subscribe("a", heard.append)
    bus.publish("a", large)
    await eventually(lambda: heard == [large])
    await bus.close()
    assert not await connects(nats=url, nats_tls_ca=cert)
    assert not await connects(nats=url, nats_tls_cert=cert, nats_tls_key=key)


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_server_that_hangs_up_before_the_tls_handshake_is_tried_again(new_loop, monkeypatch, caplog):
    monkeypatch.setattr(nats_bus, "MAX_RECONNECT_WAIT_S", 0.01)
    tries = []

    def hang_up(_, writer):
        tries.append(writer)
        writer.write(b'INFO {"max_payload": 1024, "tls_required": true}\r\n')
        writer.close()

    async def main():
        async with await asyncio.start_server(hang_up, "127.0.0.1") as server, asyncio.timeout(1.5):
            bus = NatsBus(BusSettings(nats=f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}"))
            await bus.start()
            await eventually(lambda: len(tries) > 1)
            with pytest.raises(OSError):
                async with jetstream_client(bus):
                    pass
            await bus.close()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())
    assert "Cannot reach NATS" in caplog.text


async def test_no_fault_in_connecting_ends_the_tries(nats, monkeypatch):
    monkeypatch.setattr(nats_bus, "MAX_RECONNECT_WAIT_S", 0.01)
    bus = NatsBus(BusSettings(nats=nats.url))
    with monkeypatch.context() as patch:
        patch.setattr(bus.access, "options", Mock(side_effect=RuntimeError))
        await asyncio.wait_for(bus.start(), 5)
    await eventually(lambda: bus.connected)
    await bus.close()


async def test_a_tls_address_never_falls_back_to_plain_text(nats):
    assert not await connects(nats=f"tls://127.0.0.1:{nats.port}")


async def test_the_next_server_of_a_list_is_tried(make_nats, nats):
    assert await connects(nats=f"{make_nats().url},{nats.url}")


@pytest.mark.parametrize("url", ["http://127.0.0.1:4222", "nats://", "nats://u:hidden@127.0.0.1:port"])
def test_a_bad_address_is_refused_at_once(url):
    with pytest.raises(UserError, match="not a NATS address") as caught:
        NatsBus(BusSettings(nats=url))
    assert "hidden" not in str(caught.value)


async def test_health_names_the_subject_that_a_process_is_denied(make_nats, tmp_path):
    rights = '{publish: {deny: "kvroute.*.heartbeats"}, subscribe: {deny: "kvroute.*.events"}}'
    server = make_nats(
        f"authorization {{ users: [{{user: a, password: b, permissions: {rights}}}] }}"
    ).start()
    with Deployment(tmp_path, f"nats://a:b@127.0.0.1:{server.port}") as deployment:
        router, port = deployment.router(), free_port()
        worker = deployment.worker("builtin", "--engine", "mock", "--worker-metrics-port", port)
        worker.url = f"http://127.0.0.1:{port}"

        async def names(process, subject):
            status, health = await deployment.call(process, "/health")
            return status == 503 and health.get("nats", "").endswith(f'"kvroute.default.{subject}"')

        await eventually(lambda: names(router, "events"), 60)
        await eventually(lambda: names(worker, "heartbeats"), 60)
