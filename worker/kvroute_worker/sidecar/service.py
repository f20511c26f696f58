"""A sidecar: asks one engine how it is, over and over, and keeps its ranks in the fleet while it is well."""

import asyncio
import logging
from hashlib import blake2b

import aiohttp
from msgspec.structs import replace

from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import ModelCard, TextFiles, WorkerCard
from kvroute_protocols.messages import MAX_PROCESS_ID
from kvroute_worker.settings.worker import WorkerSettings
from kvroute_worker.sidecar.mirror import block_size_for
from kvroute_worker.sidecar.probe import (
    TIMEOUT_S,
    EventSource,
    Facts,
    ListedModel,
    ProbeError,
    ProbeTimeoutError,
    RankLoad,
    Status,
)
from kvroute_worker.sidecar.rank import Rank
from kvroute_worker.sidecar.sglang import SglangProbe
from kvroute_worker.sidecar.tokenizers import Tokenizers
from kvroute_worker.sidecar.vllm import VllmProbe

# For an engine that states neither. They are too large to keep any request from it.
UNKNOWN_CONTEXT_TOKENS = UNKNOWN_POOL_TOKENS = 2**20
POLLS_PER_MODEL_LIST = 4
# A busy engine's HTTP server can stall for a while.
TIMEOUTS_TO_LEAVE = 2
# How long joining waits for the tokenizer and the events, which may also come later.
_TOKENIZER_WAIT_S = 3.0
_EVENTS_WAIT_S = 0.5
_EVENTS_POLL_S = 0.01
# Just inside the heartbeat's interval, so that each heartbeat has a fresh load.
_POLL_SHARE = 0.8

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
        bus: Bus,
    ) -> None:
        self.url = card.engine_url
        self.ranks: dict[int, Rank] = {}
        # The process's other sidecars whose engines are on the same host.
        self.neighbours: list[Sidecar] = []
        # Set if a fault of our own has ended the watch. The ranks have then left the fleet.
        self.broken = asyncio.Event()
        self._settings = settings
        self._position = position
        self._card = card
        self._source = source
        self._tokenizers = tokenizers
        self._bus = bus
        key = settings.engine_api_key
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
            # The engines close idle connections after 5 s, and a request must not cross that on the wire.
            connector=aiohttp.TCPConnector(keepalive_timeout=2.0),
        )
        self._probe = (VllmProbe if settings.engine == "vllm" else SglangProbe)(self._session, self.url)
        self._facts = Facts(ranks={})
        self._has_all_facts = False
        self._models: list[ListedModel] = []
        self._status = Status()
        self._is_up = False
        self._problem = ""
        self._polls = self._timeouts = 0
        self._files: TextFiles | None = None
        self._files_digest = ""
        self._watching: asyncio.Task[None] | None = None

    @property
    def workers(self) -> list[Rank]:
        return [rank for rank in self.ranks.values() if rank.in_fleet]

    async def start(self) -> None:
        """Returns after a first look, whether or not the engine is up."""
        await self._poll()
        self._watching = asyncio.create_task(self._watch())

    async def close(self) -> None:
        if self._watching is not None:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        self._tokenizers.close()
        await self._close_ranks()
        await self._session.close()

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
            logger.critical("The sidecar of %s broke down.", self.url, exc_info=True)
            await self._close_ranks()
            self.broken.set()

    async def _poll(self) -> None:
        try:
            await self._refresh()
        except ProbeError as error:
            self._timeouts += 1
            if (
                not (self._is_up and isinstance(error, ProbeTimeoutError))
                or self._timeouts >= TIMEOUTS_TO_LEAVE
            ):
                self._on_down(str(error))
            return
        if not self._is_up:
            logger.info("%s serves %r.", self.url, self._base.id)
        self._is_up, self._problem, self._timeouts = True, "", 0
        taken = {
            each.feed.source.endpoint for other in self.neighbours for each in other.workers if each.feed
        }
        for number, rank in self.ranks.items():
            rank.shares_endpoint = rank.feed is not None and rank.feed.source.endpoint in taken
            rank.engine_load = self._status.loads.get(number) or RankLoad()
            rank.card = self._with_models(rank)
            rank.announce(self._files)

    async def _refresh(self) -> None:
        status = await self._probe.status()
        if status.follows_restart(self._status):
            logger.warning("%s has restarted.", self.url)
            self._is_up = False
            for rank in self.ranks.values():
                rank.on_engine_restart()
        self._status = status
        self._polls += 1
        if not self._is_up or self._polls % POLLS_PER_MODEL_LIST == 0:
            await self._discover()

    async def _current_facts(self) -> Facts:
        """While a route fails, what was known is kept, since other facts would mean new ranks."""
        if self._is_up and self._has_all_facts:
            return self._facts
        errors_before = self._probe.server_errors
        facts = await self._probe.describe()
        has_failed = self._probe.server_errors > errors_before
        self._has_all_facts = not (has_failed or facts.are_missing)
        return self._facts if has_failed and not self._facts.are_missing else facts

    async def _discover(self) -> None:
        models, facts = await self._probe.models(), await self._current_facts()
        wanted, names = self._settings.model_name, [model.id for model in models]
        if wanted is not None and wanted not in names:
            raise ProbeError(f"it serves {names[0]!r}, and --model-name asks for {wanted!r}")
        before, self._models = self._models, models
        base = self._base
        # Ranks outlive an outage, so that a short one does not cost what is known of their caches.
        if facts != self._facts or base not in before:
            await self._close_ranks()
            self._facts = facts
            for number in facts.ranks:
                self.ranks[number] = self._make_rank(number, facts)
                await self.ranks[number].start()
        for adapter in before:
            if adapter.parent and adapter not in models:
                for rank in self.ranks.values():
                    rank.mirror.retire_adapter(adapter.id)
        loading = self._tokenizers.find(facts.tokenizer or base.root, base.id)
        if not self._is_up:
            await asyncio.wait([loading], timeout=_TOKENIZER_WAIT_S)
            await self._wait_for_events()
        files = loading.result() if loading.done() else None
        if files is not self._files:
            self._files, self._files_digest = files, files.digest() if files else ""

    async def _wait_for_events(self) -> None:
        feeds = [rank.feed for rank in self.ranks.values() if rank.feed]
        for _ in range(round(_EVENTS_WAIT_S / _EVENTS_POLL_S)):
            if all(feed.connected for feed in feeds):
                return
            await asyncio.sleep(_EVENTS_POLL_S)

    @property
    def _base(self) -> ListedModel:
        return next(model for model in self._models if not model.parent)

    def _make_rank(self, number: int, facts: Facts) -> Rank:
        settings, own = self._settings, facts.ranks[number]
        page_size = settings.block_size or own.page_size or self._probe.usual_page_size
        pool_tokens = (settings.num_gpu_blocks or 0) * page_size or own.pool_tokens or UNKNOWN_POOL_TOKENS
        context_length = settings.context_length or self._base.max_model_len or UNKNOWN_CONTEXT_TOKENS
        block_size = block_size_for(page_size)
        card = replace(
            self._card,
            model=ModelCard(name=self._base.id, context_length=max(1, context_length)),
            block_size=block_size,
            num_blocks=max(1, pool_tokens // block_size),
            max_num_seqs=facts.max_num_seqs,
            max_num_batched_tokens=settings.max_num_batched_tokens or facts.max_num_batched_tokens,
            prefix_caching=own.prefix_caching,
            data_parallel_rank=number if len(facts.ranks) > 1 else None,
        )
        source = self._source.for_rank(number) if self._source else own.source
        flags, interval_s = self._probe.event_flags, settings.heartbeat_interval_s
        return Rank(self._worker_id(number), card, page_size, source, flags, self._bus, interval_s)

    def _worker_id(self, rank: int) -> int:
        """The same after any restart, so that a stored response can still be found."""
        settings = self._settings
        if settings.worker_id is not None:
            number = settings.worker_id + self._position + rank * len(settings.engine_url)
        else:
            name = f"{self._card.namespace} {self.url} {rank}".encode(errors="replace")
            number = int.from_bytes(blake2b(name, digest_size=8).digest())
        return number % (MAX_PROCESS_ID + 1)

    def _with_models(self, rank: Rank) -> WorkerCard:
        base = self._base
        # A further name for the base model is an adapter that changes nothing.
        adapters = {model.id: "" for model in self._models if not model.parent and model is not base}
        for model in self._models:
            if model.parent:
                for name in self._probe.names_of_adapter(base.id, model.id):
                    adapters[name] = rank.mirror.adapter_key(model.id)
        return replace(
            rank.card, model=replace(rank.card.model, files_digest=self._files_digest), adapters=adapters
        )

    def _on_down(self, problem: str) -> None:
        if problem != self._problem:
            logger.warning("%s is left out until it is well: %s.", self.url, problem)
        self._is_up, self._problem = False, problem
        for rank in self.ranks.values():
            rank.leave()

    async def _close_ranks(self) -> None:
        while self.ranks:
            await self.ranks.popitem()[1].close()
