"""`kvroute serve` in front of two real vLLM servers, one with events and one without."""

import asyncio
import random

import aiohttp
import anthropic
import openai
import pytest

from tests.support.processes import Deployment
from tests.support.random_model import MODEL
from tests.support.real_engines import POOL_TOKENS, VllmServer
from tests.support.waiting import eventually

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

BLOCK_SIZE = VllmServer.page_size
WORDS = ["river", "stone", "window", "garden", "letter", "music", "winter", "bread"]


class Rig(Deployment):
    async def status_of(self, server):
        return next((each for each in await self.workers(self.front) if each["engine_url"] == server.url), {})

    async def wait_for(self, server, **wanted):
        async def check():
            status = await self.status_of(server)
            assert {name: status.get(name) for name in wanted} == wanted, status
            return True

        await eventually(check, 60)

    async def pin(self, server):
        return {"x-worker-instance-id": str((await self.status_of(server))["id"])}

    async def complete(self, server, prompt):
        """The predicted and the reported cached tokens."""
        async with self.client(self.front) as client:
            raw = await client.completions.with_raw_response.create(
                model=MODEL, prompt=prompt, max_tokens=2, extra_headers=await self.pin(server)
            )
        return placement(raw)[1], raw.parse().usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with Rig(folder) as rig, (folder / "vllm.log").open("wb") as log:
        rig.exact, rig.silent = VllmServer(log=log), VllmServer(events=False, log=log)
        try:
            # Before the engines are up, so that they must join by themselves.
            rig.front = rig.serve(
                "--engine",
                "vllm",
                "--engine-url",
                f"{rig.exact.url},{rig.silent.url}",
                "--failover-timeout",
                5,
            )
            for server in (rig.exact.start(), rig.silent.start()):
                server.wait_ready()
            yield rig
        finally:
            rig.exact.kill()
            rig.silent.kill()
            print(rig.front.log)


def text(seed, count=90):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def ids(seed, count):
    return random.Random(seed).choices(range(100, 40_000), k=count)


def placement(raw):
    return int(raw.headers["x-kvroute-worker"]), int(raw.headers["x-kvroute-predicted-cached-tokens"])


def check_conversations(name, conversations):
    """Each is a list of (worker, predicted, cached), one for each turn."""
    print(name, [[(worker % 1000, *counts) for worker, *counts in turns] for turns in conversations])
    for turns in conversations:
        assert len({worker for worker, _, _ in turns}) == 1
        assert all(cached >= 2 * BLOCK_SIZE for _, _, cached in turns[1:])


async def test_both_are_discovered_and_honest_about_their_caches(rig):
    await rig.wait_for(
        rig.exact, index="exact", block_size=BLOCK_SIZE, num_blocks=POOL_TOKENS // BLOCK_SIZE, model=MODEL
    )
    await rig.wait_for(rig.silent, index="approximate")
    assert "--kv-events-config" in (await rig.status_of(rig.silent))["index_remedy"]
    for server in (rig.exact, rig.silent):
        assert [await rig.complete(server, text(0)) for _ in range(2)] == [(0, 0), (64, 64)]


async def test_streamed_chats_stay_on_their_engines(rig):
    conversations, exact_id = [], (await rig.status_of(rig.exact))["id"]
    async with rig.client(rig.front) as client:
        for number, server in enumerate([rig.exact, rig.silent] * 2):
            messages, turns = [], []
            for turn in range(3):
                messages.append({"role": "user", "content": text(f"chat {number} {turn}")})
                raw = await client.chat.completions.with_raw_response.create(
                    model=MODEL,
                    messages=messages,
                    max_tokens=6,
                    stream=True,
                    stream_options={"include_usage": True},
                    extra_headers=None if turn else await rig.pin(server),
                )
                *chunks, last = [chunk async for chunk in raw.parse()]
                reply = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
                messages.append({"role": "assistant", "content": reply})
                turns.append((*placement(raw), last.usage.prompt_tokens_details.cached_tokens))
            conversations.append(turns)
    check_conversations("chat", conversations)
    on_exact = [turn for turns in conversations for turn in turns if turn[0] == exact_id]
    assert [predicted for _, predicted, _ in on_exact] == [cached for _, _, cached in on_exact]


async def test_responses_stay_on_their_engines_whether_stored_or_sent_again(rig):
    conversations = []
    async with rig.client(rig.front) as client:
        for number, server in enumerate([rig.exact, rig.silent] * 2):
            history, previous, turns = [], openai.omit, []
            for turn in range(3):
                history.append({"role": "user", "content": text(f"responses {number} {turn}")})
                raw = await client.responses.with_raw_response.create(
                    model=MODEL,
                    max_output_tokens=16,
                    extra_headers=None if turn else await rig.pin(server),
                    **(
                        {"input": history}
                        if number < 2
                        else {"input": history[-1:], "previous_response_id": previous}
                    ),
                )
                response = raw.parse()
                history.append({"role": "assistant", "content": response.output_text})
                previous = response.id
                turns.append((*placement(raw), response.usage.input_tokens_details.cached_tokens))
            assert (await client.responses.retrieve(previous)).id == previous
            conversations.append(turns)
    check_conversations("responses", conversations)


