"""One rank's ZeroMQ event stream, kept in order and whole: gaps are replayed, and restarts noticed."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from kvroute_protocols.engines.facts import EventSource
from kvroute_worker.sidecar.endpoints import connect, listen_or_connect
from kvroute_worker.sidecar.intake import MAX_QUEUED_BATCHES, MAX_QUEUED_IN_LONG_REPLAY, Intake
from kvroute_worker.sidecar.mirror import Mirror

# A last batch that is lost leaves no gap behind it, so a quiet engine is asked this often. Each time takes a
# new connection, so beyond this many feeds the interval grows with their number.
CHECK_INTERVAL_S, _CHECKS_PER_INTERVAL = 2.0, 100
REPLAY_TIMEOUT_S = 2.0
# Live events wait during a replay, so a port that does not answer is left alone this long.
SILENT_REPLAY_REST_S = 30.0
# A feed is behind once events have waited this long, and until none has for a while.
BEHIND_S, STAYS_BEHIND_S = 1.0, 3.0
# After this long it gives up on the live ones, which bounds its memory, unless they amount to little.
MAX_LAG_S, MIN_SKIPPED_BYTES = 20.0, 2**20
RETRY_S = 5.0
_REPLAY_TRIES = 2
_PING_MS = 2000
# Arithmetic on the enum itself takes longer than the call.
_POLLIN = int(zmq.POLLIN)
_END_OF_REPLAY = b"\xff" * 8

ATTACHED_WARM = "It was already serving when kvroute attached, and its earlier events cannot be had."
GAP = "Some of its events were lost, and could not be replayed."
SKIPPED = "Its sidecar fell behind, and skipped some of its events."

logger = logging.getLogger(__name__)


class Feed:
    """Subscribes to a rank's events and applies them to `mirror`. `on_change` follows each lot of batches."""

    def __init__(
        self,
        source: EventSource,
        engine_host: str,
        mirror: Mirror,
        on_change: Callable[[], None],
        intake: Intake,
    ) -> None:
        self.source = source
        self.connected = False
        # The connection is there, and what came before it is being replayed.
        self.is_catching_up = False
        # The next batch's number is known, from a batch or from a replay that had none.
        self.positioned = False
        self.replay_is_silent = False
        # What has stopped the feed, until it is tried again.
        self.failure = ""
        self.restarts = self.bad_frames = 0
        self.next_seq = 0
        self._engine_host, self._mirror, self._on_change, self._intake = (
            engine_host,
            mirror,
            on_change,
            intake,
        )
        self._last_payload = b""
        # Live batches that were taken from the socket to be weighed, and their size.
        self._weighed: deque[list[bytes]] = deque()
        self._weighed_bytes = 0
        self._last_live_seq = -1
        self._interrupted = self._has_news = False
        # By `time.monotonic`.
        self._check_at_s, self._turn_ends_s, self._behind_until_s = math.inf, -math.inf, -math.inf
        # By the intake's clock, since when there have been events to apply without a break.
        self._waiting_since_s = math.inf

    @property
    def lag_s(self) -> float:
        """How long the feed has had events waiting. It needs no agreement with the engine's clock."""
        return max(0.0, self._intake.clock_s - self._waiting_since_s)

    @property
    def is_behind(self) -> bool:
        return self.lag_s > BEHIND_S or time.monotonic() < self._behind_until_s

    async def run(self) -> None:
        """Follow the events until cancelled. Through any failure the engine can still serve."""
        self._intake.num_feeds += 1
        try:
            while True:
                try:
                    await self._follow()
                except* zmq.ZMQError as errors:
                    self.failure = str(errors.exceptions[0])
                except* Exception:
                    logger.exception("Could not apply the events at %s.", self.source.endpoint)
                    self.failure = "a fault of kvroute's own"
                    self._mirror.clear(GAP)
                self._on_link_lost()
                await asyncio.sleep(RETRY_S)
        finally:
            self._intake.num_feeds -= 1

    def on_engine_restart(self) -> None:
        """Start over after a restart that was noticed over HTTP, unless the stream has already shown it."""
        if self._interrupted:
            self._start_over()

    async def _follow(self) -> None:
        """Keep a subscription open, and start reading afresh each time that its link comes or goes."""
        with self._intake.open(zmq.SUB) as live:
            live.subscribe(self.source.topic)
            # Without pings, a machine that loses power leaves the connection open for ever.
            live.setsockopt(zmq.HEARTBEAT_IVL, _PING_MS)
            live.setsockopt(zmq.HEARTBEAT_TIMEOUT, 5 * _PING_MS)
            monitor = live.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
            try:
                await listen_or_connect(live, self.source.endpoint, self._engine_host)
                self.failure, is_new_link = "", False
                while True:
                    # In a task, so that a replay from a dead engine cannot delay the news of its death.
                    async with asyncio.TaskGroup() as tasks:
                        reading = tasks.create_task(self._read(live, is_new_link))
                        event = parse_monitor_message(await monitor.recv_multipart())["event"]
                        reading.cancel()
                    is_new_link = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
                    if not is_new_link:
                        self._on_link_lost()
            finally:
                live.disable_monitor()
                monitor.close(linger=0)

    def _on_link_lost(self) -> None:
        self.connected = self.is_catching_up = False
        self._interrupted, self._check_at_s, self._waiting_since_s = True, math.inf, math.inf

    async def _read(self, live: zmq.asyncio.Socket, is_new_link: bool) -> None:
        """Apply live events for ever. A new link, and a quiet one, are checked against the replay."""
        if is_new_link:
            self.replay_is_silent, self.is_catching_up = False, True
            self._waiting_since_s = self._intake.clock_s
            await self._catch_up(live, is_long=True)
            self.connected, self.is_catching_up = True, False
        while True:
            self._tell_of_changes()
            self._waiting_since_s = math.inf
            await self._intake.rest()
            was_idle = not (self._weighed or _has_input(live))
            wait_s = max(self._check_at_s - time.monotonic(), 0.0)
            if was_idle and not await live.poll(None if wait_s == math.inf else math.ceil(1000 * wait_s)):
                await self._catch_up(live, is_long=False)
                continue
            # What disconnected from a port of ours may have been a stranger, and not the engine.
            self.connected |= was_idle
            if self.connected and not (self.replay_is_silent and self._mirror.gap):
                self._plan_check()
            self._waiting_since_s = self._intake.clock_s
            while (self._weighed or _has_input(live)) and await self._take_turn(live):
                await self._on_live(live, await self._next_live(live))
                if self.lag_s > BEHIND_S:
                    self._behind_until_s = time.monotonic() + STAYS_BEHIND_S

    async def _next_live(self, live: zmq.asyncio.Socket) -> list[bytes]:
        if not self._weighed:
            return await live.recv_multipart(zmq.NOBLOCK)
        self._weighed_bytes -= sum(map(len, self._weighed[0]))
        return self._weighed.popleft()

    async def _take_turn(self, live: zmq.asyncio.Socket) -> bool:
        """Wait until this feed may apply a batch. Return False if it has skipped to the latest instead."""
        if time.monotonic() >= self._turn_ends_s:
            self._tell_of_changes()
            self._turn_ends_s = await self._intake.wait_for_turn()
        return not (self.lag_s > MAX_LAG_S and await self._skip_to_latest(live))

    async def _skip_to_latest(self, live: zmq.asyncio.Socket) -> bool:
        """Drop all live batches but the last, and all that is known. Return False if they are too few."""
        for _ in range(2 * MAX_QUEUED_BATCHES):
            if not _has_input(live):
                break
            self._weighed.append(await live.recv_multipart(zmq.NOBLOCK))
            self._weighed_bytes += sum(map(len, self._weighed[-1]))
        if (
            self._weighed_bytes <= MIN_SKIPPED_BYTES
            or (seq := self._seq_of(frames := self._weighed[-1])) is None
        ):
            return False
        self._weighed, self._weighed_bytes = deque(), 0
        self._mirror.clear(SKIPPED)
        self.next_seq = self._last_live_seq = seq
        self._apply(seq, frames[2])
        self._waiting_since_s, self._behind_until_s = self._intake.clock_s, time.monotonic() + STAYS_BEHIND_S
        return True

    def _seq_of(self, frames: list[bytes]) -> int | None:
        if len(frames) == 3 and len(frames[1]) == 8:
            return int.from_bytes(frames[1], "big")
        self.bad_frames += 1
        return None

    async def _on_live(self, live: zmq.asyncio.Socket, frames: list[bytes]) -> None:
        """Apply a live batch, after fetching any that were missed. A lower number means a restart."""
        if (seq := self._seq_of(frames)) is None:
            return
        if seq <= self._last_live_seq:
            self._start_over()
        if seq > self.next_seq and self.connected and not self.replay_is_silent:
            await self._catch_up(live, is_long=seq > self.next_seq + MAX_QUEUED_BATCHES)
        self._last_live_seq = seq
        if seq >= self.next_seq:
            self._apply(seq, frames[2])

    def _apply(self, seq: int, payload: bytes) -> None:
        if seq > self.next_seq:
            # What was missed may have removed any block, so none can be believed.
            self._mirror.clear(GAP if self.next_seq else ATTACHED_WARM)
        # A first batch is from the engine's present life, whatever came before.
        self._interrupted &= seq > 0
        self.next_seq, self._last_payload, self.positioned, self._has_news = seq + 1, payload, True, True
        self._mirror.apply(payload)

    def _tell_of_changes(self) -> None:
        if self._has_news:
            self._has_news = False
            self._on_change()

    def _start_over(self) -> None:
        self.restarts += 1
        self._interrupted = self.positioned = False
        self._last_live_seq = -1
        self._rewind()

    def _rewind(self) -> None:
        self.next_seq, self._last_payload = 0, b""
        self._mirror.clear()
        self._on_change()

    def _plan_check(self) -> None:
        rest_s = CHECK_INTERVAL_S * max(1.0, self._intake.num_feeds / _CHECKS_PER_INTERVAL)
        rest_s = SILENT_REPLAY_REST_S if self.replay_is_silent else rest_s
        self._check_at_s = time.monotonic() + rest_s if self.source.replay_endpoint else math.inf

    async def _catch_up(self, live: zmq.asyncio.Socket, *, is_long: bool) -> None:
        """Fetch what was missed from the replay port, and give up after a few tries with no progress."""
        if not self.source.replay_endpoint:
            return
        was_silent, tries_left = self.replay_is_silent, _REPLAY_TRIES
        while tries_left:
            before = self.next_seq, self.restarts
            if await self._replay(live, is_long):
                if not (was_silent and self._mirror.gap):
                    break
                # What could not be had while the port was silent may be there now.
                was_silent, is_long = False, True
                self._rewind()
            # A long replay overruns the engine's send queue, and comes in instalments.
            elif (self.next_seq, self.restarts) == before:
                tries_left -= 1
        self.replay_is_silent = not tries_left
        self._plan_check()

    async def _replay(self, live: zmq.asyncio.Socket, is_long: bool) -> bool:
        """Have the engine repeat the batches that we lack, and return whether no more is to be asked."""
        max_queued = MAX_QUEUED_IN_LONG_REPLAY if is_long else MAX_QUEUED_BATCHES
        # A new socket each time, so that no reply to an earlier request can turn up.
        with self._intake.open(zmq.DEALER, max_queued) as dealer:
            # It can then be written to only once it is connected, so a closed port holds up no other replay.
            dealer.setsockopt(zmq.IMMEDIATE, 1)
            connect(dealer, self.source.replay_endpoint, self._engine_host)
            if not await dealer.poll(round(1000 * REPLAY_TIMEOUT_S), zmq.POLLOUT):  # type: ignore[call-arg]
                return False
            async with self._intake.long_replays if is_long else nullcontext():
                if self.lag_s > MAX_LAG_S and await self._skip_to_latest(live):
                    return True
                # It starts at our last batch, which a restarted engine would not have.
                request = [b"", max(0, self.next_seq - 1).to_bytes(8, "big")]
                try:
                    await dealer.send_multipart(request, zmq.NOBLOCK)
                except zmq.Again:
                    return False
                return await self._read_replay(dealer, live)

    async def _read_replay(self, dealer: zmq.asyncio.Socket, live: zmq.asyncio.Socket) -> bool:
        """Apply a replay's batches. Return False if it broke off and must be asked for again."""
        known_seq, is_first = self.next_seq - 1, True
        while _has_input(dealer) or await dealer.poll(round(1000 * REPLAY_TIMEOUT_S)):
            if not await self._take_turn(live):
                return True
            # Older releases send no topic before these two.
            *_, seq_frame, payload = [b"", *await dealer.recv_multipart()]
            if len(seq_frame) != 8:
                self.bad_frames += 1
                return False
            seq, is_end = int.from_bytes(seq_frame, "big"), seq_frame == _END_OF_REPLAY
            if is_first and known_seq >= 0 and (is_end or seq == known_seq):
                if payload != self._last_payload or is_end:
                    self._start_over()
                    return False
                self._interrupted = False
            elif is_end:
                self.positioned = True
                return True
            elif seq == self.next_seq or (is_first and seq > self.next_seq):
                self._apply(seq, payload)
            else:
                return False
            is_first = False
        return False


def _has_input(opened: zmq.asyncio.Socket) -> bool:
    return bool(int(opened.get(zmq.EVENTS)) & _POLLIN)
