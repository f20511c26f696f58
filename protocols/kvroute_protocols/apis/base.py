"""What kvroute needs to know of one API. The defaults describe a route that is only passed on."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.conversion import Converter, Turn
from kvroute_protocols.apis.delta import Delta, Usage, token_count
from kvroute_protocols.apis.events import Key, Part, Stage, StreamError, Transcript, error_in
from kvroute_protocols.apis.keep_alive import KeepAlive
from kvroute_protocols.apis.schema import ChatRequest, CompletionRequest, Limit
from kvroute_protocols.apis.sse import MISSHAPEN
from kvroute_protocols.apis.writer import Writer
from kvroute_protocols.errors import RequestError

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Api:
    """A route that reaches a model. Each subclass's docstring describes its route in /docs."""

    # The type of its body in /docs.
    schema: Any = Json
    # False for a route that only tokenizes, which takes no cache and is billed to nobody.
    runs_model = True
    # Its body is a multipart form instead of JSON.
    takes_form = False
    # With API keys, only an admin's may use it.
    admin_only = False
    # The object that holds the sampling options, where they are not at the top of the body.
    options_field: str | None = None
    # The fields that limit the reply's tokens, of which the first that is given counts; and the default.
    limit_fields: tuple[str, ...] = ()
    default_limit: int | None = None
    stop_field = "stop"
    # Set where the prompt is a conversation.
    converter: type[Converter] | None = None
    # Set where kvroute can write the replies itself: for its own workers, and for a resumed stream.
    writer: type[Writer] | None = None
    # Set where a stream is resumed through another API, whose events give the engine's token ids.
    resumes_through: "Api | None" = None
    # Whether a request with `stream` gets server-sent events, and what adds ours to them.
    streams_events = True
    keep_alive: type[KeepAlive] = KeepAlive
    # Its clients would not understand an engine's own refusal of a prompt that is too long.
    rewords_too_long = False
    # The API that takes the same request, and answers with the length of its prompt.
    counted_by: "Api | None" = None
    # One of these is in each event that is nothing but output, and in no other.
    output_signs: tuple[bytes, ...] = ()
    # Where the answer is in a reply that has nothing else, and where reasoning can be before it.
    answer_key: Key = ()
    reasoning_keys: tuple[Key, ...] = ()
    # The fields of a whole reply that `usage_in` and `stage_of` need.
    summary_fields: tuple[str, ...] = ("usage",)

    def __init__(self, path: str, title: str, example: Json) -> None:
        """Describe the route at `path` with a title and an example request for /docs."""
        self.path, self.title, self.example = path, title, example

    # Requests

    def read_body(self, data: bytes, headers: Iterable[tuple[bytes, bytes]]) -> Body:
        """Return the request as it is to be served, or raise RequestError if it cannot be read."""
        return Body(data)

    def options_in(self, body: Body) -> Body:
        """Return the object that holds the request's sampling options."""
        if self.options_field is None:
            return body
        return Body(msgspec.json.encode(body.get(self.options_field, dict[str, msgspec.Raw]) or {}))

    def plain_prompts(self, body: Body) -> Sequence[str | list[int]]:
        """Return the prompts of a request that gives them as text or as token ids."""
        return ()

    def limit_in(self, body: Body) -> tuple[str, int] | None:
        """Return the field that limits the reply's tokens, and its value."""
        options = self.options_in(body) if self.options_field else body
        for name in self.limit_fields:
            if name in options.fields and (limit := options.get(name, Limit)):
                return name, int(limit)
        return None

    def set_limit(self, body: Body, limit: int) -> None:
        """Limit the reply's tokens."""
        (options := self.options_in(body)).set(self.limit_fields[0], limit)
        if self.options_field is not None:
            body.set(self.options_field, options.fields)

    def fill_defaults(self, body: Body, defaults: Json) -> None:
        """Add the fields of --template-file that the request leaves out, if they are meant for this API."""

    def is_stored(self, body: Body) -> bool:
        """Return whether the server keeps the reply, so that a later request can continue from it."""
        return False

    def previous_id(self, body: Body) -> str | None:
        """Return the id of the stored reply that this request continues."""
        return None

    def stored_part(self, event: Json) -> Json:
        """Return a stored reply's `id`, `status` and `output`, from an event or from the whole reply."""
        return {}

    def generation(
        self, body: Body, earlier: Sequence[Turn]
    ) -> tuple[ChatRequest | CompletionRequest, list[str]]:
        """Return the request as our own workers take it, and the names of what it has that they ignore."""
        assert self.converter is not None
        body.decode(self.schema)
        return self.converter().for_own_workers(body, earlier)

    def count_reply(self, prompt_tokens: int) -> Json:
        """Return the answer to a request that only asks how long its prompt is."""
        raise NotImplementedError

    # Events. Each of these may raise one of MISSHAPEN for an event that is not of this API.

    def stage_of(self, event: Json) -> Stage | StreamError:
        """Return what the event does in its stream, or the failure that it reports."""
        return error_in(event["error"]) if event.get("error") else Stage.OUTPUT

    def parts_of(self, event: Json) -> Iterable[Part]:
        """Return the texts, lists and markers that the event adds to the reply."""
        return ()

    def ends_choice(self, event: Json) -> bool:
        """Return whether the stream may end after this event without a last one, as some servers' do."""
        return False

    def delta_in(self, event: Json) -> Delta | None:
        """Return what the event adds to the first choice that it has."""
        raise NotImplementedError

    def restore_ids(self, event: Json, sent: Transcript) -> None:
        """Give a later engine's event the ids and the time of the events that the client has had."""

    def usage_in(self, event: Json) -> Usage | None:
        """Return the token counts that an event or a whole reply states."""
        if not (usage := event.get("usage")):
            return None
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Usage(*map(token_count, (usage.get("prompt_tokens"), cached, usage.get("completion_tokens"))))

    def may_be_aborted(self, event: Json) -> bool:
        """Return whether this event or whole reply ends as one does that an engine aborted in silence."""
        return False

    def failure_in(self, summary: Json) -> StreamError | None:
        """Return the failure that a whole reply with the status 200 reports."""
        return None

    def summary_of(self, piece: bytes) -> Json:
        """Decode a whole reply's `summary_fields`, or only the usage from the last piece of a huge one."""
        with suppress(*MISSHAPEN):
            fields: Mapping[str, msgspec.Raw] = _split_fields(piece)
            return {name: msgspec.json.decode(fields[name]) for name in self.summary_fields if name in fields}
        with suppress(*MISSHAPEN):
            start = piece.index(b"{", piece.rindex(b'"usage"'))
            return {"usage": json.JSONDecoder().raw_decode(piece[start:].decode())[0]}
        return {}

    # Errors

    def error_reply(self, error: RequestError) -> Json:
        """Return the body that goes with the error's status."""
        kind = _ERROR_TYPES.get(
            error.status, "invalid_request_error" if error.status < 500 else "server_error"
        )
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
