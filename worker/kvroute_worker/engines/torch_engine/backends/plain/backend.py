"""The back end that runs on any device."""

from collections.abc import Sequence

import torch

from kvroute_worker.engines.torch_engine.backends.base import PagedModel, Span, Wanted
from kvroute_worker.engines.torch_engine.backends.plain.attention import PagedBatch
from kvroute_worker.engines.torch_engine.backends.plain.noise import add_noise
from kvroute_worker.engines.torch_engine.copies import upload
from kvroute_worker.memory.pool import Pool


class PlainBackend:
    """Runs the model eagerly, with every operator launched from Python."""

    name = "plain"
    add_noise = staticmethod(add_noise)

    def __init__(self, model: PagedModel, pool: Pool) -> None:
        self._model = model
        self._pool = pool

    @torch.inference_mode()
    def forward(
        self, spans: Sequence[Span], wanted: Wanted, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Run the model over these spans, and return the logits of the wanted rows."""
        module, device = self._model.module, self._pool.device
        batch = PagedBatch(spans, self._pool, self._model.windows, module.dtype)
        if tokens is not None:
            batch.tokens[upload(batch.first_rows, device)] = tokens
        logits: torch.Tensor = module(
            batch.tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            logits_to_keep=upload([batch.first_rows[span] + offset for span, offset in wanted], device),
            paged=batch,
        ).logits
        return logits[0].float()
