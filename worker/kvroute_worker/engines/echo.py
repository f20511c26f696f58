"""Streams back the last user message, or the prompt, in the tokens of the built-in model."""

import asyncio

from kvroute_protocols.blocks import Tier
from kvroute_worker.engines.base import Engine
from kvroute_worker.engines.mock import deterministic_result
from kvroute_worker.models.builtin_model import END, USER
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Sampled, Step


class EchoEngine(Engine):
    """Emits one byte per step, then the end token. If it may not stop there, it starts again."""

    kv_layout = "echo"
    block_bytes = 0

    def __init__(self, *, num_blocks: int, num_host_blocks: int = 0, delay_s: float = 0.01) -> None:
        self.num_blocks = num_blocks
        self.num_host_blocks = num_host_blocks
        self._delay_s = delay_s
        # Where in its prompt each reply is, without the end token.
        self._replies: dict[Sequence, range] = {}

    async def admit(self, sequence: Sequence) -> None:
        prompt = sequence.tokens[: sequence.num_prompt_tokens]
        start = len(prompt) - prompt[::-1].index(USER) if USER in prompt else 0
        self._replies[sequence] = range(start, [*prompt, END].index(END, start))

    def forget(self, sequence: Sequence) -> None:
        del self._replies[sequence]

    async def run(self, step: Step) -> list[Sampled]:
        results = [self._next(c.sequence) for c in step.chunks if c.end == c.sequence.num_tokens]
        await asyncio.sleep(self._delay_s if results else 0)
        return results

    def _next(self, sequence: Sequence) -> Sampled:
        reply, sampling = self._replies[sequence], sequence.sampling
        position = sequence.num_tokens - sequence.num_prompt_tokens
        place = position % (len(reply) + 1)
        token = sequence.tokens[reply[place]] if place < len(reply) else END
        may_stop = not sampling.ignore_eos and position >= sampling.min_tokens
        return deterministic_result(sequence, token, stop=may_stop and token == END)

    async def export_blocks(self, tier: Tier, blocks: list[int]) -> bytes:
        return b""
