"""Runs slow loading on a thread that Ctrl-C need not wait for."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Await `work` on a thread that, unlike an executor's, does not hold up the process's exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="kvroute-load", daemon=True).start()
    return await asyncio.wrap_future(result)
