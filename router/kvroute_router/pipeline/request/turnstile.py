"""Spreads a mass event over many turns of the event loop, so that open streams go on meanwhile."""

import asyncio
from collections import deque
from collections.abc import Callable


class Turnstile:
    """Lets `per_turn` callers pass in each turn, in order. Its line is as long as requests are open."""

    def __init__(self, per_turn: int) -> None:
        self._per_turn = per_turn
        self._passed = 0
        self._waiting: deque[Callable[[], None]] = deque()

    def call(self, callback: Callable[[], None]) -> None:
        """Call this now, unless this turn has had its share."""
        if self._passed == self._per_turn:
            self._waiting.append(callback)
            return
        if not self._passed:
            asyncio.get_running_loop().call_soon(self._begin_turn)
        self._passed += 1
        callback()

    async def wait(self) -> None:
        """Return now, unless this turn has had its share."""
        passed = asyncio.Event()
        self.call(passed.set)
        await passed.wait()

    def _begin_turn(self) -> None:
        self._passed = 0
        for _ in range(min(self._per_turn, len(self._waiting))):
            self.call(self._waiting.popleft())
