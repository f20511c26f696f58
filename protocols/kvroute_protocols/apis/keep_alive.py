"""What the router adds to a stream of its own accord: signs of life in a silence, and a failure."""

from collections.abc import Callable

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.sse import encode_event


class KeepAlive:
    """Adds to one stream. It is made only when first needed, so a stream that flows never pays for it."""

    _sign = b": waiting\n\n"
    # Set where what we add changes the events that follow. It then gets each further piece of the stream.
    fit: Callable[[bytes], bytes] | None = None

    def __init__(self, reply_id: str, model: str, first_piece: bytes, last_piece: bytes) -> None:
        """Take up a stream from the first and the last piece that its client has had, which may be empty."""

    def sign(self) -> bytes:
        """Return events that add nothing to the reply, but that the API's clients count as activity."""
        return self._sign

    def failure(self, error_reply: Json) -> bytes:
        """Return the last events of a stream that has failed with this error."""
        return encode_event(error_reply)
