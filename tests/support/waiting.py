"""Waiting for conditions, always with a deadline."""

import asyncio
import inspect


async def eventually(check, timeout_s=15.0, interval_s=0.01):
    """The first truthy result of `check`, which may be async. Until the deadline its assertions may fail."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout_s
    while True:
        late = loop.time() >= deadline
        try:
            result = check()
            result = await result if inspect.isawaitable(result) else result
            assert result, f"still {result!r} after {timeout_s} s"
            return result
        except AssertionError:
            if late:
                raise
        await asyncio.sleep(interval_s)
