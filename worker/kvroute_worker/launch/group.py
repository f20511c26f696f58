"""From settings to running workers."""

import asyncio
import gc
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import msgspec

from kvroute_protocols.bus import Bus
from kvroute_protocols.cards import ModelCard, TextFiles, WorkerCard
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import MAX_PROCESS_ID
from kvroute_worker.engines.base import Engine
from kvroute_worker.engines.echo import EchoEngine
from kvroute_worker.engines.mock import MockEngine, MockTiming
from kvroute_worker.models import builtin_model
from kvroute_worker.models.daemon_thread import in_daemon_thread
from kvroute_worker.models.model import LocalModel, kv_bytes_per_token, load_model
from kvroute_worker.service.worker import Worker
from kvroute_worker.settings.engine_args import apply_engine_args
from kvroute_worker.settings.worker import BUILTIN_MODEL, DEFAULT_MODEL, WorkerSettings
from kvroute_worker.transfer.network import TcpNetwork

if TYPE_CHECKING:
    from kvroute_worker.sidecar.rank import Rank
    from kvroute_worker.sidecar.service import Sidecar

_DEFAULT_NUM_BLOCKS = 16384
_ONLY_FOR = {
    "speedup_ratio": "mock",
    "startup_time": "mock",
    "kv_transfer_bandwidth": "mock",
    "kv_bytes_per_token": "mock",
    "extra_engine_args": "mock",
    "echo_delay_ms": "echo",
    **dict.fromkeys(("engine_url", "engine_events", "engine_replay", "chat_template"), "vllm or sglang"),
}
_OUTSIDE_ENGINES = ("vllm", "sglang")
# All that a sidecar reads. The rest is for the engine's own flags to say.
_SIDECAR_SETTINGS = {
    *("engine", "engine_url", "engine_api_key", "engine_events", "engine_replay", "model", "chat_template"),
    *("context_length", "block_size", "num_gpu_blocks", "max_num_batched_tokens", "worker_id"),
    *("model_name", "heartbeat_interval_s", "drain_timeout_s"),
}


class WorkerGroup:
    """The workers of one process. Both ways of stopping end with a heartbeat that says they are gone."""

    def __init__(self, drain_timeout_s: float) -> None:
        self.own: list[Worker] = []
        self.sidecars: list[Sidecar] = []
        self._drain_timeout_s = drain_timeout_s

    @property
    def workers(self) -> "list[Worker | Rank]":
        """Those in the fleet now. An outside engine that is down has none."""
        return [*self.own, *(rank for sidecar in self.sidecars for rank in sidecar.workers)]

    @property
    def _parts(self) -> "list[Worker | Sidecar]":
        return [*self.own, *self.sidecars]

    async def wait_broken(self) -> None:
        """Returns if any worker breaks down for good, so that the process can exit and be restarted."""
        waits = [asyncio.create_task(part.broken.wait()) for part in self._parts]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()

    async def drain(self) -> None:
        """A sidecar has nothing to wait for: requests go straight to its engine, and finish there."""
        drains = (worker.drain(self._drain_timeout_s) for worker in self.own)
        await asyncio.gather(*drains, *(sidecar.close() for sidecar in self.sidecars))

    async def close(self) -> None:
        await asyncio.gather(*(part.close() for part in self._parts))


class _Loaded(msgspec.Struct, frozen=True):
    engines: list[Engine]
    model: ModelCard
    files: TextFiles
    transfer_block_delay_s: float = 0.0


async def start_workers(
    settings: WorkerSettings,
    bus: Bus,
    namespace: str,
    *,
    component: str | None = None,
    endpoint: str = "generate",
    runtime_data: dict[str, Any] | None = None,
) -> WorkerGroup:
    """Returns once every worker that can has sent its first heartbeat. The keywords go into their cards."""
    if settings.extra_engine_args and settings.engine == "mock":
        settings = apply_engine_args(settings, settings.extra_engine_args)
    _check(settings)
    if settings.engine in _OUTSIDE_ENGINES:
        blank = WorkerCard(
            model=ModelCard(name="", context_length=1),
            engine=settings.engine,
            namespace=namespace,
            block_size=1,
            num_blocks=1,
            component=component or "backend",
            endpoint=endpoint,
            runtime_data=runtime_data or {},
        )
        return await _start_sidecars(settings, blank, bus)
    block_size = settings.block_size or (64 if settings.engine == "mock" else 16)
    # A step on a CPU must be short, since every other stream waits for it.
    step_tokens = settings.max_num_batched_tokens or (512 if settings.engine == "torch" else 8192)
    loaded = await in_daemon_thread(lambda: _load(settings, block_size, step_tokens))
    if settings.engine == "torch":
        # A full collection over torch's and the model's objects would stall every stream.
        gc.freeze()
    await asyncio.sleep(settings.startup_time or 0)

    model = msgspec.structs.replace(
        loaded.model, tool_call_parser=settings.tool_call_parser, reasoning_parser=settings.reasoning_parser
    )
    role = settings.disaggregation_mode
    group = WorkerGroup(settings.drain_timeout_s)
    try:
        for index, engine in enumerate(loaded.engines):
            card = WorkerCard(
                model=model,
                engine=settings.engine,
                namespace=namespace,
                block_size=block_size,
                num_blocks=engine.num_blocks,
                num_host_blocks=engine.num_host_blocks,
                max_num_seqs=settings.max_num_seqs,
                max_num_batched_tokens=step_tokens,
                prefix_caching=settings.enable_prefix_caching,
                role=role,
                component=component or ("prefill" if role == "prefill" else "backend"),
                endpoint=endpoint,
                runtime_data=runtime_data or {},
            )
            worker = Worker(
                engine,
                card,
                loaded.files,
                bus,
                worker_id=None if settings.worker_id is None else settings.worker_id + index,
                heartbeat_interval_s=settings.heartbeat_interval_s,
                max_waiting=settings.max_waiting,
                watermark=settings.watermark,
                chunked_prefill=settings.enable_chunked_prefill,
                max_pinned_share=settings.max_pinned_share,
                network=TcpNetwork(settings.advertise_host or "127.0.0.1"),
                transfer_block_delay_s=loaded.transfer_block_delay_s,
            )
            await worker.start()
            group.own.append(worker)
    except BaseException:
        await group.close()
        raise
    return group


