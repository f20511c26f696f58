"""A sidecar: asks one engine how it is, over and over, and keeps its ranks in the fleet while it is well."""

import asyncio
import logging
import time
from contextlib import suppress
from hashlib import blake2b

import aiohttp
from msgspec.structs import replace

from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import ModelCard, TextFiles, WorkerCard, engine_name
from kvroute_protocols.messages import MAX_PROCESS_ID
from kvroute_worker.reporting.announcer import State
from kvroute_worker.settings.worker import WorkerSettings
from kvroute_worker.sidecar.mirror import block_size_for
from kvroute_worker.sidecar.openai import OpenAiProbe
from kvroute_worker.sidecar.probe import (
    TIMEOUT_S,
    EventSource,
    Facts,
    Health,
    ListedModel,
    NoAnswerError,
    Probe,
    ProbeError,
    RankFacts,
    ServerOptions,
    Status,
    UnwellError,
)
from kvroute_worker.sidecar.question import Question
from kvroute_worker.sidecar.rank import Rank
from kvroute_worker.sidecar.sglang import SglangProbe
from kvroute_worker.sidecar.standby import OtherSidecars
from kvroute_worker.sidecar.tokenizers import ModelFiles, Tokenizers
from kvroute_worker.sidecar.vllm import VllmProbe
from kvroute_worker.sidecar.weights import WeightsIdentity

# For an engine that states neither. They are too large to keep any request from it, and are never shown.
UNKNOWN_CONTEXT_TOKENS = UNKNOWN_POOL_TOKENS = 2**20
POLLS_PER_MODEL_LIST = 4
# A busy engine's HTTP server can stall for a while.
SILENCE_S = 10.0
# How long joining waits for the engine's answers, the tokenizer and the events, which may all come later.
ANSWER_WAIT_S = 2.0
_TOKENIZER_WAIT_S = 3.0
_EVENTS_WAIT_S = 0.5
_EVENTS_POLL_S = 0.01
# Just inside the heartbeat's interval, so that each heartbeat has a fresh load.
_POLL_SHARE = 0.8
# While draining, routers are asked this often. No router has a request if none says so this many times.
_DRAIN_BEAT_S = 0.1
_QUIET_BEATS = 5
_LEFT_OUT = "%s is left out until it is well: %s."
_PROBES: dict[str, type[Probe]] = {"vllm": VllmProbe, "sglang": SglangProbe, "openai": OpenAiProbe}

logger = logging.getLogger(__name__)


