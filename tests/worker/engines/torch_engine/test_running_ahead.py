"""Decoding a step before it is scheduled changes no reply, whatever comes in between."""

import asyncio
import gc
import random

from msgspec.structs import replace

from kvroute_protocols.messages import Cancel
from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.torch_engine import TorchSettings
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.torch_driver import Driver, greedy, load_engine
from tests.worker.rig import running_rig, until


async def test_each_decode_pass_is_queued_before_its_token_is_known_and_runs_once(tiny_folder, monkeypatch):
    engine, passes = load_engine(tiny_folder), []
    forward, engine.runs_ahead = engine._backend.forward, True

    def spy(spans, wanted, tokens=None):
        passes.append((spans[0].start, tokens is not None))
        return forward(spans, wanted, tokens)

    monkeypatch.setattr(engine._backend, "forward", spy)
    await Driver(engine).generate([[1, 2, 3]], greedy(4, ignore_eos=True))
    assert passes == [(0, False), (3, True), (4, True), (5, True)]


async def test_replies_stay_the_same_among_arrivals_ends_cancels_and_preemptions(tiny_folder, device):
    rng, sizes = random.Random(0), {"block_size": 4, "num_gpu_blocks": 14, "num_host_blocks": 8}
    torch = TorchSettings(devices=device, dtype="float32")
    settings = WorkerSettings(model=str(tiny_folder), model_name="model", num_workers=2, torch=torch, **sizes)
    samplings = [
        {"temperature": 0},
        {"seed": 1, "top_p": 0.9, "frequency_penalty": 2.0},
        # The end token comes soon, at a step that nobody can foresee.
        {"seed": 2, "logit_bias": {257: 5.0}},
        {"seed": 3, "json_schema": '{"enum": ["red", "green"]}'},
    ]
    async with running_rig() as rig:
        workers = rig.workers = (await start_workers(settings, rig.bus, "test")).workers
        gc.unfreeze()
        for worker, run_ahead in zip(workers, (True, False), strict=True):
            worker.scheduler.config = replace(worker.scheduler.config, run_ahead=run_ahead)
        pairs = []
        for number in range(16):
            prompt = [rng.randrange(3)] * 4 + rng.choices(range(256), k=rng.randrange(12))
            pair = [rig.generate(each, prompt, 14, sampling=samplings[number % 4]) for each in workers]
            await until(lambda pair=pair: pair[0].outputs, 60)
            if number % 5 == 4:
                rig.send(workers[0], Cancel(router=1, attempt=pair[0].request.attempt))
            else:
                pairs.append(pair)
        for ahead, plain in pairs:
            await asyncio.gather(ahead, plain)
            assert (ahead.tokens, ahead.end) == (plain.tokens, plain.end)
        assert {ahead.end for ahead, _ in pairs} == {"stop", "length"} and workers[0].counters.preemptions
        await until(lambda: not any(worker.leaks() for worker in workers), 60)
