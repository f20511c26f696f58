"""Decompresses a request body in pieces, so that the size limit stops it before it is whole."""

import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from kvroute_router.errors import RequestError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PIECE_BYTES = 256 << 10
# Both formats allow one frame after another. Empty ones cost time, and count against no other limit.
MAX_FRAMES = 1024

# With 32 added, zlib takes gzip's header as well as its own, which is HTTP's `deflate`.
_zlib = partial(zlib.decompressobj, zlib.MAX_WBITS + 32)
# HTTP's zstd has a window of at most 8 MiB (RFC 9659). Otherwise a few bytes could ask for 128 MiB.
_zstd = partial(zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 23})
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": _zstd,
    "gzip": _zlib,
    "x-gzip": _zlib,
    "deflate": _zlib,
}


class Unpacker:
    """Decompresses one request's body as it arrives."""

    def __init__(self, encoding: str) -> None:
        if encoding not in _DECOMPRESSORS:
            message = f"Content-Encoding must be zstd, gzip or deflate, not {encoding[:100]!r}."
            raise RequestError(415, message, code="unsupported_encoding")
        self._encoding = encoding
        self._frame = _DECOMPRESSORS[encoding]()
        self._frames = 1

    def feed(self, chunk: bytes, is_last: bool) -> Iterator[bytes]:
        """Yield what a chunk decompresses to, at most `PIECE_BYTES` at a time."""
        has_more = bool(chunk)
        while has_more:
            if self._frame.eof:
                self._frame, self._frames = _DECOMPRESSORS[self._encoding](), self._frames + 1
                if self._frames > MAX_FRAMES:
                    raise self._invalid(f"it has over {MAX_FRAMES:,} frames")
            try:
                piece = self._frame.decompress(chunk, PIECE_BYTES)
            except (zlib.error, zstd.ZstdError) as error:
                raise self._invalid(str(error)) from None
            yield piece
            # zstd keeps the input that it has not reached, and zlib hands it back.
            chunk = getattr(self._frame, "unused_data" if self._frame.eof else "unconsumed_tail", b"")
            has_more = bool(chunk) or (len(piece) == PIECE_BYTES and not self._frame.eof)
        if is_last and not self._frame.eof:
            raise self._invalid("it is cut short")

    def _invalid(self, reason: str) -> RequestError:
        message = f"The request body cannot be unpacked as {self._encoding}, its Content-Encoding: {reason}."
        return RequestError(400, message, code="invalid_encoding")


def unpacker_for(content_encoding: bytes) -> Unpacker | None:
    """Return what decompresses a body with this Content-Encoding, or None for a plain one."""
    encoding = content_encoding.decode("latin-1").lower()
    return None if encoding in ("", "identity") else Unpacker(encoding)
