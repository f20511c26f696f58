import asyncio
import json

import pytest

from kvroute_protocols.errors import UserError
from tests.support.waiting import eventually

TEXTS = ["one", "two\u2028lines", "trés"]
LINES = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]
CLEAN = "\n".join(LINES) + "\n"


@pytest.fixture
def batch(tmp_path, start_input):
    async def start(content, **settings):
        (path := tmp_path / "in.jsonl").write_bytes(content)
        return await start_input(f"batch:{path}", **settings)

    return start


def records(folder):
    found = map(json.loads, (folder / "output.jsonl").read_bytes().splitlines())
    return sorted(found, key=lambda record: record["line"])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        ("\n" + CLEAN.replace("\n", "\n \t\n\n")).encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    ],
    ids=["clean", "no last newline", "BOM and CRLF", "CR", "blank lines", "UTF-16", "joined"],
)
async def test_a_file_gives_the_same_results_however_it_was_saved(batch, tmp_path, sent, content):
    await (await batch(content)).run()
    fields = ("text", "response", "tokens_in", "tokens_out", "finish_reason")
    assert [[record[name] for name in fields] for record in records(tmp_path)] == [
        [text, text, len(text.encode()), len(text.encode()), "stop"] for text in TEXTS
    ]
    assert {(request.sampling.temperature, request.sampling.max_tokens) for request in sent} == {(0.7, 8192)}


async def test_bad_lines_are_named_and_recorded_and_the_good_ones_run(batch, tmp_path):
    bad = [
        b"{",
        b'{"prompt": "a"}',
        b'{"text": 1}',
        b'{"text": "\xe9"}',
        b'{"text": "%b"}' % (b"x" * 200),
        b"x" * 2**21,
    ]
    content = b"\n".join([b'{"text": "first"}', b"", *bad, b'{"text": "last", "id": 7}'])
    with pytest.raises(UserError, match=r"6 of 8 lines failed \(line 3, 4, 5, 6, 7, 8\)"):
        await (await batch(content, workers={"context_length": 100}, http_body_limit_mb=1)).run()
    first, *failed, last = records(tmp_path)
    assert (first["response"], last["response"], last["line"]) == ("first", "last", 9)
    causes = ["truncated", "`text`", "Expected `str`", "not UTF-8", "maximum context length", "over 1 MiB"]
    for record, cause in zip(failed, causes, strict=True):
        assert cause in record["error"] and record["response"] is None


async def test_a_utf_16_file_that_was_cut_short_is_refused_by_name(batch):
    with pytest.raises(UserError, match=r"Cannot read the batch file.*truncated"):
        await batch(CLEAN.encode("utf-16")[:-1])


async def test_only_so_many_lines_run_at_once(batch, fleet, tmp_path):
    await (await batch(CLEAN.encode() * 10, workers={"echo_delay_ms": 1}, batch_concurrency=3)).run()
    running = [sum(t.placed_at_s <= s.placed_at_s < t.ended_at_s for t in fleet.traces) for s in fleet.traces]
    assert (max(running), len(records(tmp_path))) == (3, 30)


async def test_a_busy_fleet_slows_a_batch_and_fails_no_line(batch, tmp_path):
    await (await batch(CLEAN.encode(), active_prefill_tokens_threshold=0, workers={"echo_delay_ms": 5})).run()
    assert [record["response"] for record in records(tmp_path)] == TEXTS


async def test_the_template_supplies_the_model_and_the_limit(batch, fleet, tmp_path):
    (template := tmp_path / "t.json").write_text(
        '{"model": "late", "temperature": 0, "max_completion_tokens": 2}'
    )
    running = asyncio.create_task((await batch(CLEAN.encode(), template_file=str(template))).run())
    await fleet.add_workers(engine="echo", model_name="late", echo_delay_ms=0)
    await running
    first = records(tmp_path)[0]
    assert (first["response"], first["finish_reason"]) == ("on", "length")
    assert {trace.model for trace in fleet.traces} == {"late"}


async def test_a_small_pool_does_not_refuse_the_default_limit(batch, tmp_path):
    await (await batch(CLEAN.encode(), workers={"num_gpu_blocks": 8})).run()
    assert [record["response"] for record in records(tmp_path)] == TEXTS


async def test_an_interrupted_batch_keeps_its_finished_lines_and_stops_the_rest(batch, tmp_path):
    content = b'{"text": "a"}\n{"text": "%b"}' % (b"x" * 8000)
    running = asyncio.create_task((await batch(content, workers={"echo_delay_ms": 10})).run())
    await eventually(lambda: (tmp_path / "output.jsonl").exists() and records(tmp_path))
    running.cancel()
    await asyncio.wait([running])
    assert [record["response"] for record in records(tmp_path)] == ["a"]


async def test_files_that_cannot_be_a_batch_are_refused_and_left_alone(start_input, tmp_path):
    (tmp_path / "output.jsonl").write_text(CLEAN)
    (tmp_path / "link.jsonl").symlink_to("output.jsonl")
    (tmp_path / "blank.jsonl").write_text("\n\n")
    cases = {
        "output.jsonl": "Rename",
        "link.jsonl": "Rename",
        "blank.jsonl": "empty",
        "absent": "no batch file",
    }
    for name, words in cases.items():
        with pytest.raises(UserError, match=words):
            await start_input(f"batch:{tmp_path / name}")
    assert (tmp_path / "output.jsonl").read_text() == CLEAN


async def test_an_output_that_cannot_be_written_is_explained(batch, tmp_path):
    (tmp_path / "output.jsonl").mkdir()
    with pytest.raises(UserError, match="Cannot write"):
        await (await batch(CLEAN.encode())).run()
