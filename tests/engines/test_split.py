"""Prefill and decode on two engines. Real ones start once, and the last tests kill and restart them."""

import asyncio
import itertools
import json
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from kvroute.cli import main
from kvroute_router.pipeline.engine_client.client import Call
from tests.support.any_engine import REAL, ask, cached_tokens, fresh_ids, fresh_text, on_engines
from tests.support.engine_site import open_site
from tests.support.split_engines import (
    LEASE_S,
    PATHS,
    add_stand_ins,
    all_serve,
    attach,
    real_engine,
    request_for,
    text_alone,
    text_of,
    transferred,
)
from tests.support.waiting import eventually

CHAT, COMPLETIONS, MESSAGES, RESPONSES = PATHS
VLLMS, SGLANGS = ("vllm", "stand-in-vllm"), ("sglang", "stand-in-sglang")
# vLLM refuses them at temperature 0.
TWO_CHOICES = {"n": 2, "temperature": 1, "top_k": 1}


@pytest.fixture(scope="module")
def real_pairs(tmp_path_factory):
    running = {}

    def get(kind, roles):
        for role in roles:
            if (kind, role) not in running:
                log = stack.enter_context((tmp_path_factory.mktemp(kind) / f"{role}.log").open("wb"))
                running[kind, role] = real_engine(kind, role, log)
                stack.callback(running[kind, role].kill)
        # A test may have left one dead.
        servers = [running[kind, role] for role in roles]
        return [each.wait_ready() for each in [each if each.is_ours else each.start() for each in servers]]

    with ExitStack() as stack:
        yield get


@pytest.fixture
def settings():
    return {"min_remote_prefill_tokens": 0, "stall_timeout": 15.0}


@pytest.fixture
async def fleet(engine_name, real_pairs, tmp_path, settings):
    """`whole` serves a request by itself. For vLLM it is the decode engine; SGLang's is not attached."""
    kind = engine_name.removeprefix("stand-in-")
    roles = ("prefill", "decode", "agg")[: 2 if kind == "vllm" else 3]
    engines = real_pairs(kind, roles) if engine_name in REAL else None
    async with open_site(tmp_path, **settings) as site:
        prefill, decode, *_ = engines = engines or await add_stand_ins(site, kind, *roles)
        await attach(site, prefill, decode)

        async def post(path, body, **options):
            reply = await site.post(path, {"model": decode.model, **body}, **options)
            reply.trace = site.traces[-1]
            reply.was_split = bool(reply.trace.split and reply.trace.split.prefill)
            return reply

        yield SimpleNamespace(site=site, prefill=prefill, decode=decode, whole=engines[-1], post=post)


async def check_right(fleet, path, body, *, is_split=True, **options):
    reply = await fleet.post(path, body, **options)
    assert reply.status == 200, reply.body
    assert (reply.was_split, reply.trace.failed_splits) == (is_split, 0), reply.trace.split.message
    plain = {name: each for name, each in body.items() if not name.startswith(("kv_", "bootstrap_"))}
    assert text_of(reply.body) == await text_alone(fleet.whole, path, plain) != ""
    return reply


async def test_on_each_api_the_blocks_move_and_the_text_is_that_of_one_engine(fleet):
    for path, stream in itertools.product(PATHS, (False, True)):
        before = await transferred(fleet.prefill, fleet.decode)
        reply = await check_right(fleet, path, request_for(path, fresh_text(300)) | {"stream": stream})
        assert reply.worker == fleet.site.id_of(fleet.decode)
        assert b"remote_block_ids" not in reply.body

        async def has_risen(before=before):
            return await transferred(fleet.prefill, fleet.decode) > before

        await eventually(has_risen, interval_s=0.1)


@on_engines(*VLLMS)
@pytest.mark.parametrize("settings", [{}])
async def test_by_default_a_long_new_prompt_is_split_and_its_short_follow_up_is_not(fleet):
    prompt = fresh_ids(3000) if hasattr(fleet.decode, "is_ours") else [each % 256 for each in fresh_ids(3000)]
    await check_right(fleet, COMPLETIONS, request_for(COMPLETIONS, prompt))
    reply = await fleet.post(COMPLETIONS, request_for(COMPLETIONS, prompt + prompt[:40]))
    assert (reply.trace.split.reason, reply.predicted) == (
        "short",
        2976 if fleet.decode.page_size == 32 else 2992,
    )
    assert cached_tokens(json.loads(reply.body)) == reply.predicted


async def test_a_hit_is_predicted_from_the_index_of_the_engine_that_prefills(fleet):
    body, size = request_for(COMPLETIONS, fresh_text(300)), max(16, fleet.prefill.page_size)
    await ask(fleet.prefill, COMPLETIONS, body | {"max_tokens": 1})
    prefill = fleet.site.router.membership.members[fleet.site.id_of(fleet.prefill)]

    async def is_indexed():
        named = {"x-worker-instance-id": str(prefill.id)}
        route = await fleet.site.post(
            "/admin/route?path=/v1/completions", body | {"model": fleet.prefill.model}, headers=named
        )
        return json.loads(route.body)["predicted_cached_tokens"] > 200

    await eventually(is_indexed)
    reply = await check_right(fleet, COMPLETIONS, body)
    assert reply.predicted > 200 and 0 <= reply.trace.cached_tokens - reply.predicted <= size
    assert reply.trace.prefill_worker_id == prefill.id
    assert not fleet.site.router.pipeline.outside.confirmations.misread


