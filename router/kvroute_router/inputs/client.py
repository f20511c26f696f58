"""A client of the HTTP application in its own process, with no socket between them."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.types import ASGIApp, Message

from kvroute_router.api.connection import ClientConnection
from kvroute_router.errors import RequestError

Json = dict[str, Any]

# Beyond this many unread messages the application waits, as it would for a slow socket.
_MAX_UNREAD = 8


async def stream_choices(
    app: ASGIApp, path: str, body: Json, headers: Iterable[tuple[bytes, bytes]] = ()
) -> AsyncGenerator[Json]:
    """The choices of a streamed reply's chunks, or a RequestError. Closing this cancels the request."""
    status, unread = 500, b""
    async with aclosing(_post(app, path, msgspec.json.encode(body | {"stream": True}), headers)) as messages:
        async for message in messages:
            status = message.get("status", status)
            unread += message.get("body", b"")
            if status != 200:
                continue
            *lines, unread = unread.split(b"\n")
            for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                chunk = msgspec.json.decode(data)
                if chunk.get("error"):
                    raise _error(502, data)
                for choice in chunk.get("choices") or ():
                    yield choice
    raise _error(status, unread) if status != 200 else RequestError(502, "The reply was cut short.")


async def _post(
    app: ASGIApp, path: str, body: bytes, headers: Iterable[tuple[bytes, bytes]]
) -> AsyncGenerator[Message]:
    link = ClientConnection()
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": [(b"content-type", b"application/json"), *headers],
        "client": None,
        "state": {"connection": link},
    }
    sent: asyncio.Queue[Message] = asyncio.Queue(_MAX_UNREAD)

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(message: Message) -> None:
        if not link.is_lost:
            await sent.put(message)

    async def call() -> None:
        try:
            await app(scope, receive, send)
        finally:
            await send({})

    task = asyncio.create_task(call())
    try:
        while message := await sent.get():
            yield message
    finally:
        link.lose()
        while not sent.empty():
            sent.get_nowait()
        await asyncio.shield(task)


def _error(status: int, body: bytes) -> RequestError:
    try:
        detail = msgspec.json.decode(body)
        detail = detail.get("error", detail)
        return RequestError(status, str(detail["message"]), code=detail.get("code"))
    except (msgspec.DecodeError, AttributeError, KeyError, TypeError):
        # An outside engine's errors may have any shape.
        return RequestError(status, body[:500].decode(errors="replace"))
