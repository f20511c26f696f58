"""The Python API's inputs as tasks of a test."""

import asyncio
import subprocess

import aiohttp

from kvroute import DistributedRuntime, EngineType, EntrypointArgs, make_engine, run_input
from tests.support.clients import openai_client
from tests.support.nats_server import free_port
from tests.support.waiting import eventually


def make_certificate(folder):
    certificate, key = folder / "cert.pem", folder / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key


class Program:
    """Leaving the block shuts the runtime down, and every input must then return None."""

    def __init__(self, nats_url=None):
        self.runtime = DistributedRuntime(nats_url)
        self.tasks = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.runtime.shutdown()
        assert not any(await asyncio.wait_for(asyncio.gather(*self.tasks), 30))

    async def run(self, input, engine_type=EngineType.Echo, **fields):
        engine = await make_engine(self.runtime, EntrypointArgs(engine_type, **fields))
        await run_input(self.runtime, input, engine)

    def start(self, input, engine_type=EngineType.Echo, **fields):
        self.tasks.append(asyncio.create_task(self.run(input, engine_type, **fields)))
        return self.tasks[-1]

    async def http(self, engine_type=EngineType.Echo, workers=1, **fields):
        site = Site(port := free_port())
        self.start("http", engine_type, http_port=port, **fields)
        await self.ready(site, workers)
        return site

    async def ready(self, site, workers=1):
        async def is_ready():
            for task in self.tasks:
                if task.done() and not task.cancelled():
                    task.result()
            status, health = await site.call("/health")
            return status == 200 and len(health["instances"]) == workers

        await eventually(is_ready)


class Site:
    def __init__(self, port, host="127.0.0.1"):
        self.url = f"http://{host}:{port}"

    async def call(self, path, body=None):
        """The status, and the JSON or the text; 0 while nothing listens."""
        try:
            async with aiohttp.request(
                "GET" if body is None else "POST", self.url + path, json=body
            ) as reply:
                return reply.status, await (reply.json() if "json" in reply.content_type else reply.text())
        except aiohttp.ClientError:
            return 0, {}

    async def chat(self, text="hello", **fields):
        return await self.call(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], **fields}
        )

    def client(self):
        return openai_client(self.url)
