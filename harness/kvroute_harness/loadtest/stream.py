"""Reading one streamed completion, chat, message or response, from bytes as they come."""

from kvroute_harness.measures import RequestResult
from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.delta import Usage
from kvroute_protocols.apis.events import Stage, StreamError, error_in_reply
from kvroute_protocols.apis.sse import DONE, MISSHAPEN, EventBuffer, data_of, decode_event, split_events

MAX_EVENT_BYTES = 2**22
_MAX_LABEL_CHARS = 40
_MAX_MESSAGE_CHARS = 300


class ReplyError(Exception):
    """A request has failed. `label` is what such errors are counted by."""

    def __init__(self, label: str, message: str, status: int | None = None) -> None:
        super().__init__(" ".join(message.split())[:_MAX_MESSAGE_CHARS])
        self.label = label[:_MAX_LABEL_CHARS]
        self.status = status

    @classmethod
    def of(cls, error: StreamError, status: int | None = None) -> "ReplyError":
        """Return the error for what a server has reported, with an HTTP `status` or inside a stream."""
        return cls(f"{status or 'stream'} {error.code or ''}".strip(), error.message, status)

    @classmethod
    def from_body(cls, body: bytes, status: int) -> "ReplyError":
        return cls.of(error_in_reply(status, body), status)


class ReplyReader:
    """Fills in a result. Until usage arrives, each event with output counts as one token."""

    def __init__(self, api: Api, result: RequestResult) -> None:
        self._api, self._result = api, result
        self._buffer = EventBuffer()
        self._usage = Usage()
        self._last_token_at_s: float | None = None
        self._finished = False

    def feed(self, data: bytes, now_s: float) -> None:
        self._read(self._buffer.feed(data), now_s)
        if len(self._buffer.held) > MAX_EVENT_BYTES:
            raise ReplyError("bad_stream", f"An event is over {MAX_EVENT_BYTES} bytes long.")

    def finish(self, now_s: float) -> None:
        """Complete the result once the body has ended, or raise ReplyError if the reply is not whole."""
        self._read(self._buffer.flush(), now_s)
        result, usage = self._result, self._usage
        if result.first_token_at_s is None:
            raise ReplyError("no_tokens", "The reply was not a stream of tokens.")
        if not self._finished:
            raise ReplyError("cut_short", "The stream ended before its reply did.")
        result.input_tokens = usage.prompt_tokens or result.input_tokens
        result.output_tokens = usage.output_tokens or result.output_tokens
        result.cached_tokens, result.ended_at_s = usage.cached_tokens, self._last_token_at_s

    def _read(self, events: bytes, now_s: float) -> None:
        for data in filter(None, map(data_of, split_events(events))):
            try:
                self._on_event(data, now_s)
            except MISSHAPEN as error:
                raise ReplyError("bad_stream", f"An event does not fit the API: {error}.") from None

    def _on_event(self, data: bytes, now_s: float) -> None:
        """Note an event's usage, whether it ends the reply, and the time of any token in it."""
        if data == DONE:
            self._finished = True
            return
        api, event = self._api, decode_event(data)
        if isinstance(stage := api.stage_of(event), StreamError):
            raise ReplyError.of(stage)
        if usage := api.usage_in(event):
            self._usage.update(usage)
        if self._finished:
            return
        ends_choice = stage is Stage.FRAMING and api.ends_choice(event)
        self._finished = ends_choice or stage is Stage.LAST
        # An event that ends the choice or has usage may or may not have a token too.
        has_output = stage is Stage.OUTPUT
        if ends_choice or (has_output and usage):
            has_output = not all(part.is_marker for part in api.parts_of(event))
        # A last event comes after the last token, so it marks a time only if no token had any text.
        if has_output or ends_choice or (self._finished and self._last_token_at_s is None):
            self._result.output_tokens += has_output
            self._last_token_at_s = now_s
            if self._result.first_token_at_s is None:
                self._result.first_token_at_s = now_s
