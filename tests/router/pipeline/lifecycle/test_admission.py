"""Admission in running routers, on a virtual clock."""

import asyncio
import itertools
import json

import pytest

from kvroute_router.errors import RequestError
from kvroute_router.observe.worker_page import WorkerQuery
from tests.support.engine_site import open_site
from tests.support.fleet import MODEL, Fleet, tokens
from tests.support.queueing_engine import QueueingEngine
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually


async def turns_of_agents(routers, **settings):
    """Twelve agents with room for six. Each turn goes through the next router."""
    async with Fleet() as fleet:
        fleet.excuse_predictions("the pools overflow")
        ways_in = itertools.cycle([await fleet.add_router(**settings) for _ in range(routers)])
        await fleet.add_mock_workers(2, block_size=256, num_blocks=30, speedup=0.05)
        seeds, loop = itertools.count(), asyncio.get_running_loop()
        began_s = loop.time()

        async def agent():
            while True:
                prompt = tokens(2000, next(seeds))
                for _ in range(12):
                    await fleet.ask(prompt := prompt + tokens(8), 1, router=next(ways_in))
                    await asyncio.sleep(0.5)

        agents = [asyncio.create_task(agent()) for _ in range(12)]
        await asyncio.sleep(50)
        for task in agents:
            task.cancel()
        await asyncio.wait(agents)
        assert "error" not in {trace.outcome for trace in fleet.traces}
        return sum(trace.outcome == "ok" and trace.ended_at_s > began_s + 15 for trace in fleet.traces)


@pytest.mark.parametrize("routers", [1, 2])
@on_virtual_time
async def test_routers_together_admit_one_fleets_worth_of_agents(routers):
    assert await turns_of_agents(routers) > 1.6 * await turns_of_agents(routers, policy="affinity")


async def backlog(fleet, count):
    """Long prompts, of which all but the first wait in the router."""
    asking = [asyncio.create_task(fleet.ask(tokens(8000, seed), 1)) for seed in range(count)]
    await eventually(lambda: fleet.router.leases.waiting)
    return asking


@on_virtual_time
async def test_a_wait_shows_with_its_reason_and_has_a_limit():
    async with Fleet() as fleet:
        router = await fleet.add_router(admission_timeout_secs=3)
        await fleet.add_mock_workers(speedup=0.1, block_size=256)
        asking = await backlog(fleet, 20)
        count, last_id = len(router.leases.waiting), list(router.leases.waiting)[-1].request.request_id
        record = json.loads(await router.monitor.find(last_id))
        assert (record["outcome"], record["waited_for"]) == ("waiting", "compute")
        assert (await router.whole.overview(WorkerQuery())).queued_for == {"cache": 0, "compute": count}
        gauge = f'kvroute_router_waiting_requests{{model="{MODEL}",reason="compute"}} {count}.0'
        assert gauge in (await router.whole.metrics()).decode()
        *_, refusal = await asyncio.gather(*asking, return_exceptions=True)
        assert (refusal.status, refusal.code, refusal.retry_after_s) == (503, "queue_timeout", 1)
        counter = f'kvroute_router_waits_total{{model="{MODEL}",outcome="queue_timeout",reason="compute"}}'
        assert counter in (await router.whole.metrics()).decode()


@on_virtual_time
async def test_a_short_prompt_is_not_held_behind_the_choices_of_very_long_ones():
    async with Fleet() as fleet:
        fleet.excuse_predictions("the choices share blocks that are not yet computed")
        router = await fleet.add_router()
        await fleet.add_mock_workers(speedup=0.1, block_size=256, num_blocks=2048)
        prompts = [tokens(120_000, 0)] * 8 + [tokens(120_000, 1)] * 4
        asking = [asyncio.create_task(fleet.ask(prompt, 1)) for prompt in prompts]
        await eventually(lambda: router.leases.waiting)
        for seed in range(2, 7):
            await fleet.ask(tokens(2000, seed), 1)
        assert not any(task.done() for task in asking)
        await asyncio.gather(*asking)


@pytest.mark.parametrize("comes_back", [True, False])
@on_virtual_time
async def test_those_in_line_sit_out_a_short_outage(comes_back):
    async with Fleet() as fleet:
        await fleet.add_router(failover_timeout=10)
        [worker] = await fleet.add_mock_workers(speedup=0.1, block_size=256)
        asking = await backlog(fleet, 14)
        fleet.workers.remove(worker)
        await worker.drain(0)
        await asyncio.sleep(5)
        if comes_back:
            await fleet.add_mock_workers(block_size=256)
        ends = await asyncio.wait_for(asyncio.gather(*asking, return_exceptions=True), 30)
        assert [isinstance(end, RequestError) for end in ends] == [not comes_back] * 14


@pytest.mark.parametrize("admission", ["on", "off"])
@on_virtual_time
async def test_new_requests_wait_behind_a_stream_that_is_looking_for_a_place(admission):
    async with Fleet() as fleet:
        router = await fleet.add_router(admission=admission)
        await fleet.add_mock_workers(speedup=0.1, block_size=256)
        asking = [asyncio.create_task(fleet.ask(tokens(8000, seed), 1)) for seed in range(3)]
        for _ in range(20):
            await router.leases.back_off(router.catalog.get(MODEL), goes_first=True)
        assert (router.leases.num_open, len(router.leases.waiting)) == (0, 3)
        await asyncio.gather(*asking)


