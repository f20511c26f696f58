"""What the choices of one long prompt cost the router, the bus and the worker."""

import asyncio
import tracemalloc

import msgspec
import pytest

from kvroute_protocols.apis.body import Body
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.messages import Generate
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.tokens.reply import Reply
from kvroute_worker.models.builtin_model import builtin_card
from tests.support.fleet import MODEL, Fleet, tokens
from tests.support.tap import Tap, drop, once
from tests.support.traffic import expected_reply
from tests.support.virtual_time import on_virtual_time

CARD = {"model": builtin_card(MODEL, 2**17), "block_size": 512}


async def complete(fleet, prompt, n, **fields):
    """Checks the text of every choice."""
    own, body = (
        fleet.router.pipeline.own,
        {"model": MODEL, "prompt": prompt, "n": n, "max_tokens": 3, **fields},
    )
    caller = fleet.router.access.caller(None, "r", [])
    caller.turns = fleet.router.pipeline.memory.turns
    plan = await own.plan(
        fleet.router.catalog.get(MODEL), COMPLETIONS, Body(msgspec.json.encode(body)), caller
    )
    async with Reply(plan, own.generate) as reply:
        texts = [choice.text for choice in await reply.read_whole()]
    assert texts == [bytes(expected_reply(prompt, 3)).decode()] * n


@on_virtual_time
async def test_choices_send_and_hold_their_prompt_once_for_each_worker():
    async with Fleet() as fleet:
        await fleet.add_router(policy="round-robin")
        await fleet.add_mock_workers(2, max_waiting_tokens=40_000, **CARD)
        tap, prompt = Tap(fleet.bus, Generate), tokens(30_000)
        tracemalloc.start()
        await complete(fleet, prompt, 64)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert [bool(each.prompt) for each in tap.seen] == [True] * 2 + [False] * 62
        # Half of what even packed copies would take.
        assert peak_bytes < 64 * 30_000 * 4 / 2


@on_virtual_time
async def test_choices_whose_prompt_was_lost_on_the_way_send_their_own():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(1, **CARD)
        Tap(fleet.bus, Generate, once(drop(None)))
        await complete(fleet, tokens(2000), 4)
        assert [trace.retries for trace in fleet.traces] == [1] * 4
        fleet.excuse_predictions("The choice that was to fill the cache came last.")


@on_virtual_time
async def test_a_later_turn_is_sent_without_what_its_worker_has_kept():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(1, **CARD)
        tap, first = Tap(fleet.bus, Generate), tokens(10_000)
        edited = first[:9500] + tokens(700, 1)
        # The last is another conversation, which only begins alike.
        for prompt in (first, first + tokens(300, 2), edited, first[:5000] + tokens(5000, 3)):
            await complete(fleet, prompt, 1)
        await complete(fleet, [*edited, 1], 1, cache_salt="another")
        assert [len(each.prompt) // 4 for each in tap.seen] == [10_000, 300, 700, 10_000, 10_201]


@on_virtual_time
async def test_a_turn_that_its_worker_has_forgotten_is_sent_whole_and_is_no_retry():
    async with Fleet() as fleet:
        await fleet.add_router(admission="off")
        await fleet.add_mock_workers(1, num_blocks=24, **CARD)
        # The fifth pushes out the first.
        for seed in range(5):
            await complete(fleet, tokens(10_000, seed), 1)
        tap = Tap(fleet.bus, Generate)
        for seed in (4, 0):
            await complete(fleet, tokens(10_100, seed), 1)
        assert [len(each.prompt) // 4 for each in tap.seen] == [100, 100, 10_100]
        assert not any(trace.retries for trace in fleet.traces)


@on_virtual_time
async def test_a_full_line_refuses_long_prompts_by_the_name_of_its_limit_and_takes_short_ones():
    async with Fleet() as fleet:
        await fleet.add_router(admission="off")
        await fleet.add_mock_workers(1, max_num_seqs=1, max_waiting_tokens=4000, **CARD)
        running = await fleet.start(tokens(10), 99)
        await running.wait(0)
        # Over the limit by itself, but it finds no other waiting.
        first = asyncio.create_task(complete(fleet, tokens(5000, 1), 3))
        await asyncio.sleep(0.01)
        with pytest.raises(
            RequestError, match=r"5000 tokens waiting.*--max-waiting-tokens of 4000"
        ) as refusal:
            await complete(fleet, tokens(3000, 2), 8)
        assert (refusal.value.status, refusal.value.code) == (503, "worker_busy")
        await asyncio.gather(first, complete(fleet, tokens(2000, 3), 1))
        running.close()


@pytest.mark.parametrize(("n", "logprobs", "what"), [(128, None, "tokens"), (10, 5, "log probabilities")])
@on_virtual_time
async def test_an_echo_that_would_be_huge_is_refused(n, logprobs, what):
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(1, **CARD)
        with pytest.raises(RequestError, match=f"{what}, but the limit is"):
            await complete(fleet, tokens(40_000), n, echo=True, logprobs=logprobs)
