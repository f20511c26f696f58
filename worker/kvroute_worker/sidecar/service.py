"""A sidecar: polls one engine, and keeps its ranks in the fleet for as long as it can serve."""

import asyncio
import logging
import time
from contextlib import suppress
from hashlib import blake2b

from msgspec.structs import replace

from kvroute_protocols.cards import TextFiles, WorkerCard, engine_name
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.engines.facts import (
    EventSource,
    Facts,
    Health,
    ListedModel,
    RankFacts,
    ServerOptions,
    Status,
)
from kvroute_protocols.engines.probe import NoAnswerError, ProbeError, UnwellError
from kvroute_protocols.messages import MAX_PROCESS_ID
from kvroute_worker.reporting.announcer import State
from kvroute_worker.sidecar.background_call import BackgroundCall
from kvroute_worker.sidecar.common import Common
from kvroute_worker.sidecar.description import Description
from kvroute_worker.sidecar.http import EngineHttp
from kvroute_worker.sidecar.rank import Rank
from kvroute_worker.sidecar.weights import WeightsIdentity

POLLS_PER_MODEL_LIST = 4
# A busy engine's HTTP server can stall for a while.
SILENCE_S = 10.0
# How long joining waits for the engine's answers, the tokenizer and the events, which may all come later.
ANSWER_WAIT_S = 2.0
_TOKENIZER_WAIT_S = 3.0
_EVENTS_WAIT_S = 0.5
_EVENTS_POLL_S = 0.01
# While draining, routers are asked this often. No router has a request if none says so this many times.
_DRAIN_BEAT_S = 0.1
_QUIET_BEATS = 5
_LEFT_OUT = "%s is left out until it is well: %s."

logger = logging.getLogger(__name__)


