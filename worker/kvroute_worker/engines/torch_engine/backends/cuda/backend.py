"""The back end for GPUs, in which a forward pass is one upload and the replay of one CUDA graph."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch

from kvroute_worker.engines.torch_engine.backends.base import PagedModel, PassLimits, Span, Wanted
from kvroute_worker.engines.torch_engine.backends.cuda import compiling, kernels
from kvroute_worker.engines.torch_engine.backends.cuda.attention import GpuProperties, KernelBatch, Tiling
from kvroute_worker.engines.torch_engine.backends.cuda.graphs import GraphRecorder, collector_paused
from kvroute_worker.engines.torch_engine.backends.cuda.inputs import PassInputs, PassShape, SkippedContext
from kvroute_worker.engines.torch_engine.backends.cuda.long_prefill import blocks_to_skip
from kvroute_worker.engines.torch_engine.backends.plain import noise
from kvroute_worker.memory.pool import Pool

_NOISE_TOKENS = 1024
_PAGED = compiling.CurrentBatch()
logger = logging.getLogger(__name__)


class CudaBackend:
    """Runs passes as graphs. Use it on one thread, since compiled code is tied to a thread's settings."""

    name = "cuda"

    @torch.inference_mode()
    def __init__(
        self, model: PagedModel, pool: Pool, limits: PassLimits, gpu: GpuProperties | None = None
    ) -> None:
        *_, kv_heads, head_size = pool.layout.shape
        self.model = model
        self.pool = pool
        gpu, dtype = gpu or GpuProperties.of(pool.device), model.module.dtype
        self.tiling = Tiling(gpu, model.num_heads // kv_heads, head_size, dtype)
        self.inputs = PassInputs(pool, limits, model.context_length, self.tiling.tile_tokens)
        # Whether long prefills go through torch's attention. Set once that has passed its check.
        self.fuses_long_prefills = False
        self.graphs: dict[PassShape, Callable[[], None]] = {}
        self._module = model.module
        self._query_width = model.num_heads * head_size
        self._logits = torch.empty(self.inputs.max_spans, model.vocab_size, device=pool.device)

    @torch.inference_mode()
    @collector_paused()
    def record_graphs(self) -> None:
        """Compile the model's layers, and record a CUDA graph for each shape of pass."""
        self._module = compiling.with_compiled_layers(self.model.module)
        recorder = GraphRecorder(self.pool.device)
        self.inputs.load([], [], [])
        # Largest first, so that the others fit in its memory.
        for shape in sorted(self.inputs.shapes, reverse=True):
            self.graphs[shape] = recorder.record(partial(self._run, shape, []))
            if len(self.graphs) % 8 == 1:
                logger.info("Recorded %d of %d CUDA graphs.", len(self.graphs), len(self.inputs.shapes))

    @torch.inference_mode()
    def forward(
        self, spans: Sequence[Span], wanted: Wanted, tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the logits of the wanted rows, by replaying a graph if there is one for the pass."""
        size, fuses = self.inputs.block_size, self.fuses_long_prefills
        skipped_blocks = [blocks_to_skip(span, size, self._query_width) if fuses else 0 for span in spans]
        shape, skipped = self.inputs.load(spans, wanted, skipped_blocks)
        if tokens is not None:
            self.inputs["tokens"][: len(tokens)].copy_(tokens)
        if shape in self.graphs and not skipped:
            self.graphs[shape]()
        else:
            self._run(shape, skipped)
        return self._logits[: len(wanted)]

    def add_noise(self, scores: torch.Tensor, keys: torch.Tensor) -> None:
        assert scores.is_contiguous() and keys.is_contiguous()
        (rows, width), mixers = scores.shape, (noise.STRIDE, noise.FIRST_MIX, noise.SECOND_MIX)
        kernels.add_noise[rows, -(-width // _NOISE_TOKENS)](
            scores, keys, width, *mixers, _NOISE_TOKENS, **kernels.OPTIONS
        )

    def _run(self, shape: PassShape, skipped: list[SkippedContext]) -> None:
        """Run the model on the loaded inputs, and leave the logits in their fixed buffer."""
        inputs, logits = self.inputs, self._logits[: shape.tokens]
        compiling.current.batch = KernelBatch(
            inputs, shape, skipped, self.pool, self.model.windows, self.tiling
        )
        output = self._module(
            inputs["tokens"][None, : shape.tokens].long(),
            position_ids=inputs["positions"][None, : shape.tokens].long(),
            use_cache=False,
            logits_to_keep=inputs["wanted"][: len(logits)].long(),
            paged=_PAGED,
        )
        logits.copy_(output.logits[0])
