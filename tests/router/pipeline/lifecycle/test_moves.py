"""Where a request may go after a failure: past engines that are dead, and never to other weights."""

import asyncio
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.caller import Caller
from kvroute_worker.models import builtin_model
from tests.support.engine_site import open_site
from tests.support.fleet import MODEL, Fleet, read_all, tokens
from tests.support.stand_in_writer import PROMPT_END, Writer, is_whole
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually


@pytest.mark.parametrize(("servers", "ranks", "killed"), [(2, 8, 1), (8, 1, 4)])
async def test_streams_survive_engines_that_die_together(tmp_path, servers, ranks, killed):
    async with open_site(tmp_path) as site:
        engines = await site.serve(servers, ranks=ranks)
        for engine in engines:
            engine.script = Writer("vllm", engine.prompts.tokens_of, token_s=0.01, num_words=15)
        begun = asyncio.Semaphore(0)

        async def text_of(number):
            fields = {"model": MODEL, "prompt": f"{number}{PROMPT_END}", "max_tokens": 100, "temperature": 0}
            deltas = site.router.pipeline.deltas("/v1/completions", fields, Caller(request_id=str(number)))
            async with aclosing(deltas):
                text = (await anext(deltas)).text
                begun.release()
                await killing.wait()
                return text + "".join([delta.text async for delta in deltas])

        killing = asyncio.Event()
        texts = asyncio.gather(*map(text_of, range(servers * ranks)))
        for _ in range(servers * ranks):
            await begun.acquire()
        await asyncio.gather(*(engine.stop() for engine in engines[:killed]))
        killing.set()
        assert all(is_whole(text, 15) for text in await texts)
        assert {len(trace.migrations) for trace in site.traces} == {0, 1}


async def test_a_refused_connection_costs_no_move_and_sidelines_every_rank(tmp_path):
    async with open_site(tmp_path, migration_limit=0) as site:
        await site.serve(2, ranks=4)
        warm = await site.complete("x" * 200)
        members = site.router.membership.members
        dead = next(each for each in site.engines if each.url == members[warm.worker].card.engine_url)
        await dead.stop()
        await site.complete("x" * 200)
        assert site.traces[-1].migrations == []
        resting = {each.id for each in members.values() if each.sidelined_until_s}
        assert resting == {each.id for each in members.values() if each.card.engine_url == dead.url}


def version(weights):
    return replace(builtin_model.builtin_card(MODEL), weights=weights)


@pytest.mark.parametrize("has_twin", [True, False])
@on_virtual_time
async def test_a_reply_goes_on_only_with_the_same_weights(has_twin):
    async with Fleet() as fleet:
        await fleet.add_router()
        [first] = await fleet.add_mock_workers(model=version("old"))
        reply = await fleet.start(tokens(100), 2000)
        await reply.wait(0)
        await fleet.add_mock_workers(6, model=version("new"))
        await fleet.kill(first)
        if has_twin:
            await asyncio.sleep(5)
            [twin] = await fleet.add_mock_workers(model=version("old"))
            assert len((await read_all(reply)).tokens) == 2000
            assert fleet.traces[-1].worker_id == twin.id
        else:
            with pytest.raises(RequestError, match="same weights"):
                await read_all(reply)


@on_virtual_time
async def test_a_request_without_output_may_go_to_other_weights():
    async with Fleet() as fleet:
        await fleet.add_router()
        [first] = await fleet.add_mock_workers(model=version("old"), speedup=0.01)
        reply = await fleet.start(tokens(8000))
        [second] = await fleet.add_mock_workers(model=version("new"))
        await fleet.kill(first)
        await read_all(reply)
        await eventually(lambda: fleet.traces[-1].worker_id == second.id)
