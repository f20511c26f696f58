import base64
import json
import random

import anthropic
import openai
import pytest

from kvroute_protocols.blocks import unpack_tokens
from kvroute_router.pipeline.forward import confirmations, stored_responses
from tests.support.fleet import tokens
from tests.support.stand_in_engine import byte_model
from tests.support.waiting import eventually


def words(seed, count=60):
    return " ".join(random.Random(seed).choices(["red", "green", "blue", "grey"], k=count))


def workers_of(traces):
    return {trace.worker_id for trace in traces}


def image(seed):
    data = base64.b64encode(random.Random(seed).randbytes(300_000)).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


async def converse(site, seed, turns=3, **fields):
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": words(f"{seed} {turn}")})
        reply = await site.client.chat.completions.create(model="m", messages=messages, **fields)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return site.traces[-turns:]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_chats_stay_on_their_engines_and_every_hit_is_predicted(site, dialect):
    await site.serve(3, dialect)
    for seed in range(3):
        traces = await converse(site, seed)
        assert len(workers_of(traces)) == 1
        assert [each.predicted_cached_tokens for each in traces] == [each.cached_tokens for each in traces]
        assert 0 == traces[0].cached_tokens < traces[1].cached_tokens < traces[2].cached_tokens
    await eventually(lambda: site.router.placer.unconfirmed.trie.num_entries == 0)
    assert site.router.pipeline.outside.confirmations.unconfirmed == 0


async def test_a_follow_up_that_outruns_the_events_still_finds_its_engine(site, monkeypatch):
    monkeypatch.setattr(confirmations, "EVENT_WAITS_S", (60,))
    await site.serve(4)
    site.bus.faults = lambda subject, _: [] if subject.endswith("events") else [0]
    traces = await converse(site, 0)
    assert traces[2].predicted_cached_tokens == traces[2].cached_tokens > 0


@pytest.mark.parametrize(
    "trouble", ["no tokenizer", "broken tokenizer", "failing template", "another template"]
)
async def test_with_no_tokens_from_either_side_precision_is_lost_but_no_request_and_no_affinity(
    site, tmp_path, trouble, monkeypatch
):
    monkeypatch.setattr(confirmations, "EVENT_WAITS_S", (0.01,))
    template = tmp_path / "other.jinja"
    template.write_text(
        "{{ raise_exception('no') }}"
        if "failing" in trouble
        else "{{ messages | map(attribute='content') | join }}"
    )
    if trouble == "broken tokenizer":
        (tmp_path / "tokenizer.json").write_text("{}")
    root = "/not/on/this/machine" if trouble == "no tokenizer" else site.root
    await site.attach(
        *[await site.add_engine(root=root, tokenizer=byte_model(), tokenizes=False) for _ in range(3)],
        chat_template=str(template),
    )
    await site.sees(*["approximate" if "tokenizer" in trouble else "exact"] * 3)
    for seed in range(3):
        await converse(site, seed, turns=1)
    assert {trace.request.tokens for trace in site.traces} == {"estimate"}
    if trouble == "another template":
        await eventually(lambda: site.router.pipeline.outside.confirmations.unconfirmed)
    for seed in range(3):
        traces = await converse(site, seed)
        assert workers_of(traces) == {site.traces[seed].worker_id}
        assert all(trace.cached_tokens and trace.predicted_cached_tokens for trace in traces)


async def test_tools_are_rendered_as_vllm_rewrites_them(site):
    await site.serve()
    tool = {"function": {"parameters": {"z": 1, "a": 2}, "name": "f", "unknown": 1}, "type": "function"}
    await site.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "x"}], "tools": [tool]})
    rendered = bytes(token for token in unpack_tokens(site.traces[0].request.prompt) if token < 256)
    function = '{"name": "f", "description": null, "parameters": {"z": 1, "a": 2}}'
    assert rendered.decode() == f'[{{"type": "function", "function": {function}}}]x'


async def test_remembered_placements_expire(make_site):
    site = await make_site(router_ttl_secs=0.2)
    await site.serve(events=False, state="approximate")
    await site.complete(tokens(65))
    await eventually(lambda: site.router.placer.unconfirmed.trie.num_entries == 0)
    assert (await site.complete(tokens(65))).predicted == 0


async def test_two_images_behind_the_same_text_match_only_up_to_the_image(site):
    await site.serve(num_pages=1)

    async def predicted(picture):
        content = [{"type": "text", "text": "x" * 640}, picture, {"type": "text", "text": "y" * 640}]
        site.engines[0].script = lambda request, _: site.engines[0]._generate(request, {})
        return (
            await site.post("/v1/chat/completions", {"messages": [{"role": "user", "content": content}]})
        ).predicted

    assert [await predicted(image(seed)) for seed in (1, 2, 1)] == [0, 640, 640 + 256 + 640]


