"""Compares the CUDA back end with the plain one, on the real pool, before anything is cached there.

Over many layers rounding moves the logits almost as much as a wrong key does. So the kernels are first held
to a tight limit alone, on keys that matter. Then whole passes show that the graphs are wired rightly.
"""

import random
from collections.abc import Iterator, Sequence

import torch

from kvroute_worker.engines.torch_engine.backends.base import (
    LOGIT_TOLERANCE,
    Span,
    logit_errors,
    relative_errors,
)
from kvroute_worker.engines.torch_engine.backends.cuda import long_prefill
from kvroute_worker.engines.torch_engine.backends.cuda.attention import KernelBatch
from kvroute_worker.engines.torch_engine.backends.cuda.backend import CudaBackend
from kvroute_worker.engines.torch_engine.backends.cuda.inputs import PassShape
from kvroute_worker.engines.torch_engine.backends.plain.attention import PagedBatch
from kvroute_worker.engines.torch_engine.backends.plain.backend import PlainBackend
from kvroute_worker.engines.torch_engine.copies import upload
from kvroute_worker.memory.int8 import dequantize, quantize
from kvroute_worker.memory.pool import Pool

# Several tiles of keys, and no multiple of a block.
CONTEXT_TOKENS = 601
# Against queries of deviation 1, this makes a few keys outweigh the rest.
_KEY_DEVIATION = 2.0
# Relative errors of one layer's output, in float32 and in anything smaller.
_EXACT, _ROUNDED = 1e-3, 0.05
_NOISE_TOLERANCE = 1e-3


class DisagreementError(Exception):
    """The CUDA back end's results are too far from the plain one's."""


@torch.inference_mode()
def check_kernels(backend: CudaBackend, shapes: Sequence[PassShape]) -> None:
    """Compare the attention and noise kernels, for every shape and window, on random keys."""
    trials = _TestSpans(backend)
    for window in set(backend.model.windows):
        for shape in shapes:
            spans = trials.spans(shape, CONTEXT_TOKENS + (window or 0))
            trials.compare_attention(spans, window, [0] * len(spans))
    keys = upload([0, -1, 2**62 + 12345], backend.pool.device)
    ours, plain = torch.zeros(2, len(keys), backend.model.vocab_size, device=keys.device)
    backend.add_noise(ours, keys)
    trials.plain.add_noise(plain, keys)
    if not (ours - plain).abs().max().item() <= _NOISE_TOLERANCE:
        raise DisagreementError("its random draws differ from the plain back end's")


@torch.inference_mode()
def check_long_prefills(backend: CudaBackend) -> bool:
    """Compare torch's fused attention, and so have cuDNN plan it. Return False if it has no use here."""
    inputs, step = backend.inputs, long_prefill.QUERY_STEP
    skip = long_prefill.segment_blocks(inputs.block_size)
    start = (skip + 1) * inputs.block_size
    most = min(inputs.shapes[-1].tokens, inputs.max_context - start)
    # On CUDA the fused operators take only 16 bits.
    is_wide = backend.pool.data.is_cuda and backend.model.module.dtype == torch.float32
    if most < step or is_wide or None not in backend.model.windows:
        return False
    trials = _TestSpans(backend, num_shared=skip + 1)
    for count in range(step, most + step, step):
        trials.compare_attention([trials.span(start, min(count - 1, most))], None, [skip])
    return True


