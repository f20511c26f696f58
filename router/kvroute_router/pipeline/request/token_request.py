"""A request once its text is tokens, and the record of what became of it."""

from collections.abc import Callable
from typing import Literal

import msgspec

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.messages import Sampling
from kvroute_router.core.policy.decision import Decision

# The opaque prompt of a forwarded request that computes and caches nothing, such as one to count tokens.
NO_PROMPT = bytes(TOKEN_BYTES)


class TokenRequest(msgspec.Struct, frozen=True, kw_only=True):
    request_id: str
    # Packed token ids, at least one.
    prompt: bytes
    # `seed` is used as it is: draw one from `Router.rng` if the client gave none.
    sampling: Sampling = Sampling()
    tenant: str = ""
    # From `derive_salt`.
    salt: str = ""
    # The prompt's bytes only stand in for tokens that the router cannot make, four to a token.
    opaque: bool = False
    worker_id: int | None = None
    prefill_worker_id: int | None = None
    priority: int = 0
    latency_sensitivity_s: float = 0.0
    expected_output_tokens: int | None = None
    # Pin the prompt's blocks for this long once the reply has ended, if the router allows pins.
    pin_ttl_s: float | None = None
    # The caller's W3C trace context, unchecked.
    traceparent: str = ""
    # By the loop's clock, before tokenizing.
    arrived_at_s: float | None = None
    # For a chat, gives the token offset at which each message ends.
    message_ends: Callable[[], list[int]] | None = None

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt) // TOKEN_BYTES


class RequestTrace(msgspec.Struct, kw_only=True, eq=False):
    """Times are the event loop's. Observers get this once, when the request has ended."""

    request: TokenRequest
    model: str
    received_at_s: float
    placed_at_s: float | None = None
    first_token_at_s: float | None = None
    ended_at_s: float | None = None
    # Stopwatch readings for the overhead metrics, since the loop's clock is too coarse. They decide nothing.
    hashing_s: float | None = None
    scheduling_s: float | None = None
    # The placement whose worker did the prefill; `predicted_cached_tokens` is its prediction.
    decision: Decision | None = None
    worker_id: int | None = None
    prefill_worker_id: int | None = None
    predicted_cached_tokens: int = 0
    # The worker's own count; None if it gave none.
    cached_tokens: int | None = None
    output_tokens: int = 0
    # (worker id, failure kind, output tokens so far) for each attempt that was given up.
    migrations: list[tuple[int, str, int]] = []
    # Attempts made again after a lost message, or because a worker turned the request away.
    retries: int = 0
    outcome: Literal["ok", "cancelled", "error"] | None = None
    error_code: str | None = None

    @property
    def was_prefilled(self) -> bool:
        # An outside engine's first token is not seen unless it streams.
        return self.first_token_at_s is not None or self.outcome == "ok"
