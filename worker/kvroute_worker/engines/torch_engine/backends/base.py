"""What the engine asks of a back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

# Limits on `logit_errors`. Rounding stays far below these; a wrong mask or position does not.
LOGIT_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
# (span, token within it)
Wanted = Sequence[tuple[int, int]]


class Span(NamedTuple):
    """The tokens at positions `start` onwards of the sequence that owns `block_table`."""

    tokens: Sequence[int]
    start: int
    block_table: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class PagedModel(NamedTuple):
    """A transformers model whose layers call `attend`, in order, on what it is given as `paged`."""

    module: Any
    # Each layer's sliding window, or None.
    windows: Sequence[int | None]
    num_heads: int
    vocab_size: int
    context_length: int


class PassLimits(NamedTuple):
    """The size of one forward pass. A larger step takes several, which bounds its memory."""

    tokens: int
    # Also the most spans.
    logit_rows: int


class Backend(Protocol):
    """One way to run a model's forward pass on the paged KV cache."""

    name: str

    def forward(
        self, spans: Sequence[Span], wanted: Wanted, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Store the spans' KV, and return the wanted logits in float32, valid until the next call.

        If each span has one token, `tokens` may stand in for them, so that they need not leave the device.
        """

    def add_noise(self, scores: torch.Tensor, keys: torch.Tensor) -> None:
        """Add to each row the Gumbel noise of its key, which is the same on every back end."""


def relative_errors(ours: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return, for each row, the norm of the difference as a share of the expected row's norm."""
    ours, expected = ours.flatten(1).float(), expected.flatten(1).float()
    errors: torch.Tensor = (ours - expected).norm(dim=1) / expected.norm(dim=1)
    return errors


def logit_errors(ours: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the relative errors of rows of logits, each less its mean.

    Softmax ignores an offset that all tokens share, and in real models it would hide most of an error.
    """
    return relative_errors(*(rows.float() - rows.float().mean(1, keepdim=True) for rows in (ours, expected)))
