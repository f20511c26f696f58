"""The contract between the scheduler and an engine."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from kvroute_protocols.blocks import Tier
from kvroute_protocols.messages import Sampling, TokenLogprobs


class SequenceView(Protocol):
    """What an engine may read of a request. It is hashable, and does not change while a step runs."""

    @property
    def tokens(self) -> Sequence[int]:
        """The prompt, then all output so far, including that of earlier attempts."""

    @property
    def num_tokens(self) -> int: ...

    @property
    def num_prompt_tokens(self) -> int: ...

    @property
    def block_table(self) -> Sequence[int]:
        """Device blocks: position p lives in `block_table[p // block_size]`."""

    @property
    def sampling(self) -> Sampling: ...


class Chunk(msgspec.Struct, gc=False):
    """Compute the KV of positions `start` to `end`. A chunk that reaches the last token also samples.

    It may attend to blocks that an earlier chunk of the same step fills.
    """

    sequence: SequenceView
    start: int
    end: int


class Step(msgspec.Struct, gc=False):
    """Carried out in the order of the fields. Swaps are (device block, host block) pairs."""

    swap_out: list[tuple[int, int]]
    swap_in: list[tuple[int, int]]
    chunks: list[Chunk]


class Sampled(msgspec.Struct, gc=False):
    token: int
    # The token ends the reply: an end token that is not ignored, or the end of a grammar.
    stop: bool = False
    logprobs: TokenLogprobs | None = None
    # With a sequence's first token, if asked for: one entry for every prompt token but the first.
    prompt_logprobs: list[TokenLogprobs] | None = None
    # This request cannot go on, and `token` means nothing. The rest of the step is sound.
    error: str | None = None


class InvalidRequestError(Exception):
    """The engine cannot serve this request, and no other worker of its kind could."""


class Engine(Protocol):
    num_blocks: int
    num_host_blocks: int
    # Equal on two engines exactly when one can use the other's exported blocks.
    kv_layout: str
    block_bytes: int

    async def admit(self, sequence: SequenceView) -> None:
        """Prepare for a new request, off the loop if that is slow, or raise InvalidRequestError."""

    def forget(self, sequence: SequenceView) -> None:
        """Drop what was kept for an admitted request. Never called while a step that holds it runs."""

    async def run(self, step: Step) -> list[Sampled]:
        """One result for each chunk that samples, in order. Never blocks the event loop."""

    async def export_blocks(self, tier: Tier, blocks: Sequence[int]) -> bytes:
        """`block_bytes` for each block, scales included. Called between steps, like `import_blocks`."""

    async def import_blocks(self, blocks: Sequence[int], data: bytes) -> None:
        """Fill device blocks with what a peer exported."""

    def close(self) -> None: ...
