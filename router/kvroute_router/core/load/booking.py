"""A prompt as the core sees it, and its load on a worker."""

from collections.abc import Callable

import msgspec

from kvroute_protocols.cards import LONG_PROMPT_TOKENS, WorkerCard
from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.index.chains import Ints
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


class SplitOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Which workers could do a request's prefill for another, and how free the choice is."""

    # Asked again at each try, since workers come and go while a request waits.
    prefill_rows: Callable[[], Ints]
    # A prompt with fewer uncached tokens is served in place. At 0, it is split whenever it can be.
    min_tokens: int
    # Without a prefill worker the request is refused.
    is_required: bool = False
    # An attempt has failed, and the plainest way is the likeliest to work.
    is_retry: bool = False
    # A sentence on why this request cannot be split. It overrides `is_required`.
    obstacle: str = ""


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
    # None in a fleet where every worker does its own prefill.
    split: SplitOptions | None = None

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
    # Another worker does the prefill, so `prefill_tokens` is 0. If this router placed it, that one's booking.
    is_split: bool = False
    prefill_leg: "Booking | None" = None
    # It would have been split, but for the prefill workers' queue.
    is_overflow: bool = False
    # Its handle among the prompts whose blocks have yet to come from a prefill worker.
    awaited: Path | None = None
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

    @property
    def is_long_prefill(self) -> bool:
        return self.prompt.num_tokens > LONG_PROMPT_TOKENS and not self.is_split

    @property
    def sent_at_s(self) -> float:
        """When its worker could begin: at its placement, or when its prefill worker was done."""
        return max(self.booked_at_s, self.prefill_leg.released_at_s if self.prefill_leg else 0.0)
