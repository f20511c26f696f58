"""How a call ended for its client. The metrics, the dashboard and `kvroute status` all count by this."""

from typing import Literal, get_args

import msgspec

from kvroute_router.errors import CLIENT_LEFT
from kvroute_router.pipeline.request.caller import Caller

CallOutcome = Literal["success", "rejected", "error", "cancelled"]
CALL_OUTCOMES: tuple[CallOutcome, ...] = get_args(CallOutcome)

_MAX_NAME_CHARS = 128
# By error code, as the end of a sentence. An error's own message may quote the client, so it is not kept.
MEANINGS = {
    "no_workers": "no worker was ready",
    "no_prefill_workers": "no prefill worker was ready",
    "no_tokenizer": "the model's tokenizer could not be loaded",
    "busy": "every worker was over a busy threshold",
    "queue_full": "the router's queue was full",
    "queue_timeout": "no worker had room within the queue's time limit",
    "overloaded": "requests came faster than the workers could serve them",
    "shutting_down": "the router was shutting down",
    "internal_error": "the router itself failed, as its log explains",
    "engine_error": "the engine answered with an error",
    "worker_gone": "the worker went silent, or its connection broke",
    "worker_engine": "the worker reported an error",
    "worker_busy": "the worker had no room",
    "worker_draining": "the worker was stopping",
    "rate_limit_exceeded": "the key had too many requests open, or its tenant no tokens left",
    "invalid_api_key": "the API key was missing or wrong",
    "admin_only": "the request needs an admin key",
    "model_not_found": "the model is not served here",
    "model_not_allowed": "the key may not use the model",
    "context_length_exceeded": "the request was longer than the context",
    "body_too_large": "the body was over the size limit",
    "body_timeout": "the body did not arrive in time",
    "memory_full": "other requests had taken the memory for bodies",
    "headers_too_large": "the headers were over the size limit",
    "header_timeout": "the headers did not arrive in time",
    "reply_timeout": "the client stopped reading its reply",
    "too_many_connections": "the router was at its limit of connections",
    "out_of_descriptors": "the router was at its limit of open files",
    "invalid_http": "what the client sent was not HTTP",
    "invalid_request": "the request was not valid",
}


class Call(msgspec.Struct, kw_only=True, gc=False):
    """One call to a route that reaches a model, whether or not it got that far."""

    # Either is empty if the call was refused before it could be read.
    request_id: str
    path: str
    # For a stream that broke, the status that its last event stands for.
    status: int
    code: str | None = None
    streamed: bool = False
    # This is None if the call was refused before its key was accepted.
    caller: Caller | None = None
    # The first piece of its reply, which has the reply's own id.
    opening: bytes = b""

    @property
    def outcome(self) -> CallOutcome:
        if self.status == CLIENT_LEFT:
            return "cancelled"
        return "success" if self.status < 400 else "rejected" if self.status < 500 else "error"

    @property
    def model(self) -> str:
        """The name of the served model that it asked for, or an empty string."""
        return self.caller.model if self.caller else ""

    @property
    def unknown_model(self) -> str:
        """The start of the name that it asked for, if no such model is served. It is the client's text."""
        is_unknown = self.code in ("model_not_found", "model_not_allowed")
        return self.caller.asked_model[:_MAX_NAME_CHARS] if self.caller and is_unknown else ""

    @property
    def tenant(self) -> str:
        return self.caller.tenant if self.caller else ""

    @property
    def reason(self) -> str | None:
        """The error code that says why it was not served. It is None if it was, or if its client left."""
        if self.status < 400 or self.status == CLIENT_LEFT:
            return None
        return self.code or ("invalid_request" if self.status < 500 else "internal_error")


def meaning_of(code: str) -> str:
    """Return what an error code means, as a clause that can follow "because"."""
    return MEANINGS.get(code) or f"the error was {code}"
