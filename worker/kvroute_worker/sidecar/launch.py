"""The sidecars of one process: one for each engine of its share, started and drained as the lists change."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import WorkerCard, engine_name
from kvroute_protocols.codec import encode
from kvroute_protocols.messages import DownEngine, FailingSource, SidecarReport
from kvroute_protocols.subjects import Subjects
from kvroute_worker.settings.worker import WorkerSettings
from kvroute_worker.sidecar.common import Common
from kvroute_worker.sidecar.discovery.deletion_cost import write_deletion_costs
from kvroute_worker.sidecar.discovery.kubernetes import KubernetesSource
from kvroute_worker.sidecar.discovery.source import Engine
from kvroute_worker.sidecar.discovery.watch import Watch
from kvroute_worker.sidecar.engine_flags import EngineFlags
from kvroute_worker.sidecar.rank import Rank
from kvroute_worker.sidecar.service import Sidecar
from kvroute_worker.sidecar.shares import FOLLOWERS

# How long the start waits for a source's first answer, which may also come later.
_FIRST_LIST_WAIT_S = 3.0
# In heartbeat intervals.
_LISTEN_FIRST_BEATS, _REPORT_BEATS, _DELETION_COST_BEATS = 1.2, 2, 30
# The longest wait for another sidecar to take over, which may first have to start following the engine.
_HAND_OVER_BEATS, _HAND_OVER_POLLS_PER_BEAT = 10, 20
# Engines are started this far apart, so that a thousand at once do not hold up the heartbeats of the rest.
_START_GAP_S = 0.004

logger = logging.getLogger(__name__)


class Sidecars:
    """Runs a sidecar for each engine. `card` has what they all share. Bad settings raise UserError."""

    def __init__(self, settings: WorkerSettings, card: WorkerCard, bus: Bus) -> None:
        self._flags = EngineFlags(settings)
        self._watches = [Watch(name) for name in dict.fromkeys(settings.engine_discovery)]
        self._watches += [Watch(name, is_prefill=True) for name in dict.fromkeys(settings.prefill_discovery)]
        self._common = Common(settings, card.namespace, bus)
        self._others, self._shares = self._common.others, self._common.shares
        self._settings, self._card, self._bus = settings, card, bus
        # Set if a fault of our own has ended some task.
        self.broken = asyncio.Event()
        self._listed: list[Engine] = []
        self._running: dict[Engine, Sidecar] = {}
        # By URL, the task that last started or drained a sidecar there.
        self._changes: dict[str, asyncio.Task[None]] = {}
        self._draining: set[Sidecar] = set()
        self._unready_since: dict[Engine, float] = {}
        self._hit_tokens: dict[Watch, dict[Engine, int]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._has_reported = False
        self._last_start_s = -math.inf

    @property
    def all(self) -> list[Sidecar]:
        """Every sidecar, including those that are draining."""
        return [*self._running.values(), *self._draining]

    @property
    def leaves_engines_to_others(self) -> bool:
        return len(self._running) < len(self._listed)

    async def start(self) -> None:
        """Start the sources of engines, and return once each engine listed by then has been polled."""
        interval_s = self._settings.heartbeat_interval_s
        await self._common.start()
        if self._watches:
            # An engine that already has a speaker is left to it.
            await asyncio.sleep(_LISTEN_FIRST_BEATS * interval_s)
        self._follow_lists()
        self._tasks.append(self._spawn(self._keep_sharing()))
        for watch in self._watches:
            self._tasks.append(self._spawn(watch.run(self._follow_lists)))
            if isinstance(watch.source, KubernetesSource):
                at_stake = partial(self._tokens_at_stake, watch)
                writing = write_deletion_costs(watch.source, at_stake, _DELETION_COST_BEATS * interval_s)
                self._tasks.append(self._spawn(writing))
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LIST_WAIT_S):
                for watch in self._watches:
                    await watch.has_tried.wait()
        await self._wait_for_changes()
        self._tasks.append(self._spawn(self._keep_reporting()))

    async def drain(self) -> None:
        """Hand the engines to another sidecar where there is one, and drain the rest."""
        await self._stop_tasks()
        self._others.is_leaving = True
        self._shares.withdraw()
        ranks = self._ranks()
        for rank in ranks:
            rank.announce_again()
        for polls in range(_HAND_OVER_BEATS * _HAND_OVER_POLLS_PER_BEAT):
            urls = [rank.card.engine_url for rank in ranks if rank.in_fleet]
            if not urls or (
                polls >= _HAND_OVER_POLLS_PER_BEAT and not any(map(self._shares.has_others, urls))
            ):
                break
            await asyncio.sleep(self._settings.heartbeat_interval_s / _HAND_OVER_POLLS_PER_BEAT)
        self._keep_only([])
        await self._wait_for_changes()
        await self.close()

    async def close(self) -> None:
        """Stop every sidecar at once, and tell routers that no engine is down on our account."""
        self._others.is_leaving = True
        await self._stop_tasks()
        await _cancel(list(self._changes.values()))
        await asyncio.gather(*(sidecar.close() for sidecar in self.all))
        self._running.clear()
        self._draining.clear()
        await self._common.close()
        self._report([], [])

    def _follow_lists(self) -> None:
        """Merge the engines from the flags and from each source, and follow those of our share."""
        listings = [watch.listing for watch in self._watches]
        found = [*self._flags.engines, *(engine for watch in self._watches for engine in watch.ready)]
        # Of two entries for one address, the one that knows its Pod holds. A Service of all engines may
        # include those that prefill, so one entry in that role is enough.
        prefills = {engine.url for engine in found if engine.is_prefill}
        by_url = {
            engine.url: replace(engine, is_prefill=engine.url in prefills)
            for engine in sorted(found, key=lambda engine: engine.pod_uid)
        }
        unready = [engine for each in listings for engine in each.unready if engine.url not in by_url]
        self._unready_since = {engine: self._unready_since.get(engine, time.time()) for engine in unready}
        self._listed = list(by_url.values())
        self._shares.on_listed(by_url)
        self._keep_only([engine for engine in self._listed if self._is_ours(engine)])

    def _is_ours(self, engine: Engine) -> bool:
        if (sidecar := self._running.get(engine)) is None:
            return self._shares.place(engine.url) < FOLLOWERS
        return bool(sidecar.workers) or not self._shares.can_leave(
            engine.url, knows_cache=sidecar.knows_cache
        )

    def _ranks(self) -> list[Rank]:
        return [rank for sidecar in self._running.values() for rank in sidecar.ranks.values()]

    async def _keep_sharing(self) -> None:
        """Tell the other sidecars of our share, and take up what they have dropped."""
        while True:
            running = self._running
            self._others.on_interval()
            readers = [rank for rank in self._ranks() if rank.endpoint and (rank.in_fleet or rank.stands_by)]
            self._shares.on_interval(
                able=(each.url for each in self._listed if not (each in running and running[each].problem)),
                known=(engine.url for engine, sidecar in running.items() if sidecar.knows_cache),
                endpoints=((rank.endpoint, rank.card.engine_url) for rank in readers),
            )
            contested = self._shares.contested([rank.endpoint for rank in readers])
            for rank in self._ranks():
                rank.shares_endpoint = rank.endpoint in contested
                if rank.stands_by:
                    rank.announce_again()
            self._keep_only([engine for engine in self._listed if self._is_ours(engine)])
            await asyncio.sleep(self._common.interval_s)

    def _keep_only(self, engines: Collection[Engine]) -> None:
        """Start a sidecar for each of these engines that has none, and drain all others."""
        for engine in self._running.keys() - engines:
            if self._running[engine].workers:
                logger.info("%s leaves, once its requests have ended.", engine_name(engine.url, engine.pod))
            self._draining.add(self._running.pop(engine))
            self._change(engine.url, None)
        for engine in engines:
            if engine not in self._running:
                self._running[engine] = self._make_sidecar(engine)
                self._change(engine.url, self._running[engine])
        self._common.num_engines = len(self._running)

    def _make_sidecar(self, engine: Engine) -> Sidecar:
        card = replace(self._card, engine_url=engine.url, pod=engine.pod, pod_uid=engine.pod_uid)
        if engine.is_prefill:
            card = replace(card, role="prefill")
        position, source = self._flags.position(engine.url), self._flags.event_source(engine.url)
        return Sidecar(position, card, source, self._common)

    def _change(self, url: str, newcomer: Sidecar | None) -> None:
        """Drain the sidecar at a URL and start `newcomer`, cutting short any slow change before this one."""
        if (earlier := self._changes.get(url)) is not None:
            earlier.cancel()
        self._changes[url] = self._spawn(self._replace(url, newcomer, earlier))

    async def _replace(
        self, url: str, newcomer: Sidecar | None, earlier: "asyncio.Task[None] | None"
    ) -> None:
        """Drain the former sidecars at an address and then start the new one, after earlier changes."""
        if earlier is not None:
            await asyncio.wait([earlier])
        for former in [each for each in self._draining if each.url == url]:
            await former.drain(0 if newcomer else self._settings.drain_timeout_s)
            self._draining.discard(former)
        if newcomer is not None:
            now_s = asyncio.get_running_loop().time()
            self._last_start_s = max(now_s, self._last_start_s + _START_GAP_S)
            await asyncio.sleep(self._last_start_s - now_s)
            await newcomer.start()
        del self._changes[url]

    async def _wait_for_changes(self) -> None:
        if self._changes:
            await asyncio.wait(self._changes.values())

    async def _keep_reporting(self) -> None:
        """Tell routers which engines and sources are down, at intervals, until a sidecar breaks."""
        while not any(sidecar.broken.is_set() for sidecar in self.all):
            down = [
                DownEngine(
                    url=engine.url, pod=engine.pod or None, reason=each.problem, since=each.problem_since
                )
                for engine, each in self._running.items()
                if each.problem
            ] + [
                DownEngine(url=engine.url, pod=engine.pod or None, reason="its Pod is not ready", since=since)
                for engine, since in self._unready_since.items()
            ]
            failing = [
                FailingSource(source=watch.name, reason=watch.problem, since=watch.problem_since)
                for watch in self._watches
                if watch.problem
            ]
            self._report(down, failing)
            await asyncio.sleep(_REPORT_BEATS * self._settings.heartbeat_interval_s)
        self.broken.set()

    def _report(self, down: list[DownEngine], failing: list[FailingSource]) -> None:
        """Publish what is down or failing, and once more when nothing is any longer."""
        if down or failing or self._has_reported:
            interval_s = _REPORT_BEATS * self._settings.heartbeat_interval_s
            report = SidecarReport(
                sidecar=self._others.own_id,
                namespace=self._card.namespace,
                interval_s=interval_s,
                down=down,
                failing_sources=failing,
            )
            self._bus.publish(Subjects(self._card.namespace).sidecars, encode(report))
        self._has_reported = bool(down or failing)

    def _tokens_at_stake(self, watch: Watch) -> dict[Engine, int]:
        """Return, for a source's engines, the tokens that requests hold and that hit since the last call."""
        before, self._hit_tokens[watch], stakes = self._hit_tokens.get(watch, {}), {}, {}
        for engine in self._running.keys() & watch.ready:
            sidecar = self._running[engine]
            ranks = list(sidecar.ranks.values())
            self._hit_tokens[watch][engine] = hits = sum(rank.load.hit_tokens for rank in ranks)
            if any(rank.stands_by for rank in ranks):
                continue
            if sidecar.problem:
                stakes[engine] = 0
            elif sidecar.workers:
                held = sum(rank.load.active_blocks * rank.card.block_size for rank in ranks)
                # Even an idle engine is worth more than one that is down.
                stakes[engine] = 1 + held + max(0, hits - before.get(engine, 0))
        return stakes

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        task.add_done_callback(self._on_task_end)
        return task

    def _on_task_end(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            logger.critical("The sidecars broke down.", exc_info=error)
            self.broken.set()

    async def _stop_tasks(self) -> None:
        tasks, self._tasks = self._tasks, []
        await _cancel(tasks)


async def _cancel(tasks: "list[asyncio.Task[None]]") -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
