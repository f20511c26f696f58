"""The memory that requests may take together. Large ones wait their turn, and small ones pass them.

A request that waits for long is parked: it shrinks to little more than its body, and all parked ones together
get only a part of the budget. So they can never keep the next turn of a conversation from being read.
"""

import asyncio
import itertools
import os
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from kvroute_router.errors import RequestError, unavailable
from kvroute_router.text.turn_cache import TurnCache

# A body up to this size never waits, and needs no turn to be parsed.
SMALL_BODY_BYTES = 64 * 1024
WAIT_S = 30.0
# A burst of several hundred long conversations takes this long to tokenize.
NEW_TEXT_WAIT_S = 120.0
# A connection that waits holds what has already been read from it, up to about 400 KiB.
MAX_WAITING_BODIES = 256
MAX_DEFAULT_BYTES = 4 * 2**30
# Caches take at most half as much again as the requests. Segments, which save the most, get theirs first.
_CACHES_SHARE, _MAX_SEGMENT_CACHE_BYTES = 1 / 2, 384 * 2**20

# An open request holds its body, the strings in it, the rendered prompt, that prompt's segments and its ids,
# and one emoji makes a string take four bytes for each character. Of a long prompt, less is kept.
_HELD_PER_BYTE, _HELD_PER_LATER_BYTE, _EARLY_BYTES = 10, 4, 2**20
_PREPARING_PER_BYTE = 12
_ROOM_FOR_SMALLER = 128
# The share of the budget beyond which no request is parked, and no batch request.
_PARKED_SHARE, _PARKED_BATCH_SHARE = 1 / 2, 1 / 4
# What a parked request takes besides its body and its tokens: its connection, its task and its records.
_PARKED_BYTES = 32 * 1024
# New text keeps a core busy while it is tokenized, so only this much preparing of it goes on for each core.
_NEW_TEXT_BYTES_PER_CORE = 20 * 2**20
# A body is known by a sample of this length at every multiple of this offset.
_SAMPLE_BYTES, _SAMPLE_EVERY_BYTES, _MAX_SAMPLES = 256, 16 * 1024, 65_536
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
        self.used_bytes = self.parked_bytes = 0
        # In order of arrival: the size that each share is to have, and what tells it so.
        self.waiting: dict[Share, tuple[int, asyncio.Future[None]]] = {}
        self.max_waiting = max_waiting
        self._refusal = refusal

    def try_resize(self, share: "Share", size_bytes: int) -> bool:
        """Give a share this size if the budget allows, and return whether it did."""
        # Whatever the budget, the largest request can be served, though only one of its kind at a time.
        size_bytes = min(size_bytes, self.limit_bytes // 2)
        used_bytes = self.used_bytes + size_bytes - share.size_bytes
        # Each leaves room for many that are smaller.
        room_bytes = min(_ROOM_FOR_SMALLER * size_bytes, self.limit_bytes // 4)
        if size_bytes > share.size_bytes and used_bytes + room_bytes > self.limit_bytes:
            return False
        self.used_bytes, share.size_bytes = used_bytes, size_bytes
        return True

    def resize(self, share: "Share", size_bytes: int) -> None:
        """Set a share's size whatever the limit, and give what is then free to those who wait."""
        self.used_bytes += size_bytes - share.size_bytes
        share.size_bytes = size_bytes
        for waiter, (wanted_bytes, turn) in self.waiting.items():
            if not turn.done() and self.try_resize(waiter, wanted_bytes):
                turn.set_result(None)

    def refusal(self) -> RequestError:
        return unavailable(self._refusal, "memory_full")


class Share:
    """One request's part of a budget. Leaving the block gives it back."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size_bytes = self.body_bytes = 0
        self._is_parked = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unpark(0)

    def park(self, token_bytes: int, *, is_batch: bool = False, is_admitted: bool = False) -> None:
        """Shrink to the size of a request that waits. Raise a RequestError if too many do already."""
        budget, size_bytes = self._budget, min(self.size_bytes, self.body_bytes + token_bytes + _PARKED_BYTES)
        most_bytes = budget.limit_bytes * (_PARKED_BATCH_SHARE if is_batch else _PARKED_SHARE)
        if budget.parked_bytes and budget.parked_bytes + size_bytes > most_bytes and not is_admitted:
            raise budget.refusal()
        budget.parked_bytes += size_bytes
        self._is_parked = True
        budget.resize(self, size_bytes)

    def unpark(self, size_bytes: int) -> None:
        """Take this size at once: a request whose turn has come is not made to wait again."""
        if self._is_parked:
            self._is_parked = False
            self._budget.parked_bytes -= self.size_bytes
        self._budget.resize(self, size_bytes)

    def grow_to(self, size_bytes: int) -> None:
        """Grow at once or raise a RequestError. Requests that waited half-read would block each other."""
        if size_bytes > self.size_bytes and not self._budget.try_resize(self, size_bytes):
            raise self._budget.refusal()

    async def wait_for(self, size_bytes: int, timeout_s: float | None = None) -> None:
        """Wait for this many bytes. Raise a RequestError if too many wait, or they do not come in time."""
        budget = self._budget
        if budget.try_resize(self, size_bytes):
            return
        if len(budget.waiting) == budget.max_waiting:
            raise budget.refusal()
        turn = asyncio.get_running_loop().create_future()
        budget.waiting[self] = size_bytes, turn
        try:
            async with asyncio.timeout(timeout_s or WAIT_S):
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
        cache_bytes = int(total_bytes * _CACHES_SHARE) // processes
        self.segment_cache_bytes = min(cache_bytes // 2, _MAX_SEGMENT_CACHE_BYTES)
        self.turns = TurnCache(cache_bytes - self.segment_cache_bytes)
        cores = max(2, (os.cpu_count() or 1) // processes)
        too_much = (
            "Long prompts are arriving faster than the router's limit of tokenizing. Try again shortly."
        )
        self._new_text = Budget(min(third_bytes // 2, cores * _NEW_TEXT_BYTES_PER_CORE), too_much)
        # Of the bodies that were prepared lately, oldest first. A dictionary as an ordered set.
        self._samples: dict[int, None] = {}

    @asynccontextmanager
    async def turn_to_prepare(self, data: bytes, tenant: str, held: Share | None) -> AsyncIterator[None]:
        """Wait until a large body may be parsed and tokenized. A conversation's next turn goes first."""
        offsets = range(0, len(data), _SAMPLE_EVERY_BYTES)
        samples = [hash((tenant, at, data[at : at + _SAMPLE_BYTES])) for at in offsets]
        is_new = 2 * sum(each in self._samples for each in samples) < len(samples)
        with Share(self._new_text) as new_text, Share(self.preparing) as preparing:
            if is_new and not self._new_text.try_resize(new_text, preparing_bytes(len(data))):
                held = held or Share(self.held)
                size_bytes = held.size_bytes
                held.park(0)
                await new_text.wait_for(preparing_bytes(len(data)), NEW_TEXT_WAIT_S)
                held.unpark(size_bytes)
            await preparing.wait_for(preparing_bytes(len(data)))
            # Reading, parsing and sending a large body each hold the loop, so streams go on between them.
            await asyncio.sleep(0)
            yield
            await asyncio.sleep(0)
        for each in samples:
            self._samples[each] = self._samples.pop(each, None)
        for each in list(itertools.islice(self._samples, max(0, len(self._samples) - _MAX_SAMPLES))):
            del self._samples[each]


def _available_bytes() -> int:
    """Return the least of the machine's memory, the container's limit and the process's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)
