"""What the event feeds of one process share: ZeroMQ's sockets, turns on the event loop, and replays."""

import asyncio
import time

import zmq
import zmq.asyncio

MAX_QUEUED_BATCHES = 1000
MAX_BATCH_BYTES = 256 * 2**20
# An engine sends a whole replay at once and drops what is not taken, so these few may queue more.
MAX_LONG_REPLAYS, MAX_QUEUED_IN_LONG_REPLAY = 8, 100_000
TURN_S = 0.005
# A turn has a fixed cost, so with many feeds each rests after one, and then applies several batches at once.
_MAX_TURNS_PER_S, _MIN_REST_S, _MAX_REST_S = 1000, 0.03, 0.3
# A pause of the whole process counts as no more than this, since it says nothing of the load.
_MAX_STEP_S = 0.25


class Intake:
    """Lets one feed work at a time, so that heartbeats and polls go on however many events are waiting."""

    def __init__(self) -> None:
        self._context = zmq.asyncio.Context()
        # The default of 1,023 would do for about 250 engines.
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self.long_replays = asyncio.Semaphore(MAX_LONG_REPLAYS)
        self.num_feeds = 0
        # The clock by which a feed's wait is measured. It moves on at each turn.
        self.clock_s = 0.0
        self._last_turn_s = time.monotonic()
        self._line = asyncio.Lock()

    def open(self, kind: int, max_queued: int = MAX_QUEUED_BATCHES) -> zmq.asyncio.Socket:
        opened = self._context.socket(kind)
        for name, value in ((zmq.LINGER, 0), (zmq.RCVHWM, max_queued), (zmq.MAXMSGSIZE, MAX_BATCH_BYTES)):
            opened.setsockopt(name, value)
        return opened

    async def wait_for_turn(self) -> float:
        """Wait for the feeds that asked earlier, and return the `time.monotonic` at which the turn ends."""
        async with self._line:
            await asyncio.sleep(0)
        before_s, self._last_turn_s = self._last_turn_s, time.monotonic()
        self.clock_s += min(self._last_turn_s - before_s, _MAX_STEP_S)
        return self._last_turn_s + TURN_S

    async def rest(self) -> None:
        if (rest_s := self.num_feeds / _MAX_TURNS_PER_S) >= _MIN_REST_S:
            await asyncio.sleep(min(rest_s, _MAX_REST_S))

    def close(self) -> None:
        self._context.destroy(linger=0)
