"""HTTP to outside engines: one pool of connections, and replies read in pieces that can be passed on."""

import asyncio
import errno
import logging
import os
import random
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress

import aiohttp
from yarl import URL

from kvroute_protocols.apis.sse import EventBuffer
from kvroute_router.core.retry import FailureKind
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership
from kvroute_router.pipeline.engine_client.liveness import Liveness
from kvroute_router.pipeline.engine_client.tap import Tap, TappedConnector
from kvroute_router.settings.router import RouterSettings

CONNECT_TIMEOUT_S = 5.0
# A reply is held back until it or its next event is whole, or has reached this size.
MAX_HELD_BYTES = 4 * 2**20
# The engines close idle connections after 5 s, and a request must not cross that on the wire.
_KEEP_ALIVE_S = 2.0
# How long a stream may be silent once its engine has closed its port.
STOPPED_SILENCE_S = 5.0
_WATCH_INTERVAL_S = 1.0
_MAX_STATE_BYTES = 4096
# Twice the time after which SGLang gives up on a transfer.
_UNATTENDED_S = 600.0
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)

logger = logging.getLogger(__name__)


class EngineLostError(Exception):
    """The connection failed or broke. The text names no address, since a client may see it."""

    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Call:
    """One request to one engine. Always `close` it: if the reply is unfinished, that stops the engine."""

    def __init__(self, client: "EngineClient", member: Member) -> None:
        self.member = member
        self.status = 0
        self.headers: tuple[tuple[bytes, bytes], ...] = ()
        self.is_event_stream = self._is_json_lines = False
        self.ended = False
        self._client = client
        self._url = member.card.engine_url
        self._response: aiohttp.ClientResponse | None = None
        self._buffer = EventBuffer()
        self._deadline: asyncio.Timeout | None = None
        self._refused: asyncio.Future[bytes] | None = None

    async def send(self, method: str, target: str, headers: Iterable[tuple[str, str]], body: bytes) -> None:
        """Send the request, and return once the reply's headers are here."""
        self._client.calls.setdefault(self._url, set()).add(self)
        url = URL(self._url + target, encoded=True)
        try:
            async with asyncio.timeout(None) as self._deadline:
                response = await self._client.session.request(
                    method, url, headers=list(headers), data=body or None, allow_redirects=False
                )
        except (aiohttp.ClientError, OSError) as error:
            # A process that was killed and is still exiting accepts a connection, and resets it unread.
            is_reset = isinstance(error, OSError) and error.errno in (errno.ECONNRESET, errno.EPIPE)
            raise EngineLostError("reset", "Its connection broke.") if is_reset else _lost(error) from None
        finally:
            self._deadline = None
        self._response, self.status, self.headers = response, response.status, response.raw_headers
        self.is_event_stream = (kind := response.content_type) == "text/event-stream"
        self._is_json_lines = kind == "application/x-ndjson"

    async def read(self, pass_now: Callable[[bytes], bool] | None = None) -> bytes:
        """Return whole events, or the whole body, so that a reply that breaks off leaves no half of either.

        With the last piece, which may be empty, `ended` is set. Events that `pass_now` takes as they
        arrive are not returned.
        """
        assert self._response is not None
        content, buffer = self._response.content, self._buffer
        while True:
            try:
                data = await self._pass_events(pass_now) if pass_now and not buffer.held else b""
                data = data or await content.readany()
            except (aiohttp.ClientError, OSError) as error:
                raise _lost(error) from None
            self.ended = content.at_eof()
            if self.ended:
                return buffer.flush() + data if buffer.held else data
            if self._is_json_lines:
                return data
            if not self.is_event_stream:
                buffer.held += data
            elif events := buffer.feed(data):
                return events
            if len(buffer.held) >= MAX_HELD_BYTES:
                return buffer.flush()

    async def _pass_events(self, pass_now: Callable[[bytes], bool]) -> bytes:
        """Return the first data that is not taken, or nothing once the reply has ended or broken."""
        assert self._response is not None
        content, connection = self._response.content, self._response.connection
        if connection is None or not isinstance(tap := connection.protocol, Tap) or tap.transport is None:
            return b""
        refused: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

        def on_change() -> None:
            """Pass on whole events that have just arrived, and wake the reading task for anything else."""
            if refused.done():
                return
            try:
                if content.is_eof():
                    refused.set_result(b"")
                    return
                parsed_bytes, data = content.total_bytes, content.read_nowait()
                # Reading can resume a parser that had paused. What that brings is left to the task.
                has_more = content.total_bytes != parsed_bytes or content.is_eof()
                if has_more or (data and not (data.endswith(b"\n\n") and pass_now(data))):
                    refused.set_result(data)
            except Exception as error:
                refused.set_exception(error)

        tap.on_change, self._refused = on_change, refused
        try:
            on_change()
            return await refused
        finally:
            # After the reply's end, the connection may already carry another.
            if tap.on_change is on_change:
                tap.on_change = None

    @property
    def received_bytes(self) -> int:
        return 0 if self._response is None else self._response.content.total_bytes

    def _wake(self) -> None:
        if self._refused is not None and not self._refused.done():
            self._refused.set_result(b"")

    def abort(self) -> None:
        """Make whatever is waiting for the engine raise EngineLostError."""
        if self._response is not None:
            self._response.content.set_exception(TimeoutError())
            self._wake()
        elif self._deadline is not None and not self._deadline.expired():
            self._deadline.reschedule(0)

    def close(self) -> None:
        """End the call. An engine that is still writing sees its connection close."""
        calls = self._client.calls.get(self._url, set())
        calls.discard(self)
        if not calls:
            self._client.calls.pop(self._url, None)
        if self._response is not None:
            # A reply that was read to its end has already given its connection back.
            self._response.close()
            self._wake()


