"""What the scheduler asks of an engine, and what it gets back."""

import msgspec

from kvroute_protocols.messages import Failure, TokenLogprobs
from kvroute_worker.scheduling.sequence import Sequence


class Chunk(msgspec.Struct, gc=False):
    """Compute the KV of positions `start` to `end`. A chunk that reaches the last token also samples.

    It may attend to blocks that an earlier chunk of the same step fills.
    """

    sequence: Sequence
    start: int
    end: int


class Step(msgspec.Struct, gc=False):
    """One step's work, done in the order of the fields. Swaps are (device block, host block) pairs."""

    swap_out: list[tuple[int, int]]
    swap_in: list[tuple[int, int]]
    chunks: list[Chunk]
    # Sequences that get a token now, and that the next step will probably decode. Each already has the block
    # for that token, so the engine may compute its KV early.
    ahead: list[Sequence] = []


class Sampled(msgspec.Struct, gc=False):
    """The token that a step gave one sequence."""

    token: int
    # The token ends the reply: an end token that is not ignored, or the end of a grammar.
    stop: bool = False
    logprobs: TokenLogprobs | None = None
    # With a sequence's first token, if asked for: one entry for every prompt token but the first.
    prompt_logprobs: list[TokenLogprobs] | None = None
    # This request cannot go on, and `token` means nothing. The rest of the step is sound.
    failure: Failure | None = None


class InvalidRequestError(Exception):
    """The engine cannot serve this request, and no other worker of its kind could."""
