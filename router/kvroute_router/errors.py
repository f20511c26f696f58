"""The error that a client gets."""

import logging

# The status that nginx logs for a client that went away. It is never sent.
CLIENT_LEFT = 499

logger = logging.getLogger(__name__)


class RequestError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.retry_after_s = retry_after_s


def unavailable(message: str, code: str) -> RequestError:
    return RequestError(503, message, code=code, retry_after_s=1)


def as_request_error(error: Exception, request_id: str) -> RequestError:
    """Our own mistakes go to the log, and the client gets the id to look for."""
    if isinstance(error, RequestError):
        return error
    logger.error("Request %s failed unexpectedly.", request_id, exc_info=error)
    return RequestError(500, f"The router failed. Its log has request {request_id}.", code="internal_error")
