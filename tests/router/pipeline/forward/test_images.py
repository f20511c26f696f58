"""Images on models of several kinds, apart for each tenant, and where the engine does not render them."""

import json
import tracemalloc

import pytest

from kvroute_router.pipeline.prompts import image_renderer, images
from tests.support.conversations import CHAT, MESSAGES, RESPONSES
from tests.support.fleet import tokens
from tests.support.image_traffic import image_url, png, watch_renders, with_images
from tests.support.stand_in_vision import VisionEngine, write_vision_model
from tests.support.waiting import eventually

TURNS = [[1, "What is this?"], ["And", 2, 3], ["Or", 4, "this?"], [5]]


@pytest.fixture
def rendered(monkeypatch):
    return watch_renders(monkeypatch)


@pytest.fixture
def serve(tmp_path, rendered):
    async def start(site, style="qwen", paths=("/models/m",), **options):
        root = write_vision_model(tmp_path / "vision", style)
        options |= {"engine_type": VisionEngine, "root": root, "style": style}
        engines = [await site.add_engine(model_path=path, **options) for path in paths]
        await site.attach(*engines)
        await site.sees(*["exact"] * len(engines))
        rendered.clear()
        return engines

    return start


async def send(site, turns, path=CHAT, headers=None, *, as_results=False, **fields):
    """Return the trace, once the engine's events are in the index."""
    count = len(site.traces)
    reply = await site.post(path, with_images(path, turns, as_results=as_results) | fields, headers=headers)
    assert reply.status == 200, reply.body
    await eventually(lambda: len(site.traces) > count)
    await site.settled()
    return site.traces[-1]


def is_exact(trace):
    return trace.request.tokens != "estimate" and trace.predicted_cached_tokens == trace.cached_tokens


@pytest.mark.parametrize("style", ["qwen", "gemma", "takes strings"])
async def test_remembered_runs_make_the_engines_prompt(site, serve, rendered, style):
    (engine,) = await serve(site, style)
    cases = [(CHAT, False), (MESSAGES, True)] + [(RESPONSES, True)] * (style != "gemma")
    for path, as_results in cases:
        await site.post(engine.url + path, with_images(path, TURNS, as_results=as_results))
        await site.settled()
        trace = await send(site, TURNS, path, as_results=as_results)
        assert is_exact(trace) and trace.cached_tokens > 1000
    assert len(rendered) == 5
    # Any other would bring megabytes of tensors.
    assert {each.body["mm_payload"] for each in engine.tokenizations if "iVBOR" in str(each.body)} == {"none"}


async def test_once_its_text_has_agreed_a_turn_with_known_images_asks_nothing(site, serve):
    (engine,) = await serve(site)
    for question in ("One?", "Two?"):
        await send(site, [[1, question]])
    await site.sees("exact")
    engine.tokenizing.clear()
    trace = await send(site, [[1, "Three?"]])
    assert is_exact(trace) and trace.request.tokens == "router" and trace.cached_tokens >= 192
    engine.tokenizing.set()


async def test_a_model_whose_images_no_text_can_stand_for_is_rendered_whole(site, serve):
    await serve(site, "quotes text")
    traces = [await send(site, TURNS[:count]) for count in (1, 2, 3)]
    assert all(map(is_exact, traces)) and traces[-1].cached_tokens > 600
    assert traces[-1].request.tokens_note == images.RENDERED_WHOLE


async def test_runs_that_come_out_wrong_are_noticed_and_the_request_is_rendered_whole(site, serve):
    (engine,) = await serve(site, "numbered")
    # The tenth part's number is one token longer than that of the sample's.
    await send(site, [[*"abcdefghi", 1]])
    for seed in (2, 3):
        await site.post(engine.url + CHAT, with_images(CHAT, [[*"abcdefghi", seed]]))
        await site.settled()
        trace = await send(site, [[*"abcdefghi", seed]])
        assert is_exact(trace) and trace.cached_tokens >= 208


async def test_a_text_that_spells_the_placeholder_is_left_to_the_engine(site, serve):
    await serve(site, "gemma")
    traces = [await send(site, [["What is <image>?", 1]]) for _ in range(2)]
    assert all(map(is_exact, traces)) and traces[-1].cached_tokens >= 208


async def test_options_for_the_processor_make_another_image(site, serve, rendered):
    await serve(site)
    for count in (50, 400, 50):
        trace = await send(site, [[1, "What is this?"]], mm_processor_kwargs={"tokens": count})
        assert is_exact(trace) and trace.request.num_prompt_tokens == trace.prompt_tokens
    assert trace.cached_tokens >= 48 and len(rendered) == 2