async def test_anthropics_conversations_stay_on_their_engines(rig):
    conversations = []
    async with anthropic.AsyncAnthropic(base_url=rig.front.url, api_key="none", max_retries=0) as client:
        for number, server in enumerate([rig.exact, rig.silent] * 2):
            messages, turns = [], []
            for turn in range(3):
                messages.append({"role": "user", "content": text(f"messages {number} {turn}")})
                system = [f"x-anthropic-billing-header: cch={turn};", "Be brief."]
                async with client.messages.stream(
                    model=MODEL,
                    max_tokens=6,
                    system=[{"type": "text", "text": each} for each in system],
                    messages=messages,
                    extra_headers=None if turn else await rig.pin(server),
                ) as stream:
                    message = await stream.get_final_message()
                messages.append({"role": "assistant", "content": message.content[0].text})
                turns.append((*placement(stream.response), message.usage.cache_read_input_tokens))
            conversations.append(turns)
        assert (await client.messages.count_tokens(model=MODEL, messages=messages)).input_tokens > 270
    check_conversations("messages", conversations)


async def test_evictions_and_salts_are_followed(rig):
    first = ids("evicted", 700)
    results = [await rig.complete(rig.exact, first) for _ in range(2)]
    for seed in range(2):
        await rig.complete(rig.exact, ids(seed, 850))
    results.append(await rig.complete(rig.exact, first))
    print("eviction", results)
    assert results[:2] == [(0, 0), (672, 672)]
    assert 0 < results[2][0] == results[2][1] < 672
    async with rig.client(rig.front) as client:
        for salt, cached in (("a", 0), ("a", 64), ("b", 0)):
            raw = await client.completions.with_raw_response.create(
                model=MODEL,
                prompt=first[:70],
                max_tokens=2,
                extra_body={"cache_salt": salt},
                extra_headers=await rig.pin(rig.exact),
            )
            assert placement(raw)[1] == raw.parse().usage.prompt_tokens_details.cached_tokens == cached
    assert "do not show a prompt" not in rig.front.log


@pytest.mark.parametrize(("stream", "status"), [(False, 400), (True, 200)])
async def test_the_engines_error_arrives_as_a_status_even_if_it_hides_in_a_stream(rig, stream, status):
    await rig.wait_for(rig.exact, state="serving")
    body, replies = {"model": MODEL, "prompt": [1, 999_999], "stream": stream}, []
    for url in (rig.exact.url, rig.front.url):
        async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as reply:
            replies.append((reply.status, await reply.read()))
    assert [each for each, _ in replies] == [status, 400]
    assert all(b"out of vocabulary" in text for _, text in replies)
    assert stream or replies[0] == replies[1]


async def test_a_client_that_leaves_stops_the_engine_and_other_load_is_seen(rig):
    body = {"model": MODEL, "prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    for url, outside in ((rig.front.url, 0), (rig.exact.url, 1)):
        async with aiohttp.request(
            "POST", f"{url}/v1/completions", json=body, headers=await rig.pin(rig.exact)
        ) as reply:
            await reply.content.readline()
            await rig.wait_for(rig.exact, running_requests=1, outside_requests=outside)
        async with asyncio.timeout(5):
            await rig.wait_for(rig.exact, running_requests=0, active_requests=0)


async def test_a_killed_engine_ends_its_stream_with_an_error_and_rejoins_cold(rig):
    prompt = ids("restart", 100)
    assert [await rig.complete(rig.exact, prompt) for _ in range(2)] == [(0, 0), (96, 96)]
    async with rig.client(rig.front) as client:
        stream = await client.completions.create(
            model=MODEL,
            prompt=prompt,
            max_tokens=1900,
            stream=True,
            extra_body={"ignore_eos": True},
            extra_headers=await rig.pin(rig.exact),
        )
        await anext(stream)
        rig.exact.kill()
        # At once, before the sidecar can have noticed, and with its cache still making it the best place.
        assert (await client.completions.create(model=MODEL, prompt=prompt, max_tokens=2)).usage
        with pytest.raises(openai.APIError, match="no other could take over"):
            [_ async for _ in stream]
    await rig.wait_for(rig.exact, id=None)
    await asyncio.to_thread(rig.exact.start().wait_ready)
    await rig.wait_for(rig.exact, index="exact", indexed_blocks=0)
    assert [await rig.complete(rig.exact, prompt) for _ in range(2)] == [(0, 0), (96, 96)]
    await rig.check(rig.front)
