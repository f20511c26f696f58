"""One data-parallel rank of an engine, as a worker on the bus."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from kvroute_protocols.bus import Unsubscribe
from kvroute_protocols.cards import TextFiles, WorkerCard, engine_name
from kvroute_protocols.codec import Reader
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.engines.facts import RankFacts, RankLoad
from kvroute_protocols.engines.probe import ProbeError
from kvroute_protocols.messages import (
    Cordon,
    EngineInquiry,
    FilesRequest,
    Heartbeat,
    KeepCordon,
    Load,
    PromptSent,
    SnapshotRequest,
    ToWorker,
)
from kvroute_protocols.subjects import Subjects
from kvroute_worker.reporting.announcer import Announcer, State
from kvroute_worker.sidecar.background_call import BackgroundCall
from kvroute_worker.sidecar.common import Common
from kvroute_worker.sidecar.exactness import Inexactness, check_events, check_feed
from kvroute_worker.sidecar.feed import Feed
from kvroute_worker.sidecar.mirror import Mirror

# A change of speaker costs every router a snapshot, so one that knows less has this long to recover.
_BETTER_FOR_BEATS = 10

logger = logging.getLogger(__name__)


class Rank:
    """Follows the events from `start` to `close`, but is in the fleet only between `announce` and `leave`.

    `facts` have the user's overrides in them. `is_running` tries whether the engine still takes steps.
    """

    def __init__(
        self,
        worker_id: int,
        card: WorkerCard,
        facts: RankFacts,
        is_running: Callable[[], Coroutine[Any, Any, bool]],
        common: Common,
    ) -> None:
        assert facts.page_size is not None
        self.id = worker_id
        self.card = card
        pool_pages = facts.shared_pages or card.num_blocks * card.block_size // facts.page_size
        self._events = ENGINES[card.engine].events
        self.mirror = Mirror(
            card.model.name, facts.page_size, pool_pages, self._events, is_hybrid=facts.is_hybrid
        )
        host = urlsplit(card.engine_url).hostname or ""
        self.feed = (
            Feed(facts.source, host, self.mirror, self._on_events, common.intake) if facts.source else None
        )
        # The same for two engines whose events would come from one place.
        self.endpoint = f"{host} {facts.source.endpoint}" if facts.source else ""
        self.shares_endpoint = False
        # As in the engine's options.
        self.drops_last_page: bool | None = False
        # It would be in the fleet, but another process speaks for the engine.
        self.stands_by = False
        # As in a heartbeat.
        self.problem, self.is_silent, self.is_paused = "", False, False
        # When an event last came, and when a router last said that it has requests here.
        self.heard_at_s = self.in_use_at_s = float("-inf")
        self._facts = facts
        self._engine_load: RankLoad | None = None
        self._progress = 1
        self.probe_call = BackgroundCall(is_running)
        self._others, self._shares = common.others, common.shares
        self._state: State = "serving"
        self._bus, self._interval_s = common.bus, common.settings.heartbeat_interval_s
        self._speaks_from_s: float | None = None
        # When the speaker last knew the cache as well as we did.
        self._no_better_at_s = asyncio.get_running_loop().time()
        self._files: TextFiles | None = None
        self._announcer: Announcer | None = None
        self._epoch = 0
        self._cordon: Cordon | None = None
        self._logged_reason = ""
        self._reader: Reader[ToWorker] = Reader(ToWorker, self._on_message)
        self._unsubscribe: Unsubscribe | None = None
        self._following: asyncio.Task[None] | None = None

    @property
    def in_fleet(self) -> bool:
        return self._announcer is not None

    @property
    def load(self) -> Load:
        """Return the engine's latest load, in our blocks and within their bounds."""
        load = self._engine_load or RankLoad()
        return Load(
            running=max(0, load.running),
            waiting=max(0, load.waiting),
            active_blocks=round(min(max(load.used_share, 0.0), 1.0) * self.card.num_blocks),
            usable_blocks=self.mirror.usable_pages * (self._facts.page_size or 0) // self.card.block_size,
            queried_tokens=load.queried_tokens or 0,
            hit_tokens=load.hit_tokens,
            preemptions=load.preemptions,
        )

    @property
    def unreadable_events(self) -> int:
        return self.mirror.unreadable_events + (self.feed.bad_frames if self.feed else 0)

    async def start(self) -> None:
        self._others.listeners[self.id] = self.announce_again
        self._unsubscribe = await self._bus.subscribe(
            Subjects(self.card.namespace).worker(self.id), self._reader
        )
        if self.feed is not None:
            self._following = asyncio.create_task(self.feed.run())

    def on_poll(self, load: RankLoad | None) -> None:
        """Count the signs of progress since the last poll. `load` is the engine's latest, if it gives any."""
        if load is not None and self._engine_load is not None:
            self._progress += load.shows_work_since(self._engine_load)
        self._engine_load = load
        # An engine that says it is paused is not hung, so its open requests stay where they are.
        self._progress += self.is_paused
        with suppress(ProbeError):
            self._progress += bool(self.probe_call.take())
        self.mirror.chunks.expire(asyncio.get_running_loop().time())

    def announce(self, files: TextFiles | None, state: State) -> None:
        """Send a heartbeat and the latest events, unless another sidecar speaks for this rank."""
        self._state, url = state, self.card.engine_url
        # Without events no hit's end is marked, and remembered placements count in full.
        is_hybrid = self.mirror.is_hybrid and self.feed is not None
        self.card = replace(
            self.card, is_hybrid=is_hybrid, dropped_blocks=int(self.drops_last_page is not False)
        )
        if (
            self._announcer
            and (other := self._others.latest(self.id, url))
            and other.age > self._announcer.age
        ):
            self._announcer.silence()
            self._announcer, self.stands_by = None, True
            self._no_better_at_s = asyncio.get_running_loop().time()
        if self._announcer is None and not self._may_speak(is_well=state == "serving" and not self.problem):
            self._files, self.stands_by = files, True
            return
        if self._announcer is None or files is not self._files:
            self._begin_epoch(files, state)
        assert self._announcer is not None
        self._announcer.card = self.card
        self._announcer.publish_events()
        self._announcer.announce(state)

    def announce_again(self) -> None:
        if self.in_fleet or self.stands_by:
            self.announce(self._files, self._state)

    def leave(self) -> None:
        self.stands_by = False
        announcer, self._announcer = self._announcer, None
        if announcer is not None:
            announcer.announce("gone")
            self._others.forget(self.id, self.card.engine_url)

    def on_engine_restart(self) -> None:
        """Leave, to rejoin in a new epoch, so that routers also forget the placements that they remember."""
        self.leave()
        if self.feed is not None:
            self.feed.on_engine_restart()

    async def close(self) -> None:
        """Leave the fleet, and stop following the engine's events and the routers' messages."""
        self._others.listeners.pop(self.id, None)
        self.leave()
        if self._following is not None:
            self._following.cancel()
            await asyncio.wait([self._following])
        unsubscribe, self._unsubscribe = self._unsubscribe, None
        if unsubscribe is not None:
            await unsubscribe()
        await self.probe_call.cancel()

    def inexactness(self) -> Inexactness:
        """Return why this rank's cache is not known exactly. The reason is empty if it is."""
        if self.card.cannot_prefill and not self.card.prefix_caching:
            # It keeps nothing, and its prefill server's cache serves in its place.
            return Inexactness()
        facts, feed, events = self._facts, self.feed, self._events
        found = check_feed(facts, feed, events, is_shared=self.shares_endpoint)
        if found is None and feed is not None and events is not None:
            found = check_events(
                feed, self.mirror, self._engine_load or RankLoad(), events, self.drops_last_page
            )
        return found or Inexactness()

    def _may_speak(self, *, is_well: bool) -> bool:
        """Whether this sidecar should begin to report the rank."""
        url, now_s = self.card.engine_url, asyncio.get_running_loop().time()
        other = self._others.latest(self.id, url)
        if self._speaks_from_s is None:
            # If two began a new engine at once, routers would see a restart.
            goes_second = self._shares.place(url) or (other is not None and other.state != "gone")
            self._speaks_from_s = now_s + self._interval_s if goes_second else now_s
        if now_s < self._speaks_from_s:
            return False
        if other is None or not self._others.has_speaker(self.id, url, is_well=is_well):
            return True
        is_alike = (other.card.model, other.card.block_size) == (self.card.model, self.card.block_size)
        return is_well and is_alike and not self._others.is_leaving and self._should_replace(other, now_s)

    def _should_replace(self, speaker: Heartbeat, now_s: float) -> bool:
        """Whether we know more than a live speaker, or know as much and the engine is of our own share."""
        theirs = Inexactness(speaker.approximate_reason, "", speaker.trust_events, speaker.has_gap)
        is_ours = self._shares.comes_before(speaker.sidecar, self.card.engine_url)
        ours = self.inexactness()
        if ours.knows_cache <= theirs.knows_cache:
            self._no_better_at_s = now_s
        # Of two with a gap, the speaker has had longer to learn the cache.
        is_as_good = ours.knows_cache or (ours.reason == theirs.reason and not ours.has_gap)
        return (is_ours and is_as_good) or now_s - self._no_better_at_s > _BETTER_FOR_BEATS * self._interval_s

    def _begin_epoch(self, files: TextFiles | None, state: State) -> None:
        """Begin to report the rank in a new epoch, taking over from another sidecar where possible."""
        if self._announcer is not None:
            self._announcer.silence()
        other = self._others.latest(self.id, self.card.engine_url)
        self._epoch = max(self._epoch + 1, other.epoch + 1 if other else 0, time.time_ns() // 1000)
        self._files = files
        self._announcer = Announcer(
            self._bus,
            self.card,
            files,
            self.mirror.blocks,
            self._report,
            worker_id=self.id,
            epoch=self._epoch,
            interval_s=self._interval_s,
        )
        if other is not None and other.cordon is not None:
            self._cordon = max(self._cordon or other.cordon, other.cordon)
        was_standby, self.stands_by = self.stands_by, False
        # Within one epoch, a worker keeps its size of blocks.
        if was_standby and other is not None and other.card.block_size == self.card.block_size:
            logger.info("This sidecar now speaks for %s.", engine_name(self.card.engine_url, self.card.pod))
            self._announcer.take_over(other)
        else:
            # Routers take a worker's events only once they have heard from it.
            self._announcer.announce(state)
            self.mirror.blocks.restate()

    def _on_events(self) -> None:
        """Publish what the engine's events have changed, or discard that if we do not speak for it."""
        self._progress += 1
        self.heard_at_s = asyncio.get_running_loop().time()
        if self._announcer is None:
            self.mirror.blocks.take_events()
        else:
            self._announcer.publish_events()
            if self.mirror.is_hybrid != self.card.is_hybrid:
                self.announce_again()

    def _on_message(self, message: ToWorker) -> None:
        """Act on a message from a router. Only the sidecar that speaks for the rank answers any."""
        if self._announcer is None and not self.stands_by:
            return
        match message:
            case SnapshotRequest() | FilesRequest() if self._announcer is not None:
                self._announcer.answer(message)
            case KeepCordon():
                self._cordon = message.cordon
            case PromptSent():
                self.mirror.recent_prompts.add(message.prompt, message.salt)
            case EngineInquiry():
                if message.has_requests:
                    self.in_use_at_s = asyncio.get_running_loop().time()
                if message.wants_probe and self.in_fleet and not self.is_paused:
                    self.probe_call.start()

    def _report(self, heartbeat: Heartbeat) -> None:
        """Fill in a heartbeat with the rank's load, health and exactness, and log a change in the last."""
        found = self.inexactness()
        heartbeat.sidecar, heartbeat.is_leaving = self._others.own_id, self._others.is_leaving
        heartbeat.load, heartbeat.progress, heartbeat.is_paused = self.load, self._progress, self.is_paused
        heartbeat.approximate_reason, heartbeat.approximate_remedy = found.reason, found.remedy
        heartbeat.cordon = self._cordon
        heartbeat.trust_events, heartbeat.has_gap = found.trust_events, found.has_gap
        if heartbeat.state != "serving":
            return
        if self.problem:
            heartbeat.problem, heartbeat.is_silent = self.problem, self.is_silent
        elif found.reason != self._logged_reason:
            self._logged_reason = found.reason
            if found.reason:
                logger.warning("%s is approximate. %s %s", self.card.engine_url, found.reason, found.remedy)
            else:
                logger.info("%s is exact.", self.card.engine_url)
