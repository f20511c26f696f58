import asyncio
import logging
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen3 import modeling_qwen3

from kvroute_protocols.errors import UserError
from kvroute_worker.engines.torch_engine import loading
from kvroute_worker.engines.torch_engine.loading import load_engines
from kvroute_worker.models.model import load_model
from kvroute_worker.settings.torch_engine import TorchSettings
from tests.support.tiny_models import make_tiny_model, reference_tokens
from tests.support.torch_driver import Driver, greedy, load_engine

LONG_ROPE = {
    "original_max_position_embeddings": 64,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}


def load_workers(folder, count, device="cpu"):
    return load_engines(
        load_model(str(folder), weights=True),
        TorchSettings(devices=device, dtype="float32"),
        num_workers=count,
        block_size=4,
        num_blocks=None,
        num_host_blocks=0,
        max_num_seqs=8,
        max_num_batched_tokens=64,
    )


async def test_workers_share_the_weights_divide_the_memory_and_run_at_once(
    tiny_folder, tiny_reference, device, monkeypatch
):
    monkeypatch.setattr(loading, "free_bytes", lambda device: 64 << 20)
    (alone,), pair = load_workers(tiny_folder, 1, device), load_workers(tiny_folder, 2, device)
    assert 0.4 * alone.num_blocks < pair[0].num_blocks == pair[1].num_blocks <= alone.num_blocks / 2
    assert pair[0]._decoder is pair[1]._decoder
    prompts = [[1, 2, 3], [9] * 30]
    runs = (Driver(engine).generate([p], greedy(20)) for engine, p in zip(pair, prompts, strict=True))
    assert await asyncio.gather(*runs) == [[reference_tokens(tiny_reference, p, 20)] for p in prompts]


def test_a_cpu_pool_is_modest_and_takes_no_memory_until_it_is_used(tiny_folder):
    before = psutil.Process().memory_info().rss
    (engine,) = load_workers(tiny_folder, 1)
    pool_bytes = engine.num_blocks * engine.block_bytes
    assert psutil.Process().memory_info().rss - before < pool_bytes / 2 <= 1 << 30


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"devices": "cuda:99"}, "--devices"),
        ({"devices": "cpu,"}, "--devices"),
        ({"num_blocks": 10**6}, "--num-gpu-blocks"),
        ({"num_host_blocks": 10**6}, "--num-host-blocks"),
        ({"num_blocks": None, "kv_memory_share": 1e-9}, "no room"),
    ],
)
def test_settings_that_cannot_work_name_the_remedy(tiny_folder, monkeypatch, options, remedy):
    monkeypatch.setattr(loading, "free_bytes", lambda device: 64 << 20)
    with pytest.raises(UserError, match=remedy):
        load_engine(tiny_folder, **options)


@pytest.mark.parametrize(
    ("model_type", "config", "reason"),
    [
        ("bloom", {}, "attention interface"),
        ("doge", {}, "mask of its own"),
        ("gemma2", {}, "caps its attention scores"),
        ("gpt_oss", {"num_local_experts": 4}, "attention sinks"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv|recurrent"),
        ("mamba", {}, "recurrent state|linear_attention"),
        ("phi3", LONG_ROPE, "--context-length 64"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(tmp_path, model_type, config, reason):
    with pytest.raises(UserError, match=f"cannot run {tmp_path}: .*({reason})") as refusal:
        load_engine(make_tiny_model(tmp_path, model_type, **config))
    assert "\n" not in str(refusal.value)


async def test_the_remedy_for_rescaled_positions_works(tmp_path):
    engine = load_engine(make_tiny_model(tmp_path, "phi3", **LONG_ROPE), context_length=64)
    (output,) = await Driver(engine).generate([[1, 2]], greedy(3, ignore_eos=True))
    assert len(output) == 3


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 0), ("bfloat16", 0), ("bfloat16", 50)])
def test_the_start_up_trial_catches_a_model_that_ignores_positions(tiny_folder, monkeypatch, dtype, offset):
    """Real models add an offset to all logits, which softmax ignores and which must not hide the fault."""
    forward = modeling_qwen3.Qwen3ForCausalLM.forward
    monkeypatch.setattr(
        modeling_qwen3.Qwen3ForCausalLM,
        "forward",
        lambda *words, **options: SimpleNamespace(logits=forward(*words, **options).logits.float() + offset),
    )
    rotate = modeling_qwen3.Qwen3RotaryEmbedding.forward
    monkeypatch.setattr(
        modeling_qwen3.Qwen3RotaryEmbedding,
        "forward",
        lambda self, states, positions: rotate(self, states, torch.arange(positions.shape[1])[None]),
    )
    with pytest.raises(UserError, match="logits change"):
        load_engine(tiny_folder, dtype=dtype)


def test_missing_or_damaged_weights_are_refused(tmp_path):
    path = make_tiny_model(tmp_path) / "model.safetensors"
    save_file({name: w.clone() for name, w in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(UserError, match=r"lack 1 weights, such as model\.norm\.weight"):
        load_engine(tmp_path)
    path.write_bytes(b"cut short")
    with pytest.raises(UserError, match="cannot run"):
        load_engine(tmp_path)


def test_the_log_names_the_device_and_asking_for_cuda_never_falls_back_to_the_cpu(
    tiny_folder, caplog, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    caplog.set_level(logging.INFO)
    load_engine(tiny_folder, devices="auto")
    assert "on cpu, in float32" in caplog.text
    with pytest.raises(UserError, match=r"no GPU.*LD_LIBRARY_PATH"):
        load_engine(tiny_folder, devices="cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert list(map(str, loading.parse_devices("cuda"))) == ["cuda:0", "cuda:1"]
