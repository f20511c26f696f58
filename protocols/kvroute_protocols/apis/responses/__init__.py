"""OpenAI's responses."""

from collections.abc import Iterable, Iterator

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.chat import CHAT, EXAMPLE_MESSAGES
from kvroute_protocols.apis.delta import Usage, token_count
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
from kvroute_protocols.apis.responses.converter import ResponsesConverter
from kvroute_protocols.apis.responses.keep_alive import ResponsesKeepAlive
from kvroute_protocols.apis.responses.schema import ResponsesRequest
from kvroute_protocols.apis.responses.tool_items import move_tool_items
from kvroute_protocols.apis.responses.writer import (
    ANSWER_KEY,
    ITEM_ADDED,
    OPENING_EVENTS,
    ResponseWriter,
    item_sent,
)


class ResponsesApi(Api):
    """Continues a conversation, with a reply that is a list of items and that the server may store."""

    schema = ResponsesRequest
    limit_fields = ("max_output_tokens",)
    converter = ResponsesConverter
    writer = ResponseWriter
    resumes_through = CHAT
    keep_alive = ResponsesKeepAlive
    output_signs = (b".delta\n",)
    answer_key = ANSWER_KEY
    summary_fields = ("id", "status", "output", "usage", "error")

    def read_body(self, data: bytes, headers: Iterable[tuple[bytes, bytes]]) -> Body:
        move_tool_items(body := Body(data))
        return body

    def is_stored(self, body: Body) -> bool:
        return body.get("store", bool) is not False

    def previous_id(self, body: Body) -> str | None:
        previous: str | None = body.require("previous_response_id", str | None)
        return previous

    def stored_part(self, event: Json) -> Json:
        response: Json = event.get("response", event)
        return response

    def stage_of(self, event: Json) -> Stage | StreamError:
        """Return the stage of the stream that an event belongs to, or the error that it stands for."""
        kind, response = event["type"], event.get("response") or {}
        if kind in ("error", "response.failed"):
            return error_in(response.get("error") or event.get("error") or event)
        if failure := self.failure_in(response):
            return failure
        if kind in ("response.completed", "response.incomplete"):
            return Stage.LAST
        is_framing = kind.endswith((".added", ".done")) or kind in OPENING_EVENTS
        return Stage.FRAMING if is_framing else Stage.OUTPUT

    def parts_of(self, event: Json) -> Iterator[Part]:
        """Yield an event's piece of output, or else a marker that stands for the event itself."""
        key = (0, event["type"], *map(event.get, ("output_index", "content_index", "summary_index")))
        if "delta" in event:
            if event["delta"]:
                yield Part(key, event, "delta")
            return
        yield Part(key, event, "type", is_marker=True)
        if event["type"] == ITEM_ADDED:
            yield from parts_in(key, event["item"], "name")

    def restore_ids(self, event: Json, sent: Transcript) -> None:
        response, index = event.get("response", {}), event.get("output_index")
        copy_fields(sent.first_event.get("response", {}), response, "id", "created_at")
        for number, item in [*enumerate(response.get("output") or ()), (index, event.get("item", {}))]:
            copy_fields(item_sent(sent, number), item, "id", "call_id")
        if "item_id" in event:
            event["item_id"] = item_sent(sent, index).get("id", event["item_id"])

    def usage_in(self, event: Json) -> Usage | None:
        if not (usage := self.stored_part(event).get("usage")):
            return None
        cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
        return Usage(*map(token_count, (usage.get("input_tokens"), cached, usage.get("output_tokens"))))

    def may_be_aborted(self, event: Json) -> bool:
        return self.stored_part(event).get("status") == "completed"

    def failure_in(self, summary: Json) -> StreamError | None:
        return ABORTED if summary.get("status") in ("cancelled", "failed") else None


RESPONSES = ResponsesApi(
    "/v1/responses", "Create a response", {"input": EXAMPLE_MESSAGES, "max_output_tokens": 16}
)
