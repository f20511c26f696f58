"""What a sidecar learns of an engine: its sizes, a cache that was warm before it came, and a hang."""

import asyncio
import contextlib
import json
import signal

import aiohttp
import psutil
import pytest

from kvroute_worker.sidecar import service
from tests.support.any_engine import REAL, ask, cached_tokens, fresh_ids, fresh_text, on_engines
from tests.support.engine_site import open_site
from tests.support.ports import free_port
from tests.support.random_model import MODEL, random_model_folder
from tests.support.real_engines import POOL_TOKENS, SERVERS, VllmServer
from tests.support.stand_in_engine import StandInEngine
from tests.support.waiting import eventually

SHORT_REPLAY = {"buffer_steps": 2}


@pytest.fixture(scope="module")
def own_servers(tmp_path_factory):
    """These tests freeze their servers and need a short replay buffer, so they share none with others."""
    servers = {}
    with (tmp_path_factory.mktemp("own") / "engines.log").open("wb") as log:

        def get(name):
            if name not in servers:
                servers[name] = SERVERS[name](events=SHORT_REPLAY, log=log).start()
            return servers[name].wait_ready()

        yield get
        for server in servers.values():
            server.kill()


@pytest.fixture
async def own_engine(engine_name, own_servers):
    if not engine_name.startswith("stand-in-"):
        yield own_servers(engine_name)
        return
    real = SERVERS[engine_name.removeprefix("stand-in-")]
    sizes = {"page_size": real.page_size, "num_pages": POOL_TOKENS // real.page_size}
    async with StandInEngine(real.kind, model=MODEL, **sizes, **SHORT_REPLAY) as engine:
        engine.root = engine.prompts.tokenizer.name_or_path
        yield engine


def signal_all(processes, number):
    for process in processes:
        # An engine also starts short-lived helpers.
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


async def only_worker(site, **wanted):
    def check():
        (worker,) = site.router.status.workers() or [None]
        assert worker and {name: getattr(worker, name) for name in wanted} == wanted, worker
        return worker

    return await eventually(check, 60)


async def predicted_and_cached(site, prompt, **fields):
    """The count is rounded down to our block. It first waits until only events have a say."""
    unconfirmed, loop = site.router.placer.unconfirmed, asyncio.get_running_loop()
    await eventually(lambda: unconfirmed.expire(loop.time()) or not unconfirmed.trie.num_entries)
    reply = await site.complete(prompt, model=MODEL, max_tokens=2, **fields)
    size = (await only_worker(site)).block_size
    return reply.predicted, cached_tokens(json.loads(reply.body)) // size * size


async def test_its_sizes_are_found(site, engine):
    await site.attach(engine)
    worker = await only_worker(site, index="exact", state="serving")
    assert (worker.block_size, worker.num_blocks * worker.block_size) == (
        max(16, engine.page_size),
        POOL_TOKENS,
    )


async def test_a_restarted_sidecar_predicts_exactly_from_each_conversations_second_turn(own_engine, site):
    conversations = [(fresh_ids(200), {}), (fresh_ids(200), {"cache_salt": "a"}), (fresh_ids(200), {})]
    first = await site.attach(own_engine)
    await only_worker(site, state="serving")
    for prompt, fields in conversations:
        await site.complete(prompt, model=MODEL, max_tokens=2, **fields)
    await first.close()
    for _ in range(SHORT_REPLAY["buffer_steps"]):
        await ask(own_engine, "/v1/completions", {"prompt": fresh_ids(33), "max_tokens": 1})
    await site.attach(own_engine)
    await eventually(lambda: "already serving" in str(site.router.status.workers()), 60)

    turns = []
    for _ in range(2):
        for prompt, fields in conversations:
            prompt += fresh_ids(70)
            turns.append(await predicted_and_cached(site, prompt, **fields))
    assert turns == [(0, 192)] * 3 + [(256, 256)] * 3

    # Blocks from before the restart are followed out of the cache too, which a remembered placement is not.
    await ask(own_engine, "/v1/completions", {"prompt": fresh_ids(1300), "max_tokens": 1})
    await only_worker(site, index="exact")
    predicted, cached = await predicted_and_cached(site, conversations[0][0])
    assert predicted == cached < 320


@on_engines("stand-in-vllm", "vllm")
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
async def test_vllm_reports_its_hits_on_every_api(own_engine, site, path):
    messages = [{"role": "user", "content": fresh_text(200)}]
    body = (
        {"input": messages, "max_output_tokens": 16}
        if "responses" in path
        else {"messages": messages, "max_tokens": 1}
    )
    await ask(own_engine, path, body)
    for _ in range(SHORT_REPLAY["buffer_steps"]):
        await ask(own_engine, "/v1/completions", {"prompt": fresh_ids(33), "max_tokens": 1})
    await site.attach(own_engine)
    await only_worker(site, index="approximate", indexed_blocks=SHORT_REPLAY["buffer_steps"])
    hit_blocks = cached_tokens(json.loads((await site.post(path, {"model": MODEL, **body})).body)) // 32
    assert hit_blocks >= 6
    await eventually(lambda: site.router.status.workers()[0].indexed_blocks >= 2 + hit_blocks)


@on_engines(*REAL)
async def test_a_hang_is_noticed_though_health_passes_and_a_long_reply_is_none(own_engine, tmp_path):
    async with open_site(tmp_path, stall_timeout=6) as site:
        await site.attach(own_engine)
        await only_worker(site, state="serving")
        stalls = []
        site.router.membership.on_stall[:] = [stalls.append]
        body = {"model": MODEL, "prompt": "Once", "max_tokens": 1900, "ignore_eos": True}
        loop = asyncio.get_running_loop()
        end_s = loop.time() + 9
        while loop.time() < end_s:
            assert (await site.post("/v1/completions", body)).status == 200
        assert not stalls

        # Everything but its HTTP server, and while it is idle, so its own figures never show the request.
        await only_worker(site, running_requests=0)
        children = psutil.Process(own_engine.pid).children(recursive=True)
        signal_all(children, signal.SIGSTOP)
        try:
            waiting = asyncio.create_task(site.post("/v1/completions", {**body, "max_tokens": 1}))
            await only_worker(site, state="stalled")
            async with aiohttp.request("GET", own_engine.url + own_engine.ready_path) as health:
                assert (health.status, len(stalls)) == (200, 1)
        finally:
            signal_all(children, signal.SIGCONT)
        assert (await waiting).status == 200
        await only_worker(site, state="serving")


@on_engines("llama")
async def test_llama_server_keeps_its_conversations_and_its_own_count_is_read(site, engine_pair):
    await site.attach(*engine_pair)
    await site.sees("approximate", "approximate")
    assert [each.num_blocks for each in site.router.status.workers()] == [None, None]
    assert (await (await site.http.get("/v1/models")).json())["data"][0]["max_model_len"] == POOL_TOKENS
    for stream in (False, True) * 4:
        messages, turns = [], []
        for _ in range(3):
            messages.append({"role": "user", "content": fresh_text(100)})
            body = {"model": MODEL, "messages": messages, "max_tokens": 3, "temperature": 0, "stream": stream}
            reply = await site.post("/v1/chat/completions", body)
            messages.append({"role": "assistant", "content": "Yes."})
            turns.append((reply.worker, reply.predicted, site.traces[-1].cached_tokens))
            assert (site.traces[-1].output_tokens, site.traces[-1].migrations) == (3, [])
        assert len({worker for worker, _, _ in turns}) == 1
        assert all(96 <= predicted <= cached < predicted + 32 for _, predicted, cached in turns[1:]), turns
    too_long = await site.post("/v1/completions", {"model": MODEL, "prompt": fresh_text(3000)})
    assert (too_long.status, b"exceed_context_size_error" in too_long.body) == (400, True)


@on_engines("llama")
async def test_a_frozen_llama_server_is_sidelined_and_returns(own_engine, site, monkeypatch):
    monkeypatch.setattr(service, "SILENCE_S", 1.0)
    await site.attach(own_engine)
    await only_worker(site, state="serving")
    (sidecar,) = site.groups[0].sidecars
    assert await sidecar._probe.is_running(None, MODEL)
    own_engine.send_signal(signal.SIGSTOP)
    await only_worker(site, state="sidelined")
    own_engine.send_signal(signal.SIGCONT)
    await only_worker(site, state="serving")


@pytest.fixture
def hybrid_ranks(tmp_path):
    """Two ranks of a model with one sliding-window layer and one of full attention."""
    layers = {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 64,
    }
    kind = {"model_type": "ministral", "architectures": ["MistralForCausalLM"], "head_dim": 64}
    root = random_model_folder("random-hybrid", **kind, **layers)
    # The second rank takes the port after each of these.
    ports = [free_port() for _ in range(4)]
    events = {"endpoint": f"tcp://*:{ports[0]}", "replay_endpoint": f"tcp://127.0.0.1:{ports[2]}"}
    with (tmp_path / "engine.log").open("wb") as log:
        flags = ("--data-parallel-size", "2", "--max-model-len", "512")
        server = VllmServer(None, *flags, root=root, events=events, log=log).start()
        try:
            yield server.wait_ready()
        finally:
            server.kill()


@on_engines("vllm")
async def test_each_rank_of_a_hybrid_model_is_a_worker_whose_prediction_is_exact(hybrid_ranks, site):
    await site.attach(hybrid_ranks)
    await eventually(lambda: len(site.router.status.workers()) == 2, 60)
    holders = set()
    for rank in "01":
        prompt = fresh_ids(200)
        body, headers = {"model": MODEL, "prompt": prompt, "max_tokens": 1}, {"x-data-parallel-rank": rank}
        async with site.http.post(f"{hybrid_ranks.url}/v1/completions", json=body, headers=headers) as direct:
            assert direct.status == 200
        await eventually(
            lambda: sum(each.indexed_blocks >= 6 for each in site.router.status.workers()) > len(holders)
        )
        reply = await site.complete(prompt, model=MODEL, max_tokens=1)
        assert reply.cached == reply.predicted == 192
        holders.add(reply.worker)
    assert len(holders) == 2
    await site.sees("exact", "exact")
    # The two groups of layers share each rank's blocks, so it holds fewer tokens than its blocks would.
    assert all(
        512 <= each.num_blocks * each.block_size < POOL_TOKENS for each in site.router.status.workers()
    )
