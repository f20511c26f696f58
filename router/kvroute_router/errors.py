"""The errors that a router gives for its own troubles."""

import logging

from kvroute_protocols.apis.events import CONTEXT_LENGTH_EXCEEDED
from kvroute_protocols.errors import RequestError as RequestError

# The status that nginx logs for a client that went away. It is never sent.
CLIENT_LEFT = 499

logger = logging.getLogger(__name__)


def unavailable(message: str, code: str) -> RequestError:
    """Return a 503 that asks the client to try again in a second."""
    return RequestError(503, message, code=code, retry_after_s=1)


def too_long(limit: int, need: str) -> RequestError:
    """Return the error for a request beyond the context. Clients look for its code and its first words."""
    message = f"This model's maximum context length is {limit} tokens, but {need}. Shorten the request."
    return RequestError(400, message, code=CONTEXT_LENGTH_EXCEEDED)


def as_request_error(error: Exception, request_id: str) -> RequestError:
    """Return what the client is told. Our own mistakes go to the log, and it gets the id to look for."""
    if isinstance(error, RequestError):
        return error
    logger.error("Request %s failed unexpectedly.", request_id, exc_info=error)
    return RequestError(500, f"The router failed. Its log has request {request_id}.", code="internal_error")
