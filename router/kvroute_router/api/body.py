"""Reading a request's body within the limits on its size, its nesting, its time and the router's memory."""

import asyncio
import io

from starlette.types import Message, Receive

from kvroute_router.api.compression import unpacker_for
from kvroute_router.api.json_limits import JsonLimits, is_plainly_small
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.memory import SMALL_BODY_BYTES, Share, held_bytes

# So that a client cannot hold a connection, memory and its key's place by trickling. A body has the first of
# these to begin with, and earns the rest by arriving at the slowest rate or faster.
BODY_GRACE_S, BODY_TIMEOUT_S = 20.0, 120.0
SLOWEST_BYTES_PER_S = 8 * 1024
# Each scan of the JSON has a fixed cost, so an ordinary body gets only one.
_SCAN_BYTES = 512 * 1024
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class BodyReader:
    """Reads one request's body as it arrives."""

    def __init__(
        self, headers: dict[bytes, bytes], limit_bytes: int, share: Share, *, is_json: bool = True
    ) -> None:
        self._is_json = is_json
        self._limit_bytes = limit_bytes
        self._share = share
        self._stated_bytes = int(headers.get(b"content-length") or 0)
        self._check_size(self._stated_bytes)
        self._unpacker = unpacker_for(headers.get(b"content-encoding", b""))
        self._sent_bytes = 0
        self._waited_s = 0.0

    async def read(self, receive: Receive, *, has_arrived: bool) -> bytes | None:
        """Return the body, unpacked, or None if the client has left."""
        share, unpacker = self._share, self._unpacker
        body, limits, is_last, has_turn = io.BytesIO(), JsonLimits(), False, False
        while not is_last:
            message = await (receive() if has_arrived else self._in_time(receive))
            if message["type"] == "http.disconnect":
                return None
            chunk: bytes = message.get("body", b"")
            is_last = not message.get("more_body")
            is_whole = is_last and not self._sent_bytes and not unpacker
            self._sent_bytes += len(chunk)
            self._check_size(self._sent_bytes)
            # Not on the strength of the header alone, which costs a client nothing to send.
            if self._sent_bytes > SMALL_BODY_BYTES and self._stated_bytes and not has_turn:
                await share.wait_for(max(share.size_bytes, held_bytes(self._stated_bytes)))
                has_turn = True
            if is_whole and is_plainly_small(chunk):
                share.grow_to(held_bytes(len(chunk)))
                share.body_bytes = len(chunk)
                return chunk.removeprefix(_BYTE_ORDER_MARK)
            for piece in unpacker.feed(chunk, is_last) if unpacker else (chunk,):
                self._check_size(size_bytes := body.tell() + len(piece))
                share.grow_to(held_bytes(size_bytes))
                body.write(piece)
                if self._is_json and size_bytes - limits.fed_bytes >= _SCAN_BYTES:
                    limits.feed(bytes(body.getbuffer()[limits.fed_bytes :]))
                if unpacker:
                    # A few kilobytes can unpack to the whole limit, and streams must go on meanwhile.
                    await asyncio.sleep(0)
        data = body.getvalue()
        if self._is_json:
            limits.feed(data[limits.fed_bytes :])
        # A body that is mostly structure takes far more than one of text.
        share.grow_to(limits.parsed_bytes + len(data))
        share.body_bytes = len(data)
        return data.removeprefix(_BYTE_ORDER_MARK)

    async def _in_time(self, receive: Receive) -> Message:
        """Only the time spent waiting for the client counts."""
        now = asyncio.get_running_loop().time
        allowed_s = min(BODY_GRACE_S + self._sent_bytes / SLOWEST_BYTES_PER_S, BODY_TIMEOUT_S)
        started_s = now()
        try:
            async with asyncio.timeout(allowed_s - self._waited_s):
                return await receive()
        except TimeoutError:
            message = (
                f"The request body came too slowly. The limit is {BODY_GRACE_S:g} s and one more for each "
                f"{SLOWEST_BYTES_PER_S >> 10} KiB, up to {BODY_TIMEOUT_S:g} s."
            )
            raise RequestError(408, message, code="body_timeout") from None
        finally:
            self._waited_s += now() - started_s

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._limit_bytes:
            message = (
                f"The request body is over the limit of {self._limit_bytes >> 20} MiB (--http-body-limit-mb)."
            )
            raise RequestError(413, message, code="body_too_large")
