import json

import pytest

from kvroute_protocols.blocks import unpack_tokens
from kvroute_protocols.messages import EventBatch, Frame, Sampling
from tests.support.tap import Tap, drop
from tests.support.waiting import eventually

# The official client marks plain completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


async def test_characters_split_over_tokens_arrive_whole(site):
    text = 'é 한글 👩‍🔬 \u2028\x85 "quoted"\n'
    assert await site.text_both_ways(text) == (text, "stop", len(text.encode()) + 1)
    assert await site.text_both_ways("a👋", max_tokens=3) == ("a\ufffd", "length", 3)


async def test_events_survive_clients_that_split_lines_the_python_way(site):
    async with site.http.post(
        "/v1/chat/completions", json=site.body("\u2028a\x85\u2029", stream=True)
    ) as reply:
        *events, done = filter(None, (await reply.text()).splitlines())
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    assert ("".join(delta.get("content", "") for delta in deltas), done) == (
        "\u2028a\x85\u2029",
        "data: [DONE]",
    )


@pytest.mark.parametrize(
    "text, fields, expected",
    [
        ("abENDcd", {"stop": "END"}, ("ab", "stop", 5)),
        ("abENDcd", {"stop": ["cd", "", "END"]}, ("ab", "stop", 5)),
        ("aENxEEND", {"stop": "END"}, ("aENxE", "stop", 8)),
        ("abEN", {"stop": "END"}, ("abEN", "stop", 5)),
        ("abENDcd", {"stop": "END", "max_tokens": 4}, ("abEN", "length", 4)),
        ("a.b.c.", {"stop": ".", "extra_body": {"min_tokens": 3}}, ("a.b", "stop", 4)),
    ],
)
async def test_stop_strings_neither_leak_nor_swallow_text(site, text, fields, expected):
    assert await site.text_both_ways(text, **fields) == expected


async def test_a_stop_string_may_end_inside_a_token_and_halts_the_worker(serve):
    site = await serve({"engine": "mock", "model_name": "echo", "echo_delay_ms": 10, "speedup_ratio": 20})
    endless = {"extra_body": {"ignore_eos": True}}
    chunks = await site.chunks(max_tokens=12, **endless)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    text = "".join(pieces)
    last = next(at for at in range(5, len(pieces)) if len(pieces[at]) > 1)
    stop = "".join(pieces[last - 2 : last]) + pieces[last][0]
    content, finish, _ = await site.text_both_ways("hello", stop=stop, **endless)
    assert (content, finish) == (text[: text.index(stop)], "stop")
    await eventually(site.is_idle, 1)
    assert [trace.outcome for trace in site.fleet.traces] == ["ok"] * 3


async def test_usage_is_streamed_only_on_request(site):
    assert not any(chunk.usage for chunk in await site.chunks())
    *rest, last = await site.chunks(stream_options={"include_usage": True})
    assert not any(chunk.usage for chunk in rest) and all(chunk.choices for chunk in rest)
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 8, 6)
    assert last.usage.prompt_tokens_details.cached_tokens == 0
    running = await site.chunks(stream_options={"continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in running[1:]][-1] == 6


async def test_cached_tokens_are_the_workers_count_even_when_the_index_is_wrong(site):
    site.fleet.excuse_predictions("the router is not told that the cache was cleared")
    await site.chat("x" * 100, max_tokens=1)
    assert (await site.chat("x" * 100, max_tokens=1)).usage.prompt_tokens_details.cached_tokens == 96
    events = Tap(site.fleet.bus, EventBatch, drop)
    site.fleet.workers[0].clear_cache()
    raw = await site.client.chat.completions.with_raw_response.create(**site.body("x" * 100, max_tokens=1))
    events.deliver_dropped()
    assert raw.headers["x-kvroute-predicted-cached-tokens"] == "96"
    assert raw.parse().usage.prompt_tokens_details.cached_tokens == 0


async def test_a_follow_up_turn_returns_to_its_worker_and_the_headers_say_so(serve):
    site = await serve({"num_workers": 3})
    create, body = site.client.chat.completions.with_raw_response.create, site.body("x" * 70)
    first = await create(**body, extra_headers={"x-request-id": "mine-1"})
    body["messages"] += [first.parse().choices[0].message, {"role": "user", "content": "more"}]
    second = await create(**body, stream=True, stream_options={"include_usage": True})
    cached = [chunk async for chunk in second.parse()][-1].usage.prompt_tokens_details.cached_tokens
    assert second.headers["x-kvroute-worker"] == first.headers["x-kvroute-worker"]
    assert int(second.headers["x-kvroute-predicted-cached-tokens"]) == cached == 128
    assert (first.headers["x-request-id"], first.parse().id) == ("mine-1", "chatcmpl-mine-1")
    assert second.headers["x-request-id"] == site.fleet.traces[1].request.request_id


async def test_every_message_shape_keeps_its_text(site):
    async def prompt(*messages):
        await site.chat(messages=list(messages), max_tokens=1)
        return site.router.catalog.get("echo").text.tokenizer.decode(unpack_tokens(site.sent[-1].prompt))

    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    for role in ("system", "developer", "user", "assistant", "tool"):
        plain = await prompt({"role": role, "content": "one"})
        assert await prompt({"role": role, "content": parts("one"), "name": None}) == plain
        assert await prompt({"role": role, "content": parts("one", "two")}) == plain.replace(
            "one", "one\ntwo"
        )
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    text = await prompt(
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None, "audio": None},
        {"role": "tool", "tool_call_id": "1", "content": "seen"},
    )
    assert '"arguments": {"at": 1}' in text and "seen" in text and "None" not in text


async def test_either_limit_field_works_and_there_is_no_hidden_one(serve):
    site = await serve({"context_length": 600})
    for limits in (
        {"max_tokens": 7},
        {"max_completion_tokens": 7},
        {"max_tokens": 3, "max_completion_tokens": 7},
    ):
        assert await site.text_both_ways("0123456789", **limits) == ("0123456", "length", 7)
    assert await site.text_both_ways("x" * 250) == ("x" * 250, "stop", 251)
    # The template adds three tokens.
    assert await site.text_both_ways("x" * 497) == ("x" * 100, "length", 100)
    assert (await site.post(site.body("x" * 497, max_tokens=100)))[0] == 200
    status, reply = await site.post(site.body("x" * 497, max_tokens=101))
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert "maximum context length" in reply["error"]["message"]


async def test_sampling_fields_reach_the_worker_and_nulls_mean_absent(site):
    given = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "presence_penalty": 1.0, "seed": 5}
    given |= {"frequency_penalty": -1.0, "repetition_penalty": 1.2, "min_tokens": 1, "max_tokens": 2}
    given |= {"ignore_eos": True, "logit_bias": {65: -100.0}}
    await site.post(site.body(**given))
    assert site.sent[-1].sampling == Sampling(**given)
    nulls = dict.fromkeys(
        [*given, "stop", "n", "tools", "tool_choice", "stream", "nvext", "audio", "functions"]
    )
    await site.post(site.body(**nulls))
    await site.post(site.body())
    first, second = (work.sampling for work in site.sent[-2:])
    assert first == Sampling(seed=first.seed) and first.seed != second.seed


