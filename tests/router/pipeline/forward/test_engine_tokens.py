"""When the router asks an engine for a prompt's tokens, and what it says when it cannot know them."""

import json

import pytest

from kvroute_protocols.blocks import unpack_tokens
from kvroute_router.pipeline.forward import confirmations
from kvroute_router.pipeline.prompts import agreement, asking
from kvroute_router.pipeline.request import stored_turns
from kvroute_worker.models import builtin_model
from tests.support.conversations import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, conversation, parts
from tests.support.stand_in_engine import byte_model, write_byte_model
from tests.support.waiting import eventually

TEMPLATE = builtin_model.FILES.chat_templates["default"]
LOOPS_OVER_PARTS = (
    "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
)


def chat(*texts):
    roles = ("user", "assistant") * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


def model_with(folder, template=TEMPLATE, normalizer=None):
    folder.mkdir()
    write_byte_model(folder)
    (folder / "chat_template.jinja").write_text(template)
    if normalizer:
        tokenizer = json.loads(builtin_model.FILES.tokenizer_json) | {"normalizer": {"type": normalizer}}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


async def send(site, path, body):
    """The request as it was placed, once all that follows from it is done."""
    reply = await site.post(path, body)
    assert reply.status == 200, reply.body
    await eventually(lambda: site.router.pipeline.outside.tokens.is_settled)
    return site.traces[-1].request


async def send_exactly(site, engine, path, body):
    """Who made its tokens, which must be the engine's own."""
    request = await send(site, path, body)
    assert unpack_tokens(request.prompt) == engine.prompts.tokens_of(path, body)
    assert not request.opaque
    return request.tokens


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_each_shape_is_asked_about_twice_and_then_no_more(site, dialect):
    (engine,) = await site.serve(1, dialect)
    for path in APIS:
        engine.tokenizations.clear()
        bodies = [conversation(path, f"Opening {number}", "Rest") for number in range(4)]
        sources = [await send_exactly(site, engine, path, body) for body in bodies]
        asked = [each for each in engine.tokenizations if each.path == "/tokenize"]
        assert (sources, len(asked)) == (["engine", "engine", "router", "router"], 2)
    assert (
        'kvroute_router_outside_prompts_total{tokens="router"} 8.0'
        in await (await site.http.get("/metrics")).text()
    )


async def test_a_sample_finds_an_engine_that_has_changed(site, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "SAMPLE_INTERVAL_S", 0)
    (engine,) = await site.serve(events=False, state="approximate")
    assert [await send_exactly(site, engine, CHAT, chat(text)) for text in "abc"][-1] == "router"
    # As long as before, so that neither its usage nor any event shows it.
    changed = model_with(tmp_path / "changed", normalizer="Lowercase")
    engine.prompts = type(engine.prompts)("vllm", changed)
    await send(site, CHAT, chat("D"))
    assert [await send_exactly(site, engine, CHAT, chat(text)) for text in "efG"] == ["engine"] * 3


async def test_a_wrong_length_in_the_usage_ends_the_trust_at_once(site, tmp_path):
    (engine,) = await site.serve()
    assert [await send_exactly(site, engine, CHAT, chat(text)) for text in "abc"][-1] == "router"
    engine.prompts = type(engine.prompts)("vllm", model_with(tmp_path / "changed", "Hello" + TEMPLATE))
    assert (await send(site, CHAT, chat("d"))).tokens == "estimate"
    assert await send_exactly(site, engine, CHAT, chat("e")) == "engine"


async def test_a_template_that_takes_parts_is_left_to_the_engine_and_repeats_are_not_asked(site, tmp_path):
    (engine,) = await site.serve(root=model_with(tmp_path / "parts", LOOPS_OVER_PARTS))
    engine.tokenizations.clear()
    bodies = [chat(parts("Read these notes first.", text)) for text in "abcdd"]
    assert [await send_exactly(site, engine, CHAT, body) for body in bodies] == ["engine"] * 5
    assert len(engine.tokenizations) == 4 and "--chat-template" in site.traces[-1].request.tokens_note


