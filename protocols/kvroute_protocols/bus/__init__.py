"""Publish and subscribe, at most once. Whatever uses the bus repairs its own losses."""

from collections.abc import Awaitable, Callable
from typing import Protocol

Handler = Callable[[bytes], None]
Unsubscribe = Callable[[], Awaitable[None]]

MAX_MESSAGE_BYTES = 128 * 2**20


class Bus(Protocol):
    """Carries messages between processes, or within one."""

    # Messages this process knows it has lost, going out or coming in.
    dropped: int

    @property
    def connected(self) -> bool:
        """False too while there is a `refusal`."""

    @property
    def refusal(self) -> str | None:
        """The server's words, which name the subject, while it denies this process one that it uses."""

    def publish(self, subject: str, payload: bytes) -> None:
        """Send without waiting. A subject's messages keep their order; while disconnected they are lost."""

    async def subscribe(self, subject: str, handler: Handler) -> Unsubscribe:
        """Call `handler`, on the event loop, with each message. `*` in `subject` matches one token."""

    async def close(self) -> None:
        """Send what is waiting, if that is quickly possible, and disconnect."""
