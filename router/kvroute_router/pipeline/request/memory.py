"""The memory that requests may take together. Large ones wait their turn, and small ones pass them."""

import asyncio
import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import Self

from kvroute_router.errors import RequestError, unavailable

# A body up to this size never waits, and needs no turn to be parsed.
SMALL_BODY_BYTES = 64 * 1024
WAIT_S = 30.0
# A connection that waits holds what has already been read from it, up to about 400 KiB.
MAX_WAITING_BODIES = 256
MAX_DEFAULT_BYTES = 4 * 2**30

# An open request holds its body, the strings in it, the rendered prompt, that prompt's segments and its ids,
# and one emoji makes a string take four bytes for each character. Of a long prompt, less is kept.
_HELD_PER_BYTE, _HELD_PER_LATER_BYTE, _EARLY_BYTES = 10, 4, 2**20
_PREPARING_PER_BYTE = 12
_ROOM_FOR_SMALLER = 128
# Version 2, then version 1.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def held_bytes(body_bytes: int) -> int:
    """Estimate what a request takes for as long as it is open."""
    early_bytes = min(body_bytes, _EARLY_BYTES)
    return _HELD_PER_BYTE * early_bytes + _HELD_PER_LATER_BYTE * (body_bytes - early_bytes)


def preparing_bytes(body_bytes: int) -> int:
    """Estimate what a request takes besides, while it is parsed, rendered and tokenized."""
    return _PREPARING_PER_BYTE * body_bytes


class Budget:
    """A number of bytes that requests share, and the line of those that wait for some."""

    def __init__(self, limit_bytes: int, refusal: str, max_waiting: int | None = None) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        # In order of arrival: the size that each share is to have, and what tells it so.
        self.waiting: dict[Share, tuple[int, asyncio.Future[None]]] = {}
        self.max_waiting = max_waiting
        self._refusal = refusal

    def try_resize(self, share: "Share", size_bytes: int) -> bool:
        # Whatever the budget, the largest request can be served, though only one of its kind at a time.
        size_bytes = min(size_bytes, self.limit_bytes // 2)
        used_bytes = self.used_bytes + size_bytes - share.size_bytes
        # Each leaves room for many that are smaller.
        room_bytes = min(_ROOM_FOR_SMALLER * size_bytes, self.limit_bytes // 4)
        if size_bytes > share.size_bytes and used_bytes + room_bytes > self.limit_bytes:
            return False
        self.used_bytes, share.size_bytes = used_bytes, size_bytes
        return True

    def release(self, share: "Share") -> None:
        self.used_bytes -= share.size_bytes
        share.size_bytes = 0
        for waiter, (size_bytes, turn) in self.waiting.items():
            if not turn.done() and self.try_resize(waiter, size_bytes):
                turn.set_result(None)

    def refusal(self) -> RequestError:
        return unavailable(self._refusal, "memory_full")


class Share:
    """One request's part of a budget. Leaving the block gives it back."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.release(self)

    def grow_to(self, size_bytes: int) -> None:
        """Grow at once or raise a RequestError. Requests that waited half-read would block each other."""
        if size_bytes > self.size_bytes and not self._budget.try_resize(self, size_bytes):
            raise self._budget.refusal()

    async def wait_for(self, size_bytes: int) -> None:
        """Wait for this many bytes. Raise a RequestError if too many wait, or they do not come in time."""
        budget = self._budget
        if budget.try_resize(self, size_bytes):
            return
        if len(budget.waiting) == budget.max_waiting:
            raise budget.refusal()
        turn = asyncio.get_running_loop().create_future()
        budget.waiting[self] = size_bytes, turn
        try:
            async with asyncio.timeout(WAIT_S):
                await turn
        except TimeoutError:
            raise budget.refusal() from None
        finally:
            del budget.waiting[self]


class RequestMemory:
    """Has two budgets, so that a request that has been read never waits for one that is waiting to be."""

    def __init__(self, limit_mb: int | None, processes: int) -> None:
        total_bytes = min(_available_bytes() // 2, MAX_DEFAULT_BYTES) if limit_mb is None else limit_mb << 20
        refusal = (
            f"Other requests have taken the router's limit of {total_bytes >> 20:,} MiB for their bodies "
            "(--request-memory-mb). Try again shortly."
        )
        third_bytes = total_bytes // processes // 3
        self.held = Budget(2 * third_bytes, refusal, MAX_WAITING_BODIES)
        self.preparing = Budget(third_bytes, refusal)


def _available_bytes() -> int:
    """Return the least of the machine's memory, the container's limit and the process's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)
