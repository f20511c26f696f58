"""Routers and workers in the test's own process, and the three checks that end every use of them.

async with Fleet() as fleet:
    await fleet.add_router(policy="dynamo")
    await fleet.add_mock_workers(2)
    reply = await fleet.ask(tokens(100))
"""

import asyncio
import gc
import itertools
import random
from collections import Counter

import msgspec

import kvroute_router
from kvroute_protocols.blocks import TOKEN_BYTES, pack_tokens, split_ids
from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.bus.nats import NatsBus
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.messages import Sampling
from kvroute_router.core.load.workers import WorkerTable
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.router import Router
from kvroute_router.settings.router import RouterSettings
from kvroute_worker.engines.mock import MockEngine
from kvroute_worker.engines.timing import MockTiming
from kvroute_worker.launch.group import start_workers
from kvroute_worker.models import builtin_model
from kvroute_worker.service.worker import Worker
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.tasks import check_tasks_end, passing_tasks, standing_tasks
from tests.support.waiting import eventually

MODEL = "m"
NAMESPACE = "test"
_BOOKED_COLUMNS = (
    "requests",
    "replica_requests",
    "batch_requests",
    "prefilling_requests",
    "long_prefills",
    "prefill_tokens",
    "prompt_blocks",
    "output_milliblocks",
)
assert set(_BOOKED_COLUMNS) <= WorkerTable.__annotations__.keys()


def tokens(count, seed=0):
    """A prompt for the built-in tokenizer. Different seeds share no block."""
    return random.Random(seed).choices(range(256), k=count)


def build_settings(settings_type, **values):
    """A settings struct from field names, whichever group each is in."""

    def build(struct_type):
        fields = {}
        for field in msgspec.structs.fields(struct_type):
            if field.name in values:
                fields[field.name] = values.pop(field.name)
            elif isinstance(field.default, msgspec.Struct):
                fields[field.name] = build(field.type)
        return struct_type(**fields)

    settings = build(settings_type)
    assert not values, f"no such settings: {list(values)}"
    return settings


async def read_all(generation):
    try:
        while generation.finish is None:
            await generation.wait(len(generation.tokens))
    finally:
        generation.close()
    return generation


