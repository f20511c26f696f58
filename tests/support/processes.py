"""kvroute as users run it: real processes, with the closing checks made through the admin routes."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp

from tests.support.clients import openai_client
from tests.support.nats_server import free_port
from tests.support.waiting import eventually

KVROUTE = str(Path(sys.executable).with_name("kvroute"))
START_TIMEOUT_S = 240


class Process:
    """In a process group of its own, so that whatever it leaves behind can be found."""

    def __init__(self, command, log_path, **options):
        self.command, self.log_path, self.url = [str(word) for word in command], log_path, None
        with log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    async def says(self, text, timeout_s=START_TIMEOUT_S):
        await eventually(lambda: self.popen.poll() is not None or text in self.log, timeout_s)
        assert text in self.log, self.log

    def signal(self, number):
        self.popen.send_signal(number)

    async def exit_status(self, timeout_s=60):
        await eventually(lambda: self.popen.poll() is not None, timeout_s)
        return self.popen.returncode

    def kill(self):
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()


class Deployment:
    def __init__(self, folder, nats_url=None):
        self.folder, self.nats_url = Path(folder), nats_url
        self.processes = []
        # (predicted, reported) cached tokens of each reply that went through `ask`.
        self.predictions = []
        self._numbers = itertools.count(1)

    def run(self, *arguments, program=KVROUTE, **options):
        number = next(self._numbers)
        # Each process hashes strings its own way, as on separate machines. One thread each suits two cores.
        variables = {"PYTHONHASHSEED": str(number), "OMP_NUM_THREADS": "1"}
        options["env"] = options.get("env", os.environ) | variables
        self.processes.append(Process([program, *arguments], self.folder / f"{number}.log", **options))
        return self.processes[-1]

    def serve(self, *arguments, command="serve", port=None, **options):
        port = port or free_port()
        process = self.run(command, "--http-port", port, *arguments, **options)
        process.url, process.port = f"http://127.0.0.1:{port}", port
        return process

    def router(self, *arguments, **options):
        return self.serve("--nats", self.nats_url, *arguments, command="router", **options)

    def worker(self, *arguments, **options):
        return self.run("worker", "--nats", self.nats_url, *arguments, **options)

    async def call(self, router, path, method="GET"):
        """The status and the JSON; 0 while nothing listens."""
        try:
            async with aiohttp.request(method, router.url + path) as response:
                return response.status, await response.json()
        except aiohttp.ClientError:
            return 0, {}

    async def workers(self, router):
        return (await self.call(router, "/admin/workers"))[1].get("workers", [])

    async def ready(self, router, workers, model=None):
        """Wait until the router can use exactly this many workers, and return their ids."""

        async def ids():
            if router.popen.poll() is not None:
                raise RuntimeError(router.log)
            found = [each for each in await self.workers(router) if model in (None, each["model"])]
            assert [(each["state"], each["index"]) for each in found] == [("serving", "exact")] * workers
            assert (await self.call(router, "/health"))[0] == 200
            listed = [each["id"] for each in (await self.call(router, "/v1/models"))[1]["data"]]
            assert model is None or model in listed
            return [each["id"] for each in found]

        # Asking more often would take the CPU from the processes that are starting.
        return await eventually(ids, START_TIMEOUT_S, interval_s=0.1)

    def client(self, router):
        return openai_client(router.url, timeout=200)

    async def ask(self, router, **body):
        """A chat's reply, and the id of the worker that made it."""
        async with self.client(router) as client:
            raw = await client.chat.completions.with_raw_response.create(**body)
            reply = raw.parse()
        predicted = int(raw.headers["x-kvroute-predicted-cached-tokens"])
        self.predictions.append((predicted, reply.usage.prompt_tokens_details.cached_tokens))
        return reply, int(raw.headers["x-kvroute-worker"])

    async def check(self, router):
        async def idle():
            booked = ("active_requests", "active_blocks", "active_prefill_tokens")
            reported = ("running_requests", "waiting_requests", "blocks_in_use")
            workers = await self.workers(router)
            assert not any(worker[name] for worker in workers for name in booked + reported), workers
            return workers

        await eventually(idle, 60)
        status, audit = await self.call(router, "/admin/audit", "POST")
        assert status == 200 and audit["ok"] and audit["workers"], audit
        assert [predicted for predicted, _ in self.predictions] == [cached for _, cached in self.predictions]

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        for process in self.processes:
            process.kill()
        crashed = [process.log for process in self.processes if "Traceback" in process.log]
        assert error_type is not None or not crashed, crashed[0]


async def stream_text(client, on_text=lambda text: None, **body):
    """The text, the chunks' ids, the finish reason and the usage of a streamed chat."""
    text, ids, finish, usage = "", set(), None, None
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await client.chat.completions.create(**body, **options):
        ids.add(chunk.id)
        usage = chunk.usage or usage
        for choice in chunk.choices:
            text, finish = text + (choice.delta.content or ""), choice.finish_reason or finish
            on_text(text)
    return text, len(ids), finish, (usage.prompt_tokens, usage.completion_tokens)