@pytest.mark.parametrize(("trim", "in_the_end"), [("| trim", "router"), (".rstrip()", "engine")])
async def test_trust_in_plain_parts_does_not_cover_padded_ones(site, tmp_path, trim, in_the_end):
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content TRIM }}{% else %}"
        "{% for part in m.content %}{{ part.text TRIM }}{% endfor %}{% endif %}{% endfor %}"
    ).replace("TRIM", trim)
    (engine,) = await site.serve(root=model_with(tmp_path / "trimming", template))
    for text in ("a", "b", "c", " d\n", " e\n", " f\n"):
        source = await send_exactly(site, engine, CHAT, chat(parts(text, text)))
    assert source == in_the_end


async def test_a_call_that_was_cut_off_is_read_as_the_engine_reads_it(site, tmp_path):
    template = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{% for name, value in call.function.arguments.items() %}{{ name }}={{ value }}{% endfor %}"
        "{% endfor %}{% endfor %}"
    )
    (engine,) = await site.serve(root=model_with(tmp_path / "arguments", template))
    call = {"id": "1", "type": "function", "function": {"name": "agenda", "arguments": '{"day": "Mon'}}
    for text in "abc":
        body = chat(text)
        body["messages"] += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "user", "content": "Well?"},
        ]
        source = await send_exactly(site, engine, CHAT, body)
    assert source == "router"


async def test_with_another_tokenizer_only_new_messages_are_sent_to_the_engine(site, tmp_path):
    (engine,) = await site.serve(
        root=model_with(tmp_path / "ours", normalizer="Lowercase"), tokenizer=byte_model()
    )
    texts = ["First", "Yes", "Second"]
    for turn in range(4):
        engine.tokenizations.clear()
        texts += [f"Answer {turn}", f"Question {turn}"]
        assert await send_exactly(site, engine, CHAT, chat(*texts)) == "engine"
    (asked,) = engine.tokenizations
    assert "Question 3" in asked.body["prompt"] and "Question 2" not in asked.body["prompt"]


async def test_an_engine_is_exact_with_no_tokenizer_at_the_router(site):
    (engine,) = await site.serve(root="/not/on/this/machine")
    for path in APIS:
        assert await send_exactly(site, engine, path, conversation(path, "Opening", "Rest")) == "engine"


@pytest.mark.parametrize("trouble", ["slow", "failing"])
async def test_an_engine_that_cannot_be_asked_fails_no_request(site, trouble, monkeypatch):
    monkeypatch.setattr(asking, "DEADLINE_S", 0.05)
    (engine,) = await site.serve()
    engine.tokenizations.clear()
    if trouble == "slow":
        engine.tokenizing.clear()
    else:
        engine.failing["/tokenize"] = 500
    for text in "abc":
        request = await send(site, CHAT, chat(text))
        assert (request.tokens, request.opaque) == ("estimate", True) and "/tokenize" in request.tokens_note
    # Only the first request has waited.
    assert len(engine.tokenizations) == (trouble == "slow")


async def test_an_engine_with_no_tokenize_route_proves_our_tokens_by_its_events(site):
    (engine,) = await site.serve(tokenizes=False)
    assert await send_exactly(site, engine, CHAT, chat("a" * 64)) == "unchecked"

    async def is_proved():
        return await send_exactly(site, engine, CHAT, chat("a" * 64)) == "router"

    await eventually(is_proved)


async def test_chats_that_tokenize_does_not_show_are_estimates_that_stay_with_their_engine(site):
    await site.serve(3, own_preamble="Knowledge cutoff", state="approximate")
    assert "--enable-scale-out" in site.router.status.workers()[0].index_remedy
    for opening in "abc":
        texts = [opening * 200]
        for turn in range(3):
            await send(site, CHAT, chat(*texts))
            texts += [" ok", f"Question {turn}"]
        assert len({trace.worker_id for trace in site.traces[-3:]}) == 1
    explained = await (await site.http.get(f"/admin/requests/{site.traces[-1].request.request_id}")).json()
    # The tokens are an estimate, but the hit is the engine's own count.
    assert (explained["estimated"], explained["tokens"]) == (False, "estimate")
    trace = site.traces[-1]
    assert sum(explained["misses"].values()) == trace.prompt_tokens - trace.cached_tokens


