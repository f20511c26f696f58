"""The record of what became of a request."""

from typing import Literal

import msgspec

from kvroute_router.core.admission.line import Waiter
from kvroute_router.core.policy.decision import Decision, Split
from kvroute_router.pipeline.request.token_request import TokenRequest

Outcome = Literal["ok", "cancelled", "error"]
# How a reply that had begun went on with another worker.
ResumeMethod = Literal["ids", "restart", "text"]


class RequestTrace(msgspec.Struct, kw_only=True, eq=False):
    """What became of one request, with times by the event loop's clock."""

    request: TokenRequest
    model: str
    received_at_s: float
    placed_at_s: float | None = None
    first_token_at_s: float | None = None
    ended_at_s: float | None = None
    # Stopwatch readings for the overhead metrics, since the loop's clock is too coarse. They decide nothing.
    hashing_s: float | None = None
    scheduling_s: float | None = None
    # Its place in the queue, if it had to wait.
    waiter: Waiter | None = None
    # The placement whose worker did the prefill; `predicted_cached_tokens` is its prediction.
    decision: Decision | None = None
    worker_id: int | None = None
    prefill_worker_id: int | None = None
    # Whether the attempt that did the prefill was split, and why. None in a fleet that never splits.
    split: Split | None = None
    # Split attempts that failed before the decode worker had the blocks.
    failed_splits: int = 0
    predicted_cached_tokens: int = 0
    # The worker's own count; None if it gave none.
    cached_tokens: int | None = None
    output_tokens: int = 0
    # An outside engine's own count, if it gave one.
    prompt_tokens: int | None = None
    # (worker id, failure kind, output tokens so far) for each attempt that was given up.
    migrations: list[tuple[int, str, int]] = []
    # Attempts made again after a lost message, or because a worker turned the request away.
    retries: int = 0
    continuations: list[ResumeMethod] = []
    # It has left `worker_id`, and no other worker has it yet.
    is_between_workers: bool = False
    # Why a reply that had begun could not move.
    unmovable: str | None = None
    outcome: Outcome | None = None
    error_code: str | None = None

    @property
    def was_prefilled(self) -> bool:
        # An outside engine's first token is not seen unless it streams.
        return self.request.runs_model and (self.first_token_at_s is not None or self.outcome == "ok")

    def note_placement(self, decision: Decision, now: float) -> None:
        self.placed_at_s = self.placed_at_s or now
        self.decision, self.prefill_worker_id = decision, decision.worker.id
        self.predicted_cached_tokens, self.cached_tokens = decision.cached_tokens, None


def placement_headers(worker_id: int, cached_tokens: int) -> list[tuple[bytes, bytes]]:
    return [
        (b"x-kvroute-worker", b"%d" % worker_id),
        (b"x-kvroute-predicted-cached-tokens", b"%d" % cached_tokens),
    ]
