"""Reading one streamed reply of OpenAI's, from bytes as they come."""

from typing import Any

import msgspec

from kvroute_harness.measures import RequestResult

MAX_EVENT_BYTES = 2**22
_MAX_LABEL_CHARS = 40
_MAX_MESSAGE_CHARS = 300
# The finish reasons with which vLLM and SGLang end a reply that failed.
_GIVEN_UP = ("abort", "error")


class ReplyError(Exception):
    """`label` is what errors are counted by."""

    def __init__(self, label: str, message: str, status: int | None = None) -> None:
        super().__init__(" ".join(message.split())[:_MAX_MESSAGE_CHARS])
        self.label = label[:_MAX_LABEL_CHARS]
        self.status = status

    @classmethod
    def from_body(cls, body: bytes, status: int | None = None) -> "ReplyError":
        """Servers put the error object at the top or under `error`, or send a page."""
        try:
            error = msgspec.json.decode(body)
        except (ValueError, RecursionError):
            error = body.decode(errors="replace")
        error = error.get("error", error) if isinstance(error, dict) else error
        code, message = (
            (error.get("code"), error.get("message", error)) if isinstance(error, dict) else ("", error)
        )
        label = f"{status or 'stream'} {code}" if code and isinstance(code, str) else str(status or "stream")
        return cls(label, str(message), status)


class _Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None


class PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class ReplyReader:
    """Fills in a result. Until usage arrives, each event with output counts as one token."""

    def __init__(self, result: RequestResult) -> None:
        self._result = result
        self._unfinished_line = b""
        self._usage: Usage | None = None
        self._finished = False

    def feed(self, data: bytes, now_s: float) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        if len(self._unfinished_line) > MAX_EVENT_BYTES:
            raise ReplyError("bad_stream", f"An event is over {MAX_EVENT_BYTES} bytes long.")
        for line in lines:
            if line.startswith(b"data:"):
                self._on_event(line[5:].strip(), now_s)

    def finish(self, now_s: float) -> None:
        self.feed(b"\n", now_s)
        result, usage = self._result, self._usage
        if result.first_token_at_s is None:
            raise ReplyError("no_tokens", "The reply was not a stream of tokens.")
        if not self._finished:
            raise ReplyError("cut_short", "The stream ended before its reply did.")
        if usage is not None:
            result.input_tokens = usage.prompt_tokens or result.input_tokens
            result.output_tokens = usage.completion_tokens or result.output_tokens
            if usage.prompt_tokens_details is not None:
                result.cached_tokens = usage.prompt_tokens_details.cached_tokens

    def _on_event(self, data: bytes, now_s: float) -> None:
        if data in (b"[DONE]", b""):
            self._finished |= bool(data)
            return
        try:
            event = _decode_event(data)
        except (ValueError, RecursionError) as error:
            raise ReplyError("bad_stream", f"An event is not one of OpenAI's: {error}.") from None
        if event.error or event.object == "error":
            raise ReplyError.from_body(data)
        self._usage = event.usage or self._usage
        if not event.choices or self._finished:
            return
        choice, result = event.choices[0], self._result
        if choice.finish_reason in _GIVEN_UP:
            raise ReplyError(f"stream {choice.finish_reason}", "The server gave the request up.")
        delta = choice.delta
        # A chat opens with an event that has only the role, which some servers send before any prefill.
        has_output = delta is None or bool(
            delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls
        )
        self._finished = bool(choice.finish_reason)
        if has_output or self._finished:
            result.output_tokens += has_output
            result.ended_at_s = now_s
            if result.first_token_at_s is None:
                result.first_token_at_s = now_s
