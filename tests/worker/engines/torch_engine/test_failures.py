"""Whom a router is told to blame when one request of a step cannot go on."""

import gc

from kvroute_protocols.blocks import pack_tokens
from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.torch_engine import TorchSettings
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.tiny_models import make_tiny_model
from tests.worker.rig import running_rig


async def test_a_grammar_that_cannot_be_followed_is_the_fault_of_the_request(tmp_path):
    folder, torch = str(make_tiny_model(tmp_path)), TorchSettings(devices="cpu")
    settings = WorkerSettings(model=folder, model_name="model", num_gpu_blocks=8, torch=torch)
    async with running_rig() as rig:
        (worker,) = rig.workers = (await start_workers(settings, rig.bus, "test")).workers
        gc.unfreeze()
        sampling = {"json_schema": '{"type": "object"}'}
        reply = await rig.generate(worker, [1, 2, 3], 5, sampling=sampling, output=pack_tokens([70]))
        assert reply.end == "invalid"
