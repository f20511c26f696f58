"""An event loop whose clock jumps to the next timer, so that minutes of timeouts take no time."""

import asyncio
import functools
import selectors


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            raise RuntimeError("Every task is waiting, and no timer is left to wake one.")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Nothing here can use a socket or a thread; work meant for an executor is done on the spot."""

    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *args):
        future = self.create_future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def run_virtual(coroutine, limit_s=3600):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(asyncio.wait_for(coroutine, limit_s))


def on_virtual_time(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        run_virtual(test(*args, **kwargs))

    return run
