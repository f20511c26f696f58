import base64
import json
import socket
from pathlib import Path

import pytest
import zmq.asyncio
from aiohttp import web

from kvroute_protocols.blocks import pack_tokens
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_worker.sidecar import feed
from tests.support.fleet import tokens
from tests.support.nats_server import free_port
from tests.support.waiting import eventually

CAPTURES = Path(__file__).parent / "captures"


def captured(name):
    return [json.loads(line) for line in (CAPTURES / name).read_text().splitlines()]


async def predicted(site, prompt):
    """Without sending it."""
    request = TokenRequest(request_id="dry", prompt=pack_tokens(prompt))
    decision = await site.router.leases.preview(site.router.catalog.get("m"), request)
    return int(decision.candidates.indexed_tokens.max())


def only_worker(site):
    (worker,) = site.router.status.workers()
    return worker


async def test_a_recording_of_real_vllm_is_predicted_request_by_request(site):
    (engine,) = await site.serve(page_size=32, num_pages=71)
    payloads = {each["seq"]: base64.b64decode(each["payload"]) for each in captured("vllm-events.jsonl")}
    predictions, recorded = [], []
    for step in captured("vllm-requests.jsonl"):
        if "usage" in step:
            body = step["body"]
            request = TokenRequest(
                request_id="r", prompt=pack_tokens(body["prompt"]), salt=body.get("cache_salt", "")
            )
            predictions.append(
                (await site.router.leases.preview(site.router.catalog.get("m"), request)).cached_tokens
            )
            recorded.append(step["usage"]["prompt_tokens_details"]["cached_tokens"])
        for seq in step["seqs"] if "path" in step else ():
            assert seq == engine.publishers[0].seq
            engine.publishers[0].publish_payload(payloads[seq])
        await site.settled()
    assert predictions == recorded
    assert (len(recorded), sum(map(bool, recorded)), site.states()) == (16, 7, ["exact"])


async def test_a_recorded_stream_reaches_the_client_as_it_was_and_its_usage_is_read(site):
    (engine,) = await site.serve()
    stream = (CAPTURES / "vllm-stream.txt").read_bytes()

    async def replay(request, body):
        return web.Response(body=stream, content_type="text/event-stream")

    engine.script = replay
    # The recorded client asked for these too. Otherwise the router takes them out.
    asked = {"return_token_ids": True, "stream_options": {"include_usage": True}}
    assert (await site.complete([1], stream=True, **asked)).body == stream
    assert (site.traces[0].cached_tokens, site.traces[0].output_tokens) == (64, 12)


@pytest.mark.parametrize("replay_has_topic", [True, False])
async def test_lost_batches_are_replayed_even_the_last(site, replay_has_topic):
    (engine,) = await site.serve(num_pages=8, replay_has_topic=replay_has_topic)
    for seed, is_lost in enumerate([True, False, True]):
        engine.publishers[0].lose = is_lost
        engine.caches[0].serve(tokens(65, seed))
    await site.settled()
    assert [await predicted(site, tokens(65, seed)) for seed in range(3)] == [0, 64, 64]
    assert site.states() == ["exact"]


async def test_a_warm_engines_whole_history_is_fetched_in_instalments(site, monkeypatch):
    monkeypatch.setattr(feed, "REPLAY_TIMEOUT_S", 0.1)
    engine = await site.add_engine()
    engine.publishers[0].send_limit, engine.queried = 8, 1000
    for seed in range(20):
        engine.caches[0].serve(tokens(33, seed))
    await site.attach(engine)
    await site.sees("exact")
    await site.settled()
    assert only_worker(site).indexed_blocks == 40


@pytest.mark.parametrize("options", [{"replay": False}, {"buffer_steps": 1}])
async def test_a_gap_beyond_replay_drops_what_was_known_until_the_cache_is_reset(site, options):
    (engine,) = await site.serve(**options)
    cache = engine.caches[0]
    cache.serve(tokens(65, 0))
    await site.settled()
    engine.publishers[0].lose = 1
    cache.serve(tokens(65, 1))
    cache.serve(tokens(65, 2))
    await site.sees("approximate")
    await site.settled()
    assert [await predicted(site, tokens(65, seed)) for seed in range(3)] == [0, 0, 64]
    assert "lost" in only_worker(site).index_reason
    assert ("replay_endpoint" in only_worker(site).index_remedy) == ("replay" in options)
    cache.reset()
    await site.sees("exact")