async def test_with_render_routes_such_chats_are_exact(site):
    (engine,) = await site.serve(own_preamble="Knowledge cutoff", renders=True)
    for path in (CHAT, MESSAGES, RESPONSES):
        for opening in "abc":
            assert await send_exactly(site, engine, path, conversation(path, opening, "Rest")) == "engine"
            assert engine.tokenizations[-1].path == f"{path}/render"


async def test_a_conversion_that_is_wrong_is_found_out_and_said(site, monkeypatch):
    monkeypatch.setattr(confirmations, "EVENT_WAITS_S", (0.01,))
    (engine,) = await site.serve()
    convert = engine.prompts.chat_of_response
    engine.prompts.chat_of_response = lambda body, *rest: convert({**body, "instructions": "Its own."}, *rest)
    assert (await send(site, RESPONSES, {"input": "a" * 100})).tokens == "estimate"
    route = json.loads((await site.post(f"/admin/route?path={RESPONSES}", {"input": "a" * 100})).body)
    assert route["tokens"] == "estimate" and "--enable-scale-out" in route["tokens_note"]
    assert await send_exactly(site, engine, CHAT, chat("a" * 100)) == "engine"


async def test_the_odd_one_out_is_approximate_and_does_not_spoil_the_others(site, tmp_path):
    odd = await site.add_engine(tokenizer=model_with(tmp_path / "odd", "Hello" + TEMPLATE))
    usual = [await site.add_engine() for _ in range(2)]
    await site.attach(odd, *usual)
    await site.sees("approximate", "exact", "exact")
    for engine, expected in [
        (odd, "estimate"),
        (usual[0], "engine"),
        (odd, "estimate"),
        (usual[1], "router"),
    ]:
        body = {**chat(f"Hello {len(site.traces)}"), "nvext": {"backend_instance_id": site.id_of(engine)}}
        assert (await send(site, CHAT, body)).tokens == expected


async def test_only_so_many_bytes_of_stored_turns_are_kept(site, monkeypatch):
    monkeypatch.setattr(stored_turns, "MAX_TURN_BYTES", 4000)
    await site.serve()
    first, second = [json.loads((await site.post(RESPONSES, {"input": c * 2000})).body)["id"] for c in "ab"]
    for previous, expected in [(second, "engine"), (first, "estimate")]:
        body = {"input": "More", "previous_response_id": previous, "store": False}
        assert (await send(site, RESPONSES, body)).tokens == expected


async def test_a_rank_is_named_where_that_works_and_no_hit_is_predicted_elsewhere(site):
    (engine,) = await site.serve(1, "sglang", ranks=2)
    for worker in site.router.status.workers():
        body = {"text": "x" * 100, "routed_dp_rank": 7, "nvext": {"backend_instance_id": worker.id}}
        await send(site, "/generate", body)
    assert sorted(json.loads(each.raw)["routed_dp_rank"] for each in engine.requests) == [0, 1]
    assert [(await site.post("/v1/embeddings", {"input": "y" * 200})).predicted for _ in range(2)] == [0, 0]


async def test_an_adapter_on_sglang_is_asked_for_by_the_name_that_selects_it(site):
    engine = await site.add_engine("sglang")
    engine.adapters["tuned"] = "/adapters/tuned"
    await site.attach(engine)
    await site.sees("exact")
    await send(site, COMPLETIONS, {"model": "tuned", "prompt": "x"})
    assert json.loads(engine.requests[-1].raw)["model"] == "m:tuned"
    refused = await site.post(RESPONSES, {"model": "tuned", "input": "x"})
    assert refused.status == 400 and b"base model" in refused.body