async def test_one_large_image_given_many_times_is_not_written_out_whole(site, serve):
    (engine,) = await serve(site)
    options = {"model": engine.model, "mm_processor_kwargs": {"tokens": 20_000}}
    await site.post("/admin/route", with_images(CHAT, [[1]]) | options)
    tracemalloc.start()
    try:
        reply = await site.post("/admin/route", with_images(CHAT, [[1] * 500]) | options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # All of its tokens would take 40 MB.
    assert peak_bytes < 20e6
    context_length = site.router.catalog.served()[0].card.context_length
    assert json.loads(reply.body)["prompt_tokens"] == 2 * context_length


async def test_a_tenant_can_neither_time_nor_name_anothers_image(make_site, serve, rendered, keys):
    site = await make_site(api_keys=keys)
    await serve(site)
    a, b = ({"authorization": f"Bearer key-{name}"} for name in "ab")
    for headers in (a, a, b):
        await send(site, [[1]], headers=headers)
    assert len(rendered) == 2
    named = {"type": "image_url", "image_url": None, "uuid": "mine"}
    await send(site, [[named | {"image_url": {"url": image_url(2)}}]], headers=a)
    trace = await send(site, [[named]], headers=a)
    assert is_exact(trace) and trace.cached_tokens >= 192
    assert (await site.post(CHAT, with_images(CHAT, [[named]]), headers=b)).status == 400


async def test_the_least_recently_used_image_is_forgotten(site, serve, rendered, monkeypatch):
    monkeypatch.setattr(image_renderer, "MEMORY_BYTES", 1200)
    await serve(site)
    counts = []
    for seed in (1, 2, 1, 3, 1, 2):
        assert is_exact(await send(site, [[seed]]))
        counts.append(len(rendered))
    assert counts == [1, 2, 2, 3, 3, 4]


async def test_an_image_at_an_address_is_rendered_anew_after_a_while(site, serve, monkeypatch):
    (engine,) = await serve(site)
    # The stand-in fetches nothing: it looks the address up.
    url = "http://images.invalid/camera.png"
    turns = [[{"type": "image_url", "image_url": {"url": url}}]]
    engine.prompts.web[url] = png(1)
    await send(site, turns)
    engine.prompts.web[url] = png(2)
    monkeypatch.setattr(image_renderer, "FETCHED_LIFE_S", 1e-6)
    trace = await send(site, turns)
    assert is_exact(trace) and trace.cached_tokens == 0


async def test_an_engine_that_names_images_otherwise_renders_none_and_keeps_its_conversations(site, serve):
    *_, odd = await serve(site, paths=("/models/m", "/models/m", "/mnt/m"))
    odd.tokenizations.clear()
    await send(site, TURNS[:2], headers={"x-worker-instance-id": str(site.id_of(odd))})
    await eventually(lambda: site.router.pipeline.outside.confirmations.unconfirmed)
    trace = await send(site, TURNS)
    assert trace.worker_id == site.id_of(odd) and trace.cached_tokens > 600
    assert not any("iVBOR" in json.dumps(each.body) for each in odd.tokenizations)


async def test_an_image_that_is_not_rendered_costs_neither_the_request_nor_its_earlier_hits(site, serve):
    (engine,) = await serve(site)
    await send(site, TURNS[:2])
    engine.failing[f"{CHAT}/render"] = 500
    trace = await send(site, TURNS[:3])
    assert (trace.request.tokens, trace.request.tokens_note) == ("estimate", images.NOT_RENDERED)
    assert trace.predicted_cached_tokens == trace.cached_tokens > 600


@pytest.mark.parametrize(
    "broken",
    [
        {"type": "image_url"},
        {"type": "image_url", "image_url": {"url": "data:,?"}},
        {"image_url": 7, "type": []},
    ],
)
async def test_a_broken_image_gets_the_engines_own_refusal(site, serve, broken):
    await serve(site)
    body = with_images(CHAT, [[1, {"image_url": None} | broken]])
    reply = await site.post(CHAT, body)
    assert reply.status == 400 and b"cannot identify image" in reply.body


async def test_without_rendering_a_conversation_keeps_its_engine_at_its_first_image(site, serve, rendered):
    await serve(site, paths=["/models/m"] * 3, renders=False)
    first = await send(site, [["A long story. " * 50]])
    trace = await send(site, [["A long story. " * 50], [1]])
    assert (trace.request.tokens, trace.request.tokens_note) == ("estimate", images.NO_RENDERING)
    assert trace.worker_id == first.worker_id and trace.predicted_cached_tokens == trace.cached_tokens > 600
    assert not rendered


@pytest.mark.parametrize(
    "part", [1, {"type": "input_audio", "input_audio": {"data": "AAAA"}, "text": "a" * 250}]
)
async def test_an_estimate_lasts_until_the_pool_has_turned_over(site, serve, part):
    (engine,) = await serve(site, renders=False, num_pages=100)

    async def after_others(count):
        for _ in range(count):
            engine.caches[0].serve(tokens(160, next(seeds)))
        await site.settled()
        trace = await send(site, [[part, "What is this?"]])
        return trace.predicted_cached_tokens > 0, trace.cached_tokens > 0

    seeds = iter(range(100))
    found = [await after_others(count) for count in (10, 6, 6, 12, 0)]
    assert found == [(False, False), (True, True), (True, True), (False, False), (True, True)]
