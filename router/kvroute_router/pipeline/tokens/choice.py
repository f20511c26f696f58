"""One choice of a reply: token ids in, text deltas out. The state here outlives any change of worker."""

from collections.abc import Collection, Sequence

from kvroute_protocols.apis.delta import Delta, ScoredToken
from kvroute_protocols.messages import TokenLogprobs
from kvroute_router.pipeline.tokens.strict_calls import StrictCalls
from kvroute_router.text.detokenizer import Detokenizer
from kvroute_router.text.reasoning import ReasoningSplitter
from kvroute_router.text.scanner import Scanner
from kvroute_router.text.tool_calls import CallParser


class Choice:
    """Turns one choice's tokens into text, reasoning and calls, and ends it at a stop string or token."""

    def __init__(
        self,
        index: int,
        detokenizer: Detokenizer,
        *,
        stops: Sequence[str] = (),
        stop_ids: Collection[int] = (),
        min_tokens: int = 0,
        reasoning: ReasoningSplitter | None = None,
        calls: CallParser | None = None,
        strict_calls: StrictCalls | None = None,
    ) -> None:
        self._index = index
        self._detokenizer = detokenizer
        self._stops = Scanner(stops) if stops else None
        self._stop_ids = stop_ids
        self._min_tokens = min_tokens
        self._reasoning = reasoning
        self._calls, self._strict_calls = calls, strict_calls
        # Up to the one that completes a stop string, however many more the worker has made.
        self.num_tokens = self.num_reasoning_tokens = 0

    def feed(self, tokens: Sequence[int], logprobs: list[TokenLogprobs] | None, finish: str | None) -> Delta:
        """Return what these tokens add. A call that breaks a strict tool's schema raises RequestError."""
        step, stops, text = self._detokenizer.step, self._stops, ""
        before = self.num_tokens
        for token in tokens:
            self.num_tokens += 1
            if token in self._stop_ids and self.num_tokens >= self._min_tokens:
                finish = "stop"
                break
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
        delta = Delta(self._index, text, finish=finish, stop=stops.found if stops else None)
        if logprobs:
            delta.scored = list(map(ScoredToken, tokens[: self.num_tokens - before], logprobs))
        if self._reasoning:
            self._split_reasoning(self._reasoning, delta)
            self.num_reasoning_tokens += (self.num_tokens - before) * bool(delta.reasoning)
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
        """Move tool calls out of a delta's text. A reply that stops after any ends with `tool_calls`."""
        delta.text, delta.calls = parser.feed(delta.text)
        if delta.finish:
            text, calls = parser.flush(is_cut=delta.finish != "stop")
            delta.text, delta.calls = delta.text + text, delta.calls + calls
            if delta.finish == "stop" and parser.count:
                delta.finish = "tool_calls"
        if self._strict_calls:
            self._strict_calls.feed(delta.calls, delta.finish)
