"""A worker on the bus: its parts joined together, from start to shutdown."""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from kvroute_protocols.blocks import ID_BYTES
from kvroute_protocols.bus import Bus, Unsubscribe
from kvroute_protocols.cards import TextFiles, WorkerCard
from kvroute_protocols.codec import Reader
from kvroute_protocols.messages import (
    Cancel,
    Cordon,
    FilesRequest,
    Generate,
    Grant,
    Heartbeat,
    KeepCordon,
    Load,
    Pin,
    RouterHeartbeat,
    SnapshotRequest,
    ToWorker,
)
from kvroute_worker.blocks.pins import Pins
from kvroute_worker.engines.base import Engine
from kvroute_worker.reporting.announcer import Announcer
from kvroute_worker.reporting.counters import Counters
from kvroute_worker.scheduling.scheduler import Scheduler, SchedulerConfig
from kvroute_worker.service.attempts import MIN_KEPT_TOKENS
from kvroute_worker.service.intake import Intake
from kvroute_worker.service.streams import Streams
from kvroute_worker.settings.worker import DEFAULT_MAX_WAITING_TOKENS
from kvroute_worker.transfer.network import Network
from kvroute_worker.transfer.pull import Puller
from kvroute_worker.transfer.source import TransferSource

_DRAIN_POLL_S = 0.02
logger = logging.getLogger(__name__)


