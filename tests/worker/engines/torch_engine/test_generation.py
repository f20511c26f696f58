"""However the scheduler cuts up the work, the reply is that of transformers' `generate`."""

import random
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from kvroute_protocols.blocks import Tier
from kvroute_worker.engines.torch_engine.backends.plain import attention
from tests.support.tiny_models import (
    SLIDING_WINDOW,
    SMOLLM2,
    load_reference,
    make_tiny_model,
    reference_tokens,
)
from tests.support.torch_driver import Driver, greedy, load_engine

STORY = (
    "The keeper of the lighthouse wrote in his log every night. He noted the wind, the ships that passed "
    "and the oil that was left. One winter the supply boat did not come, and so"
)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(256), k=length) for length in lengths]


@pytest.fixture(scope="module", params=["smollm2", "qwen3", "mistral", "qwen3, running ahead"])
def case(request, device, tmp_path_factory):
    model_type, _, ahead = request.param.partition(", ")
    if model_type == "smollm2" and device == "cuda":
        # A machine with a GPU may have no model hub, so this has only SmolLM2's heads.
        heads = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
        model, max_tokens = make_tiny_model(tmp_path_factory.mktemp("model"), "llama", **heads), 10
        prompts = random_prompts(41, 14, 5)
    elif model_type == "smollm2":
        model, max_tokens = SMOLLM2, 10
        texts = [STORY, "Once upon a time, in a small village by the sea, there", "def fibonacci(n):"]
        prompts = AutoTokenizer.from_pretrained(model)(texts).input_ids
    else:
        model, max_tokens = make_tiny_model(tmp_path_factory.mktemp("model"), model_type), 30
        prompts = random_prompts(3 * SLIDING_WINDOW + 1, SLIDING_WINDOW, 16, 5, 4, 3, 1)
    reference = load_reference(model)
    expected = [reference_tokens(reference, prompt, max_tokens) for prompt in prompts]
    engine = load_engine(model, devices=device)
    engine.runs_ahead |= bool(ahead)
    # Just enough for the longest request alone.
    small_pool = -(-(len(prompts[0]) + max_tokens) // 4)
    yield SimpleNamespace(
        engine=engine, prompts=prompts, expected=expected, sampling=greedy(max_tokens), small_pool=small_pool
    )
    engine.close()


async def test_cold_and_then_cached(case):
    driver = Driver(case.engine)
    for prompt, expected in zip(case.prompts, case.expected, strict=True):
        assert await driver.generate([prompt], case.sampling) == [expected]
        assert driver.sequences[0].cached_tokens == 0
    assert await driver.generate(case.prompts, case.sampling) == case.expected
    assert [s.cached_tokens for s in driver.sequences] == [(len(p) - 1) // 4 * 4 for p in case.prompts]


async def test_batched_with_a_twin_that_reads_blocks_of_the_same_step(case):
    driver = Driver(case.engine)
    assert await driver.generate(case.prompts * 2, case.sampling) == case.expected * 2
    assert driver.sequences[len(case.prompts)].cached_tokens > 0


async def test_chunked(case):
    driver = Driver(case.engine, max_num_batched_tokens=9)
    assert await driver.generate(case.prompts, case.sampling) == case.expected


@pytest.mark.parametrize("num_host_blocks", [0, 64])
async def test_after_preemption(case, num_host_blocks):
    driver = Driver(case.engine, num_blocks=case.small_pool + 2, num_host_blocks=num_host_blocks)
    assert await driver.generate(case.prompts, case.sampling) == case.expected
    assert driver.scheduler.preemptions > 0


async def test_a_prompt_pushed_out_of_the_device_comes_back_from_the_host(case):
    driver = Driver(case.engine, num_blocks=case.small_pool, num_host_blocks=64)
    prompt = case.prompts[0]
    await driver.generate([prompt], greedy(1))
    await driver.generate(random_prompts(case.small_pool * 4 - 1, seed=1), greedy(1))
    assert await driver.generate([prompt], case.sampling) == case.expected[:1]
    assert driver.swapped_in * 4 == driver.sequences[0].cached_tokens == (len(prompt) - 1) // 4 * 4


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gemma3_text", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gpt2", {}),
        ("phi3", {"sliding_window": 8}),
        # This one names its window only in the mask.
        ("phimoe", {"sliding_window": 8, "num_local_experts": 4}),
        ("qwen2", {}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
async def test_other_architectures(tmp_path, device, model_type, config):
    folder, prompts = make_tiny_model(tmp_path, model_type, **config), random_prompts(30, 6)
    reference = load_reference(folder)
    driver = Driver(load_engine(folder, devices=device), max_num_batched_tokens=13)
    assert await driver.generate(prompts, greedy(8)) == [reference_tokens(reference, p, 8) for p in prompts]


async def test_a_step_too_large_for_one_pass_or_one_gather(tiny_engine, tiny_reference, device, monkeypatch):
    monkeypatch.setattr(tiny_engine, "_limits", tiny_engine._limits._replace(tokens=11, logit_rows=3))
    monkeypatch.setitem(attention._MAX_GROUP_BYTES, device, 8 << 10)
    prompts = random_prompts(50, 2, 9, 30, 1, 1, 1, 14)
    expected = [reference_tokens(tiny_reference, prompt, 6) for prompt in prompts]
    assert await Driver(tiny_engine).generate(prompts * 2, greedy(6)) == expected * 2


async def test_what_an_overflow_left_in_a_block_does_not_reach_its_next_owner(tiny_engine, tiny_reference):
    nans = torch.full((64 * tiny_engine.block_bytes // 4,), torch.nan).numpy().tobytes()
    await tiny_engine.import_blocks(range(64), nans)
    prompts = random_prompts(21, 2)
    expected = [reference_tokens(tiny_reference, prompt, 9) for prompt in prompts]
    assert await Driver(tiny_engine, max_num_batched_tokens=7).generate(prompts, greedy(9)) == expected


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
async def test_exported_blocks_serve_another_engine_bit_for_bit(tiny_folder, device, kv_cache_dtype):
    first, second = (load_engine(tiny_folder, devices=device, kv_cache_dtype=kv_cache_dtype) for _ in "12")
    driver, prompts, blocks = Driver(first, num_blocks=16), random_prompts(33), range(16)
    expected = await driver.generate(prompts, greedy(10))
    data = await first.export_blocks(Tier.DEVICE, blocks)
    await first.finish_exports()
    await second.import_blocks(blocks, data)
    assert len(data) == 16 * first.block_bytes
    again = await second.export_blocks(Tier.DEVICE, blocks)
    await second.finish_exports()
    assert again == data
    driver.engine = second
    assert await driver.generate(prompts, greedy(10)) == expected
    assert driver.sequences[0].cached_tokens == 32


@pytest.mark.parametrize(
    "settings",
    [{"kv_cache_dtype": "int8"}, {"dtype": "bfloat16"}, {"dtype": "float16", "kv_cache_dtype": "int8"}],
)
async def test_smaller_types_stay_close_to_float32(tiny_folder, tiny_engine, device, settings):
    engine = load_engine(tiny_folder, devices=device, **settings)
    scores = []
    for driver in (Driver(tiny_engine), Driver(engine, max_num_batched_tokens=33)):
        await driver.generate(random_prompts(100), greedy(1, prompt_logprobs=True))
        scores.append(torch.tensor([entry.logprob for entry in driver.results[0][0].prompt_logprobs]))
    assert 0 < (scores[0] - scores[1]).abs().mean() < 0.1
    assert engine.block_bytes <= tiny_engine.block_bytes / 2
    assert engine.kv_layout != tiny_engine.kv_layout
