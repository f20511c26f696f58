"""Anthropic's messages."""

from collections.abc import Iterator

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.chat import CHAT, EXAMPLE_MESSAGES
from kvroute_protocols.apis.delta import Usage, token_count
from kvroute_protocols.apis.events import (
    ABORTED,
    CONTEXT_LENGTH_EXCEEDED,
    Part,
    Stage,
    StreamError,
    error_in,
    parts_in,
)
from kvroute_protocols.apis.keep_alive import KeepAlive
from kvroute_protocols.apis.messages.converter import MessagesConverter
from kvroute_protocols.apis.messages.schema import CountTokensRequest, MessagesRequest
from kvroute_protocols.apis.messages.writer import ANSWER_KEY, MessageWriter
from kvroute_protocols.apis.sse import encode_event
from kvroute_protocols.errors import RequestError

_STAGES = {"content_block_delta": Stage.OUTPUT, "message_stop": Stage.LAST, "ping": Stage.KEEP_ALIVE}
_ERROR_STATUSES = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 503}
_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}

# Claude Code shortens its conversation only after an error with these words.
_TOO_LONG = "prompt is too long"


class _Pings(KeepAlive):
    """Keeps a stream alive with the API's own event for that, which may come at any point."""

    _sign = encode_event({"type": "ping"})


class MessagesApi(Api):
    """Continues a conversation, with a reply that is a list of content blocks."""

    schema: type = MessagesRequest
    limit_fields = ("max_tokens",)
    stop_field = "stop_sequences"
    converter = MessagesConverter
    writer: type[MessageWriter] | None = MessageWriter
    resumes_through = CHAT
    keep_alive = _Pings
    rewords_too_long = True
    output_signs = (b"block_delta\n",)
    answer_key = ANSWER_KEY
    summary_fields = ("type", "usage", "stop_reason")

    def stage_of(self, event: Json) -> Stage | StreamError:
        """Return the stage of the stream that an event belongs to, or the error that it stands for."""
        kind, delta = event["type"], event.get("delta") or {}
        if kind == "error":
            error = error_in(event["error"])
            return StreamError(
                _ERROR_STATUSES.get(event["error"].get("type"), 500), error.message, error.code
            )
        if kind == "message_delta" and not delta.get("stop_reason"):
            return ABORTED
        # A thinking block's signature is part of closing it.
        return Stage.FRAMING if "signature" in delta else _STAGES.get(kind, Stage.FRAMING)

    def parts_of(self, event: Json) -> Iterator[Part]:
        block, delta = (0, event.get("index")), event.get("delta") or {}
        if event["type"] == "content_block_delta":
            yield from parts_in(block, delta, "text", "thinking", "partial_json")
            yield from parts_in(block, delta, "signature", is_marker=True)
        else:
            yield Part((*block, event["type"]), event, "type", is_marker=True)
            yield from parts_in(block, event.get("content_block") or {}, "name")

    def usage_in(self, event: Json) -> Usage | None:
        """Return the counts of tokens in an event, with the cached ones included in the prompt's."""
        if not (usage := event.get("message", event).get("usage")):
            return None
        # The input's count leaves out what was read from the cache or written to it.
        uncached, read, written = (
            token_count(usage.get(f"{kind}input_tokens")) for kind in ("", "cache_read_", "cache_creation_")
        )
        prompt = None if uncached is None else uncached + (read or 0) + (written or 0)
        return Usage(prompt, read, token_count(usage.get("output_tokens")))

    def may_be_aborted(self, event: Json) -> bool:
        return bool(event.get("delta", event).get("stop_reason") == "end_turn")

    def failure_in(self, summary: Json) -> StreamError | None:
        # vLLM has no name for an abort here, and leaves the reason out.
        return ABORTED if summary.get("type") == "message" and not summary.get("stop_reason") else None

    def error_reply(self, error: RequestError) -> Json:
        detail = super().error_reply(error)["error"]
        detail["type"] = _ERROR_TYPES.get(
            error.status, "api_error" if error.status >= 500 else detail["type"]
        )
        if error.code == CONTEXT_LENGTH_EXCEEDED:
            detail["message"] = f"{_TOO_LONG}: {error.message}"
        return {"type": "error", "error": detail}


class CountTokensApi(MessagesApi):
    """Counts the tokens of a conversation."""

    schema = CountTokensRequest
    runs_model = False
    writer = None

    def count_reply(self, prompt_tokens: int) -> Json:
        return {"input_tokens": prompt_tokens}


MESSAGES = MessagesApi(
    "/v1/messages", "Continue a chat, in Anthropic's format", {"messages": EXAMPLE_MESSAGES, "max_tokens": 16}
)
COUNT_TOKENS = CountTokensApi(
    "/v1/messages/count_tokens",
    "Count a chat's tokens, in Anthropic's format",
    {"messages": EXAMPLE_MESSAGES},
)
MESSAGES.counted_by = COUNT_TOKENS
