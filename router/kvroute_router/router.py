"""A router: builds the parts, and joins them to the bus and the clock. No request passes through here."""

import asyncio
import logging
import random
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from kvroute_protocols.bus import Bus, Unsubscribe
from kvroute_protocols.codec import Reader, encode
from kvroute_protocols.doubted_blocks import BlocksDoubted
from kvroute_protocols.messages import (
    MAX_PROCESS_ID,
    EventBatch,
    Files,
    Frame,
    Heartbeat,
    Message,
    SidecarReport,
    Snapshot,
)
from kvroute_protocols.peer_messages import (
    BookingNews,
    Cordons,
    ExplainReply,
    ExplainRequest,
    PolicySwitch,
    ResponseStored,
)
from kvroute_protocols.stored_turn import TurnStored
from kvroute_protocols.subjects import Subjects
from kvroute_router.access.gate import Access, check_engine_key_is_guarded
from kvroute_router.aliases.conversations import Conversations, VersionsChosen, VersionsWanted
from kvroute_router.aliases.names import ModelNames
from kvroute_router.api.app import App
from kvroute_router.api.siblings import ProcessGroup, Siblings
from kvroute_router.core.placer import Placer
from kvroute_router.core.retry import RetryLimits
from kvroute_router.fleet.catalog import Catalog
from kvroute_router.fleet.controls import Controls
from kvroute_router.fleet.demand import FleetDemand
from kvroute_router.fleet.dispatch import Dispatch
from kvroute_router.fleet.indexer import Indexer
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership
from kvroute_router.fleet.missing import MissingEngines
from kvroute_router.fleet.replicas import Replicas
from kvroute_router.fleet.status import FleetStatus
from kvroute_router.fleet.tokenizers import Tokenizers
from kvroute_router.inputs.base import Input
from kvroute_router.inputs.choose import open_input
from kvroute_router.observe.fleet_metrics import FleetMetrics
from kvroute_router.observe.monitor import Monitor
from kvroute_router.observe.waste.finder import WasteFinder
from kvroute_router.observe.waste.sketches import Sketch
from kvroute_router.pipeline.engine_client.client import EngineClient
from kvroute_router.pipeline.entry import Pipeline
from kvroute_router.pipeline.forward.confirmations import Confirmations
from kvroute_router.pipeline.forward.doubts import Doubts
from kvroute_router.pipeline.forward.outside_engines import OutsideEngines
from kvroute_router.pipeline.forward.request import RequestReader
from kvroute_router.pipeline.forward.stored_responses import StoredResponses
from kvroute_router.pipeline.lifecycle.leases import Leases
from kvroute_router.pipeline.lifecycle.lifecycle import Lifecycle
from kvroute_router.pipeline.metering import Metering
from kvroute_router.pipeline.prompts.engine_tokens import EngineTokens
from kvroute_router.pipeline.request.memory import RequestMemory
from kvroute_router.pipeline.request.stored_turns import StoredTurns
from kvroute_router.pipeline.tokens.own_responses import OwnResponses
from kvroute_router.pipeline.tokens.own_workers import OwnWorkers
from kvroute_router.settings.router import RouterSettings
from kvroute_router.usage.log import UsageLog
from kvroute_router.usage.rates import RateMessage, TenantRates

if TYPE_CHECKING:
    from kvroute_router.fleet.durable import DurableEvents

TICK_S = 0.1

logger = logging.getLogger(__name__)