async def test_an_agents_turns_stay_together_despite_its_billing_header_and_cache_markers(site):
    await site.serve(4)
    async with anthropic.AsyncAnthropic(base_url=site.url, api_key="none", max_retries=0) as client:
        for seed in range(3):
            history = []
            for turn in range(3):
                question = words(f"{seed} {turn}")
                system = [
                    {"type": "text", "text": text}
                    for text in (f"x-anthropic-billing-header: cch={turn};", words(seed))
                ]
                marked = {
                    "type": "text",
                    "text": question,
                    "cache_control": {"type": "ephemeral", "ttl": "1h"},
                }
                messages = [*history, {"role": "user", "content": [marked]}]
                async with client.messages.stream(
                    model="m", max_tokens=9, system=system, messages=messages
                ) as stream:
                    text = "".join([piece async for piece in stream.text_stream])
                history += [{"role": "user", "content": question}, {"role": "assistant", "content": text}]
            await eventually(lambda count=3 * (seed + 1): len(site.traces) == count)
            first, second, third = site.traces[-3:]
            assert len(workers_of([first, second, third])) == 1
            assert third.predicted_cached_tokens >= second.request.num_prompt_tokens - 16 > 0
            assert (third.outcome, third.output_tokens, third.cached_tokens > 0) == ("ok", 3, True)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_is_continued_on_its_engine_through_any_router(make_site, stream):
    site = await make_site(router_mode="round-robin")
    engines = await site.serve(3)
    peer = await site.add_front()
    made = await site.client.responses.create(model="m", input="one", stream=stream)
    first = [event async for event in made][-1].response if stream else made
    for front in (site, peer):
        await front.client.responses.create(model="m", input="two", previous_response_id=first.id)
        assert (await front.client.responses.retrieve(first.id)).id == first.id
        assert (await front.client.responses.cancel(first.id)).id == first.id
    assert sorted(len(engine.requests) for engine in engines) == [0, 0, 3]

    # A router that never heard of it asks each engine.
    late = await site.add_front(migration_limit=0)
    for _ in range(3):
        await late.client.responses.create(model="m", input="two", previous_response_id=first.id)
    assert workers_of(late.traces) == workers_of(site.traces)
    assert (await late.client.responses.retrieve(first.id)).id == first.id
    with pytest.raises(openai.NotFoundError, match="not stored here"):
        await late.client.responses.create(model="m", input="two", previous_response_id="resp_0")

    await next(engine for engine in engines if first.id in engine.stored).stop()
    await site.sees("exact", "exact")
    with pytest.raises(openai.InternalServerError, match="is down"):
        await site.client.responses.create(model="m", input="two", previous_response_id=first.id)


def test_only_the_latest_used_responses_are_remembered(monkeypatch):
    monkeypatch.setattr(stored_responses, "MAX_STORED_RESPONSES", 2)
    responses = stored_responses.StoredResponses({}, None, lambda news: None)
    for name in "abc":
        responses.add(name, 1, "")
        responses.find("a")
    assert [name for name in "abc" if responses.find(name)] == ["a", "c"]


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "sglang-arrays"])
async def test_a_tenant_cannot_reach_anothers_cache(make_site, keys, dialect):
    site = await make_site(api_keys=keys)
    (engine,) = await site.serve(1, dialect)

    async def hits(tenant, **fields):
        reply = await site.complete(tokens(65), {"authorization": f"Bearer key-{tenant}"}, **fields)
        await site.settled()
        assert reply.predicted == reply.cached
        return reply.cached

    assert [await hits("a"), await hits("a"), await hits("b"), await hits("b")] == [0, 64, 0, 64]
    salt_of_a = json.loads(engine.requests[0].raw)["cache_salt"]
    assert [await hits("b", cache_salt=salt_of_a), await hits("b", cache_salt="a")] == [0, 0]
    repeated = f'{{"cache_salt": null, "prompt": "x", "cache\\u005fsalt": "{salt_of_a}"}}'
    await site.post("/v1/completions", repeated.encode(), headers={"x-api-key": "key-b"})
    assert salt_of_a.encode() not in engine.requests[-1].raw
    assert site.router.pipeline.outside.confirmations.unconfirmed == 0


async def test_a_stored_response_belongs_to_its_tenant(make_site, keys):
    site = await make_site(api_keys=keys, share_cache_between_tenants=True)
    (engine,) = await site.serve()
    owner, other = (site.client.with_options(api_key=f"key-{name}").responses for name in "ab")
    first = await owner.create(model="m", input="secret")
    late = (await site.add_front(api_keys=keys)).client.with_options(api_key="key-b").responses
    for client in (other, late):
        for attempt in (
            client.retrieve(first.id),
            client.cancel(first.id),
            client.create(model="m", input="x", previous_response_id=first.id),
        ):
            with pytest.raises(openai.NotFoundError, match="There is no response"):
                await attempt
    with pytest.raises(openai.BadRequestError, match="request_id"):
        await other.create(model="m", input="x", extra_body={"request_id": first.id})
    assert len(engine.requests) == 1
    await owner.create(model="m", input="x", previous_response_id=first.id)
    assert (await owner.retrieve(first.id)).id == first.id


@pytest.mark.parametrize(
    ("has_keys", "engine_key", "arrives"),
    [
        (False, None, ["Bearer key-a", "key-a"]),
        (True, None, []),
        (True, "e", ["Bearer e"]),
        (False, "e", ["Bearer e"]),
    ],
)
async def test_a_clients_key_reaches_an_engine_only_if_it_can_be_meant_for_it(
    make_site, keys, has_keys, engine_key, arrives
):
    site = await make_site(api_keys=keys if has_keys else None, engine_api_key=engine_key)
    (engine,) = await site.serve()
    await site.complete("x", {"authorization": "Bearer key-a", "x-api-key": "key-a"})
    headers = engine.requests[0].headers
    assert headers.getall("authorization", []) + headers.getall("x-api-key", []) == arrives
