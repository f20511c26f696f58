"""The errors that people see: a command's user as one line, and a client as an HTTP status."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


class RequestError(Exception):
    """A request has failed, and its client is told why in its own API's format."""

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


def first_line(error: Exception) -> str:
    """Return the first line of a library's error, to be quoted within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
