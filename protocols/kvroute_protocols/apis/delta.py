"""A reply's content, piece by piece, in no particular API's format."""

from collections.abc import Sequence

import msgspec

from kvroute_protocols.messages import TokenLogprobs


class CallDelta(msgspec.Struct, gc=False):
    """More of tool call number `index`. Only a call's first delta has a name."""

    index: int
    name: str | None
    arguments: str


class ScoredToken(msgspec.Struct, gc=False):
    """A token with its log probabilities, which the first token of a prompt lacks."""

    token: int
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
    # The stop string that ended the choice, if one did.
    stop: str | None = None


class Usage(msgspec.Struct, gc=False):
    """A request's token counts. The prompt's include the cached ones, and None means not stated."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    # The part of the output that is reasoning.
    reasoning_tokens: int | None = None

    def update(self, later: "Usage") -> None:
        """Take over the counts that a later event states."""
        for name in self.__struct_fields__:
            if (count := getattr(later, name)) is not None:
                setattr(self, name, count)


def token_count(value: object) -> int | None:
    """Return an engine's figure if it can be a count of tokens."""
    return value if type(value) is int and 0 <= value < 2**40 else None


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """Return all the deltas of one choice as one."""
    calls: list[CallDelta] = []
    for delta in deltas:
        for call in delta.calls:
            if call.name is not None:
                calls.append(CallDelta(call.index, call.name, ""))
            calls[call.index].arguments += call.arguments
    return Delta(
        index=deltas[0].index,
        text="".join([delta.text for delta in deltas]),
        reasoning="".join([delta.reasoning for delta in deltas]),
        calls=calls,
        scored=[scored for delta in deltas for scored in delta.scored],
        finish=deltas[-1].finish,
        stop=deltas[-1].stop,
    )
