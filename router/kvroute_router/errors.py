"""The error that a client gets."""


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
