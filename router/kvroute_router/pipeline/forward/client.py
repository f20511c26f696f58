"""HTTP to outside engines: one pool of connections, and replies read in pieces that can be passed on."""

import asyncio
import errno
import logging
import os
import random
import re
from collections.abc import Callable, Iterable

import aiohttp
from yarl import URL

from kvroute_router.core.retry import FailureKind
from kvroute_router.fleet.member import Member
from kvroute_router.fleet.membership import Membership
from kvroute_router.pipeline.forward.tap import Tap, TappedConnector
from kvroute_router.settings.router import RouterSettings

CONNECT_TIMEOUT_S = 5.0
# A reply is held back until it or its next event is whole, or has reached this size.
MAX_HELD_BYTES = 4 * 2**20
# The engines close idle connections after 5 s, and a request must not cross that on the wire.
_KEEP_ALIVE_S = 2.0
_WATCH_INTERVAL_S = 1.0
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
_USAGE = re.compile(
    rb'"((?:prompt|completion|output|cached|(?:cache_\w+_)?input)_tokens|(?:prompt|cache|predicted)_n)"'
    rb"\s*:\s*(\d{1,12})"
)
_CACHED = (b"cached_tokens", b"cache_read_input_tokens", b"cache_n")
_OUTPUT = (b"completion_tokens", b"output_tokens", b"predicted_n")
# Anthropic's messages and llama.cpp's timings count a prompt's cached part apart from the rest.
_PROMPT_PARTS = (
    (b"prompt_tokens",),
    (b"input_tokens", b"cache_read_input_tokens", b"cache_creation_input_tokens"),
    (b"prompt_n", b"cache_n"),
)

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
        self.is_event_stream = False
        self.ended = False
        self._client = client
        self._url = member.card.engine_url
        self._response: aiohttp.ClientResponse | None = None
        self._held = bytearray()
        self._deadline: asyncio.Timeout | None = None
        self._refused: asyncio.Future[bytes] | None = None

    async def send(self, method: str, target: str, headers: Iterable[tuple[str, str]], body: bytes) -> None:
        """Returns once the reply's headers are here."""
        self._client.calls.setdefault(self._url, set()).add(self)
        url = URL(self._url + target, encoded=True)
        try:
            async with asyncio.timeout(None) as self._deadline:
                response = await self._client.session.request(
                    method, url, headers=list(headers), data=body or None, allow_redirects=False
                )
        except (aiohttp.ClientError, OSError) as error:
            raise _lost(error) from None
        finally:
            self._deadline = None
        self._response, self.status, self.headers = response, response.status, response.raw_headers
        self.is_event_stream = response.content_type == "text/event-stream"

    async def read(self, pass_now: Callable[[bytes], bool] | None = None) -> bytes:
        """Whole events, or the whole body, so that a reply that breaks off leaves no half of either.

        With the last piece, which may be empty, `ended` is set. Events that `pass_now` takes as they
        arrive are not returned.
        """
        assert self._response is not None
        content, held = self._response.content, self._held
        while True:
            try:
                data = await self._pass_events(pass_now) if pass_now and not held else b""
                data = data or await content.readany()
            except (aiohttp.ClientError, OSError) as error:
                raise _lost(error) from None
            self.ended = content.at_eof()
            if not held and (self.ended or (self.is_event_stream and data.endswith(b"\n\n"))):
                return data
            searched = max(0, len(held) - 2)
            held += data
            end = len(held) if self.ended or len(held) >= MAX_HELD_BYTES else 0
            if self.is_event_stream and not end:
                found = ((held.rfind(blank, searched), len(blank)) for blank in _BLANK_LINES)
                end = max((at + length for at, length in found if at >= 0), default=0)
            if end:
                piece = bytes(held[:end])
                del held[:end]
                return piece

    async def _pass_events(self, pass_now: Callable[[bytes], bool]) -> bytes:
        """Returns the first data that is not taken, or nothing once the reply has ended or broken."""
        assert self._response is not None
        content, connection = self._response.content, self._response.connection
        if connection is None or not isinstance(tap := connection.protocol, Tap) or tap.transport is None:
            return b""
        refused: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

        def on_change() -> None:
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
        calls = self._client.calls.get(self._url, set())
        calls.discard(self)
        if not calls:
            self._client.calls.pop(self._url, None)
        if self._response is not None:
            # A reply that was read to its end has already given its connection back.
            self._response.close()
            self._wake()


class EngineClient:
    def __init__(self, settings: RouterSettings, membership: Membership, rng: random.Random) -> None:
        self.seeds, self.rng = settings.engines.engine_seeds, rng
        self.key = settings.engines.engine_api_key
        # Open calls, by the engine's URL.
        self.calls: dict[str, set[Call]] = {}
        self._stall_timeout_s = settings.stall_timeout
        self._session: aiohttp.ClientSession | None = None
        self._watches: dict[str, asyncio.Task[None]] = {}
        membership.on_leave.append(self._on_leave)
        membership.on_stall.append(self._on_stall)

    @property
    def session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=TappedConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                skip_auto_headers=("accept", "accept-encoding", "user-agent"),
            )
        return self._session

    def _on_stall(self, member: Member) -> None:
        for call in self.calls.get(member.card.engine_url, ()):
            if call.member is member:
                call.abort()

    def _on_leave(self, member: Member) -> None:
        """Perhaps only its sidecar has gone, so open calls are left alone while the engine still answers."""
        url = member.card.engine_url
        if url in self.calls and url not in self._watches:
            self._watches[url] = asyncio.create_task(self._watch(url))

    async def close(self) -> None:
        for watch in self._watches.values():
            watch.cancel()
        await asyncio.gather(*self._watches.values(), return_exceptions=True)
        if self._session is not None:
            await self._session.close()

    async def _watch(self, url: str) -> None:
        """An engine that has died or is shutting down ends its connections itself. A frozen one does not."""
        timeout, stranded = aiohttp.ClientTimeout(total=self._stall_timeout_s), set(self.calls.get(url, ()))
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
                    pass
                await asyncio.sleep(_WATCH_INTERVAL_S)
        finally:
            del self._watches[url]


def usage_in(pieces: Iterable[bytes]) -> tuple[int | None, int | None, int | None]:
    """The cached, output and prompt tokens, in any API's spellings. Later figures beat earlier ones."""
    cached = output = None
    counts: dict[bytes, int] = {}
    for piece in pieces:
        for name, count in _USAGE.findall(piece):
            counts[name] = int(count)
            if name in _CACHED:
                cached = int(count)
            elif name in _OUTPUT:
                output = int(count)
    prompts = (sum(counts.get(name, 0) for name in parts) for parts in _PROMPT_PARTS if parts[0] in counts)
    return cached, output, next(prompts, None)


def _lost(error: Exception) -> EngineLostError:
    if isinstance(error, TimeoutError):
        return EngineLostError("gone", "It stopped answering.")
    if isinstance(error, OSError) and error.errno in _OUR_SHORTAGES:
        return EngineLostError(
            "no_sockets", f"The router cannot open a connection: {os.strerror(error.errno)}."
        )
    if isinstance(error, aiohttp.ClientConnectorError):
        return EngineLostError("unreachable", "It could not be reached.")
    return EngineLostError("gone", "Its connection broke.")
