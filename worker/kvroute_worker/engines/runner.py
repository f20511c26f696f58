"""The loop that joins a scheduler to an engine. Only this loop runs anything on the engine's memory."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import groupby
from typing import Any, Protocol, TypeVar

from kvroute_worker.engines.base import Engine
from kvroute_worker.scheduling.scheduler import ScheduledStep, Scheduler
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Sampled, Step

logger = logging.getLogger(__name__)
T = TypeVar("T")


class StepListener(Protocol):
    """Is told what each step did to the cache and to its requests."""

    def on_blocks_changed(self) -> None: ...

    def on_tokens(self, sequences: list[Sequence], results: list[Sampled]) -> None: ...

    def on_engine_error(self, sequences: list[Sequence], error: Exception) -> None: ...


class Runner:
    """The engine loop: it schedules and runs steps, and copies blocks for transfers between them."""

    def __init__(self, engine: Engine, scheduler: Scheduler, listener: StepListener) -> None:
        self.engine = engine
        self.cache = scheduler.cache
        self.steps = 0
        self._scheduler = scheduler
        self._listener = listener
        self._wake = asyncio.Event()
        self._in_step = False
        self._leaving: list[Sequence] = []
        self._jobs: deque[tuple[Callable[[], Awaitable[Any]], asyncio.Future[Any]]] = deque()

    def submit(self, sequence: Sequence) -> None:
        """Queue a sequence that the engine has admitted. The caller must `retire` it, however it ends."""
        self._scheduler.add(sequence)
        self._wake.set()

    def retire(self, sequence: Sequence) -> None:
        """Free all that a sequence holds, once no running step uses it."""
        if self._in_step and sequence.block_table:
            self._leaving.append(sequence)
            return
        self._scheduler.remove(sequence)
        try:
            self.engine.forget(sequence)
        except Exception:
            logger.exception("The engine failed to drop a finished request.")

    async def run(self) -> None:
        """Run steps and copies until cancelled. A failed one ends the loop only if the device is lost."""
        scheduler = self._scheduler
        while True:
            # Only the jobs already waiting, so that transfers and steps take turns.
            for _ in range(len(self._jobs)):
                await self._run_job(*self._jobs.popleft())
            if scheduler.running or scheduler.waiting:
                await self._run_step(scheduler.schedule())
            elif not self._jobs:
                self._wake.clear()
                await self._wake.wait()

    async def export_blocks(self, ids: list[bytes]) -> bytes | memoryview | None:
        """Return the bytes of these blocks, or None unless all of them are cached."""
        parts = await self._between_steps(lambda: self._export(ids))
        if parts is None:
            return None
        await self.engine.finish_exports()
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def import_blocks(self, ids: list[bytes], first: int, data: memoryview) -> bool:
        """Cache `data` as the blocks `ids[first:]` of a prompt. False if there is no room for it now."""
        return await self._between_steps(lambda: self._import(ids, first, data))

    async def _run_step(self, step: ScheduledStep) -> None:
        """Run one step and report its tokens. A step that fails takes only its own requests with it."""
        self._listener.on_blocks_changed()
        self._in_step, has_failed = True, False
        try:
            results = await self.engine.run(step)
            if len(results) != len(step.sampling):
                raise RuntimeError(f"the engine gave {len(results)} tokens for {len(step.sampling)} requests")
        except asyncio.CancelledError:
            # The engine may still be reading the step, so it is not told to forget anything.
            self._scheduler.fail(step)
            for sequence in self._leaving:
                self._scheduler.remove(sequence)
            raise
        except Exception as error:
            logger.exception("An engine step failed, and its %d requests with it.", len(step.chunks))
            failed, has_failed = self._scheduler.fail(step), True
            self._listener.on_blocks_changed()
            self._listener.on_engine_error(failed, error)
        else:
            self._scheduler.complete(step, results)
            self._listener.on_tokens(step.sampling, results)
        self.steps += 1
        self._in_step = False
        while self._leaving:
            self.retire(self._leaving.pop())
        if has_failed:
            await self.engine.check_device()

    def _between_steps(self, job: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Queue a job for the next gap. Cancelling its future skips it, but never cuts it short."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.append((job, future))
        self._wake.set()
        return future

    async def _run_job(self, job: Callable[[], Awaitable[Any]], future: asyncio.Future[Any]) -> None:
        """Run a transfer's job between steps, and give its result or error to whoever waits for it."""
        if future.done():
            return
        try:
            result = await job()
        except Exception as error:
            logger.exception("The engine failed to copy blocks for a transfer.")
            if not future.done():
                future.set_exception(error)
            await self.engine.check_device()
        else:
            if not future.done():
                future.set_result(result)

    async def _export(self, ids: list[bytes]) -> list[bytes | memoryview] | None:
        if self.cache.match(ids) < len(ids):
            return None
        places = [self.cache.locate(block_id) for block_id in ids]
        return [
            await self.engine.export_blocks(tier, [block for _, block in same_tier])
            for tier, same_tier in groupby(places, key=lambda place: place[0])
        ]

    async def _import(self, ids: list[bytes], first: int, data: memoryview) -> bool:
        """Cache transferred blocks from block `first` on. Return False if they lack a parent or room."""
        cache = self.cache
        held = cache.match(ids)
        if held == len(ids):
            return True
        if held < first or not self._scheduler.has_room(ids[:held], len(ids) - held):
            return False
        table = cache.acquire(ids[:held]) + cache.allocate(len(ids) - held)
        try:
            swap_out, swap_in = cache.swaps()
            if swap_out or swap_in:
                await self.engine.run(Step(swap_out, swap_in, []))
            await self.engine.import_blocks(table[held:], data[(held - first) * self.engine.block_bytes :])
        except BaseException:
            cache.roll_back()
            raise
        else:
            for index in range(held, len(ids)):
                if (holder := cache.register(table[index], ids, index)) != table[index]:
                    cache.release([table[index]])
                    table[index] = holder
            cache.commit()
        finally:
            cache.release(table)
            self._listener.on_blocks_changed()
        return True
