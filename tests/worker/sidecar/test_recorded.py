"""vLLM's probe and events, on bytes that vLLM 0.32.0 sent. /metrics is cut to the lines that matter."""

import base64
import json
from pathlib import Path

import pytest

from kvroute_protocols.blocks import Tier, pack_tokens
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.engines.facts import Health
from kvroute_worker.sidecar.mirror import Mirror
from tests.support.engine_site import blocks_in

RECORDED = json.loads((Path(__file__).parent / "captures/vllm-hybrids.json").read_text())
VLLM = ENGINES["vllm"]


class RecordedHttp:
    def __init__(self, pages):
        self._pages = pages

    async def request(self, path, body=None, headers=None):
        return (200, self._pages[path].encode()) if path in self._pages else (404, b"")


@pytest.mark.parametrize(("model", "pool_blocks"), [("gemma3", 256), ("qwen3-next", 159)])
async def test_the_probe_knows_a_hybrid_model_before_its_first_event(model, pool_blocks):
    probe = VLLM.probe(RecordedHttp(RECORDED[model]["pages"]))
    facts, status = await probe.describe(), await probe.status()
    (rank,) = facts.ranks.values()
    assert (facts.version, rank.page_size, rank.is_hybrid, rank.shared_pages) == (
        "0.32.0",
        128,
        True,
        pool_blocks,
    )
    # It was given tcp://*:0, and listens only on its own address.
    assert all(
        each.startswith("tcp://127.0.0.1:") for each in (rank.source.endpoint, rank.source.replay_endpoint)
    )
    assert (status.loads[0].queried_tokens, await probe.check_health()) == (0, Health())


@pytest.mark.parametrize(("model", "ends"), [("gemma3", 3), ("qwen3-next", 1)])
def test_a_first_prompt_can_be_hit_within_its_window_or_only_at_its_state(model, ends):
    mirror = Mirror("m", 128, events=VLLM.events)
    mirror.apply(base64.b64decode(RECORDED[model]["first_batch"]))
    tiers = [tier for tier, _ in blocks_in(mirror)]
    assert (tiers.count(Tier.DEVICE), tiers.count(Tier.HIT_END)) == (3, ends)


@pytest.mark.parametrize(("scenario", "salt"), [("store", ""), ("cache-salt", "tenant-a")])
def test_a_prompts_hashes_are_worked_out_as_vllm_makes_them(scenario, salt):
    frames = map(json.loads, (Path(__file__).parent / "captures/vllm-events.jsonl").read_text().splitlines())
    payload = next(each["payload"] for each in frames if each["scenario"] == scenario)
    store = VLLM.events.decode(base64.b64decode(payload))[0]
    assert [
        *VLLM.events.hash_pages(pack_tokens(store.token_ids), salt, store.block_size)
    ] == store.block_hashes
