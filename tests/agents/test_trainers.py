"""What an RL trainer does to real vLLM: token ids, adapters that come and go, sleep and pauses."""

import asyncio
import json
import secrets

import aiohttp
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.agent_model import MODEL, WIDTH
from tests.support.any_engine import fresh_ids
from tests.support.engine_site import open_site
from tests.support.waiting import eventually

pytestmark = [
    pytest.mark.agents,
    pytest.mark.timeout(1200),
    pytest.mark.parametrize("backend", ["trainers-vllm"]),
]
TOKEN_ROUTE, CHAT = "/inference/v1/generate", "/v1/chat/completions"


async def control(engine, path, body=None):
    """Calls the engine itself, as a trainer does."""
    async with aiohttp.request("POST", engine.url + path, json=body) as reply:
        assert reply.status == 200, await reply.text()


def chat(model=MODEL):
    return {"model": model, "messages": [{"role": "user", "content": secrets.token_hex(40)}], "max_tokens": 2}


def states(site):
    return sorted(worker.state for worker in site.router.status.workers())


@pytest.mark.parametrize("stream", [False, True])
async def test_token_ids_are_served_and_predicted(site, stream):
    body = {
        "model": MODEL,
        "token_ids": fresh_ids(200),
        "sampling_params": {"max_tokens": 3, "ignore_eos": True},
    }
    body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    for expected in (0, 192):
        reply = await site.post(TOKEN_ROUTE, body)
        assert reply.status == 200 and b"token_ids" in reply.body, reply.body
        turn = site.traces[-1]
        assert (turn.request.tokens, turn.outcome, turn.output_tokens) == ("router", "ok", 3)
        assert turn.predicted_cached_tokens == turn.cached_tokens == expected


async def test_an_adapter_is_served_as_soon_as_it_is_loaded_and_not_once_it_is_gone(site, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    weights = {
        name.format("A"): np.zeros((8, WIDTH), np.float32),
        name.format("B"): np.zeros((WIDTH, 8), np.float32),
    }
    save_file(weights, folder / "adapter_model.safetensors")
    for step in range(3):
        adapter = {"lora_name": f"step-{step}"}
        await control(site.engine, "/v1/load_lora_adapter", adapter | {"lora_path": str(folder)})
        reply = await site.post(CHAT, chat(f"step-{step}"))
        assert (reply.status, json.loads(reply.body).get("model")) == (200, f"step-{step}"), reply.body
        await control(site.engine, "/v1/unload_lora_adapter", adapter)
        assert (await site.post(CHAT, chat(f"step-{step}"))).status == 404


async def test_a_pause_longer_than_the_stall_timeout_is_no_hang(backend, real_engine, tmp_path):
    engine = real_engine(backend)
    # On the CPU, vLLM compiles a kernel in the first step with logprobs, which outlasts the limit below.
    await control(engine, CHAT, chat() | {"logprobs": True})
    async with open_site(tmp_path, stall_timeout=3) as site:
        await site.attach(engine, heartbeat_interval_s=0.5)
        await eventually(lambda: states(site) == ["serving"], 60)
        body = chat() | {"max_tokens": 500, "ignore_eos": True, "logprobs": True, "stream": True}
        async with site.http.post(CHAT, json=body) as reply:
            assert (await reply.content.readline()).startswith(b"data: ")
            await control(engine, "/pause?mode=keep&clear_cache=false")
            try:
                await eventually(lambda: states(site) == ["paused"])
                # The pause itself, of three times the limit.
                await asyncio.sleep(9)
                assert not site.traces
            finally:
                await control(engine, "/resume")
            assert (await reply.read()).endswith(b"data: [DONE]\n\n")
        turn = site.traces[-1]
        assert (turn.outcome, turn.migrations, turn.retries) == ("ok", [], 0)


@pytest.mark.parametrize(("stop", "start"), [("/pause", "/resume"), ("/sleep?level=1", "/wake_up")])
async def test_an_engine_that_rests_gets_no_requests_until_it_is_back(site, real_engine, stop, start):
    await site.attach(await asyncio.to_thread(real_engine, "vllm"), heartbeat_interval_s=0.5)
    await eventually(lambda: states(site) == ["serving"] * 2, 60)
    resting = site.id_of(site.engine)

    async def workers_of_a_burst():
        replies = await asyncio.wait_for(asyncio.gather(*(site.post(CHAT, chat()) for _ in range(8))), 30)
        assert [reply.status for reply in replies] == [200] * 8
        return {reply.worker for reply in replies}

    await control(site.engine, stop)
    try:
        await eventually(lambda: states(site) == ["paused", "serving"], 3)
        assert resting not in await workers_of_a_burst()
    finally:
        await control(site.engine, start)
    await eventually(lambda: states(site) == ["serving"] * 2, 3)
    assert resting in await workers_of_a_burst()
