"""Carries out the scheduler's steps on a thread of its own.

On a GPU it runs ahead. Before it waits for a step's tokens, it queues the forward pass that decodes them, so
the device has work while the host sends them off and schedules. The next step takes the logits that it finds
ready. Sampling never runs ahead, so a wrong guess only wastes a row: it wrote past the end of a sequence, in
a block of that sequence's own, before anything else could use the block.
"""

import asyncio
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch

from kvroute_protocols.blocks import Tier
from kvroute_worker.engines.base import Engine
from kvroute_worker.engines.torch_engine.backends.base import PassLimits, Span
from kvroute_worker.engines.torch_engine.backends.choice import start_backend
from kvroute_worker.engines.torch_engine.copies import Download, TransferCopier, select_rows, upload
from kvroute_worker.engines.torch_engine.decoder import Decoder
from kvroute_worker.engines.torch_engine.grammar import GrammarCompiler
from kvroute_worker.engines.torch_engine.sampler import BatchSample, SamplingState, check_sampling, logprobs
from kvroute_worker.memory.pool import BlockCopier, Pool
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Chunk, InvalidRequestError, Sampled, Step

T = TypeVar("T")


class _EarlyDecode(NamedTuple):
    """A decode pass that was queued before its step was scheduled."""

    # By sequence, position and the block that holds the position.
    rows: dict[tuple[Sequence, int, int], int]
    logits: torch.Tensor


def _scores_prompt(sequence: Sequence) -> bool:
    return sequence.sampling.prompt_logprobs and len(sequence.tokens) == sequence.num_prompt_tokens


def _split_into_passes(chunks: list[Chunk], limits: PassLimits) -> Iterator[list[Chunk]]:
    """Yield the same work in the same order, cut into forward passes that fit the limits."""
    batch: list[Chunk] = []
    tokens, rows = limits
    for chunk in chunks:
        start, scored = chunk.start, _scores_prompt(chunk.sequence)
        while start < chunk.end:
            size = min(chunk.end - start, tokens, rows if scored else tokens)
            batch.append(Chunk(chunk.sequence, start, start + size))
            start, tokens, rows = start + size, tokens - size, rows - (size if scored else 1)
            if not (tokens and rows):
                yield batch
                batch, (tokens, rows) = [], limits
    if batch:
        yield batch


