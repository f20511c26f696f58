"""With vLLM's render routes, prompts with images are predicted exactly, and each image is rendered once."""

import json
import random
import secrets

import pytest

from tests.engines.test_exact import attach, events_arrive, send
from tests.support.any_engine import ask, fresh_ids, on_engines
from tests.support.conversations import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.hybrid_traffic import text
from tests.support.image_traffic import IMAGE_APIS, watch_renders, with_images
from tests.support.real_engines import VllmVisionServer
from tests.support.stand_in_vision import VisionEngine, write_vision_model
from tests.support.waiting import eventually

pytestmark = on_engines("stand-in-vllm", "vllm")
POOL_TOKENS = 4096


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """Gives a tiny LLaVA whose context holds ten images."""
    with (tmp_path_factory.mktemp("llava") / "engine.log").open("wb") as log:
        longer = json.dumps({"text_config": {"max_position_embeddings": POOL_TOKENS}})
        server = VllmVisionServer(None, "--hf-overrides", longer, pool_tokens=POOL_TOKENS, log=log)
        try:
            yield lambda: (server if server.is_ours else server.start()).wait_ready()
        finally:
            server.kill()


@pytest.fixture
async def engine(engine_name, llava, site, tmp_path):
    if engine_name == "vllm":
        engine = llava()
    else:
        root = write_vision_model(tmp_path / "vision", "qwen")
        engine = await site.add_engine(engine_type=VisionEngine, root=root, num_pages=POOL_TOKENS // 16)
    await attach(site, engine)
    return engine


async def settle(site, engine):
    await events_arrive(site, engine)
    # A served prompt is credited until the router has looked for it in the events.
    await eventually(lambda: not site.router.placer.unconfirmed.trie.num_entries, 60)


async def test_forty_predictions_are_exact_with_evictions_and_prompts_that_bypass_the_router(
    site, engine, monkeypatch
):
    rendered, rng = watch_renders(monkeypatch), random.Random(1)
    chats, seeds, results = [], [], []

    def turn():
        parts = [text(rng, rng.randint(1, 12))]
        for _ in range(rng.choice((0, 1, 1, 2)) if chats else 1):
            seeds.append(rng.choice(seeds) if seeds and rng.random() < 0.3 else len(seeds))
            parts.insert(rng.randint(0, len(parts)), seeds[-1])
        return parts

    while len(results) < 40:
        earlier = rng.choice(rng.choice((chats[-1:], chats[-4:], chats[:6]))) if chats else []
        kind = rng.choice(("new", "turn", "turn", "edit", "retry")) if chats else "new"
        kept = {"new": [], "turn": earlier[:2], "edit": earlier[:-1], "retry": earlier}[kind]
        was_sent = any(isinstance(each, int) for parts in kept for each in parts)
        chats.append(kept if kind == "retry" else [*kept, turn()])
        body = with_images(path := rng.choice(IMAGE_APIS), chats[-1])
        if len(results) % 10 == 9:
            await ask(engine, COMPLETIONS, {"prompt": fresh_ids(POOL_TOKENS * 3 // 4), "max_tokens": 1})
        if is_direct := len(results) % 4 == 3:
            await ask(engine, path, body)
        await settle(site, engine)
        results.append((*await send(site, engine, path, body), was_sent, is_direct))
    print(f"\nPredicted and cached tokens: {[each[:2] for each in results]}")
    assert [each for each in results if each[0] != each[1]] == []
    assert "estimate" not in {trace.request.tokens for trace in site.traces}
    assert sum(cached > 200 for _, cached, _, _ in results) >= 15
    assert sum(cached > 200 and is_direct for _, cached, _, is_direct in results) >= 3
    assert sum(was_sent and cached < 200 for _, cached, was_sent, _ in results) >= 2
    assert len(rendered) == len(set(rendered)) == len(set(seeds))


@pytest.mark.parametrize(
    ("path", "as_results"), [(CHAT, False), (MESSAGES, False), (MESSAGES, True), (RESPONSES, False)]
)
async def test_a_tenth_turn_with_ten_images_renders_only_the_new_one(
    site, engine, monkeypatch, path, as_results
):
    rendered, turns = watch_renders(monkeypatch), []
    for number in range(10):
        turns.append([f"Step {number}.", secrets.randbits(40)])
        predicted, cached = await send(site, engine, path, with_images(path, turns, as_results=as_results))
        assert predicted == cached >= 180 * number
        assert len(rendered) == number + 1 and site.traces[-1].request.tokens == "engine"
        await events_arrive(site, engine)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_images_in_a_tools_result_are_predicted(site, engine, monkeypatch, path):
    watch_renders(monkeypatch)
    turns = [["Look."], ["Before.", secrets.randbits(40), "After."], [secrets.randbits(40)]]
    await ask(engine, path, body := with_images(path, turns, as_results=True))
    await settle(site, engine)
    predicted, cached = await send(site, engine, path, body)
    assert predicted == cached > 380


async def test_the_images_of_a_stored_response_are_part_of_the_next_prompt(site, engine, monkeypatch):
    rendered, previous = watch_renders(monkeypatch), None
    for number in range(3):
        body = with_images(RESPONSES, [["Look.", secrets.randbits(40)]]) | {"store": True}
        previous = await site.client.responses.create(
            model=engine.model, previous_response_id=previous and previous.id, **body
        )
        await eventually(lambda count=number + 1: len(site.traces) == count)
        await settle(site, engine)
        trace = site.traces[-1]
        assert trace.request.num_prompt_tokens == previous.usage.input_tokens
        assert trace.predicted_cached_tokens == trace.cached_tokens >= 180 * number
        assert len(rendered) == number + 1


async def test_a_prompt_that_the_client_had_rendered_is_predicted(site, engine):
    body = with_images(CHAT, [["Look.", secrets.randbits(40), "What is this?"]])
    await ask(engine, CHAT, body)
    await settle(site, engine)
    made = await ask(engine, f"{CHAT}/render", body)
    reply = await site.post("/inference/v1/generate", made)
    assert reply.status == 200, reply.body
    assert reply.predicted == (len(made["token_ids"]) - 1) // engine.page_size * engine.page_size