async def test_a_client_cannot_set_the_handshake(fleet):
    """Each would have the decode engine take another prompt's blocks."""
    handle = {"do_remote_prefill": True, "remote_block_ids": [[1]], "remote_engine_id": "other", "tp_size": 1}
    handle |= {"remote_request_id": "other", "remote_host": "127.0.0.1", "remote_port": fleet.prefill.port}
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": fleet.prefill.port, "bootstrap_room": 7}
    fields, headers = {"kv_transfer_params": handle, **room}, {"x-override-bootstrap-room": "7"}
    bodies = [request_for(CHAT, fresh_text(100)) | fields for _ in range(2)]
    await asyncio.gather(*(check_right(fleet, CHAT, body, headers=headers) for body in bodies))
    if fleet.prefill.kind == "vllm":
        await check_right(fleet, CHAT, bodies[0] | TWO_CHOICES, is_split=False)
    for request in getattr(fleet.decode, "requests", ()):
        assert b"other" not in request.raw and json.loads(request.raw).get("bootstrap_room") != 7
        assert "x-override-bootstrap-room" not in request.headers


@on_engines(*VLLMS)
async def test_what_one_transfer_cannot_serve_is_not_split(fleet):
    prompts = [fresh_text(100), fresh_text(100)]
    for path, fields in (
        (COMPLETIONS, {"prompt": prompts}),
        (CHAT, TWO_CHOICES),
        (COMPLETIONS, {"prompt_logprobs": 0}),
        (COMPLETIONS, {"truncate_prompt_tokens": -1}),
        (RESPONSES, {"truncation": "auto"}),
    ):
        reply = await check_right(fleet, path, request_for(path, prompts[0]) | fields, is_split=False)
        assert reply.trace.split.reason == "unsplittable"