class TorchEngine(Engine):
    """One worker's KV pools, back end and sampler, around a model that it may share."""

    def __init__(
        self,
        decoder: Decoder,
        device_pool: Pool,
        host_pool: Pool,
        *,
        weights_digest: str,
        end_tokens: Collection[int],
        grammars: GrammarCompiler,
        backend: str,
        limits: PassLimits,
        num_threads: int,
    ) -> None:
        layout = device_pool.layout
        self.num_blocks = device_pool.num_blocks
        self.num_host_blocks = host_pool.num_blocks
        self.block_bytes = layout.block_bytes
        self.kv_layout = f"torch-v1 {layout.dtype} {'x'.join(map(str, layout.shape))} {weights_digest}"
        self._block_size = layout.shape[1]
        self._decoder = decoder
        self._pools = {Tier.DEVICE: device_pool, Tier.HOST: host_pool}
        self._copier = BlockCopier(decoder.device)
        self._transfers = TransferCopier(decoder.device)
        self._end_tokens = end_tokens
        self._grammars = grammars
        self._limits = limits
        self._requests: dict[Sequence, SamplingState] = {}
        self._stepper = ThreadPoolExecutor(1, "kvroute-step", self._start_thread, (num_threads,))
        # Its own thread, so that slow grammars hold up neither the steps nor the loop's default executor.
        self._compiler = ThreadPoolExecutor(1, "kvroute-grammar")
        starting = self._stepper.submit(start_backend, backend, decoder.paged, device_pool, limits)
        self._backend = starting.result()
        self.backend = self._backend.name
        # The plain back end keeps the host busy for as long as the device, so it would gain nothing.
        self.runs_ahead = self.backend == "cuda"
        self._ahead: _EarlyDecode | None = None
        self._queued = Download(torch.device("cpu"))

    async def admit(self, sequence: Sequence) -> None:
        """Check a new request against the model, and compile its grammar if it has one."""
        sampling, vocab_size = sequence.sampling, min(self._decoder.vocab_size, self._decoder.num_embeddings)
        check_sampling(sampling, vocab_size)
        if (largest := max(sequence.tokens, default=0)) >= vocab_size:
            raise InvalidRequestError(f"Token id {largest} is outside the vocabulary of {vocab_size} tokens.")
        if sampling.json_schema is None and sampling.grammar is None:
            self._requests[sequence] = SamplingState(sequence, None)
        else:
            self._requests[sequence] = await asyncio.get_running_loop().run_in_executor(
                self._compiler, lambda: SamplingState(sequence, self._grammars.compile(sampling))
            )

    def forget(self, sequence: Sequence) -> None:
        self._requests.pop(sequence, None)

    async def run(self, step: Step) -> list[Sampled]:
        return await self._off_loop(lambda: self._run(step))

    async def check_device(self) -> None:
        # After a bad address or a failed assertion in a kernel, CUDA fails every call of the process.
        device = self._decoder.device
        await self._off_loop(lambda: torch.get_device_module(device).synchronize(device))

    async def export_blocks(self, tier: Tier, blocks: list[int]) -> memoryview:
        def read() -> memoryview:
            # The device's own stream already waits for every swap.
            if tier is Tier.HOST:
                self._copier.synchronize()
            return self._transfers.send(self._pools[tier].read(blocks))

        return await self._off_loop(read)

    async def finish_exports(self) -> None:
        await asyncio.to_thread(self._transfers.wait)

    async def import_buffer(self, num_blocks: int) -> memoryview:
        # Pinning new memory takes milliseconds.
        return await asyncio.to_thread(self._transfers.buffer, num_blocks * self.block_bytes)

    async def import_blocks(self, blocks: list[int], data: memoryview) -> None:
        await self._off_loop(lambda: self._pools[Tier.DEVICE].write(blocks, self._transfers.receive(data)))

    def close(self) -> None:
        for executor in (self._stepper, self._compiler):
            executor.shutdown(wait=False, cancel_futures=True)

    def _start_thread(self, num_threads: int) -> None:
        torch.set_num_threads(num_threads)
        if self._decoder.device.type == "cuda":
            torch.cuda.set_device(self._decoder.device)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._stepper, work)

    @torch.inference_mode()
    def _run(self, step: Step) -> list[Sampled]:
        """Carry out a step's swaps and passes, and return its tokens in the order of its chunks."""
        device, host = self._pools[Tier.DEVICE], self._pools[Tier.HOST]
        # By destination: if a step fills a block twice, the later contents stand.
        out = {host_block: device_block for device_block, host_block in step.swap_out}
        back = dict(step.swap_in)
        self._copier.move(device, out.values(), host, out)
        self._copier.move(host, back.values(), device, back)
        self._copier.wait()
        if not step.chunks:
            return []
        samples, chunks = self._take_ahead(step.chunks)
        samples += filter(None, map(self._run_pass, _split_into_passes(chunks, self._limits)))
        # A step that samples nothing waits for nothing, but no more than two may pile up on the device.
        earlier, self._queued = self._queued, Download(device.device)
        if step.ahead:
            self._run_ahead(step.ahead[: min(self._limits)], samples)
        earlier.wait()
        results = {}
        for each in samples:
            for request, result in zip(each.requests, each.results(), strict=True):
                results[request.sequence] = result
                if _scores_prompt(request.sequence):
                    result.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, []
        return [results[chunk.sequence] for chunk in step.chunks if chunk.sequence in results]

    def _run_ahead(self, sequences: list[Sequence], samples: list[BatchSample]) -> None:
        """Queue the pass that decodes the tokens just sampled, without downloading them."""
        drawn = {r.sequence: row for row, r in enumerate(r for each in samples for r in each.requests)}
        tokens = select_rows(
            torch.cat([each.tokens for each in samples]), [drawn[each] for each in sequences]
        )
        spans = [Span([0], each.num_tokens, each.block_table) for each in sequences]
        logits = self._backend.forward(spans, [(row, 0) for row in range(len(spans))], tokens)
        self._ahead = _EarlyDecode(
            {self._place(s, s.num_tokens): row for row, s in enumerate(sequences)}, logits
        )

    def _take_ahead(self, chunks: list[Chunk]) -> tuple[list[BatchSample], list[Chunk]]:
        """Sample the chunks that ran ahead, and return those samples and the other chunks."""
        ahead, self._ahead = self._ahead, None
        if ahead is None:
            return [], chunks
        rows = [ahead.rows.get(self._place(chunk.sequence, chunk.start)) for chunk in chunks]
        ready = {row: chunk.sequence for row, chunk in zip(rows, chunks, strict=True) if row is not None}
        others = [chunk for row, chunk in zip(rows, chunks, strict=True) if row is None]
        return [
            self._draw(select_rows(ahead.logits, list(ready)), list(ready.values()))
        ] if ready else [], others

    def _place(self, sequence: Sequence, position: int) -> tuple[Sequence, int, int]:
        return sequence, position, sequence.block_table[position // self._block_size]

    def _draw(self, logits: torch.Tensor, sequences: list[Sequence]) -> BatchSample:
        requests = [self._requests[sequence] for sequence in sequences]
        return BatchSample(logits, requests, self._end_tokens, self._backend.add_noise)

    def _run_pass(self, chunks: list[Chunk]) -> BatchSample | None:
        """Run one forward pass, score the prompts that ask for it, and sample where a chunk ends."""
        spans = [Span(c.sequence.tokens[c.start : c.end], c.start, c.sequence.block_table) for c in chunks]
        sampling = [index for index, chunk in enumerate(chunks) if chunk.end == len(chunk.sequence.tokens)]
        # The logits at one position score the prompt's token at the next.
        scored = {
            index: chunk.sequence.tokens[chunk.start + 1 : chunk.end + 1]
            for index, chunk in enumerate(chunks)
            if _scores_prompt(chunk.sequence)
        }
        wanted = [(index, len(spans[index].tokens) - 1) for index in sampling]
        wanted += [(index, offset) for index, targets in scored.items() for offset in range(len(targets))]
        logits = self._backend.forward(spans, wanted)
        last_logits, *prompt_logits = torch.split(logits, [len(sampling), *map(len, scored.values())])

        for (index, targets), rows in zip(scored.items(), prompt_logits, strict=True):
            if targets:
                request = self._requests[chunks[index].sequence]
                # Assigned, not appended: a preempted prompt is computed again.
                request.prompt_logprobs[chunks[index].start :] = logprobs(
                    rows, upload(targets, rows.device), request.sampling.logprobs or 0
                )
        return self._draw(last_logits, [chunks[index].sequence for index in sampling]) if sampling else None