@torch.inference_mode()
def check_passes(backend: CudaBackend, shapes: Sequence[PassShape]) -> None:
    """Compare whole passes, on a context that the model computed and that so has realistic values."""
    trials, pool = _TestSpans(backend), backend.pool
    context = min(len(trials.shared) * backend.inputs.block_size, backend.inputs.max_context // 2)
    trials.plain.forward([Span(trials.tokens(context), 0, trials.shared)], [])
    logit_tolerance = max(LOGIT_TOLERANCE[backend.model.module.dtype], _ROUNDED * pool.layout.scaled)
    # The second layer's keys and values show the first one's attention, and little rounding.
    layer = min(1, len(backend.model.windows) - 1)
    for shape in shapes:
        spans = trials.spans(shape, context)
        wanted = [(index, len(span.tokens) - 1) for index, span in enumerate(spans)]
        results = []
        for each in (backend, trials.plain):
            trials.reset(spans)
            results.append((each.forward(spans, wanted), _stored(pool, spans, layer)))
        (logits, stored), (plain_logits, plain_stored) = results
        # Medians, since in 16 bits rounding alone sends the odd token to another expert.
        _require(logit_errors(logits, plain_logits).quantile(0.5), logit_tolerance, "logits", shape)
        errors, singles = relative_errors(stored, plain_stored), sum(len(span.tokens) == 1 for span in spans)
        for part in filter(len, (errors[:singles], errors[singles:])):
            _require(part.quantile(0.5), trials.tolerance, "cached keys and values", shape)


class _TestSpans:
    """Makes seeded spans, which read their context from a few shared blocks and write to their own."""

    def __init__(self, backend: CudaBackend, num_shared: int | None = None) -> None:
        if backend.pool.num_blocks < 2:
            raise ValueError("a pool of one block is too small to check it on")
        self._backend = backend
        self._pool = pool = backend.pool
        self._size = backend.inputs.block_size
        self._rng = random.Random(0)
        self._generator = torch.Generator(pool.device).manual_seed(0)
        self.plain = PlainBackend(backend.model, pool)
        self.tolerance = _EXACT if pool.layout.dtype == torch.float32 else _ROUNDED
        # From all over the pool, so that an offset which overflows is noticed.
        blocks = self._rng.sample(range(pool.num_blocks), pool.num_blocks)
        count = num_shared or min(-(-CONTEXT_TOKENS // self._size), pool.num_blocks // 2)
        self.shared, self._own = blocks[:count], blocks[count:]
        self._taken = 0
        for block in self.shared:
            values = self._random(*pool.layout.shape[1:]) * _KEY_DEVIATION
            if pool.scales is None:
                pool.data[block, 0] = values
            else:
                pool.data[block, 0], pool.scales[block, 0] = quantize(values)

    def tokens(self, count: int) -> list[int]:
        num_embeddings = self._backend.model.module.get_input_embeddings().weight.shape[0]
        return self._rng.choices(range(num_embeddings), k=count)

    def span(self, start: int, count: int) -> Span:
        """Return a span of random tokens, which is shorter or empty if the pool runs out."""
        table = [self.shared[index % len(self.shared)] for index in range(start // self._size)]
        own = self._own[self._taken : self._taken - (-(start + count) // self._size) - len(table)]
        self._taken += len(own)
        return Span(self.tokens(min(count, len(table + own) * self._size - start)), start, table + own)

    def spans(self, shape: PassShape, context: int) -> list[Span]:
        """Return spans that nearly fill the shape, in the order that both back ends keep."""
        self._taken = 0
        spans = [self.span(start, count) for start, count in self._work(shape, context)]
        return sorted((span for span in spans if span.tokens), key=lambda s: (len(s.tokens) > 1, -s.end))

    def reset(self, spans: Sequence[Span]) -> None:
        """Overwrite each span's own blocks with a context, erasing what an earlier run stored there."""
        for span in spans:
            for index in range(span.start // self._size, len(span.block_table)):
                row = self._pool.rows[span.block_table[index]]
                row.copy_(self._pool.rows[self.shared[index % len(self.shared)]])

    def compare_attention(self, spans: Sequence[Span], window: int | None, skipped_blocks: list[int]) -> None:
        """Raise an error unless the kernels' attention over random inputs is close to the plain one's."""
        backend, pool, rows = self._backend, self._pool, sum(len(span.tokens) for span in spans)
        *_, kv_heads, head_size = pool.layout.shape
        shape, skipped = backend.inputs.load(spans, [], skipped_blocks)
        heads = backend.model.num_heads, kv_heads, kv_heads
        query, key, value = (self._random(1, shape.tokens, n, head_size).transpose(1, 2) for n in heads)
        self.reset(spans)
        batch = KernelBatch(backend.inputs, shape, skipped, pool, [window], backend.tiling)
        ours = batch.attend(query, key, value, head_size**-0.5)[0, :rows]
        plain = PagedBatch(spans, pool, [window], query.dtype)
        expected = plain.attend(query[:, :, :rows], key[:, :, :rows], value[:, :, :rows], {})[0]
        _require(relative_errors(ours, expected).max(), self.tolerance, "attention outputs", shape)
        self._taken = 0

    def _work(self, shape: PassShape, context: int) -> Iterator[tuple[int, int]]:
        """Yield the start and the length of each span."""
        inputs = self._backend.inputs
        context = min(context, inputs.max_context // 2)
        left = shape.tokens - (shape.tokens > 2)
        for index in range(inputs.max_spans):
            start = self._rng.randint(0, context) if index else context
            # A mixed pass has a chunk, three single tokens, and chunks for the rest.
            is_chunk = shape.mixed and index not in (1, 2, 3)
            chunk = min(left if index else (left + 1) // 2, inputs.max_context - start)
            count = chunk if is_chunk else min(left, 1)
            left -= count
            yield start, count
            if not left:
                return

    def _random(self, *shape: int) -> torch.Tensor:
        dtype = self._backend.model.module.dtype
        return torch.randn(shape, generator=self._generator, dtype=dtype, device=self._pool.device)


def _stored(pool: Pool, spans: Sequence[Span], layer: int) -> torch.Tensor:
    """Return the keys and values that the pool holds for these spans' tokens in one layer."""
    size = pool.layout.shape[1]
    places = [
        (span.block_table[at // size], at % size) for span in spans for at in range(span.start, span.end)
    ]
    blocks, offsets = upload(places, pool.device).T
    # `pool.gather` would copy a whole block for each token, when little of the device's memory is left.
    data = pool.data[:, layer][blocks, offsets]
    if pool.scales is None:
        return data
    return dequantize(data, pool.scales[:, layer][blocks, offsets], torch.float32)


def _require(error: torch.Tensor, tolerance: float, what: str, shape: PassShape) -> None:
    # So written that NaN fails.
    if not error.item() <= tolerance:
        kind = "mixed" if shape.mixed else "decode"
        raise DisagreementError(
            f"its {what} differ from the plain back end's by {error.item():.1%} "
            f"in a {kind} pass of {shape.tokens} tokens"
        )