class Sidecar:
    """`card` has what is the same for every engine of the process, and this one's URL."""

    def __init__(
        self,
        settings: WorkerSettings,
        position: int,
        card: WorkerCard,
        source: EventSource | None,
        tokenizers: Tokenizers,
        others: OtherSidecars,
        bus: Bus,
    ) -> None:
        self.url = card.engine_url
        self._name = engine_name(self.url, card.pod)
        self.ranks: dict[int, Rank] = {}
        # The process's other sidecars whose engines are on the same host.
        self.neighbours: list[Sidecar] = []
        # Set if a fault of our own has ended the watch. The ranks have then left the fleet.
        self.broken = asyncio.Event()
        # Why the engine is left out or is a last resort, and since when by the wall clock.
        self.problem, self.problem_since = "", 0.0
        self._settings = settings
        self._position = position
        self._card = card
        self._source = source
        self._tokenizers = tokenizers
        self._others = others
        self._bus = bus
        key = settings.engine_api_key
        session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
            # The engines close idle connections after 5 s, and a request must not cross that on the wire.
            connector=aiohttp.TCPConnector(keepalive_timeout=2.0),
        )
        self._probe = _PROBES[settings.engine](session, self.url)
        self._ask_health, self._ask_status = Question(self._check_health), Question(self._probe.status)
        self._ask_models, self._ask_facts = Question(self._probe.models), Question(self._current_facts)
        self._ask_options = Question(lambda: self._probe.options(self._facts))
        self._options: ServerOptions | None = None
        self._weights = WeightsIdentity()
        self._facts = Facts(ranks={})
        self._has_all_facts = False
        self._models: list[ListedModel] = []
        self._status = Status()
        self._state: State = "serving"
        self._is_up = False
        self._health = Health()
        self._polls = 0
        self._model_files: ModelFiles | None = None
        self._files_digest = ""
        self._watching: asyncio.Task[None] | None = None

    @property
    def workers(self) -> list[Rank]:
        return [rank for rank in self.ranks.values() if rank.in_fleet]

    @property
    def _files(self) -> TextFiles | None:
        return self._model_files.text if self._model_files else None

    async def start(self) -> None:
        """Returns after a first look, whether or not the engine is up."""
        await self._poll()
        self._watching = asyncio.create_task(self._watch())

    async def drain(self, timeout_s: float) -> None:
        """Requests finish on the engine whatever we do, but only while we watch is a hang noticed."""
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
        await self._drop_questions()
        await self._weights.reading.drop()
        await self._probe.close()

    async def _watch(self) -> None:
        loop, period_s = asyncio.get_running_loop(), _POLL_SHARE * self._settings.heartbeat_interval_s
        took_s = 0.0
        try:
            while True:
                await asyncio.sleep(max(period_s - took_s, period_s / 2))
                started_s = loop.time()
                await self._poll()
                took_s = loop.time() - started_s
        except Exception:
            logger.critical("The sidecar of %s broke down.", self._name, exc_info=True)
            await self._close_ranks()
            self.broken.set()

    async def _poll(self) -> None:
        try:
            await self._refresh()
        except ProbeError as error:
            await self._on_down(str(error))
            return
        if not self._is_up:
            return
        heard_at_s = max(self._probe.answered_at_s, *(rank.heard_at_s for rank in self.ranks.values()))
        is_silent = asyncio.get_running_loop().time() - heard_at_s > SILENCE_S
        problem = self._health.problem or (
            f"it has answered nothing for {SILENCE_S:g} s" if is_silent else ""
        )
        self._set_problem(problem, "%s gets requests only if no other engine can: %s.")
        taken = {
            each.feed.source.endpoint for other in self.neighbours for each in other.workers if each.feed
        }
        for number, rank in self.ranks.items():
            rank.shares_endpoint = rank.feed is not None and rank.feed.source.endpoint in taken
            rank.problem, rank.is_silent = problem, not self._health.problem
            rank.is_paused = self._health.is_paused and not is_silent
            rank.on_poll(self._status.loads.get(number))
            rank.card = self._with_models(rank)
            rank.announce(self._files, self._state)

    async def _refresh(self) -> None:
        """Takes what answers there are. Raises only if the engine cannot serve."""
        await self._wait_for(self._ask_health.ask(), self._ask_status.ask())
        was_paused = self._health.is_paused
        with suppress(NoAnswerError):
            self._health = self._ask_health.take() or self._health
        if self._health.is_paused != was_paused:
            logger.info("%s %s.", self._name, "has resumed" if was_paused else "is asleep or paused")
        if (status := self._ask_status.take()) is not None:
            if status.follows_restart(self._status):
                logger.warning("%s has restarted.", self._name)
                self._is_up = False
                for rank in self.ranks.values():
                    rank.on_engine_restart()
                await self._drop_questions()
            self._status = status
        self._polls += 1
        # Weights are replaced during a pause, so they are looked at as soon as it ends.
        if not self._is_up or was_paused or self._polls % POLLS_PER_MODEL_LIST == 0:
            self._has_all_facts &= self._is_up
            await self._wait_for(self._ask_models.ask(), self._ask_facts.ask())
        try:
            models = self._ask_models.take()
        except (NoAnswerError, UnwellError):
            if not self._is_up:
                raise
        else:
            if models is not None:
                await self._discover(models)
            elif not self._is_up:
                self._set_problem("/v1/models has not answered", _LEFT_OUT)

    async def _wait_for(self, *answers: "asyncio.Task[object]") -> None:
        period_s = _POLL_SHARE * self._settings.heartbeat_interval_s
        await asyncio.wait(answers, timeout=period_s / 2 if self._is_up else ANSWER_WAIT_S)

    async def _check_health(self) -> Health:
        try:
            return await self._probe.check_health()
        except UnwellError as error:
            return Health(str(error))

    async def _update_options(self) -> None:
        if not self._is_up:
            # An engine that has restarted may have read other weights from the same path.
            await self._weights.update("", "")
        await self._wait_for(self._ask_options.ask())
        before, self._options = self._options, self._ask_options.take() or self._options
        options = self._options or ServerOptions()
        if await self._weights.update(options.weights_path or self._base.root or "", options.weights_version):
            await self._wait_for(self._weights.reading.ask())
        paths = options.unsalted_paths
        if self._options and paths and not (before and before.unsalted_paths == paths):
            logger.warning(
                "%s is not known to honour cache_salt on %s, so tenants would share its cache there. "
                "`kvroute doctor` tries it.",
                self._name,
                ", ".join(paths),
            )

    async def _current_facts(self) -> tuple[Facts, bool]:
        """And whether they are all. While a route fails, the known ones stay, as others mean new ranks."""
        if self._has_all_facts:
            return self._facts, True
        failures_before = self._probe.passing_failures
        facts = await self._probe.describe()
        has_failed = self._probe.passing_failures > failures_before
        kept = self._facts if has_failed and not self._facts.are_missing else facts
        return kept, not (has_failed or facts.are_missing)

    async def _discover(self, models: list[ListedModel]) -> None:
        known = self._facts if self._facts.ranks else Facts(ranks={0: RankFacts()})
        facts, self._has_all_facts = self._ask_facts.take() or (known, self._has_all_facts)
        wanted, names = self._settings.model_name, [model.id for model in models]
        if wanted is not None and wanted not in names:
            raise ProbeError(f"it serves {names[0]!r}, and --model-name asks for {wanted!r}")
        before, self._models = self._models, models
        base = self._base
        # Ranks outlive an outage, so that a short one does not cost what is known of their caches.
        if facts != self._facts or base not in before:
            await self._close_ranks()
            self._facts = facts
            for position, number in enumerate(facts.ranks):
                self.ranks[number] = self._make_rank(number, position if len(facts.ranks) > 1 else None)
                await self.ranks[number].start()
        for adapter in before:
            if adapter.parent and adapter not in models:
                for rank in self.ranks.values():
                    rank.mirror.retire_adapter(adapter.id)
        loading = self._tokenizers.find(facts.tokenizer or base.root, base.id)
        await self._update_options()
        if not self._is_up:
            await asyncio.wait([loading], timeout=_TOKENIZER_WAIT_S)
            await self._wait_for_events()
            logger.info("%s serves %r.", self._name, base.id)
            self._is_up = True
        files = loading.result() if loading.done() else None
        if files is not self._model_files:
            self._model_files, self._files_digest = files, files.text.digest() if files else ""

    async def _wait_for_events(self) -> None:
        feeds = [rank.feed for rank in self.ranks.values() if rank.feed]
        for _ in range(round(_EVENTS_WAIT_S / _EVENTS_POLL_S)):
            if all(feed.connected for feed in feeds):
                return
            await asyncio.sleep(_EVENTS_POLL_S)

    @property
    def _base(self) -> ListedModel:
        return next(model for model in self._models if not model.parent)

    def _make_rank(self, number: int, position: int | None) -> Rank:
        """`number` counts the ranks of all servers in a data-parallel group, and `position` this one's."""
        settings, facts, own, base = self._settings, self._facts, self._facts.ranks[number], self._base
        page_size = settings.block_size or own.page_size or self._probe.usual_page_size
        pool_tokens = (settings.num_gpu_blocks or 0) * page_size or own.pool_tokens
        context_length = settings.context_length or base.max_model_len or facts.context_length
        block_size = block_size_for(page_size)
        card = replace(
            self._card,
            model=ModelCard(name=base.id, context_length=max(1, context_length or UNKNOWN_CONTEXT_TOKENS)),
            knows_context_length=bool(context_length),
            block_size=block_size,
            num_blocks=max(1, (pool_tokens or UNKNOWN_POOL_TOKENS) // block_size),
            knows_num_blocks=bool(pool_tokens),
            max_num_seqs=facts.max_num_seqs,
            engine_version=facts.version,
            max_num_batched_tokens=settings.max_num_batched_tokens or facts.max_num_batched_tokens,
            prefix_caching=own.prefix_caching,
            data_parallel_rank=position,
        )
        source = self._source.for_rank(number) if self._source else own.source
        return Rank(
            self._worker_id(number),
            card,
            replace(own, page_size=page_size, source=source),
            self._probe.event_flags,
            lambda: self._probe.is_running(position, base.id),
            self._others,
            self._bus,
            settings.heartbeat_interval_s,
        )

    def _worker_id(self, rank: int) -> int:
        """The same after any restart in one Pod, so that a stored response can still be found."""
        settings = self._settings
        if settings.worker_id is not None:
            number = settings.worker_id + self._position + rank * len(settings.engine_url)
        else:
            name = f"{self._card.namespace} {self.url}{self._card.pod_uid} {rank}".encode(errors="replace")
            number = int.from_bytes(blake2b(name, digest_size=8).digest())
        return number % (MAX_PROCESS_ID + 1)

    def _with_models(self, rank: Rank) -> WorkerCard:
        base = self._base
        adapters, engine_names = {}, {}
        for model in self._models:
            if model.parent:
                name = self._probe.request_name(base.id, model.id)
                adapters[model.id] = adapters[name] = rank.mirror.adapter_key(model.id)
                if name != model.id:
                    engine_names[model.id] = name
            elif model is not base:
                # A further name for the base model is an adapter that changes nothing.
                adapters[model.id] = self._probe.cache_name(model)
        model_card = replace(rank.card.model, files_digest=self._files_digest, weights=self._weights.name)
        options, files = self._options or ServerOptions(), self._model_files
        return replace(
            rank.card,
            model=model_card,
            adapters=adapters,
            engine_model_names=engine_names,
            sampling_defaults=options.sampling_defaults(files.generation_config if files else {}),
            ignores_seeds=options.ignores_seeds,
            unsalted_paths=options.unsalted_paths,
            warnings=options.warnings,
        )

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
        await self._drop_questions()

    async def _drop_questions(self) -> None:
        for question in (
            self._ask_health,
            self._ask_status,
            self._ask_models,
            self._ask_facts,
            self._ask_options,
        ):
            await question.drop()

    async def _close_ranks(self) -> None:
        while self.ranks:
            await self.ranks.popitem()[1].close()
