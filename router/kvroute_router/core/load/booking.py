"""A prompt as the core sees it, and its load on a worker."""

import msgspec

from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.index.prompt_trie import Path
from kvroute_router.core.load.pauses import Pause
from kvroute_router.core.load.workers import Worker

# Workers that agree on (base model, block size, adapter) give a prompt the same block ids.
ChainKey = tuple[str, int, str]


def chain_key(card: WorkerCard, model: str) -> ChainKey:
    return card.model.name, card.block_size, card.adapters.get(model, "")


def weights_key(card: WorkerCard, model: str) -> tuple[str, ...]:
    """Return what workers must have in common for one to go on with a reply that the other began."""
    return card.model.name, card.model.weights, card.engine, card.adapters.get(model, "")


class Prompt(msgspec.Struct, kw_only=True):
    """A request's length and block ids, which is all that placement knows of it."""

    model: str
    num_tokens: int
    chains: dict[ChainKey, bytes]
    priority: PriorityClass = "normal"
    # The ids are not the engine's, so no event will ever match them and the placement is remembered.
    opaque: bool = False
    # What the client said, if anything: its limit, and its estimate.
    max_output_tokens: int | None = None
    expected_output_tokens: int | None = None

    def ids_for(self, worker: Worker) -> bytes:
        return self.chains.get(chain_key(worker.card, self.model), b"")


class Session(msgspec.Struct, kw_only=True, eq=False):
    """A conversation: a run of prompts, each of which starts with the one before."""

    # Its requests that wait or run, and those that run.
    open_requests: int
    running_requests: int = 0
    has_returned: bool = False
    # Its latest prompt: the worker, the length, and the handles among all known and in the working set.
    row: int = 0
    num_blocks: int = 0
    known: Path | None = None
    held: Path | None = None
    # What it added to the working set: the blocks that no other had there, and those of its reply.
    own_blocks: int = 0
    reply_blocks: int = 0
    admitted_at_s: float = 0.0
    # The cache hits of its turns since then.
    reused_blocks: int = 0
    # Its worker's `passed_blocks` at the end of its latest turn.
    passed_blocks: int = 0
    held_until_s: float = 0.0
    pause: Pause | None = None


class Booking(msgspec.Struct, kw_only=True, eq=False):
    """A request's load on a worker, from its placement to its release."""

    worker: Worker
    prompt: Prompt
    ids: bytes
    path: Path
    booked_at_s: float
    cached_tokens: int
    prefill_tokens: int
    # The worker's `prefilled_tokens` when this was booked, and whether it has this one's yet.
    prefilled_before: int
    is_prefill_counted: bool = False
    # The requests that the worker had then. If they filled its slots, this one's times include a wait.
    requests_before: int
    # False for a replica's request, whose timing this router does not see.
    own: bool = True
    # False when tokens are not seen as they are made, as in an outside engine's reply that is not streamed.
    timed: bool = True
    first_token_at_s: float | None = None
    last_token_at_s: float = 0.0
    deadline_cell: int | None = None
    output_tokens: int = 0
    output_milliblocks: int = 0
    session: Session | None = None
    # Its reply came to an end, or its client left. If its worker failed, it is neither.
    is_finished: bool = False
    is_cancelled: bool = False
    released: bool = False
    released_at_s: float = 0.0
