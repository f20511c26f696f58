"""An engine with no model: it sleeps as a GPU would, and derives each token from those before it."""

import asyncio
from zlib import crc32

from kvroute_protocols.blocks import TOKEN_BYTES, Tier, pack_tokens, unpack_tokens
from kvroute_protocols.messages import TokenLogprobs
from kvroute_worker.engines.base import Engine
from kvroute_worker.engines.timing import MockTiming
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Sampled, Step

# Timers are about this coarse, so up to this much of an overslept step is taken off the next.
_MAX_CARRY_S = 0.002


def deterministic_result(sequence: Sequence, token: int, *, stop: bool = False) -> Sampled:
    """Return the result of an engine that does not sample, so that every log probability is 0."""
    result = Sampled(token, stop)
    sampling = sequence.sampling
    if sampling.logprobs is not None:
        result.logprobs = TokenLogprobs(0.0, [(token, 0.0)][: sampling.logprobs])
    if sampling.prompt_logprobs and sequence.num_tokens == sequence.num_prompt_tokens:
        result.prompt_logprobs = [TokenLogprobs(0.0)] * (sequence.num_prompt_tokens - 1)
    return result


class MockEngine(Engine):
    """Stores as a block's "KV" the checksum of the sequence up to the last token written to it.

    The next token comes from that checksum, so a block that was swapped or transferred wrongly changes the
    text, as it would with a real model.
    """

    block_bytes = TOKEN_BYTES

    def __init__(
        self,
        *,
        block_size: int,
        num_blocks: int,
        num_host_blocks: int = 0,
        vocab_size: int = 0,
        timing: MockTiming | None = None,
    ) -> None:
        self.num_blocks = num_blocks
        self.num_host_blocks = num_host_blocks
        self.kv_layout = f"mock/{block_size}"
        self._block_size = block_size
        self._timing = timing or MockTiming()
        self._checksums = {Tier.DEVICE: [0] * num_blocks, Tier.HOST: [0] * num_host_blocks}
        self._carry_s = 0.0
        # The second range is the lower-case letters of the built-in byte tokenizer.
        choices = (range(1000, 2000), range(ord("a"), ord("z") + 1), range(vocab_size))
        self._output_ids = next(ids for ids in choices if not vocab_size or ids.stop <= vocab_size)

    async def run(self, step: Step) -> list[Sampled]:
        loop = asyncio.get_running_loop()
        due = loop.time() + self._timing.step_s(step, self.num_blocks * self._block_size) - self._carry_s
        results = self._compute(step)
        await asyncio.sleep(due - loop.time())
        self._carry_s = min(loop.time() - due, _MAX_CARRY_S)
        return results

    def _compute(self, step: Step) -> list[Sampled]:
        """Carry out a step with a checksum as each block's contents, and return the tokens made."""
        device, host = self._checksums.values()
        for block, host_block in step.swap_out:
            host[host_block] = device[block]
        for block, host_block in step.swap_in:
            device[block] = host[host_block]
        size, results = self._block_size, []
        for chunk in step.chunks:
            sequence, start = chunk.sequence, chunk.start
            checksum = device[sequence.block_table[(start - 1) // size]] if start else 0
            while start < chunk.end:
                end = min(chunk.end, start - start % size + size)
                checksum = crc32(pack_tokens(sequence.tokens[start:end]), checksum)
                device[sequence.block_table[start // size]] = checksum
                start = end
            if chunk.end == sequence.num_tokens:
                results.append(
                    deterministic_result(sequence, self._output_ids[checksum % len(self._output_ids)])
                )
        return results

    async def export_blocks(self, tier: Tier, blocks: list[int]) -> bytes:
        return pack_tokens(self._checksums[tier][block] for block in blocks)

    async def import_blocks(self, blocks: list[int], data: memoryview) -> None:
        for block, checksum in zip(blocks, unpack_tokens(bytes(data)), strict=True):
            self._checksums[Tier.DEVICE][block] = checksum