class Sidecar:
    """Watches one engine. `card` has its URL, and what is the same for every engine of the process."""

    def __init__(self, position: int, card: WorkerCard, source: EventSource | None, common: Common) -> None:
        self.url = card.engine_url
        self._name = engine_name(self.url, card.pod)
        self.ranks: dict[int, Rank] = {}
        # Set if a fault of our own has ended the watch. The ranks have then left the fleet.
        self.broken = asyncio.Event()
        # Why the engine is left out or is a last resort, and since when by the wall clock.
        self.problem, self.problem_since = "", 0.0
        self._position, self._card, self._source, self._common = position, card, source, common
        self._settings = settings = common.settings
        self._http = EngineHttp(self.url, settings.engine_api_key)
        self._probe = probe = ENGINES[settings.engine].probe(self._http)
        self._known = Description(settings, probe)
        self._weights = WeightsIdentity()
        self._health_call, self._status_call = (
            BackgroundCall(self._check_health),
            BackgroundCall(probe.status),
        )
        self._models_call, self._facts_call = BackgroundCall(probe.models), BackgroundCall(self._read_facts)
        self._options_call = BackgroundCall(lambda: probe.options(self._known.facts))
        self._health, self._status = Health(), Status()
        self._state: State = "serving"
        self._is_up = self._has_all_facts = False
        self._polls = 0
        self._watching: asyncio.Task[None] | None = None

    @property
    def workers(self) -> list[Rank]:
        return [rank for rank in self.ranks.values() if rank.in_fleet]

    @property
    def knows_cache(self) -> bool:
        """Whether the engine is up, and the events of all its ranks are whole."""
        return self._is_up and all(rank.inexactness().knows_cache for rank in self.ranks.values())

    @property
    def _files(self) -> TextFiles | None:
        return self._known.files.text if self._known.files else None

    async def start(self) -> None:
        """Poll the engine once, whether or not it is up, and go on polling in the background."""
        await self._poll()
        self._watching = asyncio.create_task(self._watch())

    async def drain(self, timeout_s: float) -> None:
        """Take the engine out of service, and watch it for hangs until its open requests have ended."""
        self._state = "draining"
        loop, quiet_beats = asyncio.get_running_loop(), 0
        deadline_s = loop.time() + timeout_s
        while self.workers and quiet_beats < _QUIET_BEATS and (asked_at_s := loop.time()) < deadline_s:
            for rank in self.workers:
                rank.announce(self._files, self._state)
            await asyncio.sleep(min(_DRAIN_BEAT_S, deadline_s - asked_at_s))
            is_in_use = any(rank.in_use_at_s >= asked_at_s for rank in self.workers)
            quiet_beats = 0 if is_in_use else quiet_beats + 1
        await self.close()

    async def close(self) -> None:
        if self._watching is not None:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self._close_ranks()
        await self._cancel_calls()
        await self._http.session.close()

    async def _watch(self) -> None:
        """Poll the engine for ever. After an unforeseen error, leave the fleet and report it."""
        loop, took_s = asyncio.get_running_loop(), 0.0
        try:
            while True:
                period_s = self._common.poll_period_s
                await asyncio.sleep(max(period_s - took_s, period_s / 2))
                started_s = loop.time()
                await self._poll()
                took_s = loop.time() - started_s
        except Exception:
            logger.critical("The sidecar of %s broke down.", self._name, exc_info=True)
            await self._close_ranks()
            self.broken.set()

    async def _poll(self) -> None:
        """Ask the engine for its state once, and announce each of its ranks with the result."""
        try:
            await self._refresh()
        except ProbeError as error:
            await self._on_down(str(error))
        if not self._is_up:
            return
        heard_at_s = max(self._http.answered_at_s, *(rank.heard_at_s for rank in self.ranks.values()))
        is_silent = asyncio.get_running_loop().time() - heard_at_s > SILENCE_S
        problem = self._health.problem or (
            f"it has answered nothing for {SILENCE_S:g} s" if is_silent else ""
        )
        self._set_problem(problem, "%s gets requests only if no other engine can: %s.")
        if self._health.needs_probe:
            next(iter(self.ranks.values())).probe_call.start()
        for number, rank in self.ranks.items():
            rank.problem, rank.is_silent = problem, not self._health.problem
            rank.is_paused = self._health.is_paused and not is_silent
            rank.drops_last_page = (self._known.options or ServerOptions()).drops_last_page
            rank.on_poll(self._status.loads.get(number))
            rank.card = self._known.with_changes(rank.card, self._weights.name, rank.mirror.adapter_key)
            rank.announce(self._files, self._state)

    async def _refresh(self) -> None:
        """Take in the answers that have come. Raises ProbeError only if the engine cannot serve."""
        health_calls = [] if self._can_skip_health() else [self._health_call.start()]
        await self._wait_for(*health_calls, self._status_call.start())
        was_paused = self._health.is_paused
        with suppress(NoAnswerError):
            self._health = self._health_call.take() or self._health
        if self._health.is_paused != was_paused:
            logger.info("%s %s.", self._name, "has resumed" if was_paused else "is asleep or paused")
        if (status := self._status_call.take()) is not None:
            if status.follows_restart(self._status):
                logger.warning("%s has restarted.", self._name)
                self._is_up = False
                for rank in self.ranks.values():
                    rank.on_engine_restart()
                await self._cancel_calls()
            self._status = status
        self._polls += 1
        # Weights are replaced during a pause, so they are looked at as soon as it ends.
        if not self._is_up or was_paused or self._polls % POLLS_PER_MODEL_LIST == 0:
            self._has_all_facts &= self._is_up
            await self._wait_for(self._models_call.start(), self._facts_call.start())
        try:
            models = self._models_call.take()
        except (NoAnswerError, UnwellError):
            if not self._is_up:
                raise
        else:
            if models is not None:
                await self._on_models(models)
            elif not self._is_up:
                self._set_problem("/v1/models has not answered", _LEFT_OUT)

    def _can_skip_health(self) -> bool:
        """Whether fresh events may stand for this poll's health check, as they do among many engines."""
        period_s = self._common.poll_period_s
        if period_s <= self._common.interval_s or self._polls % POLLS_PER_MODEL_LIST == 0:
            return False
        since_s = asyncio.get_running_loop().time() - period_s
        has_events = all(rank.heard_at_s > since_s for rank in self.ranks.values())
        return self._is_up and has_events and self._health == Health()

    async def _wait_for(self, *calls: "asyncio.Task[object]") -> None:
        await asyncio.wait(calls, timeout=self._common.poll_period_s / 2 if self._is_up else ANSWER_WAIT_S)

    async def _check_health(self) -> Health:
        try:
            return await self._probe.check_health()
        except UnwellError as error:
            return Health(str(error))

    async def _read_facts(self) -> tuple[Facts, bool]:
        """Return the engine's facts, and whether they are complete."""
        known, failures_before = self._known.facts, self._probe.passing_failures
        if self._has_all_facts:
            return known, True
        self._probe.forget()
        facts = await self._probe.describe()
        has_failed = self._probe.passing_failures > failures_before
        # While a route fails the known facts stay, since any others would start the ranks anew.
        return known if has_failed and not known.are_missing else facts, not (has_failed or facts.are_missing)

    async def _on_models(self, models: list[ListedModel]) -> None:
        """Bring the ranks, the tokenizer and the options up to date, and let a new engine join."""
        known = self._known
        facts = known.facts if known.facts.ranks else Facts(ranks={0: RankFacts()})
        facts, self._has_all_facts = self._facts_call.take() or (facts, self._has_all_facts)
        wanted, names = self._settings.model_name, [model.id for model in models]
        if wanted is not None and wanted not in names:
            raise ProbeError(f"it serves {names[0]!r}, and --model-name asks for {wanted!r}")
        before, known.models = known.models, models
        base = known.base_model
        # Ranks outlive an outage, so that a short one does not cost what is known of their caches.
        if facts != known.facts or base not in before:
            await self._close_ranks()
            known.facts = facts
            for number in facts.ranks:
                self.ranks[number] = self._make_rank(number)
                await self.ranks[number].start()
        for adapter in before:
            if adapter.parent and adapter not in models:
                for rank in self.ranks.values():
                    rank.mirror.retire_adapter(adapter.id)
        loading = self._common.tokenizers.find(facts.tokenizer or base.root, base.id)
        await self._update_options()
        if not self._is_up:
            await asyncio.wait([loading], timeout=_TOKENIZER_WAIT_S)
            await self._wait_for_events()
            logger.info("%s serves %r.", self._name, base.id)
            self._is_up = True
        known.files = loading.result() if loading.done() else None

    async def _update_options(self) -> None:
        """Read the engine's options and weights again, and warn of routes that may ignore a salt."""
        known = self._known
        if not self._is_up:
            # An engine that has restarted may have read other weights from the same path.
            await self._weights.update("", "")
        await self._wait_for(self._options_call.start())
        before, known.options = known.options, self._options_call.take() or known.options
        options = known.options or ServerOptions()
        path = options.weights_path or known.base_model.root or ""
        if await self._weights.update(path, options.weights_version):
            await self._wait_for(self._weights.reading.start())
        paths = options.unsalted_paths
        if known.options and paths and not (before and before.unsalted_paths == paths):
            logger.warning(
                "%s is not known to honour cache_salt on %s, so tenants would share its cache there. "
                "`kvroute doctor` tries it.",
                self._name,
                ", ".join(paths),
            )

    async def _wait_for_events(self) -> None:
        feeds = [rank.feed for rank in self.ranks.values() if rank.feed]
        for _ in range(round(_EVENTS_WAIT_S / _EVENTS_POLL_S)):
            if all(feed.connected for feed in feeds):
                return
            await asyncio.sleep(_EVENTS_POLL_S)

    def _make_rank(self, number: int) -> Rank:
        """Return the follower of one data-parallel rank, with its own card and source of events."""
        card, facts = self._known.with_facts(self._card, number), self._known.facts.ranks[number]
        source = self._source.for_rank(number) if self._source else facts.source
        return Rank(
            self._worker_id(number),
            card,
            replace(facts, page_size=self._known.page_size(number), source=source),
            lambda: self._probe.is_running(card.data_parallel_rank, card.model.name),
            self._common,
        )

    def _worker_id(self, rank: int) -> int:
        """Return an id that is the same after any restart in one Pod, so that stored responses are found."""
        settings = self._settings
        if settings.worker_id is not None:
            num_engines = len(settings.engine_url) + len(settings.prefill_url)
            number = settings.worker_id + self._position + rank * num_engines
        else:
            name = f"{self._card.namespace} {self.url}{self._card.pod_uid} {rank}".encode(errors="replace")
            number = int.from_bytes(blake2b(name, digest_size=8).digest())
        return number % (MAX_PROCESS_ID + 1)

    def _set_problem(self, problem: str, warning: str) -> None:
        if problem and problem != self.problem:
            logger.warning(warning, self._name, problem)
        if not self.problem:
            self.problem_since = time.time()
        self.problem = problem

    async def _on_down(self, problem: str) -> None:
        self._set_problem(problem, _LEFT_OUT)
        self._is_up = False
        for rank in self.ranks.values():
            rank.leave()
        # Their answers would be about the engine that has gone.
        await self._cancel_calls()

    async def _cancel_calls(self) -> None:
        calls = self._health_call, self._status_call, self._models_call, self._facts_call, self._options_call
        for call in (*calls, self._weights.reading):
            await call.cancel()

    async def _close_ranks(self) -> None:
        while self.ranks:
            await self.ranks.popitem()[1].close()
