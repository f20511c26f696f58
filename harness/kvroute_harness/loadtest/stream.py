"""Reading one streamed completion, chat, message or response, from bytes as they come."""

from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from kvroute_harness.measures import RequestResult

MAX_EVENT_BYTES = 2**22
_MAX_LABEL_CHARS = 40
_MAX_MESSAGE_CHARS = 300
# The finish reasons with which vLLM and SGLang end a reply that failed.
_GIVEN_UP = ("abort", "error")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")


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
    # Responses and messages. The input of a message leaves out what was read from the cache or put there.
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: PromptDetails | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Whole(msgspec.Struct, gc=False):
    usage: Usage | None = None
    error: Any = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None
    # Responses and messages name their events, and some of these hold the whole reply so far.
    type: Any = None
    response: _Whole | None = None
    message: _Whole | str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class ReplyReader:
    """Fills in a result. Until usage arrives, each event with output counts as one token."""

    def __init__(self, result: RequestResult) -> None:
        self._result = result
        self._unfinished_line = b""
        self._usage = Usage()
        self._last_token_at_s: float | None = None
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
        apart = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        result.input_tokens = usage.prompt_tokens or (usage.input_tokens or 0) + apart or result.input_tokens
        result.output_tokens = usage.completion_tokens or usage.output_tokens or result.output_tokens
        details = usage.prompt_tokens_details or usage.input_tokens_details
        result.cached_tokens = details.cached_tokens if details else usage.cache_read_input_tokens
        result.ended_at_s = self._last_token_at_s

    def _on_event(self, data: bytes, now_s: float) -> None:
        if data in (b"[DONE]", b""):
            self._finished |= bool(data)
            return
        try:
            event = _decode_event(data)
        except (ValueError, RecursionError) as error:
            raise ReplyError("bad_stream", f"An event fits none of the APIs: {error}.") from None
        whole = event.response or (event.message if isinstance(event.message, _Whole) else None)
        if event.error or "error" in (event.object, event.type):
            raise ReplyError.from_body(data)
        if event.type == "response.failed":
            raise ReplyError.from_body(msgspec.json.encode((whole and whole.error) or "The response failed."))
        if usage := event.usage or (whole and whole.usage):
            # A message's last event may count only its output.
            counts = {name: count for name, count in asdict(usage).items() if count is not None}
            self._usage = replace(self._usage, **counts)
        if self._finished:
            return
        if event.choices:
            self._on_choice(event.choices[0], now_s)
        elif event.type in _LAST_EVENTS:
            self._finished = True
            # It comes after the last token, so it marks a time only if no token had any text.
            if self._last_token_at_s is None:
                self._on_output(0, now_s)
        elif event.type == "content_block_delta" or str(event.type).endswith(".delta"):
            self._on_output(1, now_s)

    def _on_choice(self, choice: _Choice, now_s: float) -> None:
        if choice.finish_reason in _GIVEN_UP:
            raise ReplyError(f"stream {choice.finish_reason}", "The server gave the request up.")
        delta = choice.delta
        # A chat opens with an event that has only the role, which some servers send before any prefill.
        has_output = delta is None or bool(
            delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls
        )
        self._finished = bool(choice.finish_reason)
        if has_output or self._finished:
            self._on_output(has_output, now_s)

    def _on_output(self, tokens: int, now_s: float) -> None:
        self._result.output_tokens += tokens
        self._last_token_at_s = now_s
        if self._result.first_token_at_s is None:
            self._result.first_token_at_s = now_s
