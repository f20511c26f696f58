"""A split request's legs under each fault, on a virtual clock. `ask` fails on a wrong text."""

import asyncio

import pytest

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.body import Body
from kvroute_protocols.engines import ENGINES
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.forward.tenancy import Confinement
from kvroute_router.pipeline.prompts.engines import OTHER_TOKENS
from kvroute_router.pipeline.request.caller import Caller
from tests.faults.splits import CHAT, COMPLETIONS, SplitFleet
from tests.support.stand_in_transfers import now
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually

PAIR, MIXED = ("prefill", "agg"), ("prefill", "decode", "agg")
both_ways = pytest.mark.parametrize("stream", [True, False])


async def ask_with_fault(site, fault, when, **options):
    """Returns the request's trace, and the seconds from the fault to its end."""
    asking = asyncio.create_task(site.ask(**options))
    await eventually(when)
    fault()
    struck_at_s = now()
    await asking
    return site.traces[-1], now() - struck_at_s


def was_split(trace):
    return trace.split.prefill is not None and not trace.failed_splits


@both_ways
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("moment", ["prefill", "transfer"])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("kind", "roles"), [("vllm", PAIR), ("sglang", MIXED)])
@on_virtual_time
async def test_an_engine_that_is_left_serves_the_request_in_time(kind, roles, side, moment, fault, stream):
    async with SplitFleet(kind, roles) as site:
        prefill, victim = site.engines[0], site.engines[side]
        when = (lambda: prefill.requests) if moment == "prefill" else (lambda: prefill.side.held)
        site.engines[1].side.queue_s = 1
        trace, took_s = await ask_with_fault(site, getattr(victim, fault), when, stream=stream)
        assert trace.failed_splits == 1 and trace.worker_id != victim.id
        assert took_s < (3 if fault == "kill" else 14)


@pytest.mark.parametrize("side", [0, 1])
@on_virtual_time
async def test_a_frozen_engine_is_told_from_the_other_before_a_short_lease_ends(side):
    async with SplitFleet("vllm", PAIR, lease_s=6.0) as site:
        victim = site.engines[side]
        trace, took_s = await ask_with_fault(site, victim.freeze, lambda: site.engines[1].side.waiting)
        assert trace.worker_id != victim.id and took_s < 6


@both_ways
@on_virtual_time
async def test_a_failed_transfer_is_no_move_and_is_held_against_the_prefill_engine(stream):
    async with SplitFleet("vllm", PAIR, migration_limit=0) as site:
        prefill, decode = site.engines
        # The decode engine cannot reach it.
        del prefill.side.network[prefill.side.name]
        for _ in range(4):
            await site.ask(stream=stream)
        assert [trace.failed_splits for trace in site.traces] == [1, 1, 1, 0]
        assert [each.state for each in site.routers[0].status.workers()] == ["sidelined", "serving"]
        assert {trace.worker_id for trace in site.traces} == {decode.id}


@pytest.mark.parametrize("lease_s", [6.0, 30.0])
@on_virtual_time
async def test_a_handle_that_was_held_up_on_its_way_is_not_sent(lease_s):
    async with SplitFleet("vllm", PAIR, lease_s=lease_s) as site:
        prefill, decode = site.engines

        def stall():
            prefill.freeze()
            asyncio.get_running_loop().call_later(min(lease_s + 1, 10), prefill.thaw)

        await ask_with_fault(site, stall, lambda: prefill.side.held)
        assert not decode.side.uses


@both_ways
@on_virtual_time
async def test_a_prefill_and_a_reply_may_each_take_longer_than_a_lease(stream):
    async with SplitFleet("vllm", PAIR) as site:
        site.engines[0].side.prefill_s, site.engines[1].writer._token_s = 45, 2
        await site.ask(stream=stream)
        assert was_split(site.traces[-1]) and site.traces[-1].ended_at_s - site.traces[-1].placed_at_s > 90


@both_ways
@on_virtual_time
async def test_a_handle_that_waits_on_the_decode_engine_is_given_up_before_it_expires(stream):
    async with SplitFleet("vllm", PAIR) as site:
        prefill, decode = site.engines
        decode.side.queue_s = 31
        await site.ask(stream=stream)
        assert (site.traces[-1].failed_splits, decode.side.transfers, prefill.side.held) == (1, 0, {})
        # The engine answered in time, so nothing that it has is in doubt.
        await site.ask()
        assert "cache_salt" not in decode.requests[-1]


