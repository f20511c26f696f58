"""Events that touch very many requests at once, while the streams of another model are watched.

`moves` kills the engines under half of 300 streams with prompts of 127,000 tokens. `leavers` kills a client
that has 8,000 requests in line, as a proxy that restarts would. Each crowd is a process of its own. If a
stream is lost, the wait for all of them to go on fails.
"""

import asyncio
import multiprocessing
import random
import resource
import socket
import time
from contextlib import AsyncExitStack, ExitStack, suppress

import msgspec
from aiohttp import web

from tests.stress import fleet
from tests.stress.bystanders import bystanders, idle_ttft_s
from tests.stress.loads import CHAT, chat, words
from tests.support.ports import free_port
from tests.support.stand_in_engine import StandInEngine, write_byte_model
from tests.support.stand_in_writer import byte_tokens
from tests.support.waiting import eventually

MODEL, ENGINES_IN_A_PROCESS, TOKEN_S, PATIENCE_S = "crowded", 4, 0.5, 90
# By name: the requests, the tokens of each prompt, and the sidecar's flags.
EVENTS = {"moves": (300, 127_000, []), "leavers": (8000, 2000, ["--max-num-seqs", 2])}
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "transformers.models.auto.tokenization_auto"])


def _event(delta, token_ids, **fields):
    choice = {"index": 0, "delta": delta, "token_ids": token_ids, "finish_reason": None}
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
    return b"data: %b\n\n" % msgspec.json.encode({**head, "choices": [choice], **fields})


class Engine(StandInEngine):
    """Writes one letter for ever, and does little with a prompt, to leave the cores to the router."""

    async def _infer(self, request):
        body = msgspec.json.decode(await request.read())
        ids = body.get("kv_transfer_params", {}).get("prompt_token_ids") or byte_tokens(request.path, body)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(_event({"role": "assistant"}, [], prompt_token_ids=ids))
        del body, ids
        with suppress(ConnectionError):
            while True:
                await response.write(_event({"content": "a"}, [ord("a")]))
                self.steps += 1
                await asyncio.sleep(TOKEN_S)
        return response

    def _vllm_pages(self):
        listed = {"id": self.model, "root": self.root, "max_model_len": 262_144}
        return super()._vllm_pages() | {"/v1/models": {"data": [listed]}}


def run_engines(root, ports):
    async def serve():
        async with AsyncExitStack() as stack:
            for port in ports:
                engine = Engine(root=root, model=MODEL, events=False, tokenizes=False, num_pages=2**20)
                engine.port = port
                await stack.enter_async_context(engine)
            await asyncio.Event().wait()

    asyncio.run(serve())


def run_crowd(port, requests, tokens):
    """Send the requests and keep their connections open. The replies are slow enough to go unread."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    text, links = words(tokens)[:tokens], []
    for _ in range(requests):
        body = chat(f"{random.random()} {text}", model=MODEL, max_tokens=2000)
        links.append(socket.create_connection(("127.0.0.1", port)))
        links[-1].sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n".encode())
        links[-1].sendall(body)
        # This is about as fast as the router reads them. A crowd that came for long would be shed as a flood.
        time.sleep(min(0.1, tokens / 2**21))
    time.sleep(10 * PATIENCE_S)


class Scene:
    """A router with one ordinary engine, and eight in two processes for the crowd."""

    def __init__(self, processes, router):
        self._processes, self.router = processes, router

    async def workers(self):
        return [each for each in await self._processes.workers(self.router) if each["model"] == MODEL]

    async def open_requests(self):
        queued = (await self._processes.call(self.router, "/admin/overview"))[1]["queued_requests"]
        return queued + sum(each["active_requests"] for each in await self.workers())

    async def until(self, condition):
        await eventually(condition, PATIENCE_S, interval_s=0.5)


async def measure(name):
    """Print a line of figures, and return what the bystanders saw."""
    requests, tokens, flags = EVENTS[name]
    with fleet.workers("forward") as (processes, _), ExitStack() as stack:

        def start(target, *arguments):
            (process := _PROCESSES.Process(target=target, args=arguments)).start()
            stack.callback(process.kill)
            return process

        (folder := processes.folder / "bytes").mkdir()
        ports = [[free_port() for _ in range(ENGINES_IN_A_PROCESS)] for _ in range(2)]
        engines = [start(run_engines, write_byte_model(folder), each) for each in ports]
        urls = [f"http://127.0.0.1:{port}" for each in ports for port in each]
        processes.worker("--engine", "vllm", "--engine-url", ",".join(urls), *flags)
        scene = Scene(processes, router := processes.router())

        async def is_up():
            states = [each["state"] for each in await processes.workers(router)]
            return states == ["serving"] * (len(urls) + 1)

        async def has_arrived():
            has_begun = not any(each["active_prefill_tokens"] for each in await scene.workers())
            return await scene.open_requests() == requests and has_begun

        async def doomed():
            return [each for each in await scene.workers() if each["engine_url"] in urls[: len(ports[0])]]

        async def has_moved():
            return not any(each["active_requests"] for each in await doomed()) and await has_arrived()

        async def has_left():
            return not await scene.open_requests()

        await scene.until(is_up)
        idle_s, crowd = await idle_ttft_s(router.url), start(run_crowd, router.port, requests, tokens)
        await scene.until(has_arrived)
        victim, is_over, touched = crowd, has_left, requests
        if name == "moves":
            victim, is_over = engines[0], has_moved
            touched = sum(each["active_requests"] for each in await doomed())
        async with bystanders(router.url, idle_s) as seen:
            began_s, began_cpu_s = time.monotonic(), fleet.cpu_s(router)
            victim.kill()
            await scene.until(is_over)
            took_s, cpu_s = time.monotonic() - began_s, fleet.cpu_s(router) - began_cpu_s
    print(
        f"{'forward':8}{name:12}{seen.longest_pause_s:8.2f}{seen.longest_ttft_s:8.2f}{seen.own_lag_s:8.2f}"
        f"  {touched} requests in {took_s:.1f} s, with {cpu_s:.1f} s of the router's CPU",
        flush=True,
    )
    return seen
