import asyncio
import json
import logging

import pytest

from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.errors import UserError
from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.worker import WorkerSettings
from kvroute_worker.sidecar import service
from tests.support.fleet import tokens
from tests.support.waiting import eventually


def cards(site):
    return {member.card.engine_url: member.card for member in site.router.membership.members.values()}


async def test_engines_of_both_kinds_with_several_models_and_block_sizes_are_mixed(site):
    engines = [
        *await site.serve(page_size=32, num_pages=50),
        *await site.serve(1, "sglang", page_size=1, num_pages=4096),
        *await site.serve(1, "sglang-arrays", page_size=64, says_where=False, model="other"),
    ]
    found = [cards(site)[engine.url] for engine in engines]
    assert [(each.model.name, each.block_size, each.num_blocks) for each in found] == [
        ("m", 32, 50),
        ("m", 16, 256),
        ("other", 64, 1024),
    ]
    assert (found[0].model.context_length, found[1].max_num_batched_tokens) == (65536, 4096)
    for seed, engine in enumerate(engines):
        engine.caches[0].serve(tokens(129, seed))
        await site.settled()
        reply = await site.complete(tokens(129, seed), model=engine.model)
        assert (reply.worker, reply.predicted, reply.cached) == (site.id_of(engine), 128, 128)


@pytest.mark.parametrize(
    ("dialect", "flag"), [("vllm", "enable_kv_cache_events"), ("sglang", "--kv-events-config")]
)
async def test_without_events_placements_are_remembered_and_the_remedy_names_the_flags(site, dialect, flag):
    await site.serve(3, dialect, events=False, state="approximate")
    worker = site.router.status.workers()[0]
    assert "no cache events" in worker.index_reason
    assert flag in worker.index_remedy
    for seed in range(4):
        first, second = await site.complete(tokens(65, seed)), await site.complete(tokens(80, seed))
        assert (second.worker, second.predicted, second.cached) == (first.worker, 64, 64)


async def test_a_rank_is_chosen_by_its_position_in_its_server(site):
    engine = await site.add_engine(ranks=2)
    engine.first_rank = 2
    await site.attach(engine)
    await site.sees("exact", "exact")
    engine.caches[1].serve(tokens(65))
    await site.settled()
    assert (await site.complete(tokens(65))).cached == 64
    assert engine.requests[-1].headers["x-data-parallel-rank"] == "1"


@pytest.mark.parametrize(
    ("facts", "sizes"),
    [
        ({"kv_cache_size_tokens": 4096, "effective_attention_block_size": 64}, (64, 63)),
        ({"kv_cache_size_tokens": None, "effective_attention_block_size": None}, (16, 1024)),
    ],
)
async def test_vllms_own_figures_for_its_pool_beat_its_count_of_blocks(site, facts, sizes):
    engine = await site.add_engine()
    engine.facts = facts
    (rank,) = (await site.attach(engine)).workers
    assert (rank.card.block_size, rank.card.num_blocks) == sizes


@pytest.mark.parametrize(
    "facts",
    [{"internal_states": [{"memory_usage": {"token_capacity_swa": 512}}]}, {"uses_mamba_radix_cache": True}],
)
async def test_sglangs_hybrid_models_are_approximate_though_their_evictions_are_followed(site, facts):
    engine = await site.add_engine("sglang", num_pages=4)
    engine.facts = facts
    await site.attach(engine)
    await site.sees("approximate")
    assert "an estimate" in site.router.status.workers()[0].index_reason
    engine.caches[0].serve(tokens(65, 2))
    await eventually(lambda: site.groups[0].workers[0].inexactness().trust_events)
    await eventually(
        lambda: not any(each.worker.approximate for each in site.router.membership.members.values())
    )
    unconfirmed, loop = site.router.placer.unconfirmed, asyncio.get_running_loop()
    for seed in (0, 1):
        await site.complete(tokens(65, seed))
        await site.settled()
        # Each time, or the next prompt could evict this one before the router has looked for it.
        # The credit itself may end sooner, since the prompt turns the whole pool over.
        await eventually(lambda: unconfirmed.expire(loop.time()) or not unconfirmed._expiring)
        assert not unconfirmed.trie.num_entries
    assert (await site.complete(tokens(65, 0))).predicted == 0