async def _start_sidecars(settings: WorkerSettings, card: WorkerCard, bus: Bus) -> WorkerGroup:
    # Only now, since aiohttp and ZeroMQ would slow every other worker's start.
    from kvroute_worker.sidecar.launch import make_sidecars

    group = WorkerGroup(settings.drain_timeout_s)
    group.sidecars = make_sidecars(settings, card, bus)
    try:
        async with asyncio.TaskGroup() as starts:
            for sidecar in group.sidecars:
                starts.create_task(sidecar.start())
    except BaseException:
        await group.close()
        raise
    return group


def _check(settings: WorkerSettings) -> None:
    defaults = WorkerSettings()
    changed = {
        name: engine
        for name, engine in _ONLY_FOR.items()
        if getattr(settings, name) != getattr(defaults, name)
    }
    for name in settings.torch.__struct_fields__:
        if getattr(settings.torch, name) != getattr(defaults.torch, name):
            changed[name] = "torch"
    for name, engine in changed.items():
        if settings.engine not in engine.split(" or "):
            raise UserError(
                f"--{name.replace('_', '-')} does nothing with the {settings.engine} engine. "
                f"Remove it, or use --engine {engine}."
            )
    if settings.engine in _OUTSIDE_ENGINES:
        for name in settings.__struct_fields__:
            if name not in _SIDECAR_SETTINGS and getattr(settings, name) != getattr(defaults, name):
                raise UserError(
                    f"--{name.replace('_', '-')} does nothing with the {settings.engine} engine, which is "
                    "set up by its own flags. Remove it."
                )
    if not settings.enable_prefix_caching and (
        settings.num_host_blocks or settings.disaggregation_mode != "agg"
    ):
        raise UserError(
            "--num-host-blocks and --disaggregation-mode work on cached blocks. "
            "Remove --no-enable-prefix-caching."
        )
    if (settings.worker_id or 0) + settings.num_workers - 1 > MAX_PROCESS_ID:
        raise UserError(f"The last worker's id would be above {MAX_PROCESS_ID}. Lower --worker-id.")
    if settings.advertise_host in ("0.0.0.0", "::"):
        raise UserError(
            f"Peers cannot connect to {settings.advertise_host}. Set --advertise-host to a real address."
        )


def _load(settings: WorkerSettings, block_size: int, step_tokens: int) -> _Loaded:
    if settings.engine == "torch":
        return _load_torch(settings, block_size, step_tokens)
    name = settings.model_name or settings.model or "echo"
    card, files, token_bytes = (
        builtin_model.builtin_card(name, settings.context_length),
        builtin_model.FILES,
        0,
    )
    num_blocks, num_host_blocks = settings.num_gpu_blocks or _DEFAULT_NUM_BLOCKS, settings.num_host_blocks
    engines: list[Engine]
    if settings.engine == "echo":
        delay_s = settings.echo_delay_ms / 1000
        engines = [
            EchoEngine(num_blocks=num_blocks, num_host_blocks=num_host_blocks, delay_s=delay_s)
            for _ in range(settings.num_workers)
        ]
        return _Loaded(engines, card, files)

    if settings.model != BUILTIN_MODEL:
        model = _load_model(settings, weights=False)
        card, files, token_bytes = model.card, model.files, kv_bytes_per_token(model)
    if settings.kv_bytes_per_token is not None:
        token_bytes = settings.kv_bytes_per_token
    bytes_per_s = settings.kv_transfer_bandwidth * 1e9
    copy_s = block_size * token_bytes / bytes_per_s if bytes_per_s else 0.0
    timing = MockTiming(speedup_ratio=settings.speedup_ratio, block_copy_s=copy_s)
    engines = [
        MockEngine(
            block_size=block_size,
            num_blocks=num_blocks,
            num_host_blocks=num_host_blocks,
            vocab_size=card.vocab_size,
            timing=timing,
        )
        for _ in range(settings.num_workers)
    ]
    return _Loaded(engines, card, files, timing.sped_up(copy_s))


def _load_torch(settings: WorkerSettings, block_size: int, step_tokens: int) -> _Loaded:
    for package in ("torch", "transformers"):
        if find_spec(package) is None:
            raise UserError(
                f"The torch engine needs {package}, which is not installed. "
                "Run pip install '.[torch]' in a clone of kvroute, or use --engine mock."
            )
    # Before the slow import, so that a wrong name is reported at once.
    model = _load_model(settings, weights=True)
    from kvroute_worker.engines.torch_engine import load_engines

    engines = load_engines(
        model,
        settings.torch,
        num_workers=settings.num_workers,
        block_size=block_size,
        num_blocks=settings.num_gpu_blocks,
        num_host_blocks=settings.num_host_blocks,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=step_tokens,
    )
    return _Loaded(engines, model.card, model.files)


def _load_model(settings: WorkerSettings, *, weights: bool) -> LocalModel:
    model = settings.model or DEFAULT_MODEL
    return load_model(
        model, weights=weights, name=settings.model_name, context_length=settings.context_length
    )
