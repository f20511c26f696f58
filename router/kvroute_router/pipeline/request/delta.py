"""A reply's text, piece by piece, whichever way it came."""

from collections.abc import Sequence

import msgspec

from kvroute_protocols.messages import TokenLogprobs
from kvroute_router.text.tool_calls import CallDelta


class ScoredToken(msgspec.Struct, gc=False):
    token: int
    # None for the first token of a prompt.
    scores: TokenLogprobs | None


class Delta(msgspec.Struct, gc=False):
    """What one choice has gained. It may be empty, while text is held back."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    scored: Sequence[ScoredToken] = ()
    # "stop", "length" or "tool_calls", on the choice's last delta.
    finish: str | None = None