async def test_sglangs_hybrid_hits_are_taken_to_end_where_requests_ended_or_branched(site):
    engine = await site.add_engine("sglang", page_size=1, num_pages=4096)
    engine.facts = {"uses_mamba_radix_cache": True}
    await site.attach(engine)
    await site.sees("approximate")

    async def predicted(prompt):
        await site.settled()
        await eventually(lambda: not next(iter(site.router.membership.members.values())).worker.approximate)
        return json.loads((await site.post("/admin/route", {"prompt": prompt})).body)[
            "predicted_cached_tokens"
        ]

    engine.caches[0].serve(tokens(200))
    assert [await predicted(each) for each in (tokens(250), tokens(100) + tokens(50, 1))] == [192, 0]
    engine.caches[0].serve(tokens(100) + tokens(50, 1))
    assert await predicted(tokens(100) + tokens(50, 2)) == 96


async def test_an_openai_compatible_server_is_given_no_limits_and_its_models_no_common_cache(site):
    engine = await site.add_engine("openai", events=False)
    engine.aliases = ["other"]
    await site.attach(engine)
    await site.sees("approximate")
    assert site.router.status.workers()[0].num_blocks is None
    listed = await (await site.http.get("/v1/models")).json()
    assert [(each["id"], each["max_model_len"]) for each in listed["data"]] == [("m", None), ("other", None)]
    replies = [await site.complete(tokens(65), model=model) for model in ("m", "m", "other")]
    assert [each.predicted for each in replies] == [0, 64, 0]


async def test_what_an_older_engine_does_not_say_can_be_given(site):
    engine = await site.add_engine("vllm-arrays", says_where=False, root="/not/on/this/machine")
    publisher = engine.publishers[0]
    await site.attach(
        engine,
        model=site.root,
        engine_events=(f"tcp://*:{publisher.port}",),
        engine_replay=(f"tcp://127.0.0.1:{publisher.replay_port}",),
        num_gpu_blocks=77,
        context_length=999,
        max_num_seqs=256,
        worker_id=5,
    )
    await site.sees("exact")
    card = cards(site)[engine.url]
    assert (card.num_blocks, card.model.context_length, site.id_of(engine)) == (77, 999, 5)
    assert card.max_num_seqs == 256


@pytest.mark.parametrize(("dialect", "status"), [("vllm", 403), ("sglang", 500)])
async def test_an_engine_that_hides_its_facts_is_served_and_asked_again(site, dialect, status):
    engine = await site.add_engine(dialect, page_size=64)
    engine.failing = dict.fromkeys(("/metrics", "/kv_event_sources", "/server_info", "/v1/loads"), status)
    await site.attach(engine)
    await site.sees("approximate")
    await site.complete("hello")
    engine.failing = {}
    await site.sees("exact")
    assert cards(site)[engine.url].block_size == 64


async def test_a_route_that_fails_for_a_while_is_asked_again_and_costs_nothing_already_known(site):
    engine = await site.add_engine(page_size=32, replay=False)
    engine.failing = {"/kv_event_sources": 503}
    group = await site.attach(engine)
    engine.failing = {}
    await site.sees("exact")
    (rank,) = group.workers
    engine.failing = {"/health": 401}
    await site.sees()
    engine.failing = {"/metrics": 503}
    assert await eventually(lambda: group.workers) == [rank]


async def test_two_engines_that_name_one_event_port_are_not_believed(site):
    """As in containers on one host, where each knows only the port inside."""
    first, second = await site.add_engine(), await site.add_engine()
    second.publishers[0].port = first.publishers[0].port
    await site.attach(first, second)
    await eventually(
        lambda: str([each.index_reason for each in site.router.status.workers()]).count("also") == 2
    )
    await second.stop()
    await site.sees("exact")


async def test_an_engine_with_another_model_than_the_one_named_is_left_out(site, caplog):
    wanted, other = await site.add_engine(), await site.add_engine(model="other")
    group = await site.attach(wanted, other, model_name="m")
    assert [each.card.engine_url for each in group.workers] == [wanted.url]
    assert "it serves 'other'" in caplog.text


