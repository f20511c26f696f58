import json
import os
import threading

import pytest

from kvroute_harness.traces.reader import read_trace
from kvroute_protocols.blocks import pack_tokens
from kvroute_protocols.errors import UserError
from kvroute_router.observe import recorder as recorder_module
from kvroute_router.observe.recorder import Recorder
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.settings.router import RouterSettings
from tests.support.engine_site import open_site
from tests.support.fleet import tokens
from tests.support.waiting import eventually


def ended(prompt, model="m", **fields):
    request = TokenRequest(request_id="secret", prompt=pack_tokens(prompt), **fields)
    return RequestTrace(request=request, model=model, received_at_s=1.0, output_tokens=3, outcome="ok")


def start(path, max_bytes=2**20):
    return Recorder(str(path), block_size=16, max_bytes=max_bytes, now_s=0.0)


def record(path, *traces, **options):
    recorder = start(path, **options)
    for trace in traces:
        recorder(trace)
    recorder.close()
    return read(recorder.path)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("mode", ["kv", "round-robin"])
async def test_live_traffic_is_written_as_it_ends_and_reads_back_as_a_trace(fleet, tmp_path, mode):
    path = tmp_path / "traffic.jsonl"
    await fleet.add_router(record=str(path), record_block_size=16, router_mode=mode)
    (worker,) = await fleet.add_mock_workers(1)
    fleet.excuse_predictions("round robin need not predict")
    await fleet.ask(tokens(70), 5)
    await fleet.ask(tokens(70)[:50] + tokens(30, 1), 2)
    await eventually(lambda: path.read_text().count("\n") == 2)
    first, second = read(path)
    assert [(line["worker"], line["cached_tokens"]) for line in (first, second)] == [
        (worker.id, 0),
        (worker.id, 48),
    ]
    assert 0 <= first["placed_ms"] < first["first_token_ms"] < first["ended_ms"]
    assert (first["pool_tokens"], first["step_tokens"]) == (16 * 1024, 8192)
    workload = read_trace(str(path))
    assert [(r.input_length, r.output_length, r.hash_ids) for r in workload.requests] == [
        (70, 5, (0, 1, 2, 3, 4)),
        (80, 2, (0, 1, 2, 5, 6)),
    ]
    assert workload.block_size == 16


def test_hashes_match_only_within_one_recording_model_and_salt(tmp_path):
    prompt = tokens(40)
    others = [ended(prompt, salt="secret", tenant="secret"), ended(prompt, model="other")]
    first, again, *apart = record(tmp_path / "a", ended(prompt), ended(prompt), *others)
    apart += record(tmp_path / "b", ended(prompt))
    assert first["hash_ids"] == again["hash_ids"]
    assert len({id_ for line in (first, *apart) for id_ in line["hash_ids"]}) == 4 * 3
    assert max(first["hash_ids"]) < 2**53
    assert "secret" not in (tmp_path / "a").read_text()
    assert (tmp_path / "a").stat().st_mode & 0o077 == 0


def test_routers_that_share_a_key_make_recordings_that_join(tmp_path):
    key, lines = "a secret of both routers", []
    # Each router's loop has a clock of its own.
    for name, now_s, shared_key in [("a", 1.0, key), ("b", -9.0, key), ("c", 1.0, key.upper())]:
        recorder = Recorder(
            str(tmp_path / name), block_size=16, max_bytes=2**20, now_s=now_s, shared_key=shared_key
        )
        recorder(ended(tokens(40)))
        recorder.close()
        lines += read(recorder.path)
    (tmp_path / "both").write_text((tmp_path / "b").read_text() + (tmp_path / "a").read_text())
    first, second = read_trace(str(tmp_path / "both")).requests
    assert first.hash_ids == second.hash_ids and second.timestamp_ms == pytest.approx(15_000, abs=5001)
    assert set(lines[2]["hash_ids"]).isdisjoint(lines[0]["hash_ids"])
    assert lines[0]["key_id"] == lines[1]["key_id"] != lines[2]["key_id"] and "secret" not in str(lines)
    with pytest.raises(ValueError, match="--record-key is too short"):
        RouterSettings(record_key="short")


