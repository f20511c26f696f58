"""Paged attention for one forward pass, whose tokens are packed into a single row.

A block is (layer, token, key or value, head, head size). Each layer stores the pass's keys and values, then
gathers the blocks of a group of sequences and hands them to torch's fused attention.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvroute_worker.engines.torch_engine.backends.base import Span
from kvroute_worker.engines.torch_engine.copies import upload
from kvroute_worker.memory.int8 import quantize
from kvroute_worker.memory.pool import Pool

# Sequences that decode together are padded to the longest. These bound the gathered copy and the waste.
_MAX_GROUP_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
_MAX_PADDING_BYTES = {"cpu": 1 << 20, "cuda": 32 << 20}


class _Group(NamedTuple):
    """One attention call: several spans of one token, or one span of several."""

    rows: slice
    blocks: torch.Tensor
    # Added to the scores. None is the plain causal mask.
    mask: torch.Tensor | None
    decoding: bool


class PagedBatch:
    """One pass's attention, which each layer calls once, in order. `windows` has each layer's window."""

    def __init__(self, spans: Sequence[Span], pool: Pool, windows: Sequence[int | None], dtype: torch.dtype):
        self._pool = pool
        self._dtype = dtype
        self._block_size = pool.layout.shape[1]
        self._layers = enumerate(windows)
        # Single tokens go first, longest context first, so that each group is a slice of the row.
        order = sorted(range(len(spans)), key=lambda index: (len(spans[index].tokens) > 1, -spans[index].end))
        self.first_rows = [0] * len(spans)
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        for index in order:
            span = spans[index]
            self.first_rows[index] = len(tokens)
            tokens += span.tokens
            positions += range(span.start, span.end)
            blocks += (span.block_table[at // self._block_size] for at in range(span.start, span.end))
        self.tokens, self.positions, self._blocks = upload([tokens, positions, blocks], pool.device)
        self._offsets = self.positions % self._block_size
        # A mask does not stop NaN, so a block left partly empty must not keep what its last owner wrote.
        for span in spans:
            if 0 < span.end % self._block_size <= len(span.tokens):
                pool.rows[span.block_table[span.end // self._block_size]].zero_()
        packed = [spans[index] for index in order]
        self._groups = {window: list(self._plan(packed, window)) for window in set(windows)}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        """Store and attend. Take (1, heads, tokens, head size), return (1, tokens, heads, head size)."""
        layer, window = next(self._layers)
        data = self._pool.data[:, layer]
        scales = None if self._pool.scales is None else self._pool.scales[:, layer]
        new = torch.cat((key, value)).permute(2, 0, 1, 3)
        if scales is None:
            data[self._blocks, self._offsets] = new.to(data.dtype)
        else:
            data[self._blocks, self._offsets], scales[self._blocks, self._offsets] = quantize(new)
        outputs = []
        for group in self._groups[window]:
            context = self._pool.gather(layer, group.blocks, self._dtype)
            attend = _decode if group.decoding else _prefill
            outputs.append(attend(query[:, :, group.rows], context, group.mask, options.get("scaling")))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).unsqueeze(0)

    def _plan(self, spans: Sequence[Span], window: int | None) -> Iterator[_Group]:
        """Yield the attention calls that the layers with this sliding window make."""
        size, device = self._block_size, self._pool.device
        # Blocks wholly behind the window are not read.
        firsts = [max(0, span.start - window + 1) // size if window else 0 for span in spans]
        tables = [
            span.block_table[first : -(-span.end // size)] for span, first in zip(spans, firsts, strict=True)
        ]
        singles = sum(len(span.tokens) == 1 for span in spans)
        for rows in self._split([len(table) for table in tables[:singles]]):
            width = max(map(len, tables[rows]))
            padded = np.empty((rows.stop - rows.start, width), np.int64)
            for line, table in zip(padded, tables[rows], strict=True):
                line[: len(table)], line[len(table) :] = table, table[-1]
            positions = self.positions[rows] - upload(firsts[rows], device) * size
            mask = self._mask(positions, width * size, window)[:, None, None]
            yield _Group(rows, upload(padded.ravel(), device), mask, decoding=True)
        row = singles
        for span, first, table in zip(spans[singles:], firsts[singles:], tables[singles:], strict=True):
            rows = slice(row, row := row + len(span.tokens))
            if span.start == 0 and (not window or span.end <= window):
                yield _Group(rows, upload(table, device), None, decoding=False)
            else:
                mask = self._mask(self.positions[rows] - first * size, len(table) * size, window)
                yield _Group(rows, upload(table, device), mask[None, None], decoding=False)

    def _split(self, lengths: Sequence[int]) -> Iterator[slice]:
        """Cut a falling list of context lengths, in blocks, into the groups that decode together."""
        block_bytes = self._pool.data[0, 0].numel() * self._dtype.itemsize
        max_blocks = _MAX_GROUP_BYTES[self._pool.device.type] // block_bytes
        max_padding = _MAX_PADDING_BYTES[self._pool.device.type] // block_bytes
        start = padding = 0
        for index, length in enumerate(lengths):
            padding += lengths[start] - length
            if index > start and (padding > max_padding or (index - start + 1) * lengths[start] > max_blocks):
                yield slice(start, index)
                start, padding = index, 0
        if lengths:
            yield slice(start, len(lengths))

    def _mask(self, positions: torch.Tensor, num_keys: int, window: int | None) -> torch.Tensor:
        keys = torch.arange(num_keys, device=positions.device)
        hidden = keys > positions[:, None]
        if window:
            hidden |= keys <= positions[:, None] - window
        return torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)


def _keys_and_values(context: torch.Tensor, num_sequences: int) -> tuple[torch.Tensor, ...]:
    return context.view(num_sequences, -1, *context.shape[2:]).permute(2, 0, 3, 1, 4).unbind()


def _decode(
    query: torch.Tensor, context: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    """Return the attention of several sequences that each have one new token."""
    _, num_heads, num_sequences, head_size = query.shape
    keys, values = _keys_and_values(context, num_sequences)
    # The heads that share a KV head pose as its query positions, so its keys are read once.
    query = query[0].transpose(0, 1).reshape(num_sequences, keys.shape[1], -1, head_size)
    output = scaled_dot_product_attention(query, keys, values, mask, scale=scale)
    return output.reshape(num_sequences, num_heads, head_size)


def _prefill(
    query: torch.Tensor, context: torch.Tensor, mask: torch.Tensor | None, scale: float | None
) -> torch.Tensor:
    """Return the attention of one sequence's new tokens, which is causal if there is no mask."""
    keys, values = _keys_and_values(context, 1)
    if mask is None:
        keys, values = keys[:, :, : query.shape[2]], values[:, :, : query.shape[2]]
    if query.is_cuda:
        # Not every fused CUDA kernel takes grouped heads, and the fallback holds all scores in memory.
        repeats = query.shape[1] // keys.shape[1]
        keys, values = keys.repeat_interleave(repeats, 1), values.repeat_interleave(repeats, 1)
    output = scaled_dot_product_attention(
        query, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=not query.is_cuda
    )
    return output[0].transpose(0, 1)