async def test_each_choice_has_its_own_seed_and_the_prompt_counts_once(site):
    reply = await site.chat("x" * 40, n=3, seed=1)
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (index, "x" * 40, "stop") for index in range(3)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (43, 3 * 41)
    assert [work.sampling.seed for work in site.sent] == [1, 2, 3]


@pytest.mark.parametrize(
    "prompt, texts",
    [
        ("ab", ["ab"]),
        ([97, 98], ["ab"]),
        (["a", "bcdef"], ["a", "bcdef"]),
        ([[97], [98] * 5], ["a", "bbbbb"]),
    ],
)
async def test_completions_take_every_kind_of_prompt_and_choices_end_on_their_own(site, prompt, texts):
    fields = {"model": "echo", "prompt": prompt, "n": 2, "max_tokens": 4}
    expected = [[text[:4], "stop" if len(text) < 4 else "length"] for text in texts for _ in range(2)]
    reply = await site.client.completions.create(**fields)
    assert [[choice.text, choice.finish_reason] for choice in reply.choices] == expected
    assert reply.usage.prompt_tokens == len("".join(texts))
    streamed = [["", None] for _ in expected]
    async for chunk in await site.client.completions.create(**fields, stream=True):
        [choice] = chunk.choices
        assert streamed[choice.index][1] is None
        streamed[choice.index] = [streamed[choice.index][0] + choice.text, choice.finish_reason]
    assert streamed == expected


async def test_logprobs_name_each_token_and_its_bytes(site):
    fields = {"max_tokens": 3, "logprobs": True, "top_logprobs": 1}
    whole = (await site.chat("aé", **fields)).choices[0].logprobs.content
    assert [(each.token, each.bytes) for each in whole] == [
        ("a", [97]),
        ("bytes:\\xc3", [0xC3]),
        ("bytes:\\xa9", [0xA9]),
    ]
    assert [each.top_logprobs[0].token for each in whole] == [each.token for each in whole]
    streamed = [chunk.choices[0].logprobs for chunk in await site.chunks("aé", **fields)]
    assert [each for logprobs in streamed if logprobs for each in logprobs.content] == whole


async def test_echo_repeats_the_prompt_and_can_score_it_alone(site):
    async def complete(**fields):
        return await site.client.completions.create(model="echo", prompt="aéb", echo=True, **fields)

    assert (await complete(max_tokens=1)).choices[0].text == "aéba"
    reply = await complete(max_tokens=0, logprobs=0)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == ("aéb", "length", 0)
    assert (choice.logprobs.token_logprobs, choice.logprobs.text_offset) == ([None, 0, 0, 0], [0, 1, 2, 2])


async def test_a_stream_that_changes_worker_keeps_a_half_matched_stop_and_a_split_character(serve):
    site = await serve(
        {"num_workers": 2, "echo_delay_ms": 1, "heartbeat_interval_s": 0.1}, liveness_timeout=0.6
    )
    site.fleet.excuse_predictions("the request moves")
    frames = Tap(site.fleet.bus, Frame, lambda frame: () if frame.outputs[0].offset >= 4 else None)
    stream = await site.chat("ab👋c ab👋!rest", stop="b👋!", stream=True)
    await eventually(lambda: len(frames.seen) > 4)
    frames.rule = lambda frame: () if frame.worker == frames.seen[0].worker else None
    await site.fleet.kill(next(w for w in site.fleet.workers if w.id == frames.seen[0].worker))
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == "ab👋c a"
    assert [tokens for _, _, tokens in site.fleet.traces[0].migrations] == [4]


async def test_tokenize_agrees_with_generation_and_detokenize_undoes_it(site):
    await site.chat("é")
    status, reply = await site.post(site.body("é"), "/tokenize")
    assert (status, reply["count"], reply["tokens"]) == (200, 5, unpack_tokens(site.sent[0].prompt))
    assert (await site.post({"prompt": "é"}, "/tokenize"))[1]["tokens"] == [0xC3, 0xA9]
    text = "<|user|>é<|end|><|assistant|>"
    assert await site.post({"tokens": reply["tokens"]}, "/detokenize") == (200, {"prompt": text})
