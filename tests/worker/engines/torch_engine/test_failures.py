"""What a worker does when a request, a step or the device fails."""

import asyncio
import gc

import torch

from kvroute_protocols.blocks import pack_tokens
from kvroute_worker.engines.torch_engine.backends.plain.backend import PlainBackend
from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.torch_engine import TorchSettings
from kvroute_worker.settings.worker import WorkerSettings
from tests.worker.rig import running_rig


async def start(rig, folder):
    on_cpu = TorchSettings(devices="cpu")
    settings = WorkerSettings(model=str(folder), model_name="model", num_gpu_blocks=8, torch=on_cpu)
    group = await start_workers(settings, rig.bus, "test")
    gc.unfreeze()
    rig.workers = group.workers
    return group


async def test_a_grammar_that_cannot_be_followed_is_the_fault_of_the_request(tiny_folder):
    async with running_rig() as rig:
        (worker,) = (await start(rig, tiny_folder)).workers
        sampling = {"json_schema": '{"type": "object"}'}
        reply = await rig.generate(worker, [1, 2, 3], 5, sampling=sampling, output=pack_tokens([70]))
        assert reply.end == "invalid"


async def test_a_worker_outlives_a_failed_step_but_not_a_device_that_fails_every_call(
    tiny_folder, monkeypatch
):
    def fail(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    async with running_rig() as rig:
        group = await start(rig, tiny_folder)
        (worker,) = group.workers
        with monkeypatch.context() as once:
            once.setattr(PlainBackend, "forward", fail)
            assert (await rig.generate(worker, [1, 2, 3])).end == "engine"
        assert (await rig.generate(worker, [1, 2, 3], 1)).end == "length"

        monkeypatch.setattr(PlainBackend, "forward", fail)
        monkeypatch.setattr(torch.cpu, "synchronize", fail)
        assert (await rig.generate(worker, [1, 2, 3])).end == "engine"
        await asyncio.wait_for(group.wait_broken(), 10)
        await group.close()
        assert rig.heartbeats[-1].state == "gone"
