"""Tells a frozen engine from a slow one, by whether its HTTP server still answers."""

import asyncio
import errno
import math
from collections.abc import Callable
from typing import Literal
from weakref import WeakKeyDictionary

import aiohttp
import msgspec

from kvroute_router.fleet.member import Member

# A busy engine's HTTP server can stall for a while.
SILENCE_S = 10.0
# Every engine has it, and none does any work for it. Any status will do.
_PATH = "/v1/models"

Outcome = Literal["answered", "refused", "silent"]


class Signs(msgspec.Struct):
    """When the latest question was put to an engine, and the latest ones that had each outcome."""

    asked_at_s: float = -math.inf
    is_asking: bool = False
    answered_at_s: float = -math.inf
    # A closed port counts too: that engine is dead or stopping, and its open calls will show which.
    not_silent_at_s: float = -math.inf


class Liveness:
    """Asks engines in the background. All who watch one engine share the questions."""

    def __init__(self, session: Callable[[], aiohttp.ClientSession]) -> None:
        self._session = session
        self._signs: WeakKeyDictionary[Member, Signs] = WeakKeyDictionary()
        self._tasks: set[asyncio.Task[None]] = set()

    def watch(self, member: Member, interval_s: float) -> Signs:
        """Return what is known now, and ask again if the last question is `interval_s` old."""
        signs, now = self._signs.setdefault(member, Signs()), asyncio.get_running_loop().time()

        def note(outcome: Outcome) -> None:
            signs.is_asking = False
            signs.answered_at_s = now if outcome == "answered" else signs.answered_at_s
            signs.not_silent_at_s = now if outcome != "silent" else signs.not_silent_at_s

        if not signs.is_asking and now - signs.asked_at_s >= interval_s:
            signs.asked_at_s, signs.is_asking = now, True
            self.ask(member, SILENCE_S, note)
        return signs

    def ask(self, member: Member, timeout_s: float, on_outcome: Callable[[Outcome], None]) -> None:
        """Put one question, and report its outcome within `timeout_s`."""

        async def run() -> None:
            on_outcome(await self._outcome(member.card.engine_url + _PATH, timeout_s))

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _outcome(self, url: str, timeout_s: float) -> Outcome:
        try:
            async with asyncio.timeout(timeout_s), self._session().get(url, allow_redirects=False):
                return "answered"
        except (aiohttp.ClientError, OSError) as error:
            return "refused" if getattr(error, "errno", None) == errno.ECONNREFUSED else "silent"