@on_virtual_time
async def test_an_old_reading_of_its_load_does_not_show_that_an_engine_has_read_a_handle():
    async with SplitFleet("vllm", PAIR) as site:
        prefill, decode = site.engines
        decode.writer._token_s, earlier = 2, asyncio.create_task(site.ask("An earlier prompt"))
        await asyncio.sleep(3)
        # Only its HTTP server freezes. Its core goes on with the earlier request, and sends events.
        decode.side.running.clear()
        asyncio.get_running_loop().call_later(40, decode.thaw)
        await site.ask(stream=False)
        assert site.traces[-1].worker_id == prefill.id
        await earlier


@both_ways
@on_virtual_time
async def test_a_request_that_is_still_being_prepared_has_not_read_its_handle(stream):
    async with SplitFleet("vllm", PAIR) as site:
        decode = site.engines[1]
        decode.writer._token_s, earlier = 2, asyncio.create_task(site.ask("An earlier prompt"))
        await asyncio.sleep(3)
        decode.prepare_s, decode.side.queue_s = 6, 31
        await site.ask(stream=stream)
        await earlier


@on_virtual_time
async def test_a_long_whole_reply_whose_read_nothing_would_show_is_not_split_or_held_against_anyone():
    async with SplitFleet("vllm", PAIR) as site:
        await site.ask(stream=False, max_tokens=257)
        assert site.traces[-1].split.reason == "unsplittable"
        site.engines[1].writer._token_s, site.engines[1].side.waiting = 1, 1
        for _ in range(4):
            await site.ask(stream=False)
        assert [trace.failed_splits for trace in site.traces] == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("client_leaves", [False, True])
@on_virtual_time
async def test_no_router_uses_the_blocks_that_a_thawed_engine_has_read_late(client_leaves):
    async with SplitFleet("vllm", PAIR, num_routers=2) as site:
        decode, asking = site.engines[1], asyncio.create_task(site.ask())
        await eventually(lambda: decode.side.waiting)
        decode.freeze()
        if client_leaves:
            asking.cancel()
        await asyncio.sleep(31)
        decode.thaw()
        await eventually(lambda: decode.side.poisoned)
        await eventually(lambda: [each.state for each in site.routers[0].status.workers()] == ["serving"] * 2)
        for router in (0, 1):
            await site.ask(router=router, nvext={"decode_worker_id": decode.id})
        await site.ask("Now for another prompt", nvext={"decode_worker_id": decode.id})
        assert ["cache_salt" in body for body in decode.requests[-3:]] == [True, True, False]
        assert asking.cancelled() if client_leaves else asking.result() is None


@pytest.mark.parametrize(("kind", "roles"), [("vllm", PAIR), ("sglang", MIXED[:2])])
@on_virtual_time
async def test_a_client_that_leaves_ends_both_legs(kind, roles):
    async with SplitFleet(kind, roles) as site:
        site.engines[0].side.prefill_s, asking = 60, asyncio.create_task(site.ask())
        await eventually(lambda: site.engines[0].responses)
        asking.cancel()
        await eventually(lambda: not any(engine.responses for engine in site.engines), 0.1)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(("kind", "decoder"), [("vllm", "agg"), ("sglang", "decode")])
@on_virtual_time
async def test_a_stream_moves_to_another_pair_if_it_must_be_split(kind, decoder, path):
    async with SplitFleet(kind, ("prefill", decoder, decoder), enforce_disagg=True) as site:
        running = site.routers[0].monitor.running

        def kill():
            site.engines[next(iter(running)).worker_id - 1].kill()

        trace, _ = await ask_with_fault(
            site, kill, lambda: any(t.output_tokens > 5 for t in running), path=path
        )
        assert len(trace.continuations) == 1 and len(site.engines[0].requests) == 2


@on_virtual_time
async def test_with_enforced_splits_nothing_is_served_whole():
    async with SplitFleet("vllm", PAIR, enforce_disagg=True, failover_timeout=3.0) as site:
        for engine in site.engines:
            engine.kill()
            with pytest.raises(RequestError) as refusal:
                await site.ask()
            assert refusal.value.status == 503
            engine.restart()
            await asyncio.sleep(10)
        assert all("kv_transfer_params" in body for engine in site.engines for body in engine.requests)


@on_virtual_time
async def test_engines_that_tokenize_differently_are_not_paired():
    async with SplitFleet("vllm", PAIR) as site:
        site.routers[0].membership.members[1].token_doubt = OTHER_TOKENS
        await site.ask()
        assert not site.engines[0].requests


