"""What chats and completions share: their replies and events are lists of choices."""

import abc
import time
from collections.abc import Iterator, Sequence
from operator import attrgetter, methodcaller
from typing import ClassVar

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.conversion import Turn
from kvroute_protocols.apis.delta import CallDelta, Delta, Usage, token_count
from kvroute_protocols.apis.events import (
    ABORTED,
    Part,
    Stage,
    StreamError,
    Transcript,
    copy_fields,
    error_in,
    parts_in,
)
from kvroute_protocols.apis.schema import ChatRequest, CompletionRequest
from kvroute_protocols.apis.sse import DONE_EVENT, encode_event, on_one_line
from kvroute_protocols.apis.writer import Pieces, Writer

# What OpenAI reports for an impossible token, since JSON has no infinity.
LOWEST_LOGPROB = -9999.0
_encode = msgspec.json.Encoder().encode
_finish_of = methodcaller("get", "finish_reason")


class ChoicesApi(Api):
    """Reads the events of chats and completions."""

    limit_fields: tuple[str, ...] = ("max_completion_tokens", "max_tokens")
    output_signs = (b'"finish_reason":null', b'"finish_reason": null')
    answer_key = (0, "content")
    summary_fields = ("usage", "timings", "choices")

    def generation(
        self, body: Body, earlier: Sequence[Turn]
    ) -> tuple[ChatRequest | CompletionRequest, list[str]]:
        return body.decode(self.schema), []

    def stage_of(self, event: Json) -> Stage | StreamError:
        """Return whether an event is output or framing, or the error that it stands for."""
        if event.get("error") or event.get("object") == "error":
            return error_in(event.get("error") or event)
        choices = event.get("choices")
        finishes = list(map(_finish_of, choices or ()))
        if "abort" in finishes or "error" in finishes:
            return ABORTED
        if choices == [] or any(finishes):
            return Stage.FRAMING
        if choices and (choices[0].get("delta") or {}).get("content"):
            return Stage.OUTPUT
        parts = list(self.parts_of(event))
        return Stage.FRAMING if parts and all(map(attrgetter("is_marker"), parts)) else Stage.OUTPUT

    def parts_of(self, event: Json) -> Iterator[Part]:
        """Yield each piece of output in an event, under a key that is the same from event to event."""
        for choice in event.get("choices") or ():
            index, delta = choice.get("index", 0), choice.get("delta") or {}
            if delta.get("role"):
                yield Part((index, "role"), delta, "role", is_marker=True)
            for name in ("reasoning", "reasoning_content", "content", "refusal"):
                if delta.get(name):
                    yield Part((index, name), delta, name)
            if choice.get("text"):
                yield Part((index, "content"), choice, "text")
            for call in delta.get("tool_calls") or ():
                yield from parts_in((index, call.get("index")), call, "id", is_marker=True)
                yield from parts_in(
                    (index, call.get("index")), call.get("function") or {}, "name", "arguments"
                )
            if logprobs := choice.get("logprobs"):
                yield from parts_in((index, "logprobs"), logprobs, *logprobs)
            if choice.get("finish_reason"):
                yield Part((index, "finish_reason"), choice, "finish_reason", is_marker=True)

    def ends_choice(self, event: Json) -> bool:
        return any(map(_finish_of, event.get("choices") or ()))

    def delta_in(self, event: Json) -> Delta | None:
        """Return what an engine's event adds to its first choice, or None if it has no choice."""
        if not event.get("choices"):
            return None
        choice = event["choices"][0]
        fields, stop = choice.get("delta") or {}, choice.get("stop_reason") or choice.get("matched_stop")
        functions = [
            (call.get("index", 0), call.get("function") or {}) for call in fields.get("tool_calls") or ()
        ]
        delta = {
            "index": choice.get("index", 0),
            "text": choice.get("text") or fields.get("content") or "",
            "reasoning": fields.get("reasoning") or fields.get("reasoning_content") or "",
            "calls": [
                CallDelta(at, each.get("name") or None, each.get("arguments") or "") for at, each in functions
            ],
            "finish": choice.get("finish_reason"),
            "stop": stop if isinstance(stop, str) else None,
        }
        # This checks the types of what the engine has sent.
        return msgspec.convert(msgspec.to_builtins(delta), Delta)

    def restore_ids(self, event: Json, sent: Transcript) -> None:
        copy_fields(sent.first_event, event, "id", "created")

    def usage_in(self, event: Json) -> Usage | None:
        """Return the counts of tokens in an event, from its usage or from llama.cpp's timings."""
        if not (timings := event.get("timings")):
            return super().usage_in(event)
        # These are llama.cpp's counts, in which the prompt's leave out the cached ones.
        computed, cached, output = (
            token_count(timings.get(f"{n}_n")) for n in ("prompt", "cache", "predicted")
        )
        usage = Usage(computed and computed + (cached or 0), cached, output)
        usage.update(super().usage_in(event) or Usage())
        return usage

    def failure_in(self, summary: Json) -> StreamError | None:
        finishes = [choice.get("finish_reason") for choice in summary.get("choices") or ()]
        return ABORTED if "abort" in finishes or "error" in finishes else None


