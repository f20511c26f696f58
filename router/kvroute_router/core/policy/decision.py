"""What the core knows when it places a prompt, and what it answers."""

from typing import Literal

import msgspec

from kvroute_router.core.index.chains import Flags, Floats, Ints
from kvroute_router.core.load.booking import Prompt
from kvroute_router.core.load.workers import Worker

# Bringing a block from host memory, or from a peer before any is timed, costs this share of computing it.
COPY_COST = 0.25


class Candidates(msgspec.Struct, kw_only=True):
    """One prompt against some workers. The arrays run parallel to `rows`, which index the worker table."""

    prompt: Prompt
    now_s: float
    rows: Ints
    block_size: Ints
    # What the worker will not have to compute: indexed, in flight there, or remembered.
    cached_tokens: Ints
    # The prefix that events have confirmed. A hybrid model may be able to use only a part of it.
    indexed_tokens: Ints
    # The part of `cached_tokens` that must come back from host memory.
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


SplitReason = Literal[
    "worth_it",
    "required",
    "decode_only",
    "short",
    "prefill_queue",
    "slow_transfer",
    "cached_in_place",
    "slow_prefill",
    "busy_decoder",
    "no_prefill_worker",
    "retry",
    "unsplittable",
]
_SPLIT_MESSAGES: dict[SplitReason, str] = {
    "worth_it": "It was split, since that was not clearly worse than a prefill where it decodes.",
    "required": "It was split, since the router's settings or the request call for that.",
    "decode_only": "It was split, since its worker cannot prefill.",
    "short": "It was not split, since its worker lacked less than --min-remote-prefill-tokens of it.",
    "prefill_queue": "It was not split, since it would have waited too long for a prefill worker.",
    "slow_transfer": "It was not split, since moving its blocks would have taken too long.",
    "cached_in_place": "It was not split, since its worker had much more of it than the prefill workers.",
    "slow_prefill": "It was not split, since the prefill workers have lately been slower than its worker.",
    "busy_decoder": "It was not split, since the workers that could have taken its blocks were too busy.",
    "no_prefill_worker": "It was not split, since no prefill worker could hand it to a worker that was free.",
    "retry": "It was not split, since an earlier attempt had failed.",
    "unsplittable": "It cannot be split.",
}


class Split(msgspec.Struct, frozen=True):
    """Whether another worker does a request's prefill, and why."""

    reason: SplitReason
    # The choice of that worker. None if the request is served in place.
    prefill: "Decision | None" = None
    # What the two ways would cost, if they were compared.
    in_place_s: float | None = None
    split_s: float | None = None
    obstacle: str = ""

    @property
    def message(self) -> str:
        return f"{_SPLIT_MESSAGES[self.reason]} {self.obstacle}".rstrip()


class Decision(msgspec.Struct, kw_only=True):
    """The chosen worker, with the costs that led to it."""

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
    # None unless the prompt came with `SplitOptions`. `worker` is the one that decodes.
    split: Split | None = None


class Refusal(msgspec.Struct, frozen=True):
    """The answer for a request that gets no worker."""

    reason: Literal[
        "no_workers",
        "no_prefill_workers",
        "busy",
        "queue_full",
        "queue_timeout",
        "overloaded",
        "shutting_down",
    ]
