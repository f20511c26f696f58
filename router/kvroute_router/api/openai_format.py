"""Deltas as OpenAI's chunks and replies."""

import abc
import random
import string
import time
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from kvroute_router.pipeline.forward.continuation.events import on_one_line
from kvroute_router.pipeline.request.delta import Delta, ScoredToken
from kvroute_router.text.detokenizer import Pieces

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
# What OpenAI reports for an impossible token, since JSON has no infinity.
_LOWEST_LOGPROB = -9999.0
_encode = msgspec.json.Encoder().encode


def event(value: object) -> bytes:
    return on_one_line(b"data: %b\n\n" % _encode(value))


class Formatter(abc.ABC):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    reply_object: ClassVar[str]

    def __init__(self, request_id: str, model: str, pieces: Pieces) -> None:
        self._head = {"id": self.id_prefix + request_id, "created": int(time.time()), "model": model}
        self._pieces = pieces
        # What every event has before its choices.
        self._start = event({**self._head, "object": self.chunk_object, "choices": 0}).removesuffix(b"0}\n\n")
        # By choice: the bytes before and after the text of a chunk that has nothing else.
        self._around_text: dict[int, tuple[bytes, bytes]] = {}

    def chunk(self, delta: Delta, extra: Json | None = None) -> bytes:
        """Nothing for a delta that has nothing to say. `extra` joins the top level."""
        around = self._around_text.get(delta.index)
        if around is None:
            before, _, after = self._event([self._streamed(Delta(delta.index, "?"))]).rpartition(b'"?"')
            self._around_text[delta.index] = before, after
            return self._opening(delta.index) + self.chunk(delta, extra)
        if delta.finish or delta.reasoning or delta.calls or delta.scored or extra:
            return self._event([self._streamed(delta)], extra)
        if (text := delta.text).isascii():
            return _encode(text).join(around) if text else b""
        return on_one_line(_encode(text)).join(around)

    def closing_chunk(self, extra: Json) -> bytes:
        return self._event([], extra)

    def reply(self, choices: Sequence[Delta], extra: Json) -> Json:
        return {
            **self._head,
            "object": self.reply_object,
            "choices": list(map(self._whole, choices)),
            **extra,
        }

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


class ChatFormatter(Formatter):
    id_prefix, chunk_object, reply_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def _opening(self, index: int) -> bytes:
        return self._event([self._choice(Delta(index), delta={"role": "assistant", "content": ""})])

    def _streamed(self, delta: Delta) -> Json:
        fields = self._fields(delta)
        for call, call_delta in zip(fields.get("tool_calls", ()), delta.calls, strict=True):
            call["index"] = call_delta.index
        return self._choice(delta, delta=fields)

    def _whole(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": None if delta.calls else "", **self._fields(delta)}
        return self._choice(delta, message=message)

    def _choice(self, of: Delta, **body: Json) -> Json:
        logprobs = {"content": list(map(self._logprobs, of.scored))} if of.scored else None
        return {"index": of.index, **body, "logprobs": logprobs, "finish_reason": of.finish}

    def _fields(self, delta: Delta) -> Json:
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            # Clients know it by one name or the other.
            fields["reasoning"] = fields["reasoning_content"] = delta.reasoning
        if delta.calls:
            fields["tool_calls"] = [
                {"function": {"arguments": call.arguments}}
                if call.name is None
                else {
                    "id": _new_call_id(),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in delta.calls
            ]
        return fields

    def _logprobs(self, scored: ScoredToken) -> Json:
        assert scored.scores is not None
        top = [self._logprob(*alternative) for alternative in scored.scores.top]
        return {**self._logprob(scored.token, scored.scores.logprob), "top_logprobs": top}

    def _logprob(self, token: int, logprob: float) -> Json:
        piece = self._pieces[token]
        return {
            "token": self._token_text(token),
            "logprob": max(_LOWEST_LOGPROB, logprob),
            "bytes": list(piece.encode() if isinstance(piece, str) else piece),
        }


def _new_call_id() -> str:
    # Nine letters and digits, since Mistral's templates refuse any other id when it comes back.
    return "".join(random.choices(string.ascii_letters + string.digits, k=9))


class CompletionFormatter(Formatter):
    id_prefix, chunk_object, reply_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request_id: str, model: str, pieces: Pieces) -> None:
        super().__init__(request_id, model, pieces)
        self._offsets: dict[int, int] = {}

    def _streamed(self, delta: Delta) -> Json:
        logprobs = self._logprobs(delta) if delta.scored else None
        return {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _whole(self, delta: Delta) -> Json:
        return self._streamed(delta)

    def _logprobs(self, delta: Delta) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        offset = self._offsets.get(delta.index, 0)
        for scored in delta.scored:
            token, scores, piece = scored.token, scored.scores, self._pieces[scored.token]
            top = scores and {
                self._token_text(candidate): max(_LOWEST_LOGPROB, logprob)
                for candidate, logprob in (*scores.top, (token, scores.logprob))
            }
            result["tokens"].append(self._token_text(token))
            result["token_logprobs"].append(scores and max(_LOWEST_LOGPROB, scores.logprob))
            result["top_logprobs"].append(top)
            result["text_offset"].append(offset)
            # A character that is split over tokens counts where it starts.
            offset += len(piece) if isinstance(piece, str) else sum(byte & 0xC0 != 0x80 for byte in piece)
        self._offsets[delta.index] = offset
        return result
