"""Signs of life and failures in a stream of responses, whose clients ignore comments."""

import re
from contextlib import suppress

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.events import CONTEXT_LENGTH_EXCEEDED
from kvroute_protocols.apis.keep_alive import KeepAlive
from kvroute_protocols.apis.responses.writer import OPENING_EVENTS, new_response
from kvroute_protocols.apis.sse import MISSHAPEN, data_of, decode_event, encode_event, split_events

# Inside a string the quotes would be escaped, so no text of the model's can look like this.
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number":\s*(\d+)')
_NO_REQUEST = Body(b"{}")


class ResponsesKeepAlive(KeepAlive):
    """Repeats `response.in_progress`. The client still sees one opening, one id and consecutive numbers."""

    def __init__(self, reply_id: str, model: str, first_piece: bytes, last_piece: bytes) -> None:
        sent = (event.get("response") for event in map(_decoded, split_events(first_piece)))
        self._response: Json = next(
            (each for each in sent if isinstance(each, dict) and "id" in each),
            new_response(_NO_REQUEST, reply_id, model),
        )
        self._is_opened = bool(first_piece)
        numbers = _SEQUENCE_NUMBER.findall(last_piece)
        self._next_number = int(numbers[-1]) + 1 if numbers else 0
        self.fit = self._fit

    def sign(self) -> bytes:
        kinds, self._is_opened = OPENING_EVENTS[self._is_opened :], True
        return b"".join(self._encode({"type": kind, "response": self._response}) for kind in kinds)

    def failure(self, error_reply: Json) -> bytes:
        """Return the events that end the stream with an error, in each form that clients look for."""
        error = error_reply["error"]
        # The API has the fields at the top, but the official client raises only for those under `error`.
        raised = error_reply | error | {"type": "error"}
        # Codex reads only this one. It sends the turn again unless the code says that this cannot help.
        is_final = error["type"] == "invalid_request_error" and error["code"] != CONTEXT_LENGTH_EXCEEDED
        reason = {"code": "invalid_prompt" if is_final else error["code"], "message": error["message"]}
        response = self._response | {"status": "failed", "error": reason}
        opening = b"" if self._is_opened else self.sign()
        return (
            opening + self._encode(raised) + self._encode({"type": "response.failed", "response": response})
        )

    def _fit(self, piece: bytes) -> bytes:
        return b"".join(map(self._fit_event, split_events(piece)))

    def _fit_event(self, raw: bytes) -> bytes:
        """Return an engine's event so that it continues the stream that our signs of life began."""
        if not isinstance((event := _decoded(raw)).get("type"), str):
            return raw
        if event["type"] in OPENING_EVENTS:
            return b""
        if isinstance(response := event.get("response"), dict):
            response.update(
                {name: self._response[name] for name in self._response.keys() & {"id", "created_at"}}
            )
        return self._encode(event)

    def _encode(self, event: Json) -> bytes:
        self._next_number += 1
        return encode_event(event | {"sequence_number": self._next_number - 1})


def _decoded(raw: bytes) -> Json:
    with suppress(*MISSHAPEN):
        return decode_event(data_of(raw) or b"{}")
    return {}
