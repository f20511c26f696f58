"""nats-py's client, set up for one connection and the fewest wake-ups, since every token crosses it.

It leans on details of nats-py, so the requirement has an upper bound and each detail has a test.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from nats.aio.client import Client
from nats.errors import ConnectionClosedError, Error

CONNECT_TIMEOUT_S = 2
# A frozen server keeps its socket open, so only silence reveals it.
PING_INTERVAL_S = 0.5
MAX_UNANSWERED_PINGS = 3


class NatsClient(Client):
    """One connection to a NATS server."""

    def __init__(self) -> None:
        super().__init__()
        # Set when the connection has ended, or the server has announced its shutdown ("lame duck mode").
        self.ending = asyncio.Event()

    async def open(self, options: dict[str, Any], report: Callable[[Exception], None] | None = None) -> None:
        """Try once to connect, which may raise OSError. Call `close` afterwards in any case."""

        async def on_error(error: Exception) -> None:
            if not self.is_connected and not self.is_closed:
                # Otherwise nats-py tries again, and in the end hides the cause.
                raise error
            if report is not None:
                report(error)

        async def on_ending() -> None:
            self.ending.set()

        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await self.connect(
                    **options,
                    allow_reconnect=False,
                    error_cb=on_error,
                    closed_cb=on_ending,
                    lame_duck_mode_cb=on_ending,
                    # With neither limit, publishing and subscribing only append to a buffer: see `at_once`.
                    pending_size=0,
                    flusher_queue_size=0,
                )
                # A user's own payload limit follows the first PONG.
                await self.flush()
        except Exception as error:
            problem = str(error) or ("no answer" if isinstance(error, TimeoutError) else repr(error))
            raise ConnectionError(problem.removeprefix("nats: ")) from error

    async def watch(self, on_answer: Callable[[], None]) -> None:
        """Returns when the connection is ending. nats-py's own pings would end one that is only behind."""
        unanswered = 0
        while self.is_connected and not self.ending.is_set():
            heard = self.stats["in_msgs"]
            try:
                await self.flush(PING_INTERVAL_S)  # type: ignore[arg-type]
            except (Error, OSError, RuntimeError):
                # Pings count and not seconds, so that a pause of this process is not blamed on the server.
                unanswered = unanswered + 1 if self.stats["in_msgs"] == heard else 0
                if unanswered == MAX_UNANSWERED_PINGS:
                    await self.close()
            else:
                unanswered = 0
                on_answer()
                with suppress(TimeoutError):
                    async with asyncio.timeout(PING_INTERVAL_S):
                        await self.ending.wait()

    async def finish(self) -> None:
        """Close, once the server has what was published or a moment has passed."""
        with suppress(Exception):
            # A PING overtakes the buffer, so only the second answer covers it.
            for _ in range(2):
                await self.flush(PING_INTERVAL_S)  # type: ignore[arg-type]
        await self.close()

    async def _process_info(self, info: dict[str, Any], initial_connection: bool = False) -> None:
        """nats-py reads the payload limit from the greeting only."""
        self._max_payload = info.get("max_payload", self._max_payload)
        await super()._process_info(info, initial_connection)

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        """nats-py would wait for ever to write to a frozen server, and send stale messages if it thawed."""
        self._pending_data_size = 0
        if writer := getattr(self._transport, "_bare_io_writer", None):
            writer.transport.abort()
        # And it would leave each `flush` to time out.
        for pong in self._pongs:
            if not pong.done():
                pong.set_exception(ConnectionClosedError())
                pong.exception()
        # And the timer of an abandoned object store read would outlive it.
        for subscription in self._subs.values():
            if timer := getattr(subscription._jsi, "_hbtask", None):
                timer.cancel()
        await super()._close(status, do_cbs)


def at_once(call: Coroutine[Any, Any, Any]) -> Any:
    """Return the result of a client's call that has nothing to wait for, or None if the connection broke."""
    try:
        call.send(None)
    except StopIteration as returned:
        return returned.value
    except (OSError, RuntimeError):
        pass
    call.close()
    return None
