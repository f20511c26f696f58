"""Starts the workers of one process, and stops them together."""

import asyncio
import atexit
import gc
from typing import TYPE_CHECKING, Any

import msgspec

from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import ModelCard, WorkerCard
from kvroute_protocols.engines import ENGINES
from kvroute_worker.launch.checks import check_settings
from kvroute_worker.launch.loading import load
from kvroute_worker.models.daemon_thread import in_daemon_thread
from kvroute_worker.service.worker import Worker
from kvroute_worker.settings.engine_args import apply_engine_args
from kvroute_worker.settings.worker import DEFAULT_MAX_NUM_SEQS, WorkerSettings
from kvroute_worker.transfer.network import TcpNetwork

if TYPE_CHECKING:
    from kvroute_worker.sidecar.launch import Sidecars
    from kvroute_worker.sidecar.rank import Rank
    from kvroute_worker.sidecar.service import Sidecar


class WorkerGroup:
    """The workers of one process. Both ways of stopping end with a heartbeat that says they are gone."""

    def __init__(self, drain_timeout_s: float) -> None:
        self.own: list[Worker] = []
        self.outside: Sidecars | None = None
        self._drain_timeout_s = drain_timeout_s

    @property
    def workers(self) -> "list[Worker | Rank]":
        """The workers that are in the fleet now. An outside engine that is down has none."""
        return [*self.own, *(rank for sidecar in self.sidecars for rank in sidecar.workers)]

    @property
    def sidecars(self) -> "list[Sidecar]":
        return self.outside.all if self.outside else []

    @property
    def stands_by(self) -> bool:
        """Whether this process has an engine that another sidecar announces."""
        ranks = (rank for sidecar in self.sidecars for rank in sidecar.ranks.values())
        is_left_to_others = self.outside is not None and self.outside.leaves_engines_to_others
        return is_left_to_others or any(rank.stands_by for rank in ranks)

    @property
    def event_lag_s(self) -> float:
        """The longest that any engine's events have been waiting."""
        feeds = (rank.feed for sidecar in self.sidecars for rank in sidecar.ranks.values())
        return max((feed.lag_s for feed in feeds if feed), default=0.0)

    @property
    def _parts(self) -> "list[Worker | Sidecars]":
        return [self.outside] if self.outside else [*self.own]

    async def wait_broken(self) -> None:
        """Return once any worker has broken down, so that the process can exit and be restarted."""
        waits = [asyncio.create_task(part.broken.wait()) for part in self._parts]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def drain(self) -> None:
        if self.outside is not None:
            await self.outside.drain()
        await asyncio.gather(*(worker.drain(self._drain_timeout_s) for worker in self.own))

    async def close(self) -> None:
        await asyncio.gather(*(part.close() for part in self._parts))


async def start_workers(
    settings: WorkerSettings,
    bus: Bus,
    namespace: str,
    *,
    component: str | None = None,
    endpoint: str = "generate",
    runtime_data: dict[str, Any] | None = None,
    peer_pull: bool = False,
) -> WorkerGroup:
    """Returns once every worker that can has sent its first heartbeat.

    `peer_pull` says that a router of this process has workers fetch blocks from each other. The other
    keywords go into the workers' cards.
    """
    if settings.extra_engine_args and settings.engine == "mock":
        settings = apply_engine_args(settings, settings.extra_engine_args)
    check_settings(settings)
    role = settings.disaggregation_mode
    # What all the cards share, before any model is loaded or engine is asked.
    base_card = WorkerCard(
        model=ModelCard(name="", context_length=1),
        engine=settings.engine,
        namespace=namespace,
        block_size=1,
        num_blocks=1,
        role=role,
        component=component or ("prefill" if role == "prefill" else "backend"),
        endpoint=endpoint,
        runtime_data=runtime_data or {},
    )
    group = WorkerGroup(settings.drain_timeout_s)
    try:
        if settings.engine in ENGINES:
            # Imported only now, since aiohttp and ZeroMQ would slow every other worker's start.
            from kvroute_worker.sidecar.launch import Sidecars

            group.outside = Sidecars(settings, base_card, bus)
            await group.outside.start()
        else:
            await _start_own(group, settings, base_card, bus, peer_pull)
    except BaseException:
        await group.close()
        raise
    return group


async def _start_own(
    group: WorkerGroup, settings: WorkerSettings, base_card: WorkerCard, bus: Bus, peer_pull: bool
) -> None:
    """Load the engines, and start a worker of our own on each."""
    block_size = settings.block_size or (64 if settings.engine == "mock" else 16)
    loaded = await in_daemon_thread(lambda: load(settings, block_size))
    if settings.engine == "torch":
        # A full collection over torch's and the model's objects would stall every stream.
        gc.freeze()
        # Or Triton, which torch loads, reports its objects as leaked.
        atexit.register(gc.unfreeze)
    await asyncio.sleep(settings.startup_time or 0)

    model = msgspec.structs.replace(
        loaded.model, tool_call_parser=settings.tool_call_parser, reasoning_parser=settings.reasoning_parser
    )
    for index, engine in enumerate(loaded.engines):
        card = msgspec.structs.replace(
            base_card,
            model=model,
            backend=engine.backend,
            block_size=block_size,
            num_blocks=engine.num_blocks,
            num_host_blocks=engine.num_host_blocks,
            max_num_seqs=settings.max_num_seqs or DEFAULT_MAX_NUM_SEQS,
            max_num_batched_tokens=loaded.step_tokens,
            prefix_caching=settings.enable_prefix_caching,
            is_hybrid=bool(settings.hybrid_blocks),
            hybrid_blocks=settings.hybrid_blocks,
        )
        worker = Worker(
            engine,
            card,
            loaded.files,
            bus,
            worker_id=None if settings.worker_id is None else settings.worker_id + index,
            heartbeat_interval_s=settings.heartbeat_interval_s,
            max_waiting=settings.max_waiting,
            max_waiting_tokens=settings.max_waiting_tokens,
            watermark=settings.watermark,
            chunked_prefill=settings.enable_chunked_prefill,
            max_pinned_share=settings.max_pinned_share,
            network=TcpNetwork(settings.advertise_host or "127.0.0.1"),
            sends_blocks=settings.advertise_host is not None or card.role == "prefill" or peer_pull,
            transfer_block_delay_s=loaded.transfer_block_delay_s,
        )
        await worker.start()
        group.own.append(worker)
