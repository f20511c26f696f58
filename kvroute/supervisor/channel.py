"""Requests and replies, in both directions, between the supervisor and one of its processes.

A socket pair works while NATS is away, nobody else can reach it, and each end sees the other die.
"""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

# Beyond this the other end has stopped reading, and is sent nothing more until it does.
MAX_UNSENT_BYTES = 64 << 20

logger = logging.getLogger(__name__)


class Channel:
    """One end of the socket pair. Each message is a length and then a pickle."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}

    async def request(self, content: tuple[Any, ...], timeout_s: float | None) -> Any:
        """Send a request and return its reply, or None if no reply comes."""
        if self._writer.is_closing():
            return None
        number = next(self._numbers)
        answer = self._pending[number] = asyncio.Future[Any]()
        self._send((number, True, content))
        try:
            await asyncio.wait([answer], timeout=timeout_s)
            return answer.result() if answer.done() else None
        finally:
            del self._pending[number]

    async def serve(self, answer: Callable[..., Awaitable[Any]]) -> None:
        """Read messages until either end closes, and reply to each request with what `answer` returns."""

        async def reply(number: int, content: tuple[Any, ...]) -> None:
            try:
                self._send((number, False, await answer(*content)))
            except Exception:
                logger.exception("Another process's request about %s could not be answered.", content[0])
                self._send((number, False, None))

        async with asyncio.TaskGroup() as replies:
            with suppress(EOFError, ConnectionError):
                while True:
                    size = int.from_bytes(await self._reader.readexactly(8))
                    number, is_request, content = pickle.loads(await self._reader.readexactly(size))
                    if is_request:
                        replies.create_task(reply(number, content))
                    elif number in self._pending:
                        self._pending[number].set_result(content)
            self.close()
            for unanswered in self._pending.values():
                if not unanswered.done():
                    unanswered.set_result(None)

    def close(self) -> None:
        if not self._writer.is_closing():
            self._writer.transport.abort()

    def _send(self, message: object) -> None:
        if (
            not self._writer.is_closing()
            and self._writer.transport.get_write_buffer_size() < MAX_UNSENT_BYTES
        ):
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(8) + data)
