"""One choice of a reply: token ids in, text deltas out. The state here outlives any change of worker."""

from collections.abc import Sequence

from kvroute_protocols.messages import TokenLogprobs
from kvroute_router.pipeline.request.delta import Delta, ScoredToken
from kvroute_router.text.detokenizer import Detokenizer
from kvroute_router.text.reasoning import ReasoningSplitter
from kvroute_router.text.scanner import Scanner
from kvroute_router.text.tool_calls import CallDelta, CallParser


class Choice:
    def __init__(
        self,
        index: int,
        detokenizer: Detokenizer,
        *,
        stops: Sequence[str] = (),
        min_tokens: int = 0,
        reasoning: ReasoningSplitter | None = None,
        calls: CallParser | None = None,
    ) -> None:
        self._index = index
        self._detokenizer = detokenizer
        self._stops = Scanner(stops) if stops else None
        self._min_tokens = min_tokens
        self._reasoning = reasoning
        self._calls = calls
        # Up to the one that completes a stop string, however many more the worker has made.
        self.num_tokens = 0

    def feed(self, tokens: Sequence[int], logprobs: list[TokenLogprobs] | None, finish: str | None) -> Delta:
        step, stops, text = self._detokenizer.step, self._stops, ""
        before = self.num_tokens
        for token in tokens:
            self.num_tokens += 1
            if stops is None or self.num_tokens < self._min_tokens:
                text += step(token)
                continue
            text += stops.feed(step(token))
            if stops.found:
                break
        if stops and stops.found:
            finish = "stop"
        elif finish:
            text += (stops.flush() if stops else "") + self._detokenizer.flush()
        delta = Delta(self._index, text, finish=finish)
        if logprobs:
            delta.scored = list(map(ScoredToken, tokens[: self.num_tokens - before], logprobs))
        if self._reasoning:
            self._split_reasoning(self._reasoning, delta)
        if self._calls:
            self._split_calls(self._calls, delta)
        return delta

    def _split_reasoning(self, splitter: ReasoningSplitter, delta: Delta) -> None:
        delta.reasoning, delta.text = splitter.feed(delta.text)
        if splitter.finished:
            self._reasoning = None
        elif delta.finish:
            reasoning, text = splitter.flush()
            delta.reasoning += reasoning
            delta.text += text

    def _split_calls(self, parser: CallParser, delta: Delta) -> None:
        delta.text, delta.calls = parser.feed(delta.text)
        if delta.finish:
            text, calls = parser.flush(is_cut=delta.finish != "stop")
            delta.text, delta.calls = delta.text + text, delta.calls + calls
            if delta.finish == "stop" and parser.count:
                delta.finish = "tool_calls"


def join_deltas(deltas: Sequence[Delta]) -> Delta:
    """All the deltas of one choice as one."""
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
    )
