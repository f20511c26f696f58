"""A TCP proxy that breaks a stream of events on its way from an engine."""

import asyncio
import re
from contextlib import suppress

_LAST_CHUNK = b"\r\n0\r\n\r\n"
# A field with some of the model's output, on any of the APIs.
_OUTPUT = re.compile(rb'"(?:text|content|delta|thinking|reasoning\w*|arguments|partial_json)": ?"[^"]')


class Cutter:
    """Stands for `engine` wherever that is attached. Cutters that share `plan` break streams in turn.

    Each number in `plan` is the share of one stream's events that pass before its connection is cut, in
    mid-event. That stream is first read to its end, because its length cannot be foretold: an engine that
    runs ahead of its HTTP server puts several tokens into one event. The first event with output always
    passes, since a cut before it is not in mid-reply.
    """

    def __init__(self, engine, plan):
        self.kind, self._port, self.plan = engine.kind, engine.port, plan
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        self._tasks.add(task := asyncio.current_task())
        try:
            with suppress(OSError, asyncio.CancelledError):
                from_engine, to_engine = await asyncio.open_connection("127.0.0.1", self._port)
                upward = asyncio.create_task(self._copy(from_client, to_engine))
                try:
                    await self._copy(from_engine, to_client, cuts=True)
                finally:
                    upward.cancel()
                    to_engine.close()
        finally:
            to_client.close()
            self._tasks.discard(task)

    async def _copy(self, source, sink, cuts=False):
        with suppress(OSError):
            while data := await source.read(2**16):
                if cuts and self.plan and data.startswith(b"HTTP/") and b"text/event-stream" in data[:500]:
                    await self._cut(data, source, sink, self.plan.pop(0))
                    break
                sink.write(data)
        sink.close()

    async def _cut(self, data, source, sink, share):
        while not data.endswith(_LAST_CHUNK) and (more := await source.read(2**16)):
            data += more
        events = data.split(b"\n\n")[:-1]
        first_output = next((at for at, event in enumerate(events) if _OUTPUT.search(event)), 0)
        count = max(int(len(events) * share), first_output + 1)
        sink.write(b"\n\n".join([*events[:count], events[count][:-5]]))
        await sink.drain()
        await let_the_router_read()


async def let_the_router_read():
    """Waits for a router on this loop, since aiohttp drops what it has not handed on at a break."""
    for _ in range(10):
        await asyncio.sleep(0)
