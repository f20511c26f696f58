import gc

import pytest

from kvroute_protocols.blocks import split_ids
from kvroute_protocols.messages import Grant, Pull
from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.torch_engine import TorchSettings
from kvroute_worker.settings.worker import WorkerSettings
from kvroute_worker.transfer import messages, network
from tests.support.tiny_models import load_reference, make_tiny_model, reference_tokens
from tests.worker.rig import ids_of, prompt_of, running_rig


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
async def test_real_blocks_arrive_bit_for_bit_from_either_tier(tmp_path, monkeypatch, device, kv_cache_dtype):
    # As a large transfer goes: in several pieces, each over several streams, on threads.
    monkeypatch.setattr(messages, "MAX_PIECE_BLOCKS", 3)
    monkeypatch.setattr(messages, "LARGE_TRANSFER_BYTES", 1)
    for module in (messages, network):
        monkeypatch.setattr(module, "BULK_BYTES", 500)
    folder, prompt = make_tiny_model(tmp_path), prompt_of(70)
    settings = WorkerSettings(
        model=str(folder),
        model_name="model",
        num_workers=2,
        advertise_host="127.0.0.1",
        num_gpu_blocks=8,
        num_host_blocks=8,
        torch=TorchSettings(devices=device, dtype="float32", kv_cache_dtype=kv_cache_dtype),
    )
    greedy = {"temperature": 0}
    async with running_rig() as rig:
        source, destination = rig.workers = (await start_workers(settings, rig.bus, "test")).workers
        gc.unfreeze()
        undisturbed = await rig.generate(source, prompt, 8, sampling=greedy)
        await rig.generate(source, prompt_of(90, 100), 1)
        ids = ids_of(prompt, 16)
        assert len({source.cache.locate(block_id)[0] for block_id in split_ids(ids)}) == 2

        rig.send(source, Grant(ticket=b"ticket", ids=ids, ttl_s=30))
        pull = Pull(address=source.card.transfer_address, ticket=b"ticket", required=True)
        reply = await rig.generate(destination, prompt, 8, sampling=greedy, pull=pull)
        assert (reply.cached_tokens, reply.tokens) == (64, undisturbed.tokens)
        sent, received = [await worker._runner.export_blocks(split_ids(ids)) for worker in rig.workers]
        assert sent == received and any(sent)
    if kv_cache_dtype == "auto":
        assert reply.tokens == reference_tokens(load_reference(folder), prompt, 8)
