"""The bus within one process."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable

from kvroute_protocols.bus import Handler, Unsubscribe

# Given a subject and a payload, the delay in seconds of each copy to deliver: none drops it, two repeat it.
Faults = Callable[[str, bytes], Iterable[float]]


class MemoryBus:
    """A Bus whose subscribers are all in this process."""

    connected = True
    refusal = None
    dropped = 0

    def __init__(self) -> None:
        self.faults: Faults | None = None
        self._handlers: defaultdict[str, list[Handler]] = defaultdict(list)

    @property
    def subscriptions(self) -> int:
        return sum(map(len, self._handlers.values()))

    def publish(self, subject: str, payload: bytes) -> None:
        loop = asyncio.get_running_loop()
        for delay_s in (0,) if self.faults is None else self.faults(subject, payload):
            if delay_s:
                loop.call_later(delay_s, self._deliver, subject, payload)
            else:
                loop.call_soon(self._deliver, subject, payload)

    def _deliver(self, subject: str, payload: bytes) -> None:
        # The namespace is the only token that anyone matches with a wildcard.
        product, _, rest = subject.split(".", 2)
        for pattern in (subject, f"{product}.*.{rest}"):
            for handler in self._handlers.get(pattern, ()):
                handler(payload)

    async def subscribe(self, subject: str, handler: Handler) -> Unsubscribe:
        """Give the subject's messages to `handler`, and return the function that ends this."""
        self._handlers[subject].append(handler)

        async def unsubscribe() -> None:
            self._handlers[subject].remove(handler)
            if not self._handlers[subject]:
                del self._handlers[subject]

        return unsubscribe

    async def close(self) -> None:
        """Nothing is buffered, and others in the process may still be using the bus."""