class Worker:
    """Serves one engine to the routers. Await `start`, and in the end `drain` or `close`.

    With a `network` it can fetch KV blocks from peers, and with `sends_blocks` it opens a port for theirs.
    The card gives the pool's shape and the scheduler's limits. Only the loop's time is used, so with a
    `worker_id` and an `epoch` a run on a virtual clock repeats exactly.
    """

    def __init__(
        self,
        engine: Engine,
        card: WorkerCard,
        files: TextFiles,
        bus: Bus,
        *,
        worker_id: int | None = None,
        epoch: int | None = None,
        heartbeat_interval_s: float = 0.5,
        max_waiting: int = 1024,
        max_waiting_tokens: int = DEFAULT_MAX_WAITING_TOKENS,
        watermark: float = 0.01,
        chunked_prefill: bool = True,
        max_pinned_share: float = 0.25,
        network: Network | None = None,
        sends_blocks: bool = True,
        transfer_block_delay_s: float = 0.0,
    ) -> None:
        card = msgspec.structs.replace(card, short_prompts_pass=True)
        config = SchedulerConfig.from_card(card, watermark, chunked_prefill, engine.runs_ahead)
        self.scheduler = Scheduler(config)
        self.cache = self.scheduler.cache
        self._announcer = Announcer(
            bus,
            card,
            files,
            self.cache,
            self._report,
            worker_id=worker_id,
            epoch=epoch,
            interval_s=heartbeat_interval_s,
        )
        self.id, self.epoch = self._announcer.worker_id, self._announcer.epoch
        # Set if a fault of our own has ended the engine loop. The worker has then left the fleet.
        self.broken = asyncio.Event()
        self._engine = engine
        self._bus = bus
        self._network = network if card.prefix_caching else None
        self._sends_blocks = sends_blocks
        self._counters = Counters()
        self._cordon: Cordon | None = None
        intake = Intake(card, self.scheduler, max_waiting, max_waiting_tokens)
        self._streams = Streams(engine, self.scheduler, self._announcer, bus, self._counters, intake)
        self._runner = self._streams.runner
        self._pins = Pins(self.cache, max_pinned_share)
        self._source = TransferSource(self._runner, self._counters)
        if self._network:
            self._streams.puller = Puller(self._network, self._runner, self._counters, transfer_block_delay_s)
        self._reader: Reader[ToWorker] = Reader(ToWorker, self._on_message)
        self._loop_task: asyncio.Task[None] | None = None
        self._unsubscribe: Unsubscribe | None = None
        self._stop_listening: Callable[[], object] | None = None

    @property
    def card(self) -> WorkerCard:
        return self._announcer.card

    @property
    def load(self) -> Load:
        """Return the worker's load, as its heartbeats report it."""
        scheduler, puller = self.scheduler, self._streams.puller
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            active_blocks=self.cache.num_active,
            usable_blocks=scheduler.hybrid.usable_blocks if scheduler.hybrid else 0,
            queried_tokens=scheduler.queried_tokens,
            hit_tokens=scheduler.hit_tokens,
            preemptions=scheduler.preemptions,
            copy_token_s=puller.block_s / self.card.block_size if puller else 0.0,
        )

    @property
    def counters(self) -> Counters:
        """Return a copy of the worker's counts, for its metrics."""
        return msgspec.structs.replace(
            self._counters,
            outcomes=self._counters.outcomes.copy(),
            steps=self._runner.steps,
            preemptions=self.scheduler.preemptions,
            cached_blocks=self.cache.num_cached,
            pinned_blocks=self._pins.num_blocks,
            evicted_blocks=self.cache.evicted_blocks,
            offloaded_blocks=self.cache.offloaded_blocks,
            restored_blocks=self.cache.restored_blocks,
            refused_messages=self._reader.refused,
        )

    def leaks(self) -> dict[str, int]:
        """Return what is still held for requests and transfers, by name. An idle worker holds nothing."""
        held = self.cache.leaks() | {
            "attempts": len(self._streams.attempts.live),
            "tasks": len(self._streams.preparing),
            "sequences": len(self.scheduler.running) + len(self.scheduler.waiting),
            "transfers": self._source.num_pending,
            "blocks held for transfers": self.cache.num_pinned - self._pins.num_blocks,
        }
        return {name: count for name, count in held.items() if count}

    def clear_cache(self) -> None:
        """Forget every pin, and every block that no request is using."""
        self._pins.clear()
        self.cache.clear()
        self._announcer.publish_events()

    async def start(self) -> None:
        """Open the transfer port if it is needed, start the engine's loop, and join the fleet."""
        if self._network:
            address = ""
            if self._sends_blocks:
                address, self._stop_listening = await self._network.listen(self._source.accept)
            self._announcer.card = msgspec.structs.replace(
                self.card, transfer_address=address, kv_layout=self._engine.kv_layout
            )
        self._unsubscribe = await self._bus.subscribe(self._announcer.subjects.worker(self.id), self._reader)
        self._loop_task = asyncio.create_task(self._runner.run())
        self._loop_task.add_done_callback(self._on_loop_ended)
        self._announcer.announce("serving")

    async def drain(self, timeout_s: float) -> None:
        """Refuse new work, give the rest `timeout_s` to finish, and close."""
        if self._announcer.state == "serving":
            self._announcer.announce("draining")
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while (self._streams.attempts.live or self._source.num_pending) and loop.time() < deadline:
            await asyncio.sleep(_DRAIN_POLL_S)
        await self.close()

    async def close(self) -> None:
        """Hand unfinished requests back to their routers, and leave."""
        self._leave()
        await self.kill()

    async def kill(self) -> None:
        """Stop without telling the routers, as a crashed process would."""
        self._announcer.silence()
        self._announcer.state = "gone"
        self._streams.cancel_all()
        self._pins.clear()
        if self._stop_listening:
            self._stop_listening()
        tasks = [*self._source.close(), *self._streams.preparing.values(), *filter(None, [self._loop_task])]
        for task in tasks:
            task.cancel()
        unsubscribe, self._unsubscribe = self._unsubscribe, None
        await asyncio.gather(*tasks, return_exceptions=True)
        if unsubscribe:
            self._engine.close()
            await unsubscribe()

    def _on_message(self, message: ToWorker) -> None:
        """Give a message from a router to the part of the worker that handles it."""
        if self._announcer.state == "gone":
            return
        match message:
            case Generate() | Cancel() | RouterHeartbeat():
                self._streams.handle(message)
            case Pin() | Grant() if len(message.ids) % ID_BYTES:
                self._reader.refused += 1
            case Pin():
                self._pins.add(message.ids, message.ttl_s)
            case Grant():
                self._source.grant(message)
            case KeepCordon():
                self._cordon = message.cordon
            case SnapshotRequest() | FilesRequest():
                self._announcer.answer(message)

    def _report(self, heartbeat: Heartbeat) -> None:
        self._streams.cancel_orphans()
        heartbeat.load, heartbeat.progress = self.load, self._runner.steps
        heartbeat.min_kept_tokens = MIN_KEPT_TOKENS
        heartbeat.routers, heartbeat.cordon = self._streams.attempts.routers, self._cordon

    def _leave(self) -> None:
        if self._announcer.state != "gone":
            self._streams.hand_back_all()
            self._announcer.announce("gone")

    def _on_loop_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            logger.critical("Worker %d broke down and leaves the fleet.", self.id, exc_info=task.exception())
            self._leave()
            self.broken.set()
