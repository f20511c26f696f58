import asyncio
import random

import pytest
from aiohttp import web

from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.usage.window import Window
from tests.support.engine_site import open_site
from tests.support.fleet import MODEL, Fleet
from tests.support.teams import PATHS, Conversation
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually

RATE = 20_000


@pytest.mark.parametrize("seed", range(30))
def test_the_window_agrees_with_a_permit_for_each_token(seed):
    rng, limit, now = random.Random(seed), 20, 0
    # A token takes the permit that is free first, even if that is in the future, and holds it for a minute.
    window, free_at = Window(limit), [0] * limit
    for _ in range(100):
        now += rng.choice((0, 1, 7, 30, 61))
        for _ in range(tokens := rng.choice((0, 1, 3, 8, 50))):
            free_at[0] = max(now, free_at[0]) + 60
            free_at.sort()
        window.add(tokens + (excess := rng.randrange(30)), now)
        window.add(-excess, now)
        assert max(0, limit - window.spent(now)) == sum(at <= now for at in free_at)
        assert window.seconds_until(limit - 1, now) == max(0, free_at[0] - now)
        assert window.seconds_until(0, now) == max(0, free_at[-1] - now)


async def offer(
    keys, *, routers=1, load=3.0, prompt_tokens=300, reply_tokens=50, is_cached=False, seconds=120
):
    """Offer `load` times the rate, and return the cost of each served request, and the refusals."""
    async with Fleet() as fleet:
        for _ in range(routers):
            await fleet.add_router(api_keys=keys(a=""))
        await fleet.add_mock_workers(2, num_blocks=16384)
        fleet.excuse_predictions("Requests with one prompt overlap.")
        rng, refusals = random.Random(0), []

        async def ask(number):
            prompt = [1 if is_cached else rng.randrange(256) for _ in range(prompt_tokens)]
            fields = {"model": MODEL, "prompt": prompt, "max_tokens": reply_tokens, "ignore_eos": True}
            caller = Caller(request_id=str(number), tenant="a", tokens_per_minute=RATE)
            try:
                async for _ in fleet.routers[number % routers].pipeline.deltas(
                    COMPLETIONS.path, fields, caller
                ):
                    pass
            except RequestError as error:
                refusals.append(error.status)

        gap_s = 60 * (prompt_tokens + reply_tokens) / (load * RATE)
        async with asyncio.TaskGroup() as tasks:
            for number in range(round(seconds / gap_s)):
                tasks.create_task(ask(number))
                await asyncio.sleep(gap_s)
        costs = [
            each.request.num_prompt_tokens - each.cached_tokens + each.output_tokens for each in fleet.traces
        ]
        return costs, refusals


@pytest.mark.parametrize("routers", [1, 2])
@on_virtual_time
async def test_three_times_the_rate_gets_the_rate(keys, routers):
    costs, refusals = await offer(keys, routers=routers, prompt_tokens=500, reply_tokens=10)
    assert sum(costs) == pytest.approx(2 * RATE, rel=0.05) and set(refusals) == {429}


@on_virtual_time
async def test_a_tenant_within_its_rate_is_never_refused(keys):
    assert not (await offer(keys, load=0.95, prompt_tokens=1000, reply_tokens=10))[1]


@on_virtual_time
async def test_cached_prompts_cost_less(keys):
    costs, refusals = await offer(keys, prompt_tokens=1000, reply_tokens=10, is_cached=True, seconds=60)
    assert len(costs) > 2.9 * RATE / 1010 and not refusals


