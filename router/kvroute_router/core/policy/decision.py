"""What the core is asked to place, and what it answers."""

from typing import Literal

import msgspec

from kvroute_protocols.cards import WorkerCard
from kvroute_router.core.index.chains import Flags, Floats, Ints
from kvroute_router.core.index.prompt_trie import Path
from kvroute_router.core.load.workers import Worker

# Bringing a block from host memory or from a peer costs this share of computing it.
COPY_COST = 0.25
# Workers that agree on (block size, adapter) give a prompt the same block ids.
ChainKey = tuple[int, str]


def chain_key(card: WorkerCard, model: str) -> ChainKey:
    return card.block_size, card.adapters.get(model, "")


class Prompt(msgspec.Struct, kw_only=True):
    model: str
    num_tokens: int
    chains: dict[ChainKey, bytes]
    # The ids are not the engine's, so no event will ever match them and the placement is remembered.
    opaque: bool = False
    # What the client said, if anything: its limit, and its estimate.
    max_output_tokens: int | None = None
    expected_output_tokens: int | None = None

    def ids_for(self, worker: Worker) -> bytes:
        return self.chains.get(chain_key(worker.card, self.model), b"")


class Candidates(msgspec.Struct, kw_only=True):
    """One prompt against some workers. The arrays run parallel to `rows`, which index the worker table."""

    prompt: Prompt
    now_s: float
    rows: Ints
    block_size: Ints
    # What the worker will not have to compute: indexed, in flight there, or remembered.
    cached_tokens: Ints
    # The part of that which events have confirmed, and the part which must come back from host memory.
    indexed_tokens: Ints
    host_tokens: Ints
    # The prefill that is left, with copies counted at their cost.
    work_tokens: Floats
    # What it would fetch from a peer besides, if a peer has more.
    peer_tokens: Ints | None = None
    # The load there before this request, booked or from outside.
    requests: Ints
    prefill_tokens: Ints
    active_blocks: Ints
    # Blocks of the prompt that no running request there holds.
    added_blocks: Ints
    # How many of the latest prompts start with the longest cached prefix.
    sharing_prompts: int


class Decision(msgspec.Struct, kw_only=True):
    worker: Worker
    candidates: Candidates
    costs: Floats
    # The named parts that add up to the costs.
    terms: dict[str, Floats]
    # The winner's position in the candidates, and those left out as busy (None if no threshold is set).
    position: int
    busy: Flags | None
    cached_tokens: int
    predicted_ttft_s: float
    # A peer whose longer prefix the worker should fetch. `cached_tokens` then counts it.
    pull_from: Worker | None = None


class Refusal(msgspec.Struct, frozen=True):
    reason: Literal["no_workers", "busy", "queue_full", "queue_timeout"]


class Booking(msgspec.Struct, kw_only=True, eq=False):
    """A request's load on a worker, from its placement to its release."""

    worker: Worker
    prompt: Prompt
    ids: bytes
    path: Path
    booked_at_s: float
    cached_tokens: int
    prefill_tokens: int
    # False for a replica's request, whose timing this router does not see.
    own: bool = True
    # False when tokens are not seen as they are made, as in an outside engine's reply that is not streamed.
    timed: bool = True
    first_token_at_s: float | None = None
    last_token_at_s: float = 0.0
    deadline_cell: int | None = None
    output_tokens: int = 0
    output_milliblocks: int = 0
    released: bool = False
