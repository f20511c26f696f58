"""Nothing that one tenant sends does anything to another's requests in the engine."""

import asyncio
import json

import aiohttp
import pytest

from tests.support.any_engine import REAL, STAND_INS, fresh_ids, fresh_text, on_engines
from tests.support.conversations import CHAT, COMPLETIONS, RESPONSES
from tests.support.engine_site import open_site
from tests.support.real_engines import SERVERS
from tests.support.waiting import eventually

WAIT_S = 120
LONG = {"max_tokens": 600, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def keys(tmp_path):
    entries = (
        f'[[keys]]\nkey = "{name}"\ntenant = "{name}"\nadmin = {name == "admin"}\n'
        for name in ("a", "b", "admin")
    )
    (path := tmp_path / "keys.toml").write_text(
        "".join(entries).replace("True", "true").replace("False", "false")
    )
    return str(path)


@pytest.fixture
async def site(tmp_path, engine, keys):
    async with open_site(tmp_path, api_keys=keys) as site:
        yield site


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


async def attach(site, engine):
    await site.attach(engine)
    await eventually(lambda: site.router.status.ready, WAIT_S)


def key(tenant):
    return {"authorization": f"Bearer {tenant}"}


async def start(http, url, engine, headers=None, **fields):
    """A long reply, once its first event is here; and that event."""
    body = {"model": engine.model, "prompt": fresh_ids(8), **LONG, **fields}
    reply = await http.post(url + COMPLETIONS, json=body, headers=headers)
    assert reply.status == 200, await reply.text()
    return reply, json.loads((await reply.content.readline()).removeprefix(b"data:"))


async def tokens_in_rest_of(reply):
    events = [json.loads(line[5:]) async for line in reply.content if line.startswith(b"data: {")]
    return (events[-1].get("usage") or {}).get("completion_tokens", 0)


@on_engines("sglang")
@pytest.mark.parametrize("way", ["straight", "through the router"])
async def test_hanging_up_on_a_short_id_aborts_no_other_request(site, engine, http, way):
    await attach(site, engine)
    url = engine.url if way == "straight" else site.url
    victim, first = await start(http, url, engine, key("a"), max_tokens=1500)
    other, _ = await start(http, url, engine, key("b"), rid=first["id"][:-1])
    other.close()
    # Straight at the engine it does, which shows that this test can tell.
    assert (await tokens_in_rest_of(victim) == 1500) == (way != "straight")


@on_engines(*REAL)
async def test_a_priority_jumps_no_queue(engine_name, site, http):
    is_vllm = engine_name == "vllm"
    flags = ("--scheduling-policy", "priority") if is_vllm else ("--enable-priority-scheduling",)
    urgent = {"priority": -100 if is_vllm else 100}
    engine = SERVERS[engine_name](None, *flags, max_seqs=1).start()

    async def order_of_replies(url):
        order = []

        async def wait(tenant, headers, **fields):
            body = {
                "model": engine.model,
                "prompt": fresh_ids(8),
                "max_tokens": 20,
                "ignore_eos": True,
                **fields,
            }
            async with http.post(url + COMPLETIONS, json=body, headers=key(tenant) | headers) as reply:
                assert reply.status == 200, await reply.text()
            order.append(tenant)

        def are_waiting(count):
            def waiting():
                # A router that knows that the engine is full keeps the line itself.
                in_router = sum(map(len, site.router.catalog.queues.values()))
                return in_router + site.router.status.workers()[0].waiting_requests

            return eventually(lambda: waiting() >= count, WAIT_S)

        running, _ = await start(
            http, url, engine, key("a"), max_tokens=2000, priority=urgent["priority"] * 2
        )
        first = asyncio.create_task(wait("a", {}, priority=0))
        await are_waiting(1)
        second = asyncio.create_task(wait("b", {"x-vllm-priority": "-100"}, **urgent))
        await are_waiting(2)
        running.close()
        await asyncio.gather(first, second)
        await eventually(lambda: not site.router.status.workers()[0].waiting_requests, WAIT_S)
        return order

    try:
        await attach(site, await asyncio.to_thread(engine.wait_ready))
        assert await order_of_replies(engine.url) == ["b", "a"]
        assert await order_of_replies(site.url) == ["a", "b"]
    finally:
        await site.groups[0].close()
        engine.kill()


async def test_transfer_parameters_need_an_admins_key(site, engine):
    await attach(site, engine)
    chat = {"model": engine.model, "max_tokens": 1, "messages": [{"role": "user", "content": fresh_text(5)}]}
    replaced = {"prompt_token_ids": fresh_ids(100)}
    for fields in (
        {"kv_transfer_params": replaced},
        {"vllm_xargs": {"kv_transfer_params": replaced}},
        {"ec_transfer_params": {}},
        {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1},
        {"disagg_prefill_dp_rank": 0},
        {"session_params": {"id": "1"}},
        {"lora_path": "another"},
        {"custom_logit_processor": "code"},
    ):
        reply = await site.post(CHAT, chat | fields, headers=key("b"))
        assert (reply.status, json.loads(reply.body)["error"]["code"]) == (403, "admin_only")
    assert (await site.post(CHAT, chat | {"n": 16384}, headers=key("b"))).status == 400
    assert not site.traces
    assert (await site.post(CHAT, chat | {"kv_transfer_params": None}, headers=key("b"))).status == 200
    assert (
        await site.post(CHAT, chat | {"kv_transfer_params": replaced}, headers=key("admin"))
    ).status == 200


async def test_a_stored_response_stays_its_tenants_over_a_restart(site, engine, keys):
    await attach(site, engine)
    body = {"model": engine.model, "input": fresh_text(5), "max_output_tokens": 16}
    first = json.loads((await site.post(RESPONSES, body, headers=key("a"))).body)
    restarted = await site.add_front(api_keys=keys)
    following = body | {"previous_response_id": first["id"]}
    assert [(await restarted.post(RESPONSES, following, headers=key(name))).status for name in "ba"] == [
        404,
        200,
    ]


@on_engines(*STAND_INS)
async def test_ids_priorities_and_unlisted_headers_do_not_reach_the_engine(site, engine):
    await attach(site, engine)
    fields = {"rid": "a", "request_id": "a", "priority": -1, "session_id": "s", "routed_dp_rank": 3}
    steering = {"x-vllm-priority": "-1", "x-override-rid": "a", "x-sgl-supernode-peer": "p", "x-newer": "1"}
    headers = steering | {"anthropic-beta": "b"}
    for tenant in ("a", "admin"):
        await site.post(
            COMPLETIONS, {"model": engine.model, "prompt": "x", **fields}, headers=headers | key(tenant)
        )
    kept = [
        (fields.keys() & json.loads(each.raw), {name for name in headers if name in each.headers})
        for each in engine.requests
    ]
    assert kept == [(set(), {"anthropic-beta"}), ({"request_id", "priority", "session_id"}, set(headers))]
