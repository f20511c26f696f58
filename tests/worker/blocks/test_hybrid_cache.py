"""The mock of a hybrid model's cache, against the stand-in for vLLM's and behind a router."""

import random

import pytest

from tests.support.fleet import Fleet, tokens
from tests.support.stand_in_hybrid import HybridCache, chats, group
from tests.support.virtual_time import run_virtual

HYBRID = {"is_hybrid": True, "hybrid_blocks": 3}


async def serve(prompts, **card):
    """Return the cached tokens of each. The fleet ends by checking its predictions, index and pools."""
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(1, **HYBRID, **card)
        for prompt in prompts:
            await fleet.ask(prompt, 1)
        assert (await fleet.router.indexer.audit()).ok
        return [trace.cached_tokens for trace in fleet.traces]


def test_its_hits_are_those_of_a_state_model_on_vllm():
    prompts = [prompt for prompt, _, _ in chats(random.Random(0), 80)]
    vllm = HybridCache([group("mamba", 16)] * 3 + [group("full_attention", 16)], 10_000, lambda _: None)
    assert run_virtual(serve(prompts)) == [vllm.serve(prompt) for prompt in prompts]


@pytest.mark.parametrize("num_host_blocks", [0, 40])
@pytest.mark.parametrize("seed", range(3))
def test_predictions_stay_exact_while_points_are_evicted(seed, num_host_blocks):
    prompts = [prompt for prompt, _, _ in chats(random.Random(seed), 80)]
    roomy = sum(run_virtual(serve(prompts)))
    assert 0 < sum(run_virtual(serve(prompts, num_blocks=40, num_host_blocks=num_host_blocks))) < roomy


def test_a_request_that_needs_the_whole_pool_is_served_without_points():
    async def fill():
        async with Fleet() as fleet:
            await fleet.add_router()
            await fleet.add_mock_workers(1, num_blocks=8, **HYBRID)
            await fleet.ask(tokens(40), 88)
            return fleet.traces[-1].output_tokens

    assert run_virtual(fill()) == 88