class ChoicesWriter(Writer):
    """Writes deltas as OpenAI's chunks and replies."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    reply_object: ClassVar[str]

    def __init__(self, request: Body, reply_id: str, model: str, pieces: Pieces) -> None:
        super().__init__(request, reply_id, model, pieces)
        options = request.get("stream_options", Json) or {}
        self._wants_usage = bool(options.get("include_usage"))
        self.wants_running_usage = bool(options.get("continuous_usage_stats"))
        self._set_head({"id": self.id_prefix + reply_id, "created": int(time.time()), "model": model})
        # By choice: the bytes before and after the text of a chunk that has nothing else.
        self._around_text: dict[int, tuple[bytes, bytes]] = {}

    def _set_head(self, head: Json) -> None:
        self._head = head
        # What every event has before its choices.
        self._start = encode_event({**head, "object": self.chunk_object, "choices": 0}).removesuffix(
            b"0}\n\n"
        )

    def resume(self, sent: Transcript) -> None:
        copy_fields(sent.first_event, self._head, *self._head)
        self._set_head(self._head)
        # The client has had the chunk that opens the choice.
        self.write(Delta(0))

    def write(self, delta: Delta, usage: Usage | None = None) -> bytes:
        return self._chunk(delta, _usage_field(usage) if usage else None)

    def end(self, last: Delta | None, usage: Usage | None, extra: Json) -> bytes:
        with_usage = _usage_field(usage) | extra if usage else extra
        chunk = self._chunk(last, with_usage if self.wants_running_usage else extra) if last else b""
        return chunk + (self._event([], with_usage) if self._wants_usage or not last else b"") + DONE_EVENT

    def whole(self, choices: Sequence[Delta], usage: Usage | None, extra: Json) -> Json:
        reply = {**self._head, "object": self.reply_object, "choices": list(map(self._whole, choices))}
        return reply | (_usage_field(usage) if usage else {}) | extra

    def _chunk(self, delta: Delta, extra: Json | None) -> bytes:
        """Return a delta's event. One with only text is put into a frame that is encoded once."""
        around = self._around_text.get(delta.index)
        if around is None:
            before, _, after = self._event([self._streamed(Delta(delta.index, "?"))]).rpartition(b'"?"')
            self._around_text[delta.index] = before, after
            return self._opening(delta.index) + self._chunk(delta, extra)
        if delta.finish or delta.reasoning or delta.calls or delta.scored or extra:
            return self._event([self._streamed(delta)], extra)
        if (text := delta.text).isascii():
            return _encode(text).join(around) if text else b""
        return on_one_line(_encode(text)).join(around)

    def _event(self, choices: list[Json], extra: Json | None = None) -> bytes:
        rest = b"," + _encode(extra)[1:] if extra else b"}"
        return on_one_line(b"%b%b%b\n\n" % (self._start, _encode(choices), rest))

    def _opening(self, index: int) -> bytes:
        return b""

    @abc.abstractmethod
    def _streamed(self, delta: Delta) -> Json: ...

    @abc.abstractmethod
    def _whole(self, delta: Delta) -> Json: ...

    def _token_text(self, token: int) -> str:
        piece = self._pieces[token]
        return piece if isinstance(piece, str) else "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _usage_field(usage: Usage) -> Json:
    prompt, output, cached = usage.prompt_tokens or 0, usage.output_tokens or 0, usage.cached_tokens
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return {"usage": counts | details}
