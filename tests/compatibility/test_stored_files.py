"""What each release stored opens whole."""

import asyncio
import json

import aiohttp
import msgspec
import nats
import pytest

from kvroute import cli
from kvroute_harness.report.saved import encode_run, read_runs
from kvroute_protocols.codec import PROTOCOL_VERSION
from kvroute_worker.engines.timing import encode_timing, load_timing
from tests.compatibility.release import RELEASED, RELEASES
from tests.support.processes import Deployment
from tests.support.waiting import eventually

# The worker is played in today's protocol. What was stored stays as the release wrote it.
VERSION = bytes([PROTOCOL_VERSION])


@pytest.fixture(params=RELEASES)
def folder(request):
    return RELEASES[request.param]


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def only(fields, like):
    return {name: fields[name] for name in like}


def test_a_recording_replays_and_calibrates(folder, tmp_path, capsys):
    saved = tmp_path / "replay.jsonl"
    assert cli.main(["simulate", str(folder / "recording.jsonl"), "--calibrate", f"--save={saved}"]) == 0
    assert (folder / "calibration.txt").read_text() in capsys.readouterr().err

    # The release's own replay. Only what the recording decides is compared, since policies may improve.
    [replay], released = (
        json_lines(saved.read_text()),
        json_lines((folder / "saved_runs.jsonl").read_text())[-1],
    )
    whole, each = (
        ("requests", "workers", "hit_rate_ceiling"),
        ("arrived_at_s", "input_tokens", "output_tokens"),
    )
    assert only(replay, whole) == only(released, whole)
    assert [only(r, each) for r in replay["results"]] == [only(r, each) for r in released["results"]]


def test_saved_runs_keep_every_figure_and_request(folder, capsys):
    saved = folder / "saved_runs.jsonl"
    assert cli.main(["simulate", "chat:requests=1", "--json", f"--compare={saved}"]) == 0
    *shown, _ = json_lines(capsys.readouterr().out)
    # Only a report's plots show the single requests, so those are read directly.
    read = [json.loads(encode_run(run, with_results=True))["results"] for run in read_runs(str(saved))]
    for released, summary, results in zip(json_lines(saved.read_text()), shown, read, strict=True):
        requests = released.pop("results")
        assert only(summary, released) == released
        assert [only(new, old) for new, old in zip(results, requests, strict=True)] == requests


def test_a_timing_file_keeps_every_term():
    path = RELEASES["53528f5"] / "timing.json"
    released, written = json.loads(path.read_text()), json.loads(encode_timing(load_timing(str(path))))
    del released["kvroute_timing"]
    assert only(written, released) == released


# Both releases have this format.
async def test_a_key_file_keeps_its_tenants_admins_and_limits(tmp_path):
    completion = {"model": "builtin", "prompt": "Hello", "max_tokens": 100_000, "stream": True}
    with Deployment(tmp_path) as deployment:
        process = deployment.serve("builtin", "--engine", "mock", "--api-keys", RELEASED / "keys.toml")

        async def is_healthy():
            return (await deployment.call(process, "/health"))[0] == 200

        await eventually(is_healthy, 120)
        async with (
            aiohttp.ClientSession(process.url, headers={"x-api-key": "operator-key"}) as operator,
            aiohttp.ClientSession(process.url, headers={"x-api-key": "limited-key"}) as limited,
        ):
            assert (await deployment.call(process, "/v1/models"))[0] == 401
            assert (await limited.get("/admin/workers")).status == 403
            async with limited.post("/v1/completions", json=completion) as stream:
                assert stream.status == 200
                assert (await limited.post("/v1/completions", json=completion)).status == 429
                explanation = await operator.get(f"/admin/requests/{stream.headers['x-request-id']}")
                assert (await explanation.json())["tenant"] == "café"


@pytest.fixture
async def restored_jetstream(folder, make_nats, tmp_path):
    """A server with what the release stored. Its worker beats, but answers no request for a snapshot."""
    stored = json.loads((folder / "jetstream.json").read_text())
    server = make_nats(f'jetstream {{ store_dir: "{tmp_path}" }}').start()
    client = await nats.connect(server.url)
    streams, name, max_age_s = client.jetstream(), stored["stream"], stored["max_age_s"]
    # A copy of the server's own files would expire, so the contents are put into a new stream.
    await streams.add_stream(
        name=name, subjects=[stored["subject"]], max_age=max_age_s, first_seq=stored["first_seq"]
    )
    for event in stored["events"]:
        await streams.publish(stored["subject"], bytes.fromhex(event))
    objects = await streams.create_object_store(name, ttl=max_age_s)
    await objects.put(stored["object"], bytes.fromhex(stored["snapshot"]))

    async def beat():
        payload = bytes.fromhex(stored["heartbeat"])
        heartbeat = msgspec.msgpack.decode(payload[1:])
        while True:
            heartbeat["beat"] += 1
            await client.publish(stored["heartbeat_subject"], VERSION + msgspec.msgpack.encode(heartbeat))
            await asyncio.sleep(0.05)

    async def send_files(request):
        if (message := msgspec.msgpack.decode(request.data[1:]))["type"] == "FilesRequest":
            await client.publish(
                f"kvroute.default.bulk.{message['router']}", VERSION + bytes.fromhex(stored["files"])[1:]
            )

    await client.subscribe("kvroute.default.worker.*", cb=send_files)
    beating = asyncio.create_task(beat())
    yield server, stored
    beating.cancel()
    await client.close()


async def test_a_jetstream_snapshot_and_the_events_after_it_rebuild_the_index(restored_jetstream, tmp_path):
    server, stored = restored_jetstream
    with Deployment(tmp_path, server.url) as deployment:
        router = deployment.router("--router-durable-kv-events")
        await router.says("Listening")

        async def has_caught_up():
            found = [
                (each["index"], each["indexed_blocks"], each["event_batches"])
                for each in await deployment.workers(router)
            ]
            assert found == [("exact", stored["indexed_blocks"], len(stored["events"]))], router.log
            return True

        await eventually(has_caught_up, 30)
        await deployment.ready(router, 1)
        for prompt, cached_tokens in stored["cached_tokens"].items():
            async with aiohttp.request("POST", f"{router.url}/admin/route", json={"prompt": prompt}) as reply:
                assert (await reply.json())["predicted_cached_tokens"] == cached_tokens