async def test_a_wrong_block_size_is_reported_with_the_right_one(site):
    engine = await site.add_engine(page_size=32)
    await site.attach(engine, block_size=16)
    engine.caches[0].serve(tokens(65))
    await eventually(
        lambda: "--block-size 32" in str([each.index_remedy for each in site.router.status.workers()])
    )


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_adapters_have_caches_of_their_own_and_a_reloaded_one_starts_cold(site, dialect):
    (engine,) = await site.serve(1, dialect)
    engine.adapters, engine.aliases = {"a": "/a1", "b": "/b"}, ["alias"]
    await eventually(lambda: site.router.catalog.find("b"))

    async def hits(model):
        reply = await site.complete(tokens(65), model=model)
        await site.settled()
        assert reply.predicted == reply.cached
        return reply.cached

    assert [await hits(model) for model in ("m", "a", "b", "m", "a", "b", "alias")] == [0] * 3 + [64] * 4
    assert (site.router.catalog.find("m:a") is not None) == (dialect == "sglang")
    assert cards(site)[engine.url].engine_model_names.get("a") == ("m:a" if dialect == "sglang" else None)
    before = cards(site)[engine.url].adapters["a"]
    engine.adapters = {"a": "/a2"}
    await eventually(lambda: cards(site)[engine.url].adapters["a"] != before)
    assert [await hits("a"), await hits("a")] == [0, 64]
    assert "b" not in cards(site)[engine.url].adapters


async def test_an_engine_that_is_down_at_the_start_or_dies_later_rejoins_by_itself(site):
    steady, other = await site.add_engine(), await site.add_engine()
    await other.stop()
    group = await site.attach(steady, other)
    await site.sees("exact")
    assert len(group.workers) == 1
    ids = set()
    for _ in range(2):
        await other.start()
        await site.sees("exact", "exact")
        ids.add(site.id_of(other))
        reply = await site.complete(tokens(65), {"x-worker-instance-id": str(site.id_of(other))})
        assert (reply.predicted, reply.cached) == (0, 0)
        await site.settled()
        await other.stop()
        await site.sees("exact")
        assert (await site.complete(tokens(20))).worker == site.id_of(steady)
    assert len(ids) == 1


@pytest.mark.parametrize("outage", ["closed", "frozen"])
async def test_a_short_outage_does_not_cost_what_is_known_of_the_cache(site, outage, monkeypatch):
    monkeypatch.setattr(service, "SILENCE_S", 0.3)
    (engine,) = await site.serve(replay=False)
    await engine.publishers[0].subscribed()
    await site.complete(tokens(65, 0))
    if outage == "frozen":
        engine.awake.clear()
    else:
        engine.failing = {"/health": 401}
    await eventually(lambda: site.groups[0].sidecars[0].problem)
    engine.caches[0].serve(tokens(65, 1))
    engine.failing = {}
    engine.awake.set()
    await site.sees("exact")
    await site.settled()
    assert [(await site.complete(tokens(65, seed))).predicted for seed in range(2)] == [64, 64]


async def test_a_restart_between_two_looks_wipes_remembered_placements(site):
    (engine,) = await site.serve(events=False, state="approximate")
    await site.complete(tokens(65))
    await eventually(lambda: site.router.status.workers()[0].hit_rate is not None)
    engine.queried = 0
    await eventually(
        lambda: site.router.placer.unconfirmed.trie.num_entries == 0 and site.router.status.workers()
    )


@pytest.mark.parametrize(("dialect", "says_where"), [("vllm", True), ("sglang", True), ("sglang", False)])
async def test_load_that_goes_around_the_router_counts(site, dialect, says_where):
    crowded, free = await site.serve(2, dialect, says_where=says_where)
    for engine in (crowded, free):
        engine.generating.clear()
    body = {"prompt": tokens(40), "stream": True}
    around = [await site.http.post(f"{crowded.url}/v1/completions", json=body) for _ in range(45)]
    await eventually(
        lambda: sorted(each.outside_requests for each in site.router.status.workers()) == [0, 45]
    )
    if says_where:
        ours = [
            await site.http.post("/v1/completions", json={**body, "prompt": tokens(40, n)})
            for n in range(1, 6)
        ]
        assert (len(crowded.requests), len(free.requests)) == (45, 5)
        await eventually(
            lambda: sorted(each.running_requests for each in site.router.status.workers()) == [5, 45]
        )
        assert sorted(each.outside_requests for each in site.router.status.workers()) == [0, 45]
        around += ours
    for reply in around:
        reply.close()
    await eventually(lambda: not any(each.outside_requests for each in site.router.status.workers()))


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_prompts_that_went_around_the_router_are_found_and_the_metrics_give_the_hit_rate(site, dialect):
    engines = await site.serve(3, dialect, reports_cached=False)
    for seed in range(3):
        for _ in range(9):
            await site.post(f"{engines[seed].url}/v1/completions", {"prompt": tokens(80, seed)})
        await site.settled()
        reply = await site.complete(tokens(80, seed))
        assert (reply.worker, reply.predicted, reply.cached) == (site.id_of(engines[seed]), 64, None)
    await eventually(lambda: [each.hit_rate for each in site.router.status.workers()] == [9 * 64 / 800] * 3)


