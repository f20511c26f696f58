"""Puts a model on its devices, and divides their memory and threads among the workers."""

import logging
from collections import Counter

import torch
from transformers.utils import logging as transformers_logging

from kvroute_protocols.errors import UserError
from kvroute_worker.engines.base import Engine
from kvroute_worker.engines.torch_engine.backends.base import PassLimits
from kvroute_worker.engines.torch_engine.decoder import Decoder, load_decoder
from kvroute_worker.engines.torch_engine.engine import TorchEngine
from kvroute_worker.engines.torch_engine.grammar import GrammarCompiler
from kvroute_worker.memory.capacity import free_bytes, usable_cores
from kvroute_worker.memory.pool import BlockLayout, Pool
from kvroute_worker.models.model import LocalModel
from kvroute_worker.settings.torch_engine import TorchSettings

_CPU = torch.device("cpu")
# Read once, since the engines change it. It honours OMP_NUM_THREADS.
_TORCH_THREADS = torch.get_num_threads()
# A CPU is fastest while a pass's activations stay in its cache; a GPU needs more work to be busy. This is
# also the default for a step, which must be short, since every other stream waits for it.
_MAX_PASS_TOKENS = {"cpu": 512, "cuda": 2048}
_MIN_LOGIT_ROWS = 64
# A CPU's memory is shared with everything else on the machine.
_CPU_SHARE = 0.25
_MAX_CPU_POOL_BYTES = 2 << 30

logger = logging.getLogger(__name__)


def load_engines(
    model: LocalModel,
    settings: TorchSettings,
    *,
    num_workers: int,
    block_size: int,
    num_blocks: int | None,
    num_host_blocks: int,
    max_num_seqs: int,
    max_num_batched_tokens: int,
) -> list[Engine]:
    """Return an engine for each worker, or raise UserError. This blocks while the weights load."""
    listed = parse_devices(settings.devices)
    devices = [listed[worker % len(listed)] for worker in range(num_workers)]
    transformers_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    # cuDNN's attention builds a plan for each new shape, and nearly every step has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    card, workers_on = model.card, Counter(devices)
    decoders = {
        device: load_decoder(card.name, model.folder, settings.dtype, device, card.context_length)
        for device in workers_on
    }
    for device, decoder in decoders.items():
        logger.info("Loaded %s on %s, in %s.", card.name, device, str(decoder.dtype).removeprefix("torch."))
    vocab_size = decoders[devices[0]].vocab_size
    end_tokens = frozenset(token for token in model.eos_token_ids if 0 <= token < vocab_size)
    grammars = GrammarCompiler(model.files.tokenizer_json, vocab_size, end_tokens)
    pass_tokens = min(max_num_batched_tokens, default_step_tokens(settings))
    limits = PassLimits(pass_tokens, max(max_num_seqs, _MIN_LOGIT_ROWS))
    layouts = {d: decoders[d].layout(block_size, int8=settings.kv_cache_dtype == "int8") for d in decoders}

    host_bytes = sum(num_host_blocks * layouts[device].block_bytes for device in devices)
    _require(host_bytes, free_bytes(_CPU), _CPU, "--num-host-blocks")
    sizes = {}
    for device, sharers in workers_on.items():
        layout, free = layouts[device], free_bytes(device) - (host_bytes if device == _CPU else 0)
        wanted = num_blocks or _blocks_that_fit(decoders[device], layout, limits, settings, free // sharers)
        sizes[device] = layout.cap(wanted)
        _require(sharers * sizes[device] * layout.block_bytes, free, device, "--num-gpu-blocks")
    try:
        return [
            TorchEngine(
                decoders[device],
                Pool(layouts[device], sizes[device], device),
                Pool.on_host(layouts[device], num_host_blocks),
                weights_digest=card.weights,
                end_tokens=end_tokens,
                grammars=grammars,
                backend=settings.torch_backend,
                limits=limits,
                num_threads=max(1, usable_cores(_TORCH_THREADS) // num_workers),
            )
            for device in devices
        ]
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise UserError("The KV pools do not fit. Lower --num-gpu-blocks or --num-host-blocks.") from error


def default_step_tokens(settings: TorchSettings) -> int:
    return min(_MAX_PASS_TOKENS[device.type] for device in parse_devices(settings.devices))


def parse_devices(text: str) -> list[torch.device]:
    """Return the devices that --devices names."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    text = text.strip().lower()
    if text == "cuda" and not gpus:
        raise UserError(
            "--devices is cuda, but torch finds no GPU. Check that torch was built for CUDA, and that the "
            "driver's libcuda.so.1 is installed or in LD_LIBRARY_PATH."
        )
    if text in ("auto", "cuda"):
        return gpus or [_CPU]
    known = {"cpu": _CPU} | {str(gpu): gpu for gpu in gpus}
    names = [name.strip() for name in text.split(",")]
    names = ["cuda:0" if name == "cuda" else f"cuda:{name}" if name.isdigit() else name for name in names]
    for name in names:
        if name not in known:
            raise UserError(f"There is no device {name!r} here. Give --devices some of: {', '.join(known)}.")
    return [known[name] for name in names]


def _blocks_that_fit(
    decoder: Decoder, layout: BlockLayout, limits: PassLimits, settings: TorchSettings, free: int
) -> int:
    """Return how many blocks fit in the cache's share of the `free` bytes of a device."""
    if decoder.device == _CPU:
        budget = min(free * settings.kv_memory_share * _CPU_SHARE, _MAX_CPU_POOL_BYTES)
    else:
        # A generous guess at one pass: the sampler's copies of the logits, and the feed-forward activations,
        # once for the graphs and once for a pass outside them.
        working = limits.logit_rows * decoder.vocab_size * 40 + limits.tokens * decoder.hidden_size * 128
        budget = (free - working) * settings.kv_memory_share
    if budget < layout.block_bytes:
        raise UserError(
            f"The model leaves no room for a KV cache on {decoder.device}. "
            "Free memory there, or lower --num-workers or --max-num-seqs."
        )
    return int(budget // layout.block_bytes)


def _require(needed: int, free: int, device: torch.device, flag: str) -> None:
    if needed > free:
        raise UserError(
            f"The KV pools need {needed / 2**30:.1f} GiB on {device}, but {free / 2**30:.1f} GiB are free. "
            f"Lower {flag}."
        )