@on_virtual_time
async def test_a_draining_router_refuses_those_who_wait_and_finishes_the_rest():
    async with Fleet() as fleet:
        router = await fleet.add_router()
        await fleet.add_mock_workers(speedup=0.1, block_size=256)
        asking = await backlog(fleet, 20)
        begun, began_s = router.leases.num_open, asyncio.get_running_loop().time()
        router.leases.queues.drain()
        asking.append(asyncio.create_task(fleet.ask(tokens(8000, 99), 1)))
        await asyncio.wait(asking)
        refused = [trace for trace in fleet.traces if trace.outcome != "ok"]
        assert {(trace.error_code, trace.ended_at_s) for trace in refused} == {("shutting_down", began_s)}
        assert sum(task.exception() is None for task in asking) == begun > 0


@on_virtual_time
async def test_a_workers_failure_is_not_taken_for_clients_that_gave_up():
    async with Fleet() as fleet:
        fleet.excuse_predictions("the streams move")
        router = await fleet.add_router()
        workers = await fleet.add_mock_workers(2, speedup=0.2, block_size=256, num_blocks=8192)
        seeds, replies = itertools.count(), []

        async def keep_a_short_line():
            while True:
                replies.append(reply := await fleet.start(tokens(4000, next(seeds)), 20_000))
                await reply.wait(0)

        clients = [asyncio.create_task(keep_a_short_line()) for _ in range(16)]
        await eventually(lambda: len(replies) > 100, 100)
        await fleet.workers.pop().drain(0)
        await eventually(lambda: workers[1].id not in router.membership.members)
        await asyncio.sleep(60)
        before = len(replies)
        await asyncio.sleep(20)
        for task in clients:
            task.cancel()
        await asyncio.wait(clients)
        for reply in replies:
            reply.close()
        assert len(replies) > before + 10


@on_virtual_time
async def test_waiting_batch_work_shows_as_such_and_raises_no_alarm():
    async with Fleet() as fleet:
        router = await fleet.add_router()
        await fleet.add_mock_workers(speedup=0.1, block_size=256)
        asking = [
            asyncio.create_task(fleet.ask(tokens(8000, n), 1, priority_class="batch")) for n in range(60)
        ]
        await asyncio.sleep(70)
        overview = await router.whole.overview(WorkerQuery())
        [group] = overview.waiting
        assert router.status.demand.needed()[MODEL].workers == 1
        assert (group.priority, group.count) == ("batch", len(router.leases.waiting))
        assert json.loads(await router.monitor.find(group.example))["priority"] == "batch"
        assert not {"waiting", "ttft"} & {each.topic for each in overview.health.problems}
        gauge = (
            f'kvroute_router_priority_waiting_requests{{model="{MODEL}",priority="batch"}} {group.count}.0'
        )
        assert gauge in (await router.whole.metrics()).decode()
        await asyncio.gather(*asking)


@on_virtual_time
async def test_an_adapter_takes_turns_with_its_base_model():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(speedup=0.5, block_size=256, adapters={"tuned": "tuned"})
        names = [MODEL] * 60 + ["tuned"] * 60
        await asyncio.gather(*(fleet.ask(tokens(8000, n), 1, model=name) for n, name in enumerate(names)))
        assert 20 <= [trace.model for trace in fleet.traces[:60]].count("tuned") <= 40


@on_virtual_time
async def test_a_request_that_is_sent_again_keeps_its_place():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers(speedup=0.1, block_size=256)
        asking = await backlog(fleet, 16)
        await asyncio.sleep(0.1)
        asking += [asyncio.create_task(fleet.ask(tokens(8000, seed), 1)) for seed in range(16, 30)]
        await asyncio.sleep(1)
        asking.pop(15).cancel()
        await asyncio.sleep(1)
        again = await fleet.ask(tokens(8000, 15), 1)
        await asyncio.gather(*asking)
        assert [trace for trace in fleet.traces if trace.outcome == "ok"].index(again.trace) == 15


@on_virtual_time
async def test_a_router_gets_slots_while_another_keeps_the_workers_full():
    async with Fleet() as fleet:
        busy, other = [await fleet.add_router() for _ in range(2)]
        await fleet.add_mock_workers(max_num_seqs=4)
        await asyncio.sleep(1)
        bulk = asyncio.gather(*(fleet.ask(tokens(20, seed), 30, router=busy) for seed in range(60)))
        await eventually(lambda: busy.leases.waiting)
        await fleet.ask(tokens(20, 99), 1, router=other)
        assert len(busy.leases.waiting) > 40
        await bulk


@pytest.mark.parametrize("tier", [None, "flex"])
async def test_the_line_stays_in_the_router_in_front_of_an_engine_that_queues(tmp_path, tier):
    async with open_site(tmp_path) as site, QueueingEngine(root=site.root, max_num_seqs=4) as engine:
        await site.attach(engine)
        await site.sees("approximate")
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "service_tier": tier}

        async def ask_again_and_again():
            while is_asking:
                assert (await site.post("/v1/chat/completions", body)).status == 200

        is_asking = True
        clients = asyncio.gather(*(ask_again_and_again() for _ in range(24)))
        booked = 3 if tier else 5
        await eventually(
            lambda: engine.running + engine.waiting == booked == 24 - len(site.router.leases.waiting)
        )
        is_asking = False
        await clients
