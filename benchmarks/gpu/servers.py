"""A router and two worker processes on the one card, and vLLM, as a client sees them."""

import asyncio
import json
import random
import re
import shlex
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from benchmarks.gpu.engine import batch_row
from benchmarks.gpu.models import BLOCK_SIZE, Limits, Setup
from tests.support.nats_server import NatsServer, free_port
from tests.support.processes import Deployment, Process

SOURCE, DESTINATION = 1, 2
_ROUNDS = 3


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, setup: Setup) -> None:
        self._session, self._url, self._setup = session, url, setup
        self._rng = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        return self._rng.choices(range(1, self._setup.model.vocab_size), k=length)

    async def complete(self, prompt: list[int], max_tokens: int, **fields) -> tuple[float, dict]:
        """The seconds that a streamed reply took, and its usage."""
        body = {"model": "model", "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, **fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        async with self._session.post(f"{self._url}/v1/completions", json=body) as response:
            events = (await response.text()).split("data: ")
        took_s = time.perf_counter() - start
        assert response.status == 200, events
        usage = json.loads(events[-2]).get("usage")
        assert usage and usage["completion_tokens"] == max_tokens, events[-2:]
        return took_s, usage

    async def batch_tokens_per_s(self, **fields) -> float:
        requests, length, reply = self._setup.batch
        fields |= {"temperature": 0.8, "top_p": 0.95}
        await self.complete(self.prompt(length), 2, **fields)
        prompts, start = [self.prompt(length) for _ in range(requests)], time.perf_counter()
        await asyncio.gather(*(self.complete(prompt, reply, **fields) for prompt in prompts))
        return requests * reply / (time.perf_counter() - start)


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def measure_kvroute(setup: Setup, limits: Limits, logs: str) -> AsyncIterator[dict]:
    with ExitStack() as stack:
        stack.callback((nats := NatsServer(logs)).kill)
        fleet, metrics_port = stack.enter_context(Deployment(logs, nats.start().url)), free_port()
        flags = (setup.folder, "--model-name", "model", "--devices", setup.device, "--block-size", BLOCK_SIZE)
        flags += ("--torch-backend", setup.backend)
        source = fleet.worker(*flags, "--worker-id", SOURCE, "--num-gpu-blocks", setup.scaled(10000))
        flags += ("--worker-metrics-port", metrics_port)
        fleet.worker(*flags, "--worker-id", DESTINATION, "--num-gpu-blocks", setup.scaled(2000))
        router = fleet.router()
        await fleet.ready(router, 2, "model")
        # The engine in the benchmark's own process has left its compiled code behind.
        if warm := re.search(r"passed its checks on \S+, after (\d+) s", source.log):
            yield {"measure": "start", "name": "warm, beyond loading the weights", "s": int(warm[1])}

        async with _session() as session:
            client, length = Client(session, router.url, setup), setup.scaled(8192)
            in_place = {"backend_instance_id": SOURCE}
            rate = await client.batch_tokens_per_s(nvext=in_place)
            backends = ", ".join(sorted({worker["backend"] for worker in await fleet.workers(router)}))
            yield batch_row(f"top-p, through HTTP ({backends})", rate, setup, limits)

            medians_s = []
            for nvext in in_place, {"prefill_worker_id": SOURCE, "decode_worker_id": DESTINATION}:
                replies = [
                    await client.complete(client.prompt(length), 1, nvext=nvext) for _ in range(1 + _ROUNDS)
                ]
                medians_s.append(statistics.median(took_s for took_s, _ in replies[1:]))
            async with session.get(f"http://127.0.0.1:{metrics_port}/metrics") as response:
                metrics = dict(re.findall(r"^kvroute_worker_(\w+){.*} (.+)", await response.text(), re.M))
        # Each piece's checksum is verified, so blocks that all arrived are those that were sent.
        assert float(metrics["received_blocks_total"]) == (1 + _ROUNDS) * ((length - 1) // BLOCK_SIZE), (
            metrics
        )
        rate = setup.model.kv_bytes(setup.dtype) / float(metrics["copy_token_seconds"])
        yield {"measure": "transfer", "name": "between two processes", "gb_per_s": rate / 1e9}
        yield {
            "measure": "transfer",
            "name": f"{length} tokens through a prefill worker",
            "ms": 1000 * medians_s[1],
            "in_place_ms": 1000 * medians_s[0],
            "times_in_place": medians_s[1] / medians_s[0],
        }


async def measure_vllm(command: str, setup: Setup, limits: Limits, logs: str) -> dict:
    (program, *arguments), port = shlex.split(command), free_port()
    arguments += [setup.folder, "--served-model-name", "model", "--host", "127.0.0.1", "--port", port]
    arguments += ["--max-model-len", setup.scaled(4096)]
    server = Process([program, *arguments], Path(logs, "vllm.log"))
    try:
        await server.says("Application startup complete", 900)
        async with _session() as session:
            rate = await Client(session, f"http://127.0.0.1:{port}", setup).batch_tokens_per_s()
    finally:
        server.kill()
    return batch_row("top-p, through HTTP (vLLM)", rate, setup, limits)
