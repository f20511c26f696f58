"""HTTP for a few pages: one GET on each connection, within limits that aiohttp's server does not have."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import NamedTuple

from kvroute_protocols.listening import listen_on

MAX_HEAD_BYTES = 32 * 2**10
# For the request's head to arrive, and again for the reply to be taken.
TIMEOUT_S = 10.0
# Beyond it the oldest is closed, so that idle connections cannot keep a probe out.
MAX_CONNECTIONS = 128

logger = logging.getLogger(__name__)


class Page(NamedTuple):
    """An HTTP response."""

    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


Pages = Mapping[str, Callable[[], Page]]


@asynccontextmanager
async def serve_pages(pages: Pages, host: str, port: int) -> AsyncIterator[int]:
    """Serve `pages` while the block runs, and yield the port."""
    # Oldest first.
    connections: dict[asyncio.StreamWriter, asyncio.Task[None]] = {}

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(connections) >= MAX_CONNECTIONS:
            logger.warning("The metrics port has %d connections, so the oldest is closed.", MAX_CONNECTIONS)
            connections.pop(next(iter(connections))).cancel()
        task = connections[writer] = asyncio.create_task(_serve(pages, reader, writer))
        task.add_done_callback(lambda _: connections.pop(writer, None))
        task.add_done_callback(lambda _: writer.transport.abort())

    server = await asyncio.start_server(accept, sock=listen_on(host, port), limit=MAX_HEAD_BYTES)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        for task in connections.values():
            task.cancel()
        await asyncio.gather(*connections.values(), return_exceptions=True)


async def _serve(pages: Pages, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Answer the one request on a connection, and close it."""
    with suppress(OSError, EOFError):
        method, page = await _find_page(pages, reader)
        head = (
            f"HTTP/1.1 {page.status} {HTTPStatus(page.status).phrase}\r\nconnection: close\r\n"
            f"content-type: {page.content_type}\r\ncontent-length: {len(page.body)}\r\n\r\n"
        )
        if writer.is_closing():
            return
        writer.write(head.encode() + (b"" if method == "HEAD" else page.body))
        writer.write_eof()
        async with asyncio.timeout(TIMEOUT_S):
            # Closing with input unread would reset the connection, and lose the reply.
            while await reader.read(MAX_HEAD_BYTES):
                pass
            writer.close()
            await asyncio.shield(writer.wait_closed())


async def _find_page(pages: Pages, reader: asyncio.StreamReader) -> tuple[str, Page]:
    """Read one request, and return its method and the response to it."""
    try:
        async with asyncio.timeout(TIMEOUT_S):
            head = await reader.readuntil(b"\r\n\r\n")
    except TimeoutError:
        return "", Page(408, b"The request's headers took over %g s." % TIMEOUT_S)
    except asyncio.LimitOverrunError:
        return "", Page(431, b"The request's headers are over %d KiB." % (MAX_HEAD_BYTES >> 10))
    match head.partition(b"\r\n")[0].decode("latin-1").split():
        case [("GET" | "HEAD") as method, target, _]:
            page = pages.get(target.partition("?")[0])
            return method, page() if page else Page(404, f"The pages are {', '.join(pages)}.".encode())
        case [_, _, _]:
            return "", Page(405, b"Only GET and HEAD are served.")
    return "", Page(400, b"This is not an HTTP request.")