class Router:
    """One router process: its parts, its subscriptions and its tick."""

    def __init__(
        self,
        settings: RouterSettings,
        bus: Bus,
        namespace: str,
        *,
        rng: random.Random | None = None,
        executor: Executor | None = None,
        siblings: Siblings | None = None,
    ) -> None:
        """Build the parts. Opening the files that the settings name may raise UserError."""
        check_engine_key_is_guarded(settings)
        self.settings = settings
        self.bus = bus
        self.namespace = namespace
        self._executor = executor
        self._siblings = siblings = siblings or Siblings()
        # Transfer tickets come from this, so it must not be guessable unless a test says so.
        rng = rng or random.SystemRandom()
        self.id = rng.randint(1, MAX_PROCESS_ID)
        prefix = settings.namespace_prefix
        self.subjects = Subjects(namespace if prefix is None else None)
        self.peer_subjects = peers = Subjects(prefix or namespace)
        self._readers: list[Reader[Any]] = []
        self._subscriptions: list[Unsubscribe] = []
        self._timer: asyncio.TimerHandle | None = None

        self.placer = placer = Placer(settings.placement, random.Random(rng.getrandbits(64)))
        self.membership = membership = Membership(settings, bus, placer)
        memory = RequestMemory(settings.http.request_memory_mb, siblings.processes)
        self.tokenizers = Tokenizers(self.id, membership.members, executor, memory.segment_cache_bytes)
        self.catalog = catalog = Catalog(membership, placer, self.tokenizers)
        self.indexer = Indexer(self.id, membership, placer, settings.router_event_threads)
        self.dispatch = Dispatch(self.id, membership, bus)
        self.controls = Controls(self.id, partial(self._publish, peers.operations), membership, placer)
        missing = MissingEngines(settings, membership)
        demand = FleetDemand(placer, catalog)
        self.status = FleetStatus(self.id, namespace, bus, placer, membership, catalog, missing, demand)
        self.replicas: Replicas | None = None
        if settings.router_replica_sync:
            self.replicas = Replicas(
                self.id, bus, peers.routers, membership, placer, settings.liveness_timeout
            )
        self.durable: DurableEvents | None = None
        if settings.durability.router_durable_kv_events:
            from kvroute_router.fleet import durable

            self.durable = durable.DurableEvents(
                settings, bus, namespace, membership, self.indexer, placer.index
            )

        turns, tell_peers = StoredTurns(), partial(self._publish, peers.responses)
        responses = StoredResponses(membership.members, turns, tell_peers)
        confirmations, client = Confirmations(placer), EngineClient(settings, membership, rng)
        tokens = EngineTokens(catalog, client, executor)
        fleet_metrics = FleetMetrics(settings, self.status, confirmations, tokens, self._readers)
        self.leases = Leases(settings, placer, membership, catalog, self.replicas, executor)
        self.monitor = Monitor(
            settings,
            self.status,
            fleet_metrics,
            partial(self._publish, peers.operations),
            self.leases.waiting,
            WasteFinder(self.id, partial(self._publish, peers.sketches), has_siblings=siblings.processes > 1),
        )
        teams = settings.teams
        conversations = Conversations(self.id, partial(self._publish, peers.versions))
        self.names = ModelNames(catalog, teams.model_aliases, conversations)
        self.rates = TenantRates(self.id, partial(self._publish, peers.rates))
        self.usage_log = None if teams.usage_log is None else UsageLog(teams.usage_log)
        metering = Metering(self.leases, self.rates, self.usage_log)
        metering.listeners.append(self.monitor.metrics.add_usage)
        self.whole = ProcessGroup(self.status, self.monitor, tokens, self.usage_log, siblings)
        self.access = Access(settings.http, siblings.key_counts)
        limits = RetryLimits(moves=settings.migration_limit, failover_timeout_s=settings.failover_timeout)
        lifecycle = partial(
            Lifecycle, leases=self.leases, membership=membership, limits=limits, observer=self.monitor
        )
        own = OwnWorkers(settings, lifecycle, self.dispatch, OwnResponses(turns, tell_peers), rng, executor)
        reader, doubts = RequestReader(settings, responses, tokens), Doubts(placer, client, tell_peers)
        outside = OutsideEngines(reader, lifecycle, client, responses, confirmations, tokens, doubts)
        self.pipeline = Pipeline(settings, catalog, self.names, metering, self.leases, own, outside, memory)
        membership.on_join.append(self._check_block_size)

    @cached_property
    def app(self) -> App:
        """Return the HTTP application, which is built at first use."""
        return App(
            self.settings,
            self.pipeline,
            self.access,
            self.monitor,
            self.status,
            self.controls,
            self.indexer,
            self.whole,
        )

    def open_input(self) -> Input:
        """Return the input that the settings name, joined to this router's parts."""
        return open_input(
            self.settings,
            self.app,
            self.pipeline,
            self.access,
            self.monitor,
            self.status,
            self._executor,
            self._siblings.port,
        )

    async def start(self) -> None:
        """Subscribe each part to its messages, and start the clock."""
        now = asyncio.get_running_loop().time
        subjects, peers, replicas = self.subjects, self.peer_subjects, self.replicas
        self.monitor.start(self._siblings.recording, self._siblings.age_s())
        await self._listen(subjects.router(self.id), Frame, self.dispatch.on_frame)
        await self._listen(subjects.router_bulk(self.id), Snapshot | Files, self._on_bulk)
        if self.settings.placement.follows_events:
            await self._listen(subjects.events, EventBatch, self.indexer.on_batch)
        if replicas is not None:
            await self._listen(peers.routers, BookingNews, lambda news: replicas.on_news(news, now()))
        await self._listen(
            peers.operations, ExplainRequest | ExplainReply | Cordons | PolicySwitch, self._on_operation
        )
        await self._listen(peers.responses, ResponseStored | TurnStored | BlocksDoubted, self._on_stored)
        await self._listen(peers.sketches, Sketch, lambda sketch: self.monitor.waste.on_sketch(sketch, now()))
        if self.names.file is not None:
            conversations = self.names.conversations
            await self._listen(peers.versions, VersionsChosen | VersionsWanted, conversations.on_message)
            conversations.start()
        if self.settings.http.api_keys is not None:
            await self._listen(peers.rates, RateMessage, self.rates.on_message)
            self.rates.start()
        if self.usage_log is not None:
            self.usage_log.start()
        await self._listen(subjects.sidecars, SidecarReport, self.status.missing.on_report)
        await self._listen(subjects.heartbeats, Heartbeat, self._on_heartbeat)
        if self.durable is not None:
            await self.durable.start()
        self._tick(now())

    async def close(self) -> None:
        """Stop the clock and the subscriptions, close the parts, and flush the usage log."""
        if self._timer is not None:
            self._timer.cancel()
        while self._subscriptions:
            await self._subscriptions.pop()()
        self.controls.close()
        if self.replicas is not None:
            self.replicas.close()
        await self.pipeline.unlisted.close()
        await self.pipeline.outside.tokens.close()
        await self.pipeline.outside.client.close()
        if self.durable is not None:
            await self.durable.close()
        await self.monitor.close()
        if self.usage_log is not None:
            await asyncio.to_thread(self.usage_log.close)

    async def _listen(self, subject: str, message_type: Any, handle: Callable[[Any], None]) -> None:
        self._readers.append(Reader(message_type, handle))
        self._subscriptions.append(await self.bus.subscribe(subject, self._readers[-1]))

    def _publish(self, subject: str, message: Message) -> None:
        self.bus.publish(subject, encode(message))

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        card, limit = heartbeat.card, self.settings.context_length
        if limit is not None and card.model.context_length > limit:
            model = replace(card.model, context_length=limit)
            heartbeat.card = replace(card, model=model, knows_context_length=True)
        self.membership.on_heartbeat(heartbeat, asyncio.get_running_loop().time())

    def _check_block_size(self, member: Member) -> None:
        if (expected := self.settings.block_size) not in (None, size := member.card.block_size):
            logger.warning(
                "Worker %s has blocks of %d tokens, not the expected %d.", member.name, size, expected
            )

    def _on_bulk(self, message: Snapshot | Files) -> None:
        if isinstance(message, Files):
            self.tokenizers.on_files(message.files)
        else:
            self.indexer.on_snapshot(message, asyncio.get_running_loop().time())

    def _on_stored(self, message: ResponseStored | TurnStored | BlocksDoubted) -> None:
        if isinstance(message, TurnStored):
            self.pipeline.own.responses.on_news(message)
        elif isinstance(message, BlocksDoubted):
            self.pipeline.outside.doubts.on_news(message)
        else:
            self.pipeline.outside.responses.on_news(message)

    def _on_operation(self, message: ExplainRequest | ExplainReply | Cordons | PolicySwitch) -> None:
        if isinstance(message, ExplainRequest | ExplainReply):
            self.monitor.remote.on_message(message)
        else:
            self.controls.on_message(message)

    def _tick(self, due_s: float) -> None:
        """Give each part its periodic turn, and say for how long the event loop was held up."""
        loop = asyncio.get_running_loop()
        now = loop.time()
        self._timer = loop.call_later(TICK_S, self._tick, now + TICK_S)
        paused_s = max(0.0, now - due_s - TICK_S)
        self.placer.ledger.speeds.on_tick(now)
        self.membership.on_tick(now, paused_s)
        if self.durable is None or not self.durable.catching_up:
            self.indexer.on_tick(now)
        self.tokenizers.on_tick(now)
        self.pipeline.memory.turns.on_tick(now)
        if self.names.file is not None:
            # So that a bad edit is reported at once, and not only when a request comes.
            self.names.file.current()
        self.pipeline.outside.tokens.on_tick(now)
        self.monitor.catch_up()
        self.placer.unconfirmed.expire(now)
        if self.replicas is not None:
            self.replicas.on_tick(now, paused_s)
        self.leases.queues.on_tick(now)
        self.status.demand.on_tick(now)
