"""A router: the parts joined to each other, to the bus and to the clock. Every input goes through this."""

import asyncio
import logging
import random
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from kvroute_protocols.bus import Bus, Unsubscribe
from kvroute_protocols.codec import Reader
from kvroute_protocols.messages import MAX_PROCESS_ID, EventBatch, Files, Frame, Heartbeat, Snapshot
from kvroute_protocols.peer_messages import BookingNews
from kvroute_protocols.subjects import Subjects
from kvroute_router.core.placer import Placer
from kvroute_router.core.policy.decision import Decision
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.fleet.dispatch import Dispatch
from kvroute_router.fleet.indexer import Indexer
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership
from kvroute_router.fleet.replicas import Replicas
from kvroute_router.fleet.status import WorkerStatus, describe_worker
from kvroute_router.observe.monitor import Monitor
from kvroute_router.observe.recorder import Recorder
from kvroute_router.pipeline.forward.engines import Engines
from kvroute_router.pipeline.lifecycle.leases import Leases
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.pipeline.tokens.carrier import Generation
from kvroute_router.settings.router import RouterSettings

if TYPE_CHECKING:
    from kvroute_router.fleet.durable import DurableEvents

TICK_S = 0.1

logger = logging.getLogger(__name__)


class Router:
    def __init__(
        self,
        settings: RouterSettings,
        bus: Bus,
        namespace: str,
        *,
        rng: random.Random | None = None,
        executor: Executor | None = None,
    ) -> None:
        self.settings = settings
        self.bus = bus
        self.namespace = namespace
        # Transfer tickets come from this, so it must not be guessable unless a test says so.
        self.rng = rng or random.SystemRandom()
        self.executor = executor
        self.id = self.rng.randint(1, MAX_PROCESS_ID)
        # Set first when shutting down, so that load balancers look elsewhere while streams finish.
        self.draining = False
        self.observers: list[Callable[[RequestTrace], None]] = []
        prefix = settings.namespace_prefix
        self.subjects = Subjects(namespace if prefix is None else None)
        self.peers_subject = Subjects(prefix or namespace).routers

        self.placer = Placer(settings.placement, random.Random(self.rng.getrandbits(64)))
        self.membership = Membership(settings, bus, self.placer)
        self.catalog = Catalog(self.id, self.membership, self.placer, executor)
        self.indexer = Indexer(self.id, self.membership, self.placer, settings.router_event_threads)
        self.dispatch = Dispatch(self.id, self.membership)
        self.replicas: Replicas | None = None
        if settings.router_replica_sync:
            self.replicas = Replicas(
                self.id, bus, self.peers_subject, self.membership, self.placer, settings.liveness_timeout
            )
        self.leases = Leases(
            self.placer, self.membership, self.catalog, self.replicas, executor, settings.failover_timeout
        )
        self.engines = Engines(self)
        self.durable: DurableEvents | None = None
        if settings.durability.router_durable_kv_events:
            from kvroute_router.fleet import durable

            self.durable = durable.DurableEvents(
                settings, bus, namespace, self.membership, self.indexer, self.placer.index
            )
        self.recorder: Recorder | None = None
        self.membership.on_join.append(self._check_block_size)
        self.readers: list[Reader[Any]] = []
        self._subscriptions: list[Unsubscribe] = []
        self._timer: asyncio.TimerHandle | None = None
        self.monitor = Monitor(self)

    @property
    def ready(self) -> bool:
        """Whether some request could be served now."""
        reachable = (model for model in self.catalog.served() if model.outside or self.bus.connected)
        return not self.draining and any(model.ready for model in reachable)

    async def start(self) -> None:
        now = asyncio.get_running_loop().time
        if (path := self.settings.record) is not None:
            size, max_bytes = self.settings.record_block_size, int(self.settings.record_max_mb * 2**20)
            self.recorder = Recorder(path, block_size=size, max_bytes=max_bytes, now_s=now())
            self.observers.append(self.recorder)
        subjects, replicas = self.subjects, self.replicas
        await self.listen(subjects.router(self.id), Frame, self.dispatch.on_frame)
        await self.listen(subjects.router_bulk(self.id), Snapshot | Files, self._on_bulk)
        if self.settings.placement.follows_events:
            await self.listen(subjects.events, EventBatch, self.indexer.on_batch)
        if replicas is not None:
            await self.listen(self.peers_subject, BookingNews, lambda news: replicas.on_news(news, now()))
        await self.monitor.start()
        await self.engines.start()
        await self.listen(subjects.heartbeats, Heartbeat, self._on_heartbeat)
        if self.durable is not None:
            await self.durable.start()
        self._tick(now())

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while self._subscriptions:
            await self._subscriptions.pop()()
        await self.monitor.close()
        await self.engines.close()
        if self.durable is not None:
            await self.durable.close()
        if self.recorder is not None:
            await asyncio.to_thread(self.recorder.close)

    async def listen(self, subject: str, message_type: Any, handle: Callable[[Any], None]) -> None:
        """Subscribe until the router closes."""
        self.readers.append(Reader(message_type, handle))
        self._subscriptions.append(await self.bus.subscribe(subject, self.readers[-1]))

    async def generate(self, model: ServedModel, request: TokenRequest) -> Generation:
        """Place the request on one of our own workers and send it. Cancelling this leaves nothing behind."""
        generation = Generation(self, model, request)
        await generation.start()
        return generation

    async def dry_run(self, model: ServedModel, request: TokenRequest) -> Decision:
        return self.leases.decide(model, request, await self.leases.hash_prompt(model, request))

    def workers(self) -> list[WorkerStatus]:
        return [
            describe_worker(member, self.placer, self.catalog) for member in self.membership.members.values()
        ]

    def report(self, trace: RequestTrace) -> None:
        """Called once for each request, when it has ended."""
        trace.ended_at_s = asyncio.get_running_loop().time()
        for observer in self.observers:
            try:
                observer(trace)
            except Exception:
                logger.exception("An observer failed on request %r.", trace.request.request_id)

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        card, limit = heartbeat.card, self.settings.context_length
        if limit is not None and card.model.context_length > limit:
            heartbeat.card = replace(card, model=replace(card.model, context_length=limit))
        self.membership.on_heartbeat(heartbeat, asyncio.get_running_loop().time())

    def _check_block_size(self, member: Member) -> None:
        if (expected := self.settings.block_size) not in (None, size := member.card.block_size):
            logger.warning(
                "Worker %d has blocks of %d tokens, not the expected %d.", member.id, size, expected
            )

    def _on_bulk(self, message: Snapshot | Files) -> None:
        if isinstance(message, Files):
            self.catalog.on_files(message.files)
        else:
            self.indexer.on_snapshot(message, asyncio.get_running_loop().time())

    def _tick(self, due_s: float) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        self._timer = loop.call_later(TICK_S, self._tick, now + TICK_S)
        paused_s = max(0.0, now - due_s - TICK_S)
        self.membership.on_tick(now, paused_s)
        if self.durable is None or not self.durable.catching_up:
            self.indexer.on_tick(now)
        self.catalog.on_tick(now)
        self.monitor.catch_up()
        self.placer.unconfirmed.expire(now)
        if self.replicas is not None:
            self.replicas.on_tick(now, paused_s)
        if self.leases.num_waiting:
            for model in self.catalog.all_groups():
                model.queue.on_tick(now)