@on_engines(*VLLMS)
async def test_the_prefill_leg_has_one_token_whatever_the_limits_of_the_request(fleet):
    fields = {
        "max_completion_tokens": 9,
        "min_tokens": 4,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    await check_right(fleet, CHAT, request_for(CHAT, fresh_text(100)) | fields)
    for body in getattr(fleet.prefill, "bodies", ()):
        assert body.keys() == {
            "model",
            "messages",
            "temperature",
            "max_tokens",
            "stream",
            "kv_transfer_params",
        }
        assert (body["max_tokens"], body["stream"]) == (1, False)


@on_engines(*REAL)
async def test_a_prefill_leg_survives_the_parsing_of_a_forced_tool_call(fleet):
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
    for path, tools, choice in (
        (CHAT, [{"type": "function", "function": tool}], "required"),
        (MESSAGES, [{"name": "f", "input_schema": tool["parameters"]}], {"type": "any"}),
        (RESPONSES, [{"type": "function", **tool}], "required"),
    ):
        fields = {"tools": tools, "tool_choice": choice, "stream": True}
        reply = await fleet.post(path, request_for(path, fresh_text(50)) | fields)
        assert (path, reply.status, reply.was_split, reply.trace.failed_splits) == (path, 200, True, 0)


@on_engines("vllm")
async def test_a_response_is_stored_only_where_it_was_decoded(fleet):
    first = json.loads((await check_right(fleet, RESPONSES, request_for(RESPONSES, fresh_text(100)))).body)
    follow_up = request_for(RESPONSES, "Go on.") | {"previous_response_id": first["id"]}
    with pytest.raises(AssertionError):
        await ask(fleet.prefill, RESPONSES, follow_up)
    reply = await fleet.post(RESPONSES, follow_up)
    assert (reply.status, reply.trace.split.reason) == (200, "unsplittable")


@on_engines(*SGLANGS)
async def test_sglang_states_its_roles_and_what_cannot_be_split_needs_an_ordinary_engine(fleet):
    site, body = fleet.site, request_for(CHAT, fresh_text(50)) | TWO_CHOICES
    roles = {each.engine_url: each.role for each in site.router.status.workers()}
    assert site.router.membership.members[site.id_of(fleet.decode)].index_state == "exact"
    assert roles == {fleet.prefill.url: "prefill", fleet.decode.url: "decode"}
    await check_right(fleet, COMPLETIONS, request_for(COMPLETIONS, [fresh_text(50), fresh_text(50)]))
    reply = await fleet.post(CHAT, body)
    assert reply.status == 400 and b"several choices" in reply.body
    await site.attach(fleet.whole)
    await all_serve(site, 3)
    assert (await check_right(fleet, CHAT, body, is_split=False)).worker == site.id_of(fleet.whole)


async def test_a_request_that_the_engines_refuse_gets_their_answer(fleet):
    if not hasattr(fleet.decode, "is_ours"):
        for engine in (fleet.prefill, fleet.decode):
            engine.failing[CHAT] = 400
    reply = await fleet.post(CHAT, request_for(CHAT, fresh_text(50)) | {"top_p": -5})
    assert reply.status == 400
    assert [each.state for each in fleet.site.router.status.workers()] == ["serving"] * 2


async def test_the_doctor_proves_the_pair(fleet, capsys):
    status = await asyncio.to_thread(main, ["doctor", "--json", "--wait", "10", fleet.site.url])
    findings = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [each["level"] for each in findings if each["check"] == "split"] == ["ok"], findings
    assert status == 0, findings


@on_engines("vllm")
async def test_a_handle_that_is_held_up_is_never_used(fleet, monkeypatch):
    read, body = Call.read, request_for(COMPLETIONS, fresh_text(300))

    async def read_late(call, *arguments):
        piece = await read(call, *arguments)
        if call.member.card.role == "prefill":
            # As if its HTTP server had frozen with the reply.
            fleet.prefill.send_signal(signal.SIGSTOP)
            await asyncio.sleep(LEASE_S / 3 + 1)
            fleet.prefill.send_signal(signal.SIGCONT)
        return piece

    monkeypatch.setattr(Call, "read", read_late)
    before, reply = await transferred(fleet.prefill, fleet.decode), await fleet.post(COMPLETIONS, body)
    assert (reply.was_split, reply.trace.failed_splits) == (False, 1)
    assert text_of(reply.body) == await text_alone(fleet.whole, COMPLETIONS, body)
    assert await transferred(fleet.prefill, fleet.decode) == before


@on_engines(*REAL)
@pytest.mark.parametrize("moment", ["before", "between", "during"])
@pytest.mark.parametrize("side", ["prefill", "decode"])
@pytest.mark.parametrize("fault", ["freeze", "kill"])
async def test_a_fault_gives_the_right_text_and_no_error(fleet, monkeypatch, fault, side, moment):
    site, victim, send, now = fleet.site, getattr(fleet, side), Call.send, asyncio.get_running_loop().time
    body = request_for(COMPLETIONS, fresh_ids(3000), 60) | {"stream": True, "ignore_eos": True}
    expected = await text_alone(fleet.whole, COMPLETIONS, body)
    if fleet.whole is not fleet.decode:
        await site.attach(fleet.whole)
        await all_serve(site, 3)

    async def is_paired():
        """An engine that has restarted must first meet the other again."""
        return (await fleet.post(COMPLETIONS, request_for(COMPLETIONS, fresh_ids(100)))).was_split

    await eventually(is_paired, 120, 1)
    # A lone leg that was left just before they met waits for its engine's timeout.
    await eventually(lambda: not site.router.pipeline.outside.client._unattended, 60, 0.1)
    struck_at_s = []

    def strike():
        if not struck_at_s:
            struck_at_s.append(now())
            victim.send_signal(signal.SIGSTOP) if fault == "freeze" else victim.kill()

    async def send_with_fault(call, *arguments):
        is_prefill = call.member.card.role == "prefill"
        if moment == "before" and not struck_at_s:
            strike()
        elif moment == "between" and not is_prefill and not struck_at_s:
            # SGLang's legs leave together, so this lets the first get there.
            await asyncio.sleep(0.2)
            strike()
        elif moment == "during" and is_prefill and side == "prefill":
            asyncio.get_running_loop().call_later(0.02, strike)
        await send(call, *arguments)

    monkeypatch.setattr(Call, "send", send_with_fault)
    try:
        async with (
            asyncio.timeout(90),
            site.http.post(COMPLETIONS, json={"model": victim.model, **body}) as reply,
        ):
            data = await reply.content.readuntil(b"\n\n")
            strike()
            data += await reply.content.read()
        trace, took_s = site.traces[-1], now() - struck_at_s[0]
        print(f"{fault} {side} {moment}: {took_s:.1f} s, {trace.migrations}, {trace.continuations}")
        assert (reply.status, text_of(data)) == (200, expected)
        assert trace.failed_splits or trace.continuations, "The fault came too late to matter."
        if (fault, side, victim.kind) == ("freeze", "decode", "vllm") and moment != "during":
            # It thaws only when the lease has ended, and other prompts have taken over the blocks.
            await asyncio.sleep(struck_at_s[0] + LEASE_S + 2 - now())
            for _ in range(3):
                await ask(fleet.prefill, COMPLETIONS, request_for(COMPLETIONS, fresh_ids(3000), 1))
    finally:
        monkeypatch.undo()
        if victim.is_ours:
            victim.send_signal(signal.SIGCONT)
    if fault == "freeze":
        # What it does with the request that was given up must not harm the next.
        await all_serve(site, len(site.router.status.workers()))
        named = {"x-worker-instance-id": str(site.id_of(fleet.decode))}
        assert text_of((await fleet.post(COMPLETIONS, body, headers=named)).body) == expected