@on_virtual_time
async def test_legs_that_never_meet_are_given_up_and_the_pair_still_gets_over_it():
    async with SplitFleet("sglang", MIXED) as site:
        decode, started_s = site.engines[1], now()
        decode.side.is_stale = True
        await asyncio.gather(site.ask(), site.ask(stream=False))
        assert [trace.failed_splits for trace in site.traces] == [1, 1] and now() - started_s < 70
        await asyncio.sleep(1)
        assert len(decode.responses) == 1
        await asyncio.sleep(300)
        await site.ask()
        assert was_split(site.traces[-1])


@on_virtual_time
async def test_each_attempt_has_its_own_room_and_names_the_prefill_rank():
    async with SplitFleet("sglang", MIXED[:2]) as site:
        prefill, decode = site.engines
        prefill.change_card(data_parallel_rank=3)
        await asyncio.sleep(2)
        await asyncio.gather(*(site.ask(f"Prompt {number}") for number in range(3)))
        rooms = [[body["bootstrap_room"] for body in engine.requests] for engine in site.engines]
        assert rooms[0] == rooms[1] and len(set(rooms[0])) == 3
        assert {body["disagg_prefill_dp_rank"] for body in prefill.requests + decode.requests} == {3}


@pytest.mark.parametrize(
    ("path", "body", "can_split"),
    [
        (CHAT, '{"messages": [{"content": [{"image_url": {"url": "data:image/png;base64,AA"}}]}]}', True),
        (CHAT, '{"messages": [{"content": [{"image_url": {"detail": "low", "url": "http://a/b"}}]}]}', False),
        (CHAT, '{"messages": [{"content": "{\\"image_url\\": \\"http://a/b\\"}"}], "n": 1}', True),
        (
            "/v1/messages",
            '{"messages": [{"content": [{"source": {"type": "url", "url": "http://a"}}]}]}',
            False,
        ),
        ("/v1/messages", '{"messages": [{"content": [{"input": {"url": "http://a"}}]}]}', True),
        ("/v1/responses", '{"input": [{"content": [{"image_url": "https://a/b"}]}]}', False),
        ("/v1/responses", '{"input": "a", "tools": [{"type": "function"}]}', True),
        ("/v1/responses", '{"input": "a", "tools": [{"type": "mcp"}]}', False),
        ("/v1/responses", '{"input": "a", "previous_response_id": "resp_1"}', False),
        ("/v1/responses", '{"input": "a", "background": true}', False),
        (COMPLETIONS, '{"prompt": [[1, 2]]}', True),
        (COMPLETIONS, '{"prompt": "a", "use_beam_search": true}', False),
        (COMPLETIONS, '{"prompt": [[1.0, 2], ["3"]]}', False),
        ("/v1/responses", '{"input": "a", "tools": [{"type": "mcp"}, 1]}', False),
        ("/v1/messages", '{"messages": [{"content": [{"input": {"repo_url": "http://a"}}]}]}', True),
        ("/v1/embeddings", '{"input": "a"}', False),
    ],
)
def test_what_vllm_can_split(path, body, can_split):
    assert (ENGINES["vllm"].handshake.obstacle(APIS[path], Body(body.encode())) == "") == can_split


@pytest.mark.parametrize(
    ("path", "body", "can_split"),
    [
        (COMPLETIONS, '{"prompt": "a", "echo": true, "logprobs": 0}', False),
        (COMPLETIONS, '{"prompt": ["a", "b"], "logprobs": 1}', True),
        ("/generate", '{"text": "a", "return_logprob": true, "logprob_start_len": 0}', False),
        ("/generate", '{"text": "a", "return_logprob": true}', True),
        ("/generate", '{"text": "a", "sampling_params": {"beam_width": 2}}', False),
        ("/generate", '{"text": "a", "sampling_params": {"n": 2}}', False),
    ],
)
def test_what_sglang_can_split(path, body, can_split):
    assert (ENGINES["sglang"].handshake.obstacle(APIS[path], Body(body.encode())) == "") == can_split


@pytest.mark.parametrize(
    "form",
    [
        '{"kv_transfer_params": %s}',
        '{"vllm_xargs": {"kv_transfer_params": %s}}',
        '{"sampling_params": {"extra_args": {"kv_transfer_params": %s}}}',
    ],
)
def test_not_even_an_admin_can_hide_a_handle_in_a_request(form):
    admin, body = Caller(request_id="r"), Body(form.encode() % b'{"remote_port": 1, "_p_side_truncated": 1}')
    Confinement().apply(body, admin)
    assert b"remote" not in body.encode() and b"truncated" not in body.encode()
    # Python reads this number as infinite, and msgspec not at all.
    with pytest.raises(RequestError, match="Invalid"):
        Confinement().apply(Body(form.encode() % b'{"remote_port": 1, "x": 1e999}'), admin)
