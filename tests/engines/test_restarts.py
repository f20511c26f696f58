"""Real engines that are killed, and then stopped and started in turn, under load."""

import asyncio
import signal
import time

import pytest

from tests.support import assembled
from tests.support.any_engine import REAL, on_engines
from tests.support.waiting import eventually

NUM_TOKENS = 60


@on_engines(*REAL)
async def test_no_client_notices(site, engine_pair):
    if not all(engine.is_ours for engine in engine_pair):
        pytest.skip("These engines are someone else's to stop.")
    await site.attach(*engine_pair)
    await eventually(lambda: len(site.states()) == 2 and site.router.catalog.served()[0].text, 120)
    model, running, serving = engine_pair[0].model, site.router.monitor.running, asyncio.Event()

    def ask(api, temperature):
        return assembled.APIS[api](
            site, "Hello.", NUM_TOKENS, model=model, temperature=temperature, ignore_eos=True
        )

    async def talk(api, temperature):
        expected = await ask(api, temperature)
        while await serving.wait():
            reply = await ask(api, temperature)
            assert reply.usage == expected.usage if temperature else reply == expected

    async def stop_in_mid_reply(engine, number):
        worker = site.id_of(engine)
        trace = await eventually(
            lambda: next(
                (each for each in running if each.worker_id == worker and 2 < each.output_tokens < 30), None
            ),
            300,
        )
        engine.send_signal(number)
        return trace, worker, time.monotonic()

    async with asyncio.TaskGroup() as tasks:
        clients = [tasks.create_task(talk(api, heat)) for api in ("chat", "completions") for heat in (0, 1)]
        serving.set()
        for engine, number in zip(engine_pair, (signal.SIGKILL, signal.SIGTERM), strict=True):
            trace, worker, stopped_at_s = await stop_in_mid_reply(engine, number)
            await eventually(lambda t=trace, w=worker: t.worker_id != w or t.outcome, 120)
            print(f"{number.name}: {trace.migrations} after {time.monotonic() - stopped_at_s:.2f} s")
            await eventually(lambda t=trace: t.outcome, 120)
            assert trace.migrations or number == signal.SIGTERM
            await eventually(lambda w=worker: not [each for each in running if each.worker_id == w], 120)
            # The start needs both cores.
            serving.clear()
            engine.kill()
            await asyncio.to_thread(engine.start().wait_ready)
            await eventually(
                lambda: [each.state for each in site.router.status.workers()] == ["serving"] * 2, 120
            )
            serving.set()
        count = len(site.traces)
        await eventually(lambda: len(site.traces) > count + len(clients), 120)
        assert {trace.outcome for trace in site.traces} == {"ok"}
        for client in clients:
            client.cancel()
