"""Workers whose models have one name and different weights are told apart."""

import gc
import json
import shutil

import pytest

from kvroute_protocols.cards import can_transfer
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import Grant, Pull
from kvroute_worker.launch.group import start_workers
from kvroute_worker.models.builtin_model import FILES
from kvroute_worker.models.model import load_model, weights_digest
from kvroute_worker.settings.torch_engine import TorchSettings
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.tiny_models import make_tiny_model
from tests.worker.rig import ids_of, prompt_of, running_rig


def digest_of(folder):
    return load_model(str(folder), weights=True).card.weights


@pytest.mark.parametrize("layout", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_copy_has_the_same_digest_and_any_change_gives_another(tmp_path, layout, is_sharded):
    names = ["part-1", "part-2"] if is_sharded else [layout]
    files = dict.fromkeys(names, bytes(5 * 2**20)) | {
        "config.json": b'{"n_positions": 8, "rope_theta": 1}',
        "tokenizer.json": FILES.tokenizer_json,
    }
    if is_sharded:
        files[f"{layout}.index.json"] = json.dumps({"weight_map": dict(enumerate(names))}).encode()
    # The hub's cache holds links to files that are named after their content.
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, (name, content) in enumerate(files.items()):
        (tmp_path / str(number)).write_bytes(content)
        (snapshot / name).symlink_to(tmp_path / str(number))
    copy = shutil.copytree(snapshot, tmp_path / "copy")
    (copy / "model.fp16.safetensors").write_text("transformers does not load this")
    seen = [digest_of(snapshot)]
    assert seen[0] and digest_of(copy) == seen[0]

    for name in names:
        for offset in (0, 1_234_567, 5 * 2**20 - 1):
            with (copy / name).open("r+b") as file:
                file.seek(offset)
                file.write(b"\1")
            seen.append(digest_of(copy))
    (copy / "config.json").write_text('{"n_positions": 8, "rope_theta": 2}')
    seen.append(digest_of(copy))
    assert len(set(seen)) == len(seen)

    (copy / names[-1]).unlink()
    with pytest.raises(UserError, match="part-2" if is_sharded else "no weights"):
        digest_of(copy)


async def test_blocks_do_not_cross_between_two_sets_of_weights_even_if_a_router_asks(tmp_path):
    prompt = prompt_of(70)
    async with running_rig() as rig:
        for name, seed in (("source", 0), ("same", 0), ("other", 1)):
            settings = WorkerSettings(
                model=str(make_tiny_model(tmp_path / name, seed=seed)),
                model_name="model",
                num_gpu_blocks=8,
                advertise_host="127.0.0.1",
                torch=TorchSettings(devices="cpu"),
            )
            rig.workers += (await start_workers(settings, rig.bus, "test")).workers
            gc.unfreeze()
        source, same, other = rig.workers
        await rig.generate(source, prompt, 1)
        for worker, fits in ((same, True), (other, False)):
            ticket = str(worker.id).encode()
            rig.send(source, Grant(ticket=ticket, ids=ids_of(prompt, 16), ttl_s=30))
            pull = Pull(address=source.card.transfer_address, ticket=ticket)
            assert (await rig.generate(worker, prompt, 1, pull=pull)).cached_tokens == 64 * fits
            assert can_transfer(source.card, worker.card) == fits
            assert (worker.card.model.weights == source.card.model.weights) == fits


def test_a_sampled_digest_of_a_huge_file_is_spread_over_its_length(tmp_path):
    """The file is sparse. Reading all of it would take minutes."""
    seen = []
    with (tmp_path / "model.safetensors").open("wb", buffering=0) as file:
        file.truncate(2**40)
        for offset in (0, 2**39, 2**40 - 2**34):
            file.seek(offset)
            file.write(b"\1")
            seen.append(weights_digest(tmp_path, sampled=True))
    assert len(set(seen)) == 3
