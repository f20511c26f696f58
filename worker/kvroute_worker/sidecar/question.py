"""Asking an engine without waiting for it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Question(Generic[T]):
    """Asked again only once its answer is taken, so a slow route has one request open and delays no other."""

    def __init__(self, ask: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._ask = ask
        self._task: asyncio.Task[T] | None = None

    def ask(self) -> "asyncio.Task[T]":
        if self._task is None:
            self._task = asyncio.create_task(self._ask())
        return self._task

    def take(self) -> T | None:
        """None while there is no answer. Raises what the asking raised."""
        if self._task is None or not self._task.done():
            return None
        task, self._task = self._task, None
        return task.result()

    async def drop(self) -> None:
        task, self._task = self._task, None
        if task is not None:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