@pytest.mark.parametrize("options", [{"replay": False}, {"buffer_steps": 1}])
async def test_an_engine_attached_while_warm_is_approximate_until_it_restarts(site, options):
    engine = await site.add_engine(**options)
    engine.queried = 130
    for seed in range(2):
        engine.caches[0].serve(tokens(65, seed))
    await site.attach(engine)
    await eventually(
        lambda: "already serving" in str([each.index_reason for each in site.router.status.workers()])
    )
    (audit,) = (await site.router.indexer.audit()).workers
    assert "cannot be read" in audit.note
    assert "already serving" in audit.note
    await engine.stop()
    await engine.start()
    await site.sees("exact")
    await eventually(lambda: only_worker(site).indexed_blocks == 0)


async def test_a_replay_port_that_comes_back_makes_the_engine_exact_again(site, monkeypatch):
    monkeypatch.setattr(feed, "REPLAY_TIMEOUT_S", 0.1)
    monkeypatch.setattr(feed, "SILENT_REPLAY_REST_S", 0.3)
    (engine,) = await site.serve()
    publisher = engine.publishers[0]
    publisher.answers_replays, publisher.lose = False, 1
    for seed in range(2):
        engine.caches[0].serve(tokens(65, seed))
    await eventually(lambda: "replay endpoint" in str(only_worker(site).index_remedy))
    publisher.answers_replays = True
    await site.sees("exact")
    await eventually(lambda: only_worker(site).indexed_blocks == 8)


@pytest.mark.parametrize(("replay", "batches_after"), [(True, 0), (True, 1), (True, 5), (False, 1)])
async def test_a_restart_is_noticed_from_the_events_alone(site, replay, batches_after):
    (engine,) = await site.serve(replay=replay)
    cache, publisher = engine.caches[0], engine.publishers[0]
    for seed in range(3):
        cache.serve(tokens(65, seed))
    await site.settled()
    # With replay, not even the numbers going back to 0 are seen.
    publisher.seq, publisher.lose = 0, batches_after * replay
    publisher.buffer.clear()
    cache.pages.clear()
    for seed in range(batches_after):
        cache.serve(tokens(65, 10 + seed))
    await site.settled()
    assert (only_worker(site).indexed_blocks, await predicted(site, tokens(65, 0))) == (4 * batches_after, 0)
    await site.sees("exact")


async def test_corrupt_frames_are_counted_and_the_subscriber_lives_on(site):
    (engine,) = await site.serve()
    engine.publishers[0].send([b"kv", b"two frames"])
    engine.publishers[0].publish_payload(b"\xc1")
    engine.caches[0].serve(tokens(65))
    await site.settled()
    await site.sees("approximate")
    assert (await predicted(site, tokens(65)), site.groups[0].workers[0].unreadable_events) == (64, 2)


@pytest.mark.parametrize("replay", [False, True])
async def test_an_engine_that_dials_out_is_listened_for_even_after_a_port_check(site, replay):
    port = free_port()
    (engine,) = await site.serve(dials=port, replay=replay)
    await engine.publishers[0].subscribed()
    socket.create_connection(("127.0.0.1", port)).close()
    await site.sees("approximate")
    engine.caches[0].serve(tokens(65))
    await site.settled()
    await site.sees("exact")
    assert await predicted(site, tokens(65)) == 64
    engine.publishers[0].lose = replay
    engine.caches[0].serve(tokens(65, 1))
    await site.settled()


async def test_a_port_that_is_freed_a_moment_late_is_still_listened_on(site, monkeypatch):
    port, bind = free_port(), zmq.asyncio.Socket.bind
    engine = await site.add_engine(dials=port)

    def taken_once(*_):
        monkeypatch.setattr(zmq.asyncio.Socket, "bind", bind)
        raise zmq.ZMQError(zmq.EADDRINUSE)

    monkeypatch.setattr(zmq.asyncio.Socket, "bind", taken_once)
    await site.attach(engine)
    await site.sees("exact")


async def test_an_event_port_out_of_reach_is_named(site):
    (engine,) = await site.serve()
    await engine.publishers[0].close()
    await site.sees("approximate")
    assert f":{engine.publishers[0].port}" in only_worker(site).index_reason


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_each_data_parallel_rank_is_a_worker_with_its_own_cache(site, dialect):
    (engine,) = await site.serve(1, dialect, ranks=2)
    assert [worker.num_blocks for worker in site.router.status.workers()] == [1024, 1024]
    for rank in (0, 1):
        engine.caches[rank].serve(tokens(65, rank))
    await site.settled()
    for rank in (1, 0):
        reply = await site.complete(tokens(65, rank), {"x-data-parallel-rank": str(1 - rank)})
        assert (reply.predicted, reply.cached) == (64, 64)
        assert engine.requests[-1].headers.getall("x-data-parallel-rank") == [str(rank)]
