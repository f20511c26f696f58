"""One request as the scheduler sees it."""

from dataclasses import dataclass, field

from kvroute_protocols.blocks import hash_blocks, pack_tokens, split_ids
from kvroute_protocols.messages import FinishReason, Sampling
from kvroute_worker.scheduling.tokens import Tokens


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    """`tokens` is the prompt and then the output, of earlier attempts too. `root` seeds its block ids.

    An engine only reads it, and it does not change while a step runs.
    """

    tokens: Tokens | list[int]
    num_prompt_tokens: int
    root: bytes
    sampling: Sampling
    priority: int = 0
    num_tokens: int = field(init=False)
    # The rest belongs to the scheduler, whose queues are sorted by `rank`: the priority, then the arrival.
    rank: tuple[int, int] = (0, 0)
    # It is short, and goes before a very long prompt that was there first.
    overtakes: bool = False
    max_total_tokens: int = 0
    num_computed_tokens: int = 0
    # Device blocks: position p lives in `block_table[p // block_size]`.
    block_table: list[int] = field(default_factory=list)
    block_ids: list[bytes] = field(default_factory=list)
    # The prompt tokens found in the cache at the first admission.
    cached_tokens: int | None = None
    finish: FinishReason | None = None

    def __post_init__(self) -> None:
        self.num_tokens = len(self.tokens)

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self.num_prompt_tokens

    def hash_full_blocks(self, block_size: int) -> list[bytes]:
        """Bring `block_ids` up to date with the tokens, and return it."""
        ids = self.block_ids
        if not ids and isinstance(self.tokens, Tokens):
            ids += self.tokens.prompt.block_ids
        if len(ids) < self.num_tokens // block_size:
            unhashed = self._packed_tokens_from(len(ids) * block_size)
            ids += split_ids(hash_blocks(ids[-1] if ids else self.root, unhashed, block_size))
        return ids

    def _packed_tokens_from(self, start: int) -> bytes:
        return pack_tokens(self.tokens[start:])


class TraceSequence(Sequence):
    """A request known only by its length and the packed ids of its full blocks, for simulations.

    Its later blocks are shared only with requests of the same `key`. It can be scheduled and timed, but no
    engine can run it.
    """

    __slots__ = ("key",)

    def __init__(
        self, key: int, ids: bytes, num_prompt_tokens: int, sampling: Sampling, priority: int = 0
    ) -> None:
        super().__init__([], num_prompt_tokens, b"", sampling, priority)
        self.key = key
        self.num_tokens = num_prompt_tokens
        self.block_ids = split_ids(ids)

    def _packed_tokens_from(self, start: int) -> bytes:
        return pack_tokens([self.key]) * (self.num_tokens - start)
