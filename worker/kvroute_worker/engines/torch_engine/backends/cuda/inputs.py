"""A pass's inputs, padded to one of a few shapes, in one buffer whose address never changes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from kvroute_worker.engines.torch_engine.backends.base import PassLimits, Span, Wanted
from kvroute_worker.engines.torch_engine.copies import pinned_tensor
from kvroute_worker.memory.pool import Pool

_TILE_FIELDS = 5


class PassShape(NamedTuple):
    """A padded size of pass, which has one graph. Unless it is `mixed`, every span has one token."""

    tokens: int
    mixed: bool


class SkippedContext(NamedTuple):
    """The leading blocks of a span's context, which the kernel leaves to torch's attention."""

    rows: slice
    blocks: torch.Tensor


def _padded_sizes(small: Sequence[int], step: int, limit: int) -> list[int]:
    return [size for size in (*small, *range(small[-1] + step, limit, step)) if size < limit] + [limit]


class PassInputs:
    """The buffer that graphs read. Single tokens take the first rows; longer spans are cut into tiles."""

    def __init__(self, pool: Pool, limits: PassLimits, context_length: int, tile_tokens: int) -> None:
        self.block_size = pool.layout.shape[1]
        self.tile_tokens = tile_tokens
        self.max_spans = spans = min(limits)
        self.max_context = min(context_length, pool.num_blocks * self.block_size)
        decode_sizes = _padded_sizes((1, 2, 4, 8, 16, 32, 48, 64, 96, 128), 64, spans)
        mixed_sizes = _padded_sizes((32, 64, 128, 256, 384, 512), 256, limits.tokens)
        self.shapes = [PassShape(n, False) for n in decode_sizes] + [PassShape(n, True) for n in mixed_sizes]
        sizes = {
            "tokens": limits.tokens,
            "positions": limits.tokens,
            "slots": limits.tokens,
            "wanted": spans,
            # The rows of the single tokens, and those of the rest, each as (first, end).
            "bounds": 4,
            "singles": _TILE_FIELDS * spans,
            "tiles": _TILE_FIELDS * (spans + limits.tokens // tile_tokens),
            # Last, so that an upload can end where they do.
            "tables": spans * -(-self.max_context // self.block_size),
        }
        self._starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        self._buffer = torch.zeros(sum(sizes.values()), dtype=torch.int32, device=pool.device)
        self._parts = dict(zip(sizes, torch.split(self._buffer, list(sizes.values())), strict=True))
        self.load([], [], [])

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._parts[name]

    def load(
        self, spans: Sequence[Span], wanted: Wanted, skipped_blocks: Sequence[int]
    ) -> tuple[PassShape, list[SkippedContext]]:
        """Upload a pass, and return its shape and skipped contexts. Padding never touches the pool."""
        size, tile = self.block_size, self.tile_tokens
        parts: dict[str, list[int]] = {name: [] for name in self._parts}
        tokens, tables, first_rows, skipped = parts["tokens"], parts["tables"], [0] * len(spans), []
        for index in sorted(range(len(spans)), key=lambda index: len(spans[index].tokens) > 1):
            span, row, skip = spans[index], len(tokens), skipped_blocks[index]
            first_rows[index], count, positions = row, len(span.tokens), range(span.start, span.end)
            for at in range(0, count, tile):
                fields = (row + at, min(tile, count - at), span.start + at, len(tables), skip * size)
                parts["singles" if count == 1 else "tiles"] += fields
            if skip:
                skipped.append(SkippedContext(slice(row, row + count), self["tables"][len(tables) :][:skip]))
            tokens += span.tokens
            tables += span.block_table[: -(-span.end // size)]
            parts["positions"] += positions
            parts["slots"] += [span.block_table[at // size] * size + at % size for at in positions]
        singles = len(parts["singles"]) // _TILE_FIELDS
        parts["bounds"] = [0, singles, singles, len(tokens)]
        parts["wanted"] = [first_rows[span] + offset for span, offset in wanted]
        parts["slots"] += [-1] * (len(self["slots"]) - len(tokens))

        values = np.zeros(self._starts["tables"] + len(tables), np.int32)
        for name, part in parts.items():
            values[self._starts[name] :][: len(part)] = part
            assert len(part) <= len(self[name]), f"the pass has too many {name}"
        self._buffer[: len(values)].copy_(
            pinned_tensor(values, self._buffer.device, np.int32), non_blocking=True
        )
        mixed = bool(parts["tiles"])
        fitting = (each for each in self.shapes if each.mixed == mixed and each.tokens >= len(tokens))
        return next(fitting), skipped
