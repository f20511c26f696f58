"""Loads a transformers model with paged attention in place of its own, and checks its logits."""

import math
import random
import statistics
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from kvroute_protocols.errors import UserError, first_line
from kvroute_worker.engines.torch_engine.backends.base import LOGIT_TOLERANCE, PagedModel, Span, logit_errors
from kvroute_worker.engines.torch_engine.backends.plain.backend import PlainBackend
from kvroute_worker.engines.torch_engine.backends.plain.packing import pack_projections
from kvroute_worker.engines.torch_engine.copies import upload
from kvroute_worker.memory.pool import BlockLayout, Pool

_ATTENTION = "kvroute_paged"
_UNSUPPORTED_OPTIONS = {
    "softcap": "caps its attention scores",
    "s_aux": "has attention sinks",
    "position_bias": "biases its attention scores",
}


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Stand in for a layer's attention in transformers, and hand the work to the pass's batch."""
    # transformers makes no mask for an attention it does not know.
    if attention_mask is not None:
        raise _UnsupportedError("it builds an attention mask of its own")
    if "paged" not in options:
        raise _UnsupportedError("its layers do not pass arguments on to their attention")
    return options["paged"].attend(query, key, value, {**options, "module": module}), None


AttentionInterface.register(_ATTENTION, _attention)


class _UnsupportedError(Exception):
    """The engine cannot run a model. Its text completes the sentence "Cannot run it: ..."."""


class _AttentionProbe:
    """Takes the place of a batch for one pass, to learn each layer's heads and sliding window."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.num_heads = 0
        self.windows: list[int | None] = []
        self.head_shapes: set[tuple[int, int]] = set()

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        """Note a layer's heads and window in place of attending, and refuse what we cannot compute."""
        for option, feature in _UNSUPPORTED_OPTIONS.items():
            if options.get(option) is not None:
                raise _UnsupportedError(f"it {feature}")
        self.num_heads = query.shape[1]
        self.head_shapes |= {(states.shape[1], states.shape[3]) for states in (key, value)}
        if len(self.head_shapes) > 1:
            raise _UnsupportedError("its keys and values do not all have one shape")
        # Some models name their window only in the mask, which they build from these fields.
        kinds = getattr(self._config, "layer_types", None)
        layer = getattr(options["module"], "layer_idx", len(self.windows))
        slides = not kinds or kinds[layer] == "sliding_attention"
        configured = getattr(self._config, "sliding_window", None) if slides else None
        self.windows.append(options.get("sliding_window", configured) or None)
        return query.transpose(1, 2).contiguous()


class Decoder:
    """A checked model on one device. It has no state between calls, so the device's workers share it."""

    def __init__(self, model: Any, context_length: int) -> None:
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        config = model.config.get_text_config()
        _check_config(model, config, context_length)
        self.hidden_size: int = config.hidden_size
        self.num_embeddings: int = model.get_input_embeddings().weight.shape[0]
        rng = random.Random(0)
        prompts = [rng.choices(range(self.num_embeddings), k=min(k, context_length)) for k in (23, 14)]
        with torch.inference_mode():
            expected = [model(upload([ids], self.device), use_cache=False).logits[0] for ids in prompts]
            model.set_attn_implementation(_ATTENTION)
            pack_projections(model)
            probe = _AttentionProbe(config)
            model(upload([prompts[1]], self.device), use_cache=False, paged=probe)
        if len(probe.windows) < config.num_hidden_layers:
            raise _UnsupportedError("not all of its layers use transformers' attention interface")
        self.vocab_size: int = expected[0].shape[1]
        self.paged = PagedModel(model, probe.windows, probe.num_heads, self.vocab_size, context_length)
        (self._head_shape,) = probe.head_shapes
        self._check_against(prompts, expected)

    def layout(self, block_size: int, *, int8: bool = False) -> BlockLayout:
        shape = (len(self.paged.windows), block_size, 2, *self._head_shape)
        return BlockLayout(shape, torch.int8 if int8 else self.dtype, scaled=int8)

    def _check_against(self, prompts: list[list[int]], expected: list[torch.Tensor]) -> None:
        """Run two prompts side by side as the scheduler might: in two chunks, and then a last token."""
        plain = PlainBackend(self.paged, Pool(self.layout(4), 12, self.device))
        tables = [range(0, 12, 2), range(1, 12, 2)]
        errors: list[list[float]] = [[], []]
        for start, end in ((0, 3), (3, -1), (-1, None)):
            spans = [
                Span(ids[start:end], start % len(ids), table)
                for ids, table in zip(prompts, tables, strict=True)
            ]
            # Not in the order of the row, so that a model which returns every logit is noticed.
            wanted = [(index, offset) for index in (1, 0) for offset in range(len(spans[index].tokens))]
            for (index, offset), row in zip(wanted, plain.forward(spans, wanted), strict=True):
                own = expected[index][spans[index].start + offset]
                errors[index].append(logit_errors(row[None], own[None]).item())
        if not all(map(math.isfinite, errors[0] + errors[1])):
            raise _UnsupportedError(f"it overflows in {self.dtype}, so try another --dtype")
        # In 16 bits, rounding alone sends the odd token to another expert.
        error = max(max(one) if self.dtype == torch.float32 else statistics.median(one) for one in errors)
        if error > LOGIT_TOLERANCE[self.dtype]:
            raise _UnsupportedError(f"its logits change by {error:.1%} with paged attention")


def _check_config(model: Any, config: Any, context_length: int) -> None:
    """Refuse the models whose faults a short trial would not show."""
    if getattr(model, "_is_stateful", False):
        raise _UnsupportedError("it has recurrent state, which a KV cache does not hold")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _UnsupportedError(f"it has layers of the type {', '.join(sorted(others))}")
    rope = getattr(config, "rope_parameters", None) or {}
    limit = getattr(config, "max_position_embeddings", context_length)
    # Past their limit these two rescale every position by the longest in the batch, so no KV could be reused.
    if rope.get("rope_type") == "longrope":
        limit = rope["original_max_position_embeddings"]
    elif rope and rope.get("rope_type") != "dynamic":
        return
    if context_length > limit:
        raise _UnsupportedError(
            f"its positions hold only up to {limit} tokens, so try --context-length {limit}"
        )


def load_decoder(name: str, folder: Path, dtype: str, device: torch.device, context_length: int) -> Decoder:
    """Load a model's weights from a folder on to a device, with paged attention."""
    if dtype == "auto" and device.type == "cpu":
        dtype = "float32"
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise _UnsupportedError(f"its files lack {len(missing)} weights, such as {missing[0]}")
        return Decoder(model.to(device).eval().requires_grad_(False), context_length)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{name} does not fit on {device}. Free memory there, or use a smaller model."
        ) from error
    except Exception as error:
        # Loading runs one of hundreds of model classes, which fail in every way there is.
        raise UserError(
            f"The torch engine cannot run {name}: {first_line(error)}. "
            "Choose another model, or serve this one with --engine vllm or sglang."
        ) from error
