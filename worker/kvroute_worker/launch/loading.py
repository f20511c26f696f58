"""Makes the engines that the settings ask for. It blocks while a model downloads and loads."""

from importlib.util import find_spec

import msgspec

from kvroute_protocols.cards import ModelCard, TextFiles
from kvroute_protocols.errors import UserError
from kvroute_worker.engines.base import Engine
from kvroute_worker.engines.echo import EchoEngine
from kvroute_worker.engines.mock import MockEngine
from kvroute_worker.engines.timing import load_timing
from kvroute_worker.models import builtin_model
from kvroute_worker.models.model import LocalModel, kv_bytes_per_token, load_model
from kvroute_worker.settings.worker import BUILTIN_MODEL, DEFAULT_MAX_NUM_SEQS, DEFAULT_MODEL, WorkerSettings

_DEFAULT_NUM_BLOCKS = 16384
_DEFAULT_STEP_TOKENS = 8192


class LoadedEngines(msgspec.Struct, frozen=True):
    """One engine for each worker, and what their cards need to say."""

    engines: list[Engine]
    model: ModelCard
    files: TextFiles
    step_tokens: int
    transfer_block_delay_s: float = 0.0


def load(settings: WorkerSettings, block_size: int) -> LoadedEngines:
    """Load the model and make its engines."""
    if settings.engine == "torch":
        return _load_torch(settings, block_size)
    name = settings.model_name or settings.model or "echo"
    card, files = builtin_model.builtin_card(name, settings.context_length), builtin_model.FILES
    num_blocks, workers = settings.num_gpu_blocks or _DEFAULT_NUM_BLOCKS, range(settings.num_workers)
    pool = {"num_blocks": num_blocks, "num_host_blocks": settings.num_host_blocks}
    step_tokens = settings.max_num_batched_tokens or _DEFAULT_STEP_TOKENS
    engines: list[Engine]
    if settings.engine == "echo":
        engines = [EchoEngine(**pool, delay_s=settings.echo_delay_ms / 1000) for _ in workers]
        return LoadedEngines(engines, card, files, step_tokens)

    token_bytes = 0
    if settings.model != BUILTIN_MODEL:
        model = _load_model(settings, weights=False)
        card, files, token_bytes = model.card, model.files, kv_bytes_per_token(model)
    if settings.kv_bytes_per_token is not None:
        token_bytes = settings.kv_bytes_per_token
    bytes_per_s = settings.kv_transfer_bandwidth * 1e9
    copy_s = block_size * token_bytes / bytes_per_s if bytes_per_s else 0.0
    timing = msgspec.structs.replace(
        load_timing(settings.timing), speedup_ratio=settings.speedup_ratio, block_copy_s=copy_s
    )
    engines = [
        MockEngine(**pool, block_size=block_size, vocab_size=card.vocab_size, timing=timing) for _ in workers
    ]
    return LoadedEngines(engines, card, files, step_tokens, timing.sped_up(copy_s))


def _load_torch(settings: WorkerSettings, block_size: int) -> LoadedEngines:
    """Load the model into a torch engine for each worker, or say which package is missing."""
    for package in ("torch", "transformers"):
        if find_spec(package) is None:
            raise UserError(
                f"The torch engine needs {package}, which is not installed. "
                "Run pip install '.[torch]' in a clone of kvroute, or use --engine mock."
            )
    # Before the slow import, so that a wrong name is reported at once.
    model = _load_model(settings, weights=True)
    from kvroute_worker.engines.torch_engine.loading import default_step_tokens, load_engines

    step_tokens = settings.max_num_batched_tokens or default_step_tokens(settings.torch)
    engines = load_engines(
        model,
        settings.torch,
        num_workers=settings.num_workers,
        block_size=block_size,
        num_blocks=settings.num_gpu_blocks,
        num_host_blocks=settings.num_host_blocks,
        max_num_seqs=settings.max_num_seqs or DEFAULT_MAX_NUM_SEQS,
        max_num_batched_tokens=step_tokens,
    )
    return LoadedEngines(engines, model.card, model.files, step_tokens)


def _load_model(settings: WorkerSettings, *, weights: bool) -> LocalModel:
    model = settings.model or DEFAULT_MODEL
    return load_model(
        model, weights=weights, name=settings.model_name, context_length=settings.context_length
    )
