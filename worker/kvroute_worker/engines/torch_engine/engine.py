"""Carries out the scheduler's steps on a thread of its own."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch

from kvroute_protocols.blocks import Tier
from kvroute_worker.engines.base import Engine
from kvroute_worker.engines.torch_engine.attention import Span, upload
from kvroute_worker.engines.torch_engine.decoder import Decoder
from kvroute_worker.engines.torch_engine.grammar import GrammarCompiler
from kvroute_worker.engines.torch_engine.sampler import Request, check_sampling, logprobs, sample
from kvroute_worker.memory.pool import Mover, Pool
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Chunk, InvalidRequestError, Sampled, Step

T = TypeVar("T")


class PassLimits(NamedTuple):
    """A larger step takes several forward passes, which bounds the memory it needs beside the pool."""

    tokens: int
    logit_rows: int


def _scores_prompt(sequence: Sequence) -> bool:
    return sequence.sampling.prompt_logprobs and len(sequence.tokens) == sequence.num_prompt_tokens


def _passes(chunks: list[Chunk], limits: PassLimits) -> Iterator[list[Chunk]]:
    """The same work in the same order, cut to fit the limits."""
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
    def __init__(
        self,
        decoder: Decoder,
        device_pool: Pool,
        host_pool: Pool,
        *,
        end_tokens: Collection[int],
        grammars: GrammarCompiler,
        limits: PassLimits,
        num_threads: int,
    ) -> None:
        layout = device_pool.layout
        self.num_blocks = device_pool.num_blocks
        self.num_host_blocks = host_pool.num_blocks
        self.block_bytes = layout.block_bytes
        self.kv_layout = f"torch-v1 {layout.dtype} {'x'.join(map(str, layout.shape))}"
        self._decoder = decoder
        self._pools = {Tier.DEVICE: device_pool, Tier.HOST: host_pool}
        self._mover = Mover(decoder.device)
        self._end_tokens = end_tokens
        self._grammars = grammars
        self._limits = limits
        self._requests: dict[Sequence, Request] = {}
        self._stepper = ThreadPoolExecutor(1, "kvroute-step", self._start_thread, (num_threads,))
        # Its own thread, so that slow grammars hold up neither the steps nor the loop's default executor.
        self._compiler = ThreadPoolExecutor(1, "kvroute-grammar")

    async def admit(self, sequence: Sequence) -> None:
        sampling, vocab_size = sequence.sampling, min(self._decoder.vocab_size, self._decoder.num_embeddings)
        check_sampling(sampling, vocab_size)
        if (largest := max(sequence.tokens, default=0)) >= vocab_size:
            raise InvalidRequestError(f"Token id {largest} is outside the vocabulary of {vocab_size} tokens.")
        if sampling.json_schema is None and sampling.grammar is None:
            self._requests[sequence] = Request(sequence, None)
        else:
            self._requests[sequence] = await asyncio.get_running_loop().run_in_executor(
                self._compiler, lambda: Request(sequence, self._grammars.compile(sampling))
            )

    def forget(self, sequence: Sequence) -> None:
        self._requests.pop(sequence, None)

    async def run(self, step: Step) -> list[Sampled]:
        return await self._off_loop(lambda: self._run(step))

    async def export_blocks(self, tier: Tier, blocks: list[int]) -> bytes:
        def read() -> bytes:
            self._mover.synchronize()
            return self._pools[tier].read(blocks)

        return await self._off_loop(read)

    async def import_blocks(self, blocks: list[int], data: bytes) -> None:
        await self._off_loop(lambda: self._pools[Tier.DEVICE].write(blocks, data))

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
        device, host = self._pools[Tier.DEVICE], self._pools[Tier.HOST]
        # By destination: if a step fills a block twice, the later contents stand.
        out = {host_block: device_block for device_block, host_block in step.swap_out}
        back = dict(step.swap_in)
        self._mover.move(device, out.values(), host, out)
        self._mover.move(host, back.values(), device, back)
        self._mover.wait()
        return [result for chunks in _passes(step.chunks, self._limits) for result in self._run_pass(chunks)]

    def _run_pass(self, chunks: list[Chunk]) -> list[Sampled]:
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
        logits = self._decoder.forward(spans, self._pools[Tier.DEVICE], wanted)
        last_logits, *prompt_logits = torch.split(logits, [len(sampling), *map(len, scored.values())])

        for (index, targets), rows in zip(scored.items(), prompt_logits, strict=True):
            if targets:
                request = self._requests[chunks[index].sequence]
                counts = [request.sampling.logprobs or 0] * len(targets)
                # Assigned, not appended: a preempted prompt is computed again.
                request.prompt_logprobs[chunks[index].start :] = logprobs(
                    rows, upload(targets, rows.device), counts
                )
        requests = [self._requests[chunks[index].sequence] for index in sampling]
        results = sample(last_logits, requests, self._end_tokens) if requests else []
        for request, result in zip(requests, results, strict=True):
            if _scores_prompt(request.sequence):
                result.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs, []
        return results