async def test_replies_carry_the_rate_and_a_tenant_beyond_it_gets_429_on_every_router(serve, keys):
    path = keys(a='tokens_per_minute = 300\n[[keys]]\nkey = "sk-second"\ntenant = "a"', b="")
    site = await serve(api_keys=path)
    first = await Conversation(model="echo", key="sk-a", system="", max_tokens=2).say(site.http, "hi")
    assert first.headers["x-ratelimit-limit-tokens"] == "300"
    assert first.headers["x-ratelimit-remaining-tokens"] == str(300 - first.usage[0] - 2)
    assert first.headers["x-ratelimit-reset-tokens"] in ("1m0s", "59s")
    assert (await Conversation(model="echo", key="sk-second").say(site.http, "x" * 100)).status == 200
    late = await serve(None, api_keys=path)
    for http, path in zip([site.http, late.http] * 2, PATHS, strict=True):
        told = await Conversation(path, "echo", key="sk-a").say(http, "hi", stream=True)
        assert (told.status, told.error["type"]) == (429, "rate_limit_error")
        assert (
            50 < int(told.headers["retry-after"]) <= 60
            and told.headers["x-ratelimit-remaining-tokens"] == "0"
        )
    counted = await site.post(site.body(), "/v1/messages/count_tokens", headers={"x-api-key": "sk-a"})
    other = await Conversation(model="echo", key="sk-b").say(site.http, "hi")
    assert (counted[0], other.status) == (200, 200) and "x-ratelimit-limit-tokens" not in other.headers
    keys(a="tokens_per_minute = 3000")
    assert (await Conversation(model="echo", key="sk-a").say(site.http, "hi")).status == 200


async def test_open_requests_are_reserved_and_then_settled_by_the_engines_count(tmp_path, keys):
    async with open_site(tmp_path, api_keys=keys(a="tokens_per_minute = 1000")) as site:
        [engine] = await site.serve()
        engine.generating.clear()
        asks = [
            Conversation(model="m", key="sk-a", system=f"{number}" * 200, max_tokens=9999)
            for number in range(9)
        ]
        tasks = [asyncio.create_task(each.say(site.http, "hi", stream=True)) for each in asks]
        await eventually(lambda: sum(task.done() for task in tasks) + engine.running == 9)
        # Each has reserved 207 tokens for its prompt and 256 for its reply.
        assert engine.running == 3
        engine.generating.set()
        served = [told.usage for told in await asyncio.gather(*tasks) if told.status == 200]
        left = (await site.http.get("/v1/models", headers={"x-api-key": "sk-a"})).headers
        assert int(left["x-ratelimit-remaining-tokens"]) == 1000 - sum(p - c + o for p, c, o in served)


@pytest.mark.parametrize(
    ("kind", "path", "prompt_field", "limit_field"),
    [
        ("vllm", "/inference/v1/generate", "token_ids", "max_tokens"),
        ("sglang", "/generate", "input_ids", "max_new_tokens"),
    ],
)
async def test_each_choice_is_reserved_on_the_engines_own_routes(
    tmp_path, keys, kind, path, prompt_field, limit_field
):
    async with open_site(tmp_path, api_keys=keys(a="tokens_per_minute = 1000")) as site:
        [engine] = await site.serve(1, kind)
        headers, left = {"x-api-key": "sk-a"}, []

        async def note_what_is_left(request, body):
            left.append((await site.http.get("/v1/models", headers=headers)).headers)
            return web.json_response({})

        engine.script = note_what_is_left
        body = {prompt_field: [1] * 10, "sampling_params": {limit_field: 20, "n": 8}}
        await site.post(path, body, headers=headers)
        assert int(left[0]["x-ratelimit-remaining-tokens"]) == 1000 - 10 - 8 * 20


async def test_a_batch_of_chats_reserves_output(tmp_path, keys):
    async with open_site(tmp_path, api_keys=keys(a="tokens_per_minute = 1000")) as site:
        [engine] = await site.serve()
        headers, left = {"x-api-key": "sk-a"}, []

        async def note_what_is_left(request, body):
            left.append((await site.http.get("/v1/models", headers=headers)).headers)
            return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": 0}})

        engine.script = note_what_is_left
        body = {"messages": [[{"role": "user", "content": "hi"}]], "max_tokens": 60}
        await site.post("/v1/chat/completions/batch", body, headers=headers)
        reserved = 1000 - int(left[0]["x-ratelimit-remaining-tokens"])
        assert reserved == site.traces[-1].request.num_prompt_tokens + 60


async def test_a_request_that_the_engine_refuses_costs_nothing(tmp_path, keys):
    async with open_site(tmp_path, api_keys=keys(a="tokens_per_minute = 100")) as site:
        [engine] = await site.serve()
        engine.failing["/v1/chat/completions"] = 400
        body, headers = Conversation().body([{"role": "user", "content": "hi"}]), {"x-api-key": "sk-a"}
        for _ in range(2):
            assert (await site.post("/v1/chat/completions", body, headers=headers)).status == 400
