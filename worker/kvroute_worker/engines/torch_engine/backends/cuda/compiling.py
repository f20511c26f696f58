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
    """What the model is given as `paged`."""

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        # Under dynamic shapes the head size is a symbol, until int() fixes it.
        output: torch.Tensor = _attend(
            query, key, value, options.get("scaling") or int(query.shape[3]) ** -0.5
        )
        return output


def with_compiled_layers(model: Any, **options: Any) -> Any:
    """A model on the same weights, so that the plain back end's stays as it is. It compiles at first use."""
    # A layer compiles for each device and kind of layer, for one token and for several. The default is 8.
    torch._dynamo.config.recompile_limit = 128
    twin = _twin(model)
    for module in twin.modules():
        if type(module).__name__ in (model._no_split_modules or ()):
            module.compile(dynamic=True, **options)
    return twin


def _twin(module: Any) -> Any:
    twin = copy.copy(module)
    twin._modules = {name: None if child is None else _twin(child) for name, child in module._modules.items()}
    return twin


def keep_compiled_code() -> None:
    """torch's own choice is a temporary folder. That serves if there is no better, and a user's stands."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvroute", "compiled")
    if cache_dir() == default_cache_dir():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(cache_dir(), "triton"))
