"""torch.compile for each layer of a model, around an attention that it does not look into."""

import copy
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from kvroute_worker.engines.torch_engine.backends.cuda.attention import KernelBatch


class _Current(threading.local):
    """Holds the batch that this thread is running."""

    batch: KernelBatch


# Beside the model's arguments and not among them, so that one compiled layer serves all layers and passes.
current = _Current()


@torch.library.custom_op("kvroute::attend", mutates_args=())
def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    return current.batch.attend(query, key, value, scale)


@_attend.register_fake
def _(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], query.shape[3])


class CurrentBatch:
    """The model's `paged` argument, which passes attention on to this thread's batch."""

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        # Under dynamic shapes the head size is a symbol, until int() fixes it.
        scale = options.get("scaling") or int(query.shape[3]) ** -0.5
        output: torch.Tensor = _attend(query, key, value, scale)
        return output


def with_compiled_layers(model: Any, **options: Any) -> Any:
    """Return a copy of the model, on the same weights, whose layers compile at first use."""
    # A layer compiles for each device and kind of layer, for one token and for several. The default is 8.
    torch._dynamo.config.recompile_limit = 128
    clone = _clone_modules(model)
    for module in clone.modules():
        if type(module).__name__ in (model._no_split_modules or ()):
            module.compile(dynamic=True, **options)
    return clone


def _clone_modules(module: Any) -> Any:
    clone = copy.copy(module)
    clone._modules = {
        name: None if child is None else _clone_modules(child) for name, child in module._modules.items()
    }
    return clone


def keep_compiled_code() -> None:
    """Cache compiled code in the user's cache folder and not a temporary one, unless they chose one."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvroute", "compiled")
    if cache_dir() == default_cache_dir():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(cache_dir(), "triton"))
