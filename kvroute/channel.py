"""Questions and answers, both ways, between the supervisor and one of its processes.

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
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}

    async def ask(self, question: tuple[Any, ...], timeout_s: float | None) -> Any:
        """None if no answer comes."""
        if self._writer.is_closing():
            return None
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.Future[Any]()
        self._send((number, True, question))
        try:
            await asyncio.wait([answer], timeout=timeout_s)
            return answer.result() if answer.done() else None
        finally:
            del self._asked[number]

    async def serve(self, answer: Callable[..., Awaitable[Any]]) -> None:
        """Until either end closes."""

        async def reply(number: int, question: tuple[Any, ...]) -> None:
            try:
                self._send((number, False, await answer(*question)))
            except Exception:
                logger.exception("Another process's question about %s could not be answered.", question[0])
                self._send((number, False, None))

        async with asyncio.TaskGroup() as replies:
            with suppress(EOFError, ConnectionError):
                while True:
                    size = int.from_bytes(await self._reader.readexactly(8))
                    number, is_question, content = pickle.loads(await self._reader.readexactly(size))
                    if is_question:
                        replies.create_task(reply(number, content))
                    elif number in self._asked:
                        self._asked[number].set_result(content)
            self.close()
            for unanswered in self._asked.values():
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
