"""What waiting requests take of the router's memory, and that they leave room for the others."""

import asyncio
import gc
import json
import math
import random
import tracemalloc
from contextlib import asynccontextmanager

import pytest

from kvroute_router.pipeline.request.memory import RequestMemory, Share, held_bytes
from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.engine_site import open_site
from tests.support.fleet import NAMESPACE
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


def chat(seed, **fields):
    """Return a body of 60 KB, which the byte model makes as many tokens of."""
    rng = random.Random(seed)
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": rng.randbytes(700).hex()} for n in range(41)
    ]
    return json.dumps({"model": "m", "messages": messages, "max_tokens": 1, **fields}).encode()


@asynccontextmanager
async def held_site(folder, carrier, **settings):
    """Yield a router whose queue lets nobody go, and a function that sends it a body. All end at the exit."""
    async with open_site(folder, **settings) as site:
        if carrier == "forward":
            await site.serve(num_pages=2**16)
        else:
            mock = WorkerSettings(model="builtin", engine="mock", model_name="m", speedup_ratio=0)
            site._stack.push_async_callback((await start_workers(mock, site.bus, NAMESPACE)).close)
            await site.sees("exact")
        for seed in range(3):
            assert (await site.post(CHAT, chat(-1 - seed))).status == 200
        await site.sees("exact")
        site.router.catalog.get("m").queue.suspend(math.inf)
        tasks = []

        def send(body):
            tasks.append(asyncio.create_task(site.post(CHAT, body)))
            return tasks[-1]

        yield site, send
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await eventually(lambda: not site.router.pipeline.memory.held.used_bytes)
        assert not site.router.pipeline.memory.held.parked_bytes


@pytest.mark.parametrize("carrier", ["forward", "tokens"])
async def test_a_waiting_request_holds_its_body_and_its_tokens_and_is_counted_so(tmp_path, carrier):
    async with held_site(tmp_path, carrier) as (site, send):
        # The same text each time, so that the tokenizer's cache does not grow.
        body = chat(-1)
        tracemalloc.start()
        try:
            for count in range(1, 21):
                send(body)
                await eventually(lambda count=count: len(site.router.leases.waiting) == count)
            await site.sees("exact")
            for engine in site.engines:
                engine.tokenizations.clear()
            gc.collect()
            taken_bytes = tracemalloc.get_traced_memory()[0] / 20
        finally:
            tracemalloc.stop()
        counted_bytes = site.router.pipeline.memory.held.used_bytes / 20
        assert taken_bytes < 1.15 * counted_bytes and counted_bytes < 0.7 * held_bytes(len(body))


@pytest.mark.parametrize("tier", [None, "flex"])
async def test_those_who_wait_leave_memory_for_a_request_that_need_not(tmp_path, tier):
    async with held_site(tmp_path, "forward", request_memory_mb=16) as (site, send):
        for seed in range(30):
            task = send(chat(seed, service_tier=tier))
            await eventually(
                lambda task=task, seed=seed: task.done() or len(site.router.leases.waiting) > seed
            )
            if task.done():
                break
        assert b"memory_full" in task.result().body and 3 < seed < (10 if tier else 20)
        named = chat(99, nvext={"backend_instance_id": site.id_of(site.engines[0])})
        assert (await site.post(CHAT, named)).status == 200


async def test_a_conversations_next_turn_is_prepared_before_new_conversations():
    memory, done, rng = RequestMemory(1024, 1), asyncio.Event(), random.Random(0)

    async def prepare(body, tenant=""):
        with Share(memory.held) as share:
            share.grow_to(held_bytes(len(body)))
            share.body_bytes = len(body)
            async with memory.turn_to_prepare(body, tenant, share):
                await done.wait()

    first = rng.randbytes(680_000)
    done.set()
    await prepare(first)
    done.clear()
    newcomers = asyncio.gather(
        *(prepare(rng.randbytes(680_000)) for _ in range(150)), prepare(first, "other")
    )
    await eventually(lambda: memory.held.parked_bytes > 100 * 680_000)
    async with asyncio.timeout(5), memory.turn_to_prepare(first + rng.randbytes(40_000), "", None):
        done.set()
    await newcomers
    assert (memory.held.used_bytes, memory.held.parked_bytes, memory.preparing.used_bytes) == (0, 0, 0)
