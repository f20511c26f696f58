"""One data-parallel rank of an engine, as a worker on the bus."""

import asyncio
import logging
import time
from urllib.parse import urlsplit

from kvroute_protocols.bus import Bus, Unsubscribe
from kvroute_protocols.cards import TextFiles, WorkerCard
from kvroute_protocols.codec import Reader
from kvroute_protocols.messages import FilesRequest, Heartbeat, Load, SnapshotRequest, ToWorker
from kvroute_protocols.subjects import Subjects
from kvroute_worker.reporting.announcer import Announcer
from kvroute_worker.sidecar.feed import ATTACHED_WARM, Feed
from kvroute_worker.sidecar.mirror import Mirror
from kvroute_worker.sidecar.probe import EventSource, RankLoad

logger = logging.getLogger(__name__)


class Rank:
    """Follows the events from `start` to `close`, but is in the fleet only between `announce` and `leave`."""

    def __init__(
        self,
        worker_id: int,
        card: WorkerCard,
        page_size: int,
        source: EventSource | None,
        event_flags: str,
        bus: Bus,
        interval_s: float,
    ) -> None:
        self.id = worker_id
        self.card = card
        self.mirror = Mirror(card.model.name, page_size)
        host = urlsplit(card.engine_url).hostname or ""
        self.feed = Feed(source, host, self.mirror, self._publish_events) if source else None
        self.engine_load = RankLoad()
        self.shares_endpoint = False
        self._event_flags = event_flags
        self._bus = bus
        self._interval_s = interval_s
        self._files: TextFiles | None = None
        self._announcer: Announcer | None = None
        self._epoch = 0
        self._logged_reason = ""
        self._reader: Reader[ToWorker] = Reader(ToWorker, self._on_message)
        self._unsubscribe: Unsubscribe | None = None
        self._following: asyncio.Task[None] | None = None

    @property
    def in_fleet(self) -> bool:
        return self._announcer is not None

    @property
    def load(self) -> Load:
        load = self.engine_load
        return Load(
            running=max(0, load.running),
            waiting=max(0, load.waiting),
            active_blocks=round(min(max(load.used_share, 0.0), 1.0) * self.card.num_blocks),
            queried_tokens=load.queried_tokens or 0,
            hit_tokens=load.hit_tokens,
        )

    @property
    def unreadable_events(self) -> int:
        return self.mirror.unreadable_events + (self.feed.bad_frames if self.feed else 0)

    async def start(self) -> None:
        self._unsubscribe = await self._bus.subscribe(
            Subjects(self.card.namespace).worker(self.id), self._reader
        )
        if self.feed is not None:
            self._following = asyncio.create_task(self._follow(self.feed))

    def announce(self, files: TextFiles | None) -> None:
        if self._announcer is None or files is not self._files:
            self._begin_life(files)
        assert self._announcer is not None
        self._announcer.card = self.card
        self._publish_events()
        self._announcer.announce("serving")

    def leave(self) -> None:
        announcer, self._announcer = self._announcer, None
        if announcer is not None:
            announcer.announce("gone")

    def on_engine_restart(self) -> None:
        """A new life, so that routers also forget the placements that they remember."""
        self.leave()
        if self.feed is not None:
            self.feed.on_engine_restart()

    async def close(self) -> None:
        self.leave()
        if self._following is not None:
            self._following.cancel()
            await asyncio.wait([self._following])
        unsubscribe, self._unsubscribe = self._unsubscribe, None
        if unsubscribe is not None:
            await unsubscribe()

    def doubt(self) -> tuple[str, str]:
        """Why the cache cannot be known and what would make it exact; both empty if it is."""
        feed, mirror = self.feed, self.mirror
        restart = f"Restart the engine with {self._event_flags}"
        if not self.card.prefix_caching:
            return "Its prefix caching is off.", f"Turn it on. {restart}"
        if feed is None:
            return (
                "It publishes no cache events, or does not say where.",
                f"{restart}. If it has those flags, give their endpoints in --engine-events and "
                "--engine-replay.",
            )
        if self.shares_endpoint:
            return (
                f"Another engine on its host also has the event endpoint {feed.source.endpoint}.",
                "Give the address that reaches each of them in --engine-events and --engine-replay.",
            )
        if not feed.connected:
            return (
                f"There is no connection to its event endpoint {feed.source.endpoint}.",
                "Open that port to kvroute, or give the address that reaches it in --engine-events.",
            )
        if mirror.other_page_size:
            size = mirror.other_page_size
            return (
                f"Its events have {size}-token blocks, unlike its description.",
                f"Set --block-size {size}.",
            )
        # Until a first batch shows its number, only the engine's own count can say that it is empty.
        is_unknown = not feed.positioned and self.engine_load.queried_tokens != 0
        if loss := mirror.loss or (ATTACHED_WARM if is_unknown else ""):
            if feed.replay_is_silent:
                return loss, f"Open its replay endpoint {feed.source.replay_endpoint} to kvroute."
            replay = "" if feed.source.replay_endpoint else f" To prevent this, give it {self._event_flags}"
            return loss, f"It is exact again once the engine restarts or its cache is reset.{replay}"
        if mirror.has_other_groups:
            return (
                "The model has sliding-window or state layers, whose caches are not followed.",
                "For sliding windows, restart vLLM with --disable-hybrid-kv-cache-manager.",
            )
        if self._files is None:
            return (
                "kvroute has no tokenizer for its model, so text prompts cannot be matched to its events.",
                "Give the model's Hugging Face id or folder as MODEL. The log says what was tried.",
            )
        return "", ""

    def _begin_life(self, files: TextFiles | None) -> None:
        if self._announcer is not None:
            self._announcer.silence()
        self._files, self._epoch = files, max(self._epoch + 1, time.time_ns() // 1000)
        self._announcer = Announcer(
            self._bus,
            self.card,
            files,
            self.mirror,
            self._report,
            worker_id=self.id,
            epoch=self._epoch,
            interval_s=self._interval_s,
        )
        # Routers take a worker's events only once they have heard from it.
        self._announcer.announce("serving")
        self.mirror.retell()

    async def _follow(self, feed: Feed) -> None:
        try:
            await feed.run()
        except Exception:
            # The engine can still serve, by remembered placements.
            logger.exception("Stopped following the events of %s.", self.card.engine_url)
            feed.connected = False
            self.mirror.clear()

    def _publish_events(self) -> None:
        if self._announcer is not None:
            self._announcer.publish_events()

    def _on_message(self, message: ToWorker) -> None:
        if self._announcer is not None and isinstance(message, SnapshotRequest | FilesRequest):
            self._announcer.answer(message)

    def _report(self, heartbeat: Heartbeat) -> None:
        heartbeat.load = self.load
        reason, remedy = heartbeat.approximate_reason, heartbeat.approximate_remedy = self.doubt()
        if reason != self._logged_reason and heartbeat.state == "serving":
            self._logged_reason = reason
            if reason:
                logger.warning("%s is approximate. %s %s", self.card.engine_url, reason, remedy)
            else:
                logger.info("%s is exact.", self.card.engine_url)
