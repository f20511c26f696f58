"""Pretend machines on one virtual-time loop. Each can be frozen, cut off or crashed on its own."""

import asyncio
import contextvars
import functools

from tests.support.virtual_time import VirtualLoop

_HOST = contextvars.ContextVar("host", default=None)


class HostLoop(VirtualLoop):
    """A callback belongs to the host in whose context it was scheduled, and waits while that is frozen."""

    def call_soon(self, callback, *args, context=None):
        return self._guard(super().call_soon, callback, args, context)

    def call_at(self, when, callback, *args, context=None):
        return self._guard(functools.partial(super().call_at, when), callback, args, context)

    def _guard(self, schedule, callback, args, context):
        def run():
            host = _HOST.get()
            if host is not None and host.frozen:
                host.held.append((run, context or contextvars.copy_context()))
            # A callback that was held may have been cancelled since.
            elif not handle.cancelled():
                callback(*args)

        handle = schedule(run, context=context)
        return handle


class Host:
    """It is also the bus that its process sees."""

    dropped = 0
    refusal = None

    def __init__(self, bus):
        self.frozen = False
        self.held = []
        self.can_send = self.can_hear = True
        self._bus = bus
        self._context = contextvars.copy_context()
        self._context.run(_HOST.set, self)

    @property
    def connected(self):
        return self.can_send or self.can_hear

    def run(self, coroutine):
        return asyncio.get_running_loop().create_task(coroutine, context=self._context.copy())

    def thaw(self):
        self.frozen = False
        held, self.held = self.held, []
        for callback, context in held:
            asyncio.get_running_loop().call_soon(callback, context=context)

    def publish(self, subject, payload):
        if self.can_send:
            # Once sent, a message is no longer this host's to hold up.
            contextvars.Context().run(self._bus.publish, subject, payload)

    async def subscribe(self, subject, handler):
        def hear(payload):
            if self.can_hear:
                asyncio.get_running_loop().call_soon(handler, payload, context=self._context.copy())

        return await self._bus.subscribe(subject, hear)
