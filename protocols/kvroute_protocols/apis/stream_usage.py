"""Getting the token counts of a stream whose client has not asked for them, without showing them to it."""

from contextlib import suppress

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.choices import ChoicesApi
from kvroute_protocols.apis.sse import MISSHAPEN, data_of, decode_event, split_events


def ask_for_usage(api: Api, body: Body) -> bool:
    """Make a streamed request ask for its counts, and return whether that took an edit."""
    # The other APIs' streams always have them.
    if not isinstance(api, ChoicesApi) or api.takes_form or body.get("stream") is not True:
        return False
    options = body.require("stream_options", Json | None) or {}
    if options.get("include_usage"):
        return False
    # This has no effect without `include_usage`, and must not gain one.
    options.pop("continuous_usage_stats", None)
    body.set("stream_options", options | {"include_usage": True})
    return True


def without_usage(piece: bytes) -> bytes:
    """Return whole events without the one that `ask_for_usage` has added."""
    if b'"usage"' not in piece:
        return piece
    return b"".join(raw for raw in split_events(piece) if not _is_only_usage(raw))


def _is_only_usage(raw: bytes) -> bool:
    with suppress(*MISSHAPEN):
        event = decode_event(data_of(raw) or b"{}")
        return bool(event.get("usage")) and not event.get("choices")
    return False
