"""Calls to an engine that nothing has to wait for."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class BackgroundCall(Generic[T]):
    """A call that runs again only once its result is taken, so a slow route has one request open at most."""

    def __init__(self, call: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._call = call
        self._task: asyncio.Task[T] | None = None

    def start(self) -> "asyncio.Task[T]":
        """Start the call, unless it is running or has a result waiting."""
        if self._task is None:
            self._task = asyncio.create_task(self._call())
        return self._task

    def take(self) -> T | None:
        """Return the result, or None while there is none. Raises what the call raised."""
        if self._task is None or not self._task.done():
            return None
        task, self._task = self._task, None
        return task.result()

    async def cancel(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