class EngineClient:
    """The pool of connections to all engines. It gives up the calls to an engine that hangs."""

    def __init__(self, settings: RouterSettings, membership: Membership, rng: random.Random) -> None:
        self.seeds, self.rng = settings.engines.engine_seeds, rng
        self.key = settings.engines.engine_api_key
        # Open calls, by the engine's URL.
        self.calls: dict[str, set[Call]] = {}
        self.liveness = Liveness(lambda: self.session)
        self.stall_timeout_s = settings.stall_timeout
        self._unattended: dict[Hashable, asyncio.Task[None]] = {}
        self._session: aiohttp.ClientSession | None = None
        self._watches: dict[str, asyncio.Task[None]] = {}
        membership.on_leave.append(self._on_leave)
        membership.on_stall.append(self._on_stall)

    @property
    def session(self) -> aiohttp.ClientSession:
        """Return the pool of connections, which is made at first use, inside the event loop."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=TappedConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                skip_auto_headers=("accept", "accept-encoding", "user-agent"),
            )
        return self._session

    async def get(self, member: Member, path: str) -> tuple[int, bytes]:
        """Ask an engine about its state, and return the status, which is 0 for no answer, and the body."""
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            async with (
                asyncio.timeout(CONNECT_TIMEOUT_S),
                self.session.get(
                    member.card.engine_url + path, headers=headers, allow_redirects=False
                ) as reply,
            ):
                return reply.status, await reply.content.read(_MAX_STATE_BYTES)
        except (aiohttp.ClientError, OSError):
            return 0, b""

    def post_unattended(self, key: Hashable, url: str, headers: list[tuple[str, str]], body: bytes) -> None:
        """Send a request whose reply nobody wants, unless one with this key is still open."""

        async def post() -> None:
            with suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(_UNATTENDED_S):
                    reply = await self.session.request(
                        "POST", URL(url), headers=headers, data=body, allow_redirects=False
                    )
                    reply.close()

        if key not in self._unattended:
            self._unattended[key] = asyncio.create_task(post())
            self._unattended[key].add_done_callback(lambda _: self._unattended.pop(key))

    def _on_stall(self, member: Member) -> None:
        for call in self.calls.get(member.card.engine_url, ()):
            if call.member is member:
                call.abort()

    def _on_leave(self, member: Member) -> None:
        # Perhaps only its sidecar has gone, so open calls are left alone while the engine still answers.
        url = member.card.engine_url
        if url in self.calls and url not in self._watches:
            self._watches[url] = asyncio.create_task(self._watch(url))

    async def close(self) -> None:
        for task in (tasks := [*self._watches.values(), *self._unattended.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.liveness.close()
        if self._session is not None:
            await self._session.close()

    async def _watch(self, url: str) -> None:
        """Abort the calls to an engine if it freezes, or if it closes its port and leaves them hanging."""
        # Since when each call has had no more than this many bytes, once the port has closed.
        quiet: dict[tuple[Call, int], float] = {}
        timeout, stranded = aiohttp.ClientTimeout(total=self.stall_timeout_s), set(self.calls.get(url, ()))
        try:
            while stranded & self.calls.get(url, set()):
                try:
                    async with self.session.get(f"{url}/health", timeout=timeout, allow_redirects=False):
                        pass
                except TimeoutError:
                    logger.warning("%s is frozen, so its open requests are given up.", url)
                    for call in self.calls.get(url, ()):
                        call.abort()
                except (aiohttp.ClientError, OSError):
                    quiet = self._abort_quiet_calls(stranded & self.calls.get(url, set()), quiet)
                else:
                    quiet = {}
                await asyncio.sleep(_WATCH_INTERVAL_S)
        finally:
            del self._watches[url]

    def _abort_quiet_calls(
        self, calls: set[Call], quiet: dict[tuple[Call, int], float]
    ) -> dict[tuple[Call, int], float]:
        """Abort those that have been silent too long, and return `quiet` as it is now.

        Some servers finish their replies after closing their port. vLLM with no --shutdown-timeout kills its
        core instead, and then waits for its clients to hang up.
        """
        now = asyncio.get_running_loop().time()
        quiet = {key: quiet.get(key, now) for key in ((call, call.received_bytes) for call in calls)}
        for (call, received_bytes), since_s in quiet.items():
            # Silence proves little before a stream has begun.
            limit_s = min(STOPPED_SILENCE_S, self.stall_timeout_s) if received_bytes else self.stall_timeout_s
            if now - since_s > limit_s:
                call.abort()
        return quiet


def _lost(error: Exception) -> EngineLostError:
    """Return the kind of loss that an HTTP error stands for, which decides who is blamed."""
    if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError):
        return EngineLostError("gone", "It stopped answering.")
    if isinstance(error, OSError) and error.errno in _OUR_SHORTAGES:
        return EngineLostError(
            "no_sockets", f"The router cannot open a connection: {os.strerror(error.errno)}."
        )
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return EngineLostError("unreachable", "It could not be reached.")
    return EngineLostError("gone", "Its connection broke.")