class Fleet:
    """On the in-memory bus, or with a `nats_url` on a connection for each router and group of workers."""

    def __init__(self, nats_url=None, seed=0):
        self.nats_url = nats_url
        self.bus = MemoryBus()
        self.routers = []
        self.workers = []
        # As in a process of workers, whose metrics can then be read from this.
        self.sidecars, self.event_lag_s = [], 0.0
        self.traces = []
        self._rng = random.Random(seed)
        self._numbers = itertools.count(1)
        self._connections = []
        self._predictions_excused = False

    @property
    def router(self):
        return self.routers[0]

    async def __aenter__(self):
        self._earlier_tasks = asyncio.all_tasks()
        return self

    async def __aexit__(self, error_type, *_):
        try:
            if error_type is None:
                await self.check()
        finally:
            await self.close()
        if error_type is None:
            await check_tasks_end(self._earlier_tasks)

    async def connect(self):
        if self.nats_url is None:
            return self.bus
        self._connections.append(NatsBus(BusSettings(nats=self.nats_url)))
        await self._connections[-1].start()
        return self._connections[-1]

    async def add_router(self, settings=None, *, bus=None, namespace=NAMESPACE, wait=True, **values):
        settings = settings or build_settings(RouterSettings, **values)
        rng = random.Random(self._rng.getrandbits(64))
        router = Router(settings, bus or await self.connect(), namespace, rng=rng)
        router.monitor.listeners.append(self.traces.append)
        self.routers.append(router)
        with standing_tasks():
            await router.start()
        if wait:
            await self.discovered()
        return router

    async def add_workers(self, *, namespace=NAMESPACE, wait=True, **values):
        """As the command would start them, from WorkerSettings. Not on virtual time."""
        group = await start_workers(build_settings(WorkerSettings, **values), await self.connect(), namespace)
        return await self._adopt(group.workers, wait)

    async def add_mock_workers(self, count=1, *, speedup=1.0, engine=None, files=None, wait=True, **values):
        """`values` are the fields of a WorkerCard (with `model` a name or a card) and a Worker's options."""
        model = values.pop("model", MODEL)
        model = builtin_model.builtin_card(model) if isinstance(model, str) else model
        fields = {
            "namespace": NAMESPACE,
            "block_size": 16,
            "num_blocks": 1024,
            "max_num_batched_tokens": 8192,
        }
        fields |= {name: values.pop(name) for name in WorkerCard.__struct_fields__ if name in values}
        card = WorkerCard(model=model, engine="mock", **fields)
        bus, workers = values.pop("bus", None) or await self.connect(), []
        for _ in range(count):
            mock = (engine or MockEngine)(
                block_size=card.block_size,
                num_blocks=card.num_blocks,
                num_host_blocks=card.num_host_blocks,
                vocab_size=model.vocab_size,
                timing=MockTiming(speedup_ratio=speedup),
            )
            number = next(self._numbers)
            options = {"worker_id": number, "epoch": number} | values
            workers.append(Worker(mock, card, files or builtin_model.FILES, bus, **options))
            await workers[-1].start()
        return await self._adopt(workers, wait)

    async def _adopt(self, workers, wait):
        self.workers += workers
        if wait:
            await self.discovered()
        return workers

    async def kill(self, worker):
        self.workers.remove(worker)
        await worker.kill()

    async def remove_router(self, router):
        self.routers.remove(router)
        await router.close()

    def visible_workers(self, router):
        prefix = router.settings.namespace_prefix
        return [
            worker
            for worker in self.workers
            if (
                worker.card.namespace == router.namespace
                if prefix is None
                else worker.card.namespace.startswith(prefix)
            )
        ]

    async def discovered(self):
        def known():
            for router in self.routers:
                for worker in self.visible_workers(router):
                    member = router.membership.members.get(worker.id)
                    assert member is not None and member.heartbeat.epoch == worker.epoch
                    assert member.index_state != "resyncing"
                    assert all(model.text is not None for model in router.catalog.models_of(member))
            return True

        await eventually(known, 30)

    async def start(self, prompt, max_tokens=4, *, router=None, model=MODEL, sampling=None, **fields):
        router = router or self.router
        request = TokenRequest(
            request_id=f"request-{next(self._numbers)}",
            prompt=pack_tokens(prompt),
            sampling=sampling or Sampling(temperature=0, max_tokens=max_tokens),
            **fields,
        )
        return await router.pipeline.own.generate(router.catalog.get(model), request)

    async def ask(self, *args, **kwargs):
        return await read_all(await self.start(*args, **kwargs))

    def excuse_predictions(self, reason):
        """For a run in which blocks are evicted, or events lost, between a prediction and its use."""
        assert reason
        self._predictions_excused = True

    async def check(self):
        await eventually(self.check_zero)
        await eventually(self.check_index)
        if not self._predictions_excused:
            self.check_predictions()

    def check_index(self):
        for router in self.routers:
            placer, members = router.placer, router.membership.members
            workers = self.visible_workers(router)
            assert members.keys() == {worker.id for worker in workers}
            if not router.settings.placement.follows_events:
                continue
            pools = {worker.id: worker.cache.contents() for worker in workers}
            for worker_id, pool in pools.items():
                assert members[worker_id].index_state == "exact"
                indexed = placer.index.blocks_of(members[worker_id].worker.sync.slot)
                # As counts, since pytest takes seconds to show how two large sets differ.
                missing, extra = len(pool - indexed), len(indexed - pool)
                assert (missing, extra) == (0, 0)
            distinct_blocks = len({block for pool in pools.values() for _, block in pool})
            assert placer.index.num_blocks == distinct_blocks
            assert placer.unconfirmed.trie.num_entries == 0
        return True

    def check_zero(self):
        for router in self.routers:
            check_router_is_idle(router)
        for worker in self.workers:
            assert worker.leaks() == {}
        return True

    def check_predictions(self):
        served = [trace for trace in self.traces if trace.cached_tokens is not None]
        assert [trace.predicted_cached_tokens for trace in served] == [
            trace.cached_tokens for trace in served
        ]
        # 0 equals 0 when nothing works, too. A prefix that a worker was sent twice must have been a hit.
        openings = Counter(
            (
                trace.prefill_worker_id,
                trace.model,
                trace.request.salt,
                trace.request.prompt[: size * TOKEN_BYTES],
            )
            for trace in served
            if trace.request.num_prompt_tokens > (size := trace.decision.worker.card.block_size)
            and trace.decision.worker.card.prefix_caching
            and not trace.request.sampling.prompt_logprobs
        )
        if any(count > 1 for count in openings.values()):
            assert any(trace.predicted_cached_tokens for trace in served)

    async def close(self):
        await asyncio.gather(*(worker.close() for worker in self.workers))
        for part in self.routers + self._connections:
            await part.close()
        assert self.bus.subscriptions == 0
        # Starting torch workers freezes the heap, which would keep every later test's garbage too.
        gc.unfreeze()


def check_working_set(ledger):
    for row, admitted in ledger.sessions.admitted.items():
        distinct = {block for session in admitted for block in split_ids(session.held.chain())}
        assert ledger.table.working_blocks[row] == len(distinct) + sum(each.reply_blocks for each in admitted)


def check_router_is_idle(router):
    placer = router.placer
    for column in _BOOKED_COLUMNS:
        assert not getattr(placer.table, column).any(), column
    assert not any(placer.ledger.bookings.values())
    assert placer.ledger.in_flight.num_entries == 0
    for sessions in (placer.ledger.sessions, placer.ledger.batch_sessions):
        assert not any(each.open_requests or each.running_requests for each in sessions._by_path.values())
    check_working_set(placer.ledger)
    assert (router.leases.num_open, len(router.leases.waiting), router.dispatch.num_attempts) == (0, 0, 0)
    assert not any(len(queue) or any(queue.lines.values()) for queue in router.catalog.queues.values())
    assert not passing_tasks(kvroute_router), "leaked tasks"
