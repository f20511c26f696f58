"""Durable events on a real JetStream. Every fleet's closing checks compare the index with the pools."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import Mock

import pytest
from nats import errors
from nats.js.client import JetStreamContext

from kvroute_protocols.bus.event_log import EventLog, jetstream_client
from kvroute_protocols.errors import UserError
from kvroute_router.fleet import durable
from kvroute_worker.reporting.announcer import Announcer
from tests.support.fleet import NAMESPACE, Fleet, tokens
from tests.support.nats_server import cluster_configs
from tests.support.waiting import eventually


@pytest.fixture
def jetstream(make_nats, tmp_path, monkeypatch):
    monkeypatch.setattr(durable, "CHECK_INTERVAL_S", 0.05)
    # Less than the object store's usual chunk; long prompts' events need several messages.
    return make_nats(f'max_payload: 64000\njetstream {{ store_dir: "{tmp_path}/store" }}').start()


@pytest.fixture
def dumps(monkeypatch):
    """The snapshots that workers have been asked for."""
    asked, answer = [], Announcer.answer

    def spy(self, request):
        asked.extend([request] * hasattr(request, "nonce"))
        answer(self, request)

    monkeypatch.setattr(Announcer, "answer", spy)
    return asked


async def add_router(fleet, **settings):
    router = await fleet.add_router(router_durable_kv_events=True, **{"liveness_timeout": 1.0} | settings)
    await eventually(lambda: not router.durable.catching_up)
    return router


@asynccontextmanager
async def open_log(fleet):
    async with jetstream_client(await fleet.connect()) as client:
        log = EventLog(client, NAMESPACE)
        await log.open()
        yield log


async def traffic(fleet, seeds, length=200):
    for seed in seeds:
        await fleet.ask(tokens(length, seed), worker_id=fleet.workers[seed % 2].id)
    await eventually(fleet.check_index)


@asynccontextmanager
async def warm_fleet(server, **settings):
    async with Fleet(server.url) as fleet:
        await add_router(fleet, **settings)
        options = {"num_blocks": 64, "num_host_blocks": 32, "speedup": 0, "heartbeat_interval_s": 0.1}
        await fleet.add_mock_workers(2, **options)
        await traffic(fleet, range(20))
        async with open_log(fleet) as log:
            yield fleet, log
        assert (await fleet.routers[-1].indexer.audit()).ok


async def length_of(log):
    return (await log.state()).messages


async def until_shorter(log, limit):
    async def is_shorter():
        return await length_of(log) <= limit

    await eventually(is_shorter)


@pytest.mark.parametrize("threshold", [None, 10])
async def test_a_new_router_catches_up_without_asking_the_workers(jetstream, dumps, threshold):
    async with warm_fleet(jetstream, router_snapshot_threshold=threshold) as (fleet, log):
        if threshold:
            await until_shorter(log, threshold)
        assert (await log.load_snapshot() is not None) == bool(threshold)
        await traffic(fleet, range(20, 22))
        await fleet.remove_router(fleet.router)
        dumps.clear()
        await add_router(fleet)
        await eventually(fleet.check_index)
        assert not dumps
        await fleet.add_router()
        assert len(dumps) == 2


async def test_events_and_snapshots_larger_than_a_message_are_restored(jetstream, dumps):
    async with Fleet(jetstream.url) as fleet:
        await add_router(fleet, router_snapshot_threshold=None)
        options = {"block_size": 2, "num_blocks": 30_000, "max_num_batched_tokens": 30_000}
        await fleet.add_mock_workers(2, speedup=0, heartbeat_interval_s=0.1, **options)
        await traffic(fleet, range(2), length=20_000)
        dumps.clear()
        await add_router(fleet, router_snapshot_threshold=1)
        async with open_log(fleet) as log:
            await until_shorter(log, 1)
            assert len(await log.load_snapshot()) > 2 * 140_000
        await add_router(fleet)
        await eventually(fleet.check_index)
        assert not dumps


async def test_events_missed_while_disconnected_come_from_the_stream(jetstream, dumps, monkeypatch):
    async with warm_fleet(jetstream) as (fleet, _):
        away = await add_router(fleet, liveness_timeout=3.0)
        dumps.clear()
        with monkeypatch.context() as patch:
            patch.setattr(away.bus.access, "options", Mock(side_effect=OSError))
            await away.bus.client.close()
            await fleet.ask(tokens(200, seed=99))
            assert not away.bus.connected
        await eventually(fleet.check_index)
        assert not dumps


@pytest.mark.parametrize("step", ["first chunk", "metadata", "old chunks", "purge"])
async def test_a_router_killed_in_a_snapshot_leaves_enough_for_the_next(jetstream, dumps, monkeypatch, step):
    async with warm_fleet(jetstream, router_snapshot_threshold=5) as (fleet, log):
        await until_shorter(log, 5)
        reached = asyncio.Event()
        method, is_step = {
            "first chunk": ("publish", lambda subject: ".C." in subject),
            "metadata": ("publish", lambda subject: ".M." in subject),
            "old chunks": ("purge_stream", lambda stream: stream.startswith("OBJ_")),
            "purge": ("purge_stream", lambda stream: stream == log.name),
        }[step]
        original = getattr(JetStreamContext, method)

        async def freeze(self, target, *args, **kwargs):
            if is_step(target) and not reached.is_set():
                # Its connection goes first, so that it can tidy nothing up.
                await self._nc.close()
                reached.set()
                await asyncio.Event().wait()
            return await original(self, target, *args, **kwargs)

        monkeypatch.setattr(JetStreamContext, method, freeze)
        await traffic(fleet, range(20, 30))
        await asyncio.wait_for(reached.wait(), 10)
        await fleet.router.bus.close()
        await fleet.remove_router(fleet.router)
        dumps.clear()
        await add_router(fleet, router_snapshot_threshold=5)
        await eventually(fleet.check_index)
        assert not dumps
        await until_shorter(log, 5)


@pytest.mark.parametrize("damage", ["later format", "garbage", "lost chunks"])
async def test_an_unreadable_snapshot_is_rebuilt_from_the_workers(
    jetstream, dumps, caplog, monkeypatch, damage
):
    monkeypatch.setattr(durable, "LOAD_TIMEOUT_S", 0.3)
    async with warm_fleet(jetstream, router_snapshot_threshold=1) as (fleet, log):
        await until_shorter(log, 1)
        await fleet.remove_router(fleet.router)
        saved = await log.load_snapshot()
        assert saved[0] == 1
        if damage == "lost chunks":
            await log.client.jetstream().purge_stream(f"OBJ_{log.name}", subject=f"$O.{log.name}.C.>")
        else:
            await log.store_snapshot(b"\x02" + saved[1:] if damage == "later format" else saved[:-9])
        dumps.clear()
        await add_router(fleet)
        assert "snapshot is unreadable" in caplog.text
        assert len(dumps) == 2


async def test_reset_empties_the_stream_and_deletes_the_snapshot(jetstream):
    async with warm_fleet(jetstream, router_snapshot_threshold=1) as (fleet, log):
        await until_shorter(log, 1)
        await fleet.remove_router(fleet.router)
        await add_router(fleet)
        await traffic(fleet, range(20, 22))
        assert await length_of(log) and await log.load_snapshot()
        await add_router(fleet, router_reset_states=True)
        assert (await length_of(log), await log.load_snapshot()) == (0, None)


@pytest.mark.parametrize("store", ["kept", "lost"])
async def test_the_index_and_the_snapshots_outlive_a_restart_of_nats(jetstream, tmp_path, store):
    async with warm_fleet(jetstream, router_snapshot_threshold=5) as (fleet, log):
        await until_shorter(log, 5)
        jetstream.kill()
        await eventually(lambda: not fleet.router.bus.connected)
        fleet.workers[0].clear_cache()
        if store == "lost":
            (tmp_path / "store").rename(tmp_path / "lost")
        jetstream.start()
        await eventually(fleet.check_index)
        await traffic(fleet, range(20, 30))
        async with open_log(fleet) as log:
            await until_shorter(log, 5)
            assert await log.load_snapshot()
        await add_router(fleet)


async def test_a_bus_that_cannot_keep_events_is_refused_at_start(nats):
    for url, remedy in ((None, "Add --nats"), (nats.url, "Start it with -js")):
        async with Fleet(url) as fleet:
            with pytest.raises(UserError, match=remedy):
                await add_router(fleet)


async def test_a_cluster_with_no_leader_at_start_is_waited_for(make_nats, tmp_path, caplog):
    first, second = (
        make_nats(f'server_name: n{number}\njetstream {{ store_dir: "{tmp_path}/{number}" }}\n{cluster}')
        for number, cluster in enumerate(cluster_configs(2))
    )
    async with Fleet(first.start().url) as fleet, jetstream_client(await fleet.connect()) as client:

        async def answers(*, num_streams=None, err_code=0):
            try:
                return len(await client.jetstream(timeout=0.3).streams_info()) == num_streams
            except errors.Error as error:
                return getattr(error, "err_code", None) == err_code

        # For its first 10 s such a server says nothing at all.
        await eventually(lambda: answers(err_code=10008), 30)
        await add_router(fleet)
        assert "err_code=10008" in caplog.text
        second.start()
        await eventually(lambda: answers(num_streams=2), 60)


@pytest.mark.parametrize(
    ("limit", "max_bytes"), [("max_file: 8MB", 2**21), ("disk_max_stream_bytes: 1MB", 2**20)]
)
async def test_an_account_that_demands_a_size_limit_gets_one_that_fits(make_nats, tmp_path, limit, max_bytes):
    account = f"{{ jetstream {{ max_bytes_required: true, {limit} }}, users: [{{user: a, password: b}}] }}"
    server = make_nats(f'jetstream {{ store_dir: "{tmp_path}" }}\naccounts {{ kv: {account} }}').start()
    async with Fleet(f"nats://a:b@127.0.0.1:{server.port}") as fleet, open_log(fleet) as log:
        await log.store_snapshot(b"index")
        assert await log.load_snapshot() == b"index"
        assert [each.config.max_bytes for each in await log.client.jetstream().streams_info()] == [
            max_bytes
        ] * 2