@pytest.mark.parametrize("counted", [20, 70])
def test_the_engines_count_of_the_prompt_wins_and_the_ids_still_fit(tmp_path, counted):
    traces = [ended(tokens(40), opaque=True) for _ in range(2)]
    traces[0].prompt_tokens = counted
    first, second = record(tmp_path / "a", *traces)
    assert (first["input_length"], len(first["hash_ids"])) == (counted, -(-counted // 16))
    assert first["hash_ids"][0] == second["hash_ids"][0]


def test_an_existing_file_is_left_alone(tmp_path):
    path = tmp_path / "traffic.jsonl"
    path.write_text("mine")
    record(path, ended([1]))
    record(path, ended([1]), ended([2]))
    assert path.read_text() == "mine"
    assert [len(read(tmp_path / f"traffic.{number}.jsonl")) for number in (1, 2)] == [1, 2]


@pytest.mark.parametrize("name", ["", "missing/traffic.jsonl", pytest.param("a" * 300, id="too long")])
def test_a_path_that_cannot_be_written_is_refused_at_the_start(tmp_path, name):
    with pytest.raises(UserError, match="--record"):
        start(tmp_path / name)


def test_a_recording_ends_at_its_size_limit(tmp_path, caplog):
    lines = record(tmp_path / "a", *[ended(tokens(40))] * 50, max_bytes=3000)
    assert 2500 < (tmp_path / "a").stat().st_size <= 3000 and len(lines) > 5
    assert "--record-max-mb" in caplog.text


def test_a_recording_that_was_cut_anywhere_keeps_its_whole_lines(tmp_path):
    path = tmp_path / "a"
    record(path, ended(tokens(40)), ended(tokens(40, 1)))
    data = path.read_bytes()
    for size in range(data.index(b"\n"), len(data) + 1):
        path.write_bytes(data[:size])
        assert len(read_trace(str(path)).requests) == (2 if size >= len(data) - 1 else 1)
    path.write_bytes(data[:-2] + b',"note":1} ')
    assert len(read_trace(str(path)).requests) == 2


def test_a_stuck_disk_costs_requests_and_neither_memory_nor_time(tmp_path, monkeypatch, caplog):
    unstuck, hash_blocks = threading.Event(), recorder_module.hash_blocks
    monkeypatch.setattr(recorder_module, "hash_blocks", lambda *args: unstuck.wait(20) and hash_blocks(*args))
    monkeypatch.setattr(recorder_module, "MAX_PENDING_BYTES", 50_000)
    recorder = start(tmp_path / "a")
    for _ in range(100):
        recorder(ended(tokens(1000)))
    unstuck.set()
    recorder.close()
    assert (len(read(recorder.path)), recorder.dropped) == (10, 90)
    assert "cannot keep up" in caplog.text


def test_a_full_disk_ends_the_recording_at_a_whole_line(tmp_path, monkeypatch, caplog):
    write = os.write

    def write_until_full(file, data):
        if os.fstat(file).st_size >= 500:
            raise OSError(28, "No space left on device")
        return write(file, data[:50])

    monkeypatch.setattr(recorder_module.os, "write", write_until_full)
    assert len(record(tmp_path / "a", *[ended(tokens(40))] * 5)) == 1
    assert "No space left" in caplog.text


async def test_traffic_to_outside_engines_is_recorded_too_except_for_counting_tokens(tmp_path):
    path = tmp_path / "traffic.jsonl"
    async with open_site(tmp_path, record=str(path), record_block_size=16) as site:
        await site.serve(1, "vllm")
        count = {"messages": [{"role": "user", "content": "Hello"}]}
        assert (await site.post("/v1/messages/count_tokens", count)).status == 200
        body = {"model": "m", "prompt": tokens(70), "max_tokens": 5}
        async with site.http.post("/v1/completions", json=body) as reply:
            length = (await reply.json())["usage"]["completion_tokens"]
        async with site.http.post("/v1/completions", json=body | {"stream": True}) as reply:
            await reply.read()
        await eventually(lambda: path.read_text().count("\n") >= 2)
    whole, streamed = read(path)
    assert whole["hash_ids"] == streamed["hash_ids"]
    assert {(line["input_length"], line["output_length"]) for line in (whole, streamed)} == {(70, length)}
    assert whole["first_token_ms"] is None and streamed["first_token_ms"] > 0
