"""One rank's ZeroMQ event stream, kept in order and whole: gaps are replayed, and restarts noticed."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from kvroute_protocols.engines.facts import EventSource
from kvroute_worker.sidecar.mirror import Mirror

# A last batch that is lost leaves no gap behind it, so a quiet engine is asked this often.
CHECK_INTERVAL_S = 2.0
REPLAY_TIMEOUT_S = 2.0
# Live events wait during a replay, so a port that does not answer is left alone this long.
SILENT_REPLAY_REST_S = 30.0
MAX_QUEUED_BATCHES = 100_000
MAX_BATCH_BYTES = 256 * 2**20
_REPLAY_TRIES = 2
# ZeroMQ frees the port of a feed that was just closed a moment later, in a thread of its own.
_BIND_WAITS_S = (0.0, 0.01, 0.05)
_PING_MS = 2000
_WILDCARDS = ("*", "0.0.0.0", "::")
_END_OF_REPLAY = b"\xff" * 8

ATTACHED_WARM = "It was already serving when kvroute attached, and its earlier events cannot be had."
GAP = "Some of its events were lost, and could not be replayed."


class Feed:
    """Subscribes to a rank's events, applies each batch to `mirror`, and then calls `on_change`."""

    def __init__(self, source: EventSource, engine_host: str, mirror: Mirror, on_change: Callable[[], None]):
        self.source = source
        self.connected = False
        # The next batch's number is known, from a batch or from a replay that had none.
        self.positioned = False
        self.replay_is_silent = False
        self.restarts = self.bad_frames = 0
        self._engine_host = engine_host
        self._mirror = mirror
        self._on_change = on_change
        self._context = zmq.asyncio.Context.instance()
        self.next_seq = 0
        self._last_payload = b""
        self._last_live_seq = -1
        self._interrupted = False
        self._check_at_s = float("inf")

    async def run(self) -> None:
        with self._open(zmq.SUB) as live:
            live.subscribe(self.source.topic)
            # Without pings, a machine that loses power leaves the connection open for ever.
            live.setsockopt(zmq.HEARTBEAT_IVL, _PING_MS)
            live.setsockopt(zmq.HEARTBEAT_TIMEOUT, 5 * _PING_MS)
            monitor = live.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
            try:
                await self._attach(live)
                is_new_link = False
                while True:
                    # In a task, so that a replay from a dead engine cannot delay the news of its death.
                    async with asyncio.TaskGroup() as tasks:
                        reading = tasks.create_task(self._read(live, is_new_link))
                        event = parse_monitor_message(await monitor.recv_multipart())["event"]
                        reading.cancel()
                    is_new_link = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
                    if not is_new_link:
                        self.connected, self._interrupted, self._check_at_s = False, True, float("inf")
            finally:
                live.disable_monitor()
                monitor.close(linger=0)

    def on_engine_restart(self) -> None:
        """Start over after a restart that was noticed over HTTP, unless the stream has already shown it."""
        if self._interrupted:
            self._start_over()

    def _open(self, kind: int) -> zmq.asyncio.Socket:
        opened = self._context.socket(kind)
        for name, value in (
            (zmq.LINGER, 0),
            (zmq.RCVHWM, MAX_QUEUED_BATCHES),
            (zmq.MAXMSGSIZE, MAX_BATCH_BYTES),
        ):
            opened.setsockopt(name, value)
        return opened

    def _connect(self, opened: zmq.asyncio.Socket, endpoint: str) -> None:
        host, port = _host_and_port(endpoint)
        if port:
            host = self._engine_host if host in _WILDCARDS else host
            opened.setsockopt(zmq.IPV6, ":" in host)
            endpoint = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        opened.connect(endpoint)

    async def _attach(self, live: zmq.asyncio.Socket) -> None:
        """Listen if the endpoint is a free address of this machine, which an engine dials; else connect."""
        host, port = _host_and_port(self.source.endpoint)
        for wait_s in _BIND_WAITS_S if port and host not in _WILDCARDS else ():
            await asyncio.sleep(wait_s)
            with suppress(zmq.ZMQError, OSError, UnicodeError):
                found = await asyncio.get_running_loop().getaddrinfo(host, port, family=socket.AF_INET)
                live.bind(f"tcp://{found[0][4][0]}:{port}")
                return
        self._connect(live, self.source.endpoint)

    async def _read(self, live: zmq.asyncio.Socket, is_new_link: bool) -> None:
        loop = asyncio.get_running_loop()
        if is_new_link:
            self.replay_is_silent = False
            await self._catch_up()
            self.connected = True
        while True:
            wait_s = min(max(self._check_at_s - loop.time(), 0.0), CHECK_INTERVAL_S)
            was_waiting = not await live.poll(0)
            if not was_waiting or await live.poll(round(1000 * wait_s)):
                # What disconnected from a port of ours may have been a stranger, and not the engine.
                if was_waiting and not self.connected:
                    self.connected, self._check_at_s = True, loop.time() + CHECK_INTERVAL_S
                await self._on_live(await live.recv_multipart())
            elif loop.time() >= self._check_at_s:
                await self._catch_up()
            # A socket that is ready answers without giving the loop a turn.
            await asyncio.sleep(0)

    async def _on_live(self, frames: list[bytes]) -> None:
        if len(frames) != 3 or len(frames[1]) != 8:
            self.bad_frames += 1
            return
        seq = int.from_bytes(frames[1], "big")
        if seq <= self._last_live_seq:
            self._start_over()
        if seq > self.next_seq and self.connected and not self.replay_is_silent:
            await self._catch_up()
        self._last_live_seq = seq
        if seq >= self.next_seq:
            self._apply(seq, frames[2])

    def _apply(self, seq: int, payload: bytes) -> None:
        if seq > self.next_seq:
            # What was missed may have removed any block, so none can be believed.
            self._mirror.clear(GAP if self.next_seq else ATTACHED_WARM)
        # A first batch is from the engine's present life, whatever came before.
        self._interrupted &= seq > 0
        self.next_seq, self._last_payload, self.positioned = seq + 1, payload, True
        self._mirror.apply(payload)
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

    async def _catch_up(self) -> None:
        if not self.source.replay_endpoint:
            self._check_at_s = float("inf")
            return
        was_silent, tries_left = self.replay_is_silent, _REPLAY_TRIES
        while tries_left:
            before = self.next_seq, self.restarts
            if await self._replay():
                if not (was_silent and self._mirror.gap):
                    break
                # What could not be had while the port was silent may be there now.
                was_silent = False
                self._rewind()
            # A long replay overruns the engine's send queue, and comes in instalments.
            elif (self.next_seq, self.restarts) == before:
                tries_left -= 1
        self.replay_is_silent = not tries_left
        rest_s = SILENT_REPLAY_REST_S if self.replay_is_silent else CHECK_INTERVAL_S
        self._check_at_s = asyncio.get_running_loop().time() + rest_s

    async def _replay(self) -> bool:
        """Have the engine repeat the batches that we lack, and return whether the replay ran to its end."""
        # It starts at our last batch, which a restarted engine would not have.
        known_seq, is_first = self.next_seq - 1, True
        # A new socket each time, so that no reply to an earlier request can turn up.
        with self._open(zmq.DEALER) as dealer:
            self._connect(dealer, self.source.replay_endpoint)
            await dealer.send_multipart([b"", max(0, known_seq).to_bytes(8, "big")])
            while await dealer.poll(round(1000 * REPLAY_TIMEOUT_S)):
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
                await asyncio.sleep(0)
        return False


def _host_and_port(endpoint: str) -> tuple[str, int]:
    """Split an endpoint. The port is 0 for anything but TCP."""
    parts = urlsplit(endpoint)
    return (parts.hostname or "", parts.port or 0) if parts.scheme == "tcp" else ("", 0)
