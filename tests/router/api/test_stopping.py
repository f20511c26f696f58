"""A server that stops while a connection is being accepted, on the event loop that the commands use."""

import asyncio
import socket

import pytest
import uvloop

from kvroute_router.api.listener import _Opening
from kvroute_router.api.uvicorn_server import HttpServer
from kvroute_router.settings.http import HttpSettings


@pytest.mark.parametrize("is_evicted", [False, True])
@pytest.mark.parametrize("passes", range(-3, 6))
def test_a_connection_that_is_just_being_accepted_does_not_hold_up_the_drain(passes, is_evicted):
    """The stop comes this many passes of the loop after the client, so some case meets each step."""

    async def app(scope, receive, send):
        await asyncio.sleep(0.01)
        await send({"type": "http.response.start", "status": 204, "headers": []})
        await send({"type": "http.response.body"})

    async def after(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def stop(server):
        await after(passes)
        for each in list(server._server._listener.idle):
            if is_evicted and isinstance(each, _Opening):
                each.expire()
        await server.stop(grace_s=3600)

    async def run():
        server = HttpServer(HttpSettings(http_port=0))
        await server.start(app)
        stopping = asyncio.create_task(stop(server))
        await after(-passes)
        with socket.socket() as client:
            if not client.connect_ex(("127.0.0.1", server.port)):
                client.sendall(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
            done, _ = await asyncio.wait([stopping], timeout=10)
            await server.stop()
        return done

    assert uvloop.run(run())
