import asyncio
import io
import json
from contextlib import AsyncExitStack

import aiohttp
import pytest
import uvicorn

from kvroute_protocols.messages import Generate
from kvroute_router.api.uvicorn_server import HttpServer
from tests.support.browser import start_chromium
from tests.support.clients import openai_client
from tests.support.tap import Tap
from tests.support.tasks import passing_tasks, standing_tasks
from tests.support.waiting import eventually


class Site:
    """A router on a real socket. Its echo workers say the last user message back, a byte to a token."""

    def __init__(self, fleet, router, server, app, http, client):
        self.fleet, self.router, self.server, self.app = fleet, router, server, app
        self.http, self.client = http, client
        self.sent = Tap(fleet.bus, Generate).seen

    def body(self, text="hello", **fields):
        return {"model": "echo", "messages": [{"role": "user", "content": text}], **fields}

    async def chat(self, text="hello", **fields):
        return await self.client.chat.completions.create(**self.body(text, **fields))

    async def chunks(self, text="hello", **fields):
        return [chunk async for chunk in await self.chat(text, stream=True, **fields)]

    async def text_both_ways(self, text, **fields):
        """The reply, once it is known that streaming gives the same text, finish reason and usage."""
        whole = await self.chat(text, **fields)
        *chunks, last = await self.chunks(text, stream_options={"include_usage": True}, **fields)
        choices = [chunk.choices[0] for chunk in chunks]
        content, finish = whole.choices[0].message.content, whole.choices[0].finish_reason
        assert "".join(choice.delta.content or "" for choice in choices) == content
        assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + [finish]
        assert last.usage.total_tokens == whole.usage.total_tokens
        return content, finish, whole.usage.completion_tokens

    async def post(self, body, path="/v1/chat/completions", **options):
        """The status and the JSON."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        async with self.http.post(path, data=aiohttp.BytesIOPayload(io.BytesIO(data)), **options) as response:
            return response.status, await response.json()

    async def open_socket(self, body, path="/v1/chat/completions"):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        data = json.dumps(body).encode()
        writer.write(
            f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data
        )
        await writer.drain()
        return reader, writer

    def is_idle(self):
        assert not passing_tasks(uvicorn), "leaked tasks"
        assert not self.router.access.open_requests
        memory = self.router.pipeline.memory
        assert not any(budget.used_bytes or budget.waiting for budget in (memory.held, memory.preparing))
        return self.fleet.check_zero()


@pytest.fixture
async def serve(fleet):
    """Takes the router's settings by name, and those of the workers as `workers`."""
    sites = []
    async with AsyncExitStack() as stack:

        async def start(workers=(), **settings):
            router = await fleet.add_router(http_port=0, **settings)
            if workers is not None:
                await fleet.add_workers(**{"engine": "echo", "echo_delay_ms": 0, **dict(workers)})
            server, app = HttpServer(router.settings.http), router.app
            stack.push_async_callback(server.stop)
            with standing_tasks():
                await server.start(app, app.count_refusal)
            http = await stack.enter_async_context(aiohttp.ClientSession(server.url))
            client = openai_client(server.url)
            sites.append(Site(fleet, router, server, app, http, await stack.enter_async_context(client)))
            return sites[-1]

        yield start
        for site in sites:
            await eventually(site.is_idle)


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as port_file:
        yield port_file


@pytest.fixture
async def site(serve):
    return await serve()
