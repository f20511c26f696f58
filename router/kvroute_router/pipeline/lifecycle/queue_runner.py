"""Drives the models' admission queues, which have no clock, from the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kvroute_router.core.admission.line import Waiter
from kvroute_router.core.admission.queue import Queue
from kvroute_router.core.policy.decision import Refusal
from kvroute_router.fleet.catalog import Catalog
from kvroute_router.pipeline.lifecycle.carrier import Carrier
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace

# The router's tick sees to anything later.
_SHORTEST_TIMER_S, _LONGEST_TIMER_S = 0.002, 0.2


class QueueRunner:
    """Wakes the queues when a worker may have become ready, and lists the requests that wait."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # A dictionary as an ordered set.
        self.waiting: dict[RequestTrace, None] = {}
        self._timer_at_s = 0.0
        self._is_waking = self._is_draining = False

    def add(self, trace: RequestTrace, waiter: Waiter, queue: Queue) -> None:
        """Keep track of a request that the queue did not answer at once."""
        trace.waiter, self.waiting[trace] = waiter, None
        self._set_timer(queue)
        if self._is_draining:
            self.drain()

    def drain(self) -> None:
        """Refuse all who wait, now or later, so that they can try another router while there is time."""
        self._is_draining = True
        for queue in self._catalog.queues.values():
            queue.refuse_all(Refusal("shutting_down"))

    def discard(self, trace: RequestTrace) -> None:
        self.waiting.pop(trace, None)

    def on_tick(self, now: float) -> None:
        if self.waiting:
            self._run(Queue.on_tick)

    def wake(self) -> None:
        """Look at the queues soon, since a prefill or a request has ended."""
        if self.waiting and not self._is_waking:
            self._is_waking = True
            asyncio.get_running_loop().call_soon(self._run)

    def _run(self, step: Callable[[Queue, float], None] = Queue.release_waiters) -> None:
        self._is_waking = False
        now = asyncio.get_running_loop().time()
        for queue in self._catalog.queues.values():
            if queue:
                step(queue, now)
                self._set_timer(queue)

    def _set_timer(self, queue: Queue) -> None:
        loop = asyncio.get_running_loop()
        due_s, now = queue.rule.ready_at_s, loop.time()
        if due_s < now + _LONGEST_TIMER_S and not now < self._timer_at_s <= due_s:
            self._timer_at_s = max(due_s, now + _SHORTEST_TIMER_S)
            loop.call_at(self._timer_at_s, self.wake)


@contextmanager
def parked(request: TokenRequest, waiter: Waiter, carrier: Carrier) -> Iterator[None]:
    """Make a request small for its wait. Raise a RequestError if those who wait take too much memory."""
    carrier.shrink()
    if (share := request.memory) is None or request.shared is not None:
        # The other choices of a shared prompt still hold all of that.
        yield
        return
    token_bytes = len(request.prompt) + sum(map(len, waiter.prompt.chains.values()))
    share.park(token_bytes, is_batch=waiter.prompt.priority == "batch", is_admitted=waiter.lane.home >= 0)
    yield
    # The copy of the body that is sent.
    share.unpark(share.size_bytes + share.body_bytes)
