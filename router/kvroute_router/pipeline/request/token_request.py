"""A request once its text is tokens."""

from collections.abc import Callable
from typing import Literal

import msgspec

from kvroute_protocols.apis.outline import Outline
from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.messages import Sampling
from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.load.booking import ChainKey
from kvroute_router.pipeline.request.memory import Share
from kvroute_router.text.turn_cache import TurnCache

# The opaque prompt of a forwarded request that computes and caches nothing, such as one to count tokens.
NO_PROMPT = bytes(TOKEN_BYTES)
# Who made a prompt's tokens. "unchecked" are the router's, for an outside engine that has not confirmed them.
TokenSource = Literal["router", "engine", "unchecked", "estimate"]


class HashedPrompt(msgspec.Struct):
    """The block ids that these tokens and this salt were found to have, so that they are hashed only once."""

    tokens: bytes = b""
    salt: str = ""
    chains: dict[ChainKey, bytes] = {}


class SharedPrompt(msgspec.Struct):
    """What the choices of one long prompt have in common, so that it is sent only once."""

    # By worker: the latest attempt that was sent there with this prompt.
    attempts: dict[int, int] = {}


class TokenRequest(msgspec.Struct, frozen=True, kw_only=True):
    """All that placing a request needs to know of it."""

    request_id: str
    # Packed token ids, at least one.
    prompt: bytes
    shared: SharedPrompt | None = None
    hashed: HashedPrompt = msgspec.field(default_factory=HashedPrompt)
    # Where the block ids of its conversation's last turn may be.
    turns: TurnCache | None = None
    # `seed` is used as it is: draw one if the client gave none.
    sampling: Sampling = Sampling()
    tenant: str = ""
    # From the key, unless the request has lowered it.
    priority_class: PriorityClass = "normal"
    # Its client sees tokens as they are made, and not only the whole reply.
    is_streamed: bool = False
    # From `derive_salt`.
    salt: str = ""
    # False for a request that only counts or lists tokens.
    runs_model: bool = True
    # The prompt only stands in for tokens that the router cannot know.
    opaque: bool = False
    # With why they are not the router's, and what would help.
    tokens: TokenSource = "router"
    tokens_note: str = ""
    # The worker will not use its cache, or the router cannot say which cache it will use.
    bypasses_cache: bool = False
    worker_id: int | None = None
    prefill_worker_id: int | None = None
    # A sentence on why its prefill and its decoding cannot be on two engines, if they cannot.
    split_obstacle: str = ""
    # Its order within one of our own workers, where a lower number goes first.
    priority: int = 0
    latency_sensitivity_s: float = 0.0
    expected_output_tokens: int | None = None
    # Pin the prompt's blocks for this long once the reply has ended, if the router allows pins.
    pin_ttl_s: float | None = None
    # The caller's W3C trace context, unchecked.
    traceparent: str = ""
    # Its part of the router's memory, which shrinks while it waits.
    memory: Share | None = None
    # Returns True if its model has no workers left, and it could start again on another version.
    has_other_version: Callable[[], bool] | None = None
    # By the loop's clock, before tokenizing.
    arrived_at_s: float | None = None
    # The parts of the request as its client wrote them, on the APIs that continue a prompt.
    outline: Outline | None = None

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.prompt) // TOKEN_BYTES