async def test_a_missing_key_is_explained_and_a_given_one_is_shown_nowhere(site, caplog):
    caplog.set_level(logging.DEBUG, "kvroute_worker")
    sent = []
    site.bus.faults = lambda subject, payload: sent.append(payload) or [0]
    engine = await site.add_engine(key="s3cret")
    assert (await site.attach(engine)).workers == []
    assert "--engine-api-key" in caplog.text
    await site.attach(engine, engine_api_key="s3cret")
    await site.sees("exact")
    assert b"s3cret" not in b"".join(sent) + caplog.text.encode()


async def test_something_that_is_no_engine_is_left_out(site, caplog):
    async def babble(reader, writer):
        writer.write(b"-ERR unknown command\r\n")
        writer.close()

    async with await asyncio.start_server(babble, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        group = await start_workers(
            WorkerSettings(engine="vllm", engine_url=(url,), engine_api_key="s3cret"), site.bus, "test"
        )
        assert group.workers == []
        await group.close()
    assert "left out" in caplog.text
    assert "s3cret" not in caplog.text


async def test_a_url_may_end_as_clients_have_it(site):
    engine = await site.add_engine()
    group = await start_workers(
        WorkerSettings(engine="vllm", engine_url=(f"{engine.url}/v1/",)), site.bus, "test"
    )
    assert [each.card.engine_url for each in group.workers] == [engine.url]
    await group.drain()
    await site.sees()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"engine_url": ()}, "--engine-url"),
        *[
            ({"engine_url": (url,)}, "not an HTTP address")
            for url in ("a:8000", "http://", "http://a:x", "http://a?b", "http://a..b")
        ],
        ({"engine_url": ("http://user:pw@127.0.0.1:1",)}, "password"),
        ({"engine_url": ("http://127.0.0.1:1", "http://127.0.0.1:1/")}, "twice"),
        ({"prefill_url": ("http://127.0.0.1:1/v1",)}, "twice"),
        ({"prefill_url": ("a:8000",)}, "--prefill-url: .* not an HTTP address"),
        ({"prefill_discovery": ("a:8000",)}, "Cannot use --prefill-discovery"),
        ({"prefill_discovery": ("file:a",), "engine_discovery": ("file:a",)}, "in both"),
        ({"prefill_url": ("http://127.0.0.1:2",), "engine": "openai"}, "--prefill-url does nothing"),
        ({"disaggregation_mode": "prefill"}, "in --prefill-url"),
        ({"engine_events": ("5557",)}, "not a ZeroMQ endpoint"),
        ({"engine_events": ("tcp://127.0.0.1:1", "tcp://127.0.0.1:2")}, "one for each"),
        (
            {
                "engine_url": ("http://127.0.0.1:1", "http://127.0.0.2:1"),
                "engine_events": ("tcp://127.0.0.1:2",) * 2,
            },
            "--engine-events .* twice",
        ),
        ({"engine_replay": ("tcp://*:1",)}, "together with"),
        ({"engine_api_key": "key\n"}, "header"),
        ({"chat_template": "/no/such.jinja"}, "Cannot read --chat-template"),
        ({"num_workers": 2}, "--num-workers does nothing"),
        ({"engine": "echo", "engine_url": (), "chat_template": "x"}, "--engine vllm or sglang"),
    ],
)
async def test_a_bad_setting_is_refused_at_once(settings, words):
    settings = WorkerSettings(**{"engine": "vllm", "engine_url": ("http://127.0.0.1:1",), **settings})
    with pytest.raises(UserError, match=words):
        await start_workers(settings, MemoryBus(), "test")
