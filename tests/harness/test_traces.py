import bz2
import gzip
import io
import itertools
import json
import lzma
import random
import tarfile
from datetime import datetime, timedelta

import pytest

from kvroute.cli import main
from kvroute_harness.lines import zstd
from kvroute_harness.sources import load_workload
from kvroute_protocols.errors import UserError

LINES = [
    {"timestamp": 500, "input_length": 1100, "output_length": 7, "hash_ids": [10, 11, 12]},
    {"timestamp": 500, "input_length": 1024, "output_length": 3, "hash_ids": [10, 13]},
    {"timestamp": 500, "input_length": 1024, "output_length": 4, "hash_ids": [10, 13]},
    {"timestamp": 900, "input_length": 1600, "output_length": 0, "hash_ids": [10, 11, 14, 15]},
]


def text(lines=LINES):
    return "".join(json.dumps(line) + "\n" for line in lines)


@pytest.fixture
def load(tmp_path):
    def load(content, block_size=None):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_workload(str(path), block_size)

    return load


def test_a_trace_starts_at_zero_and_keeps_its_lengths_and_sharing(load):
    workload = load(text())
    assert [(r.timestamp_ms, r.input_length, r.output_length, r.hash_ids) for r in workload.requests] == [
        (0, 1100, 7, (0, 1, 2)),
        (0, 1024, 3, (0, 3)),
        (0, 1024, 4, (0, 3)),
        (400, 1600, 1, (0, 1, 4, 5)),
    ]
    assert workload.block_size == 512
    assert workload.hit_rate_ceiling() == (512 + 512 + 1024) / 4748


@pytest.mark.parametrize(
    "content",
    [
        text().encode("utf-8-sig"),
        text().encode("utf-16"),
        text(LINES[:2]).encode("utf-8-sig") + text(LINES[2:]).encode("utf-8-sig"),
        *(
            packer.compress(text(LINES[:1]).encode()) + packer.compress(text(LINES[1:]).encode())
            for packer in (gzip, bz2, lzma, zstd)
        ),
        gzip.compress(text().encode()),
        text().replace("\n", "\r\n"),
        text().replace("\n", "\r"),
        "\n \n" + text().replace("\n", "\n\t\r\n") + "  ",
        text().rstrip(),
        text(line | {"worker": "a", "block_size": "big", "outcome": "error", "version": 9} for line in LINES),
        text(line | {"score": float("nan")} for line in LINES),
        text(line | {"timestamp": line["timestamp"] + 1.7e12} for line in LINES),
        text(line | {"input_length": float(line["input_length"])} for line in LINES),
        text(line | {"hash_ids": [id_ + 2**63 for id_ in line["hash_ids"]]} for line in LINES),
        text(line | {"hash_ids": [str(id_) for id_ in line["hash_ids"]]} for line in LINES[:2])
        + text(LINES[2:]),
        *(text(random.Random(seed).sample(LINES, len(LINES))) for seed in range(4)),
    ],
    ids=itertools.count(),
)
def test_how_a_trace_was_saved_changes_nothing(load, content):
    assert load(content) == load(text())


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"input_length": 0}, "input_length"),
        ({"input_length": 1.5}, "input_length"),
        ({"input_length": 10**12}, "input_length"),
        ({"output_length": -1}, "output_length"),
        ({"output_length": None}, "output_length"),
        ({"timestamp": "noon"}, "timestamp"),
        ({"timestamp": "nan"}, "timestamp"),
        ({"timestamp": float("inf")}, "timestamp"),
        ({"hash_ids": [1, None]}, r"hash_ids\[1\]"),
        ({"hash_ids": [1]}, "hash_ids"),
        ({"hash_ids": [1, 2, 3]}, "hash_ids"),
        ({"kvroute_trace": 2}, "kvroute_trace"),
        ({"kvroute_trace": 1}, "block_size"),
        ({"kvroute_trace": 1, "block_size": 10**400}, "block_size"),
        ({"kvroute_trace": 1, "block_size": 512, "ended_ms": ""}, "ended_ms"),
        ({"kvroute_trace": 1, "block_size": 512, "ended_ms": 10**400}, "ended_ms"),
        ({"kvroute_trace": 1, "block_size": 512, "ended_ms": float("nan")}, "ended_ms"),
    ],
)
def test_a_bad_line_is_named_by_file_line_and_field(load, change, field):
    with pytest.raises(UserError, match=rf"trace\.jsonl, line 6: .*`{field}`"):
        load(text() + "\n" + text([LINES[1] | change]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text() + '{"timestamp": 1, "input_length": 5, "hash_ids": []}', "line 5: .*`output_length`"),
        (text() + '{"timestamp": 1, "inp', "line 5: it is not one whole JSON object"),
        (json.dumps(LINES), "line 1: it opens an array"),
        ("\n\n", "has no requests"),
        (gzip.compress(text().encode())[:-20], "Cannot read"),
        *((packer.compress(text().encode())[:-20], "Cannot read") for packer in (bz2, lzma, zstd)),
        *((packer.compress(b"")[:6] + b"damage" * 9, "Cannot read") for packer in (bz2, lzma, zstd)),
        (bytes(range(128, 256)), "line 1"),
    ],
    ids=itertools.count(),
)
def test_a_file_that_is_no_trace_says_why(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def test_the_block_size_is_inferred_or_given(load):
    line = {"timestamp": 0, "input_length": 650, "output_length": 1, "hash_ids": list(range(11))}
    assert load(text([line])).block_size == 64
    assert load(text([line]), 60).block_size == 60
    with pytest.raises(UserError, match=r"line 1: .*`hash_ids` has 11 ids"):
        load(text([line]), 512)


def test_a_failed_request_of_a_recording_asks_for_the_usual_length(load):
    recorded = {"kvroute_trace": 1, "block_size": 512, "outcome": "ok"}
    lines = [line | recorded for line in LINES[:3]] + [LINES[3] | recorded | {"outcome": "error"}]
    assert [request.output_length for request in load(text(lines)).requests] == [7, 3, 4, 4]


def bailian(scale=1):
    chats = [(7, -1, 0.25, [1]), (8, -1, 1.5, [2]), (9, 7, 7.332, [1, 3]), (10, 7, 9.0, [1, 4])]
    return [
        {"chat_id": chat, "parent_chat_id": parent, "timestamp": round(scale * at_s, 3), "hash_ids": ids}
        | {"input_length": 16 * len(ids), "output_length": 20, "type": "text", "turn": len(ids)}
        for chat, parent, at_s, ids in chats
    ]


@pytest.mark.parametrize("scale", [1, 1000], ids=["as published", "converted to milliseconds"])
def test_bailians_trace_counts_seconds_and_names_each_turns_parent(load, scale):
    workload = load(text(bailian(scale)))
    turns = [(r.timestamp_ms, r.session, r.delay_ms) for r in workload.requests]
    assert turns == [(0, 0, 0), (1250, 1, 0), (7082, 0, 7082), (8750, 2, 0)]
    assert (workload.block_size, workload.warnings) == (16, [])


@pytest.mark.parametrize(
    ("start", "gap", "warns"), [(0, 1.1, True), (1.7e9, 60, True), (0, 1100, False), (0, 0, False)]
)
def test_times_that_look_like_seconds_get_a_warning(load, start, gap, warns):
    workload = load(text(LINES[0] | {"timestamp": start + gap * number} for number in range(30)))
    assert ["count seconds" in warning for warning in workload.warnings] == [True] * warns


def test_a_trace_of_times_and_lengths_is_replayed_with_nothing_shared(tmp_path, capsys):
    path = tmp_path / "trace.jsonl"
    path.write_text(text({"timestamp": 1000 * n, "input_length": 2048, "output_length": 2} for n in range(5)))
    assert main(["simulate", str(path), "--json", "--policy", "latency,dynamo"]) == 0
    output = capsys.readouterr()
    for run in map(json.loads, output.out.splitlines()):
        assert (run["requests"], run["hit_rate"], run["errors"], len(run["warnings"])) == (5, 0, {}, 1)
    assert output.err.count("the hit rate is 0") == 1


def test_aiperfs_turns_of_only_new_tokens_get_their_history(load):
    def session(*lengths):
        return load(text({"session_id": "a", "input_length": n, "output_length": 100} for n in lengths), 100)

    added = session(1050, 200, 300)
    assert [(r.input_length, len(r.hash_ids)) for r in added.requests] == [(1050, 10), (1350, 13), (1750, 17)]
    assert added.hit_rate_ceiling() == (1000 + 1300) / 4150 and "as in AIPerf" in added.warnings[0]
    whole = session(1050, 1350)
    assert [r.input_length for r in whole.requests] == [1050, 1350] and "whole prompt" in whole.warnings[0]


AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE += "2023-11-16 23:59:59.7500000,374,44\n2023-11-17 00:00:01.25,90,7\n"


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.replace(".7500000", ".75+00:00").replace("00:00:01.25", "01:00:01.25+01:00"),
        AZURE.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        "Exported on Monday\n\n" + AZURE.replace(",", "\t").lower() + "\t\t\n",
        "Timestamp,Model,Request tokens,Response tokens\n5,GPT-4,374,44\n6.5,GPT-4,90,7\n",
        'arrived_at,num_prefill_tokens,num_decode_tokens\n"1.5",90.0,7\n0,3.74E+02,44\n',
    ],
    ids=itertools.count(),
)
def test_a_table_gives_times_in_its_own_unit_and_lengths(load, content):
    requests = load(content).requests
    assert [(r.timestamp_ms, r.input_length, r.output_length) for r in requests] == [
        (0, 374, 44),
        (1500, 90, 7),
    ]


def azure(*times):
    return "TIMESTAMP;ContextTokens;GeneratedTokens\n" + "".join(f"{time};374;44\n" for time in times)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y/%m/%d %H:%M:%S.%f",
        "%d %b %Y %H:%M:%S.%f",
        "%d.%m.%Y %H:%M:%S,%f",
        "%d/%m/%Y %H:%M:%S.%f",
        "%m/%d/%Y %I:%M:%S.%f %p",
        "%m/%d/%y %H:%M:%S.%f",
        "%H:%M:%S.%f %d-%m-%Y",
        "%A, %B %d, %Y %H:%M:%S.%f UTC",
        "%a, %d %b %Y %H:%M:%S.%f +0100",
    ],
)
def test_dates_that_can_be_read_in_one_way_give_what_iso_dates_do(load, spelling):
    # Only the last row tells the day from the month.
    times = [datetime(2023, 11, 30, 23, 59, 59, 750_000) + timedelta(days=days) for days in (2, 3, 12.6, 13)]
    assert load(azure(*(time.strftime(spelling) for time in times))) == load(azure(*times))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (
            ["01/02/2024 10:00", "03/02/2024 10:00"],
            "line 2: .*no row tells if this is 2024-01-02 or 2024-02-01",
        ),
        (["16/11/23 10:00"], "line 2: .*2016-11-23 or 2023-11-16"),
        (["13/02/2024 10:00", "02/13/2024 10:00"], "line 3: .*order of the other rows"),
        *(
            ([time], "line 2: .*clear day, month and year")
            for time in ("18:15:46", "16 Nov 18:15", "1 2 2024")
        ),
        *(
            ([time], "line 2: .*a time such as")
            for time in ("16 Nov 2023 18:15 CST", "9" * 50, "", "x" * 999)
        ),
    ],
    ids=itertools.count(),
)
def test_dates_that_need_a_guess_are_refused(load, times, message):
    with pytest.raises(UserError, match=message):
        load(azure(*times))


@pytest.mark.parametrize(("seconds", "warns"), [("", True), (":01", False)])
def test_times_whose_seconds_were_cut_get_a_warning(load, seconds, warns):
    workload = load(azure(*(f"11/16/2023 18:1{n // 10}{seconds}" for n in range(30))))
    assert any("no seconds" in warning for warning in workload.warnings) == warns


def dynamo_record(at_ms, tokens, hashes, *, schema="dynamo.request.trace.v1", context=None, **changes):
    """With the fields of `RequestTraceRecord` in Dynamo's source."""
    replay = {
        "trace_block_size": 64,
        "input_length": tokens,
        "input_sequence_hashes": [2**63 + n for n in hashes],
    }
    request = {"request_id": f"r{at_ms}", "request_received_ms": 1_790_000_000_000 + at_ms, "replay": replay}
    request = {name: value for name, value in (request | {"output_tokens": 20} | changes).items() if value}
    record = {"schema": schema, "event_type": "request_end", "event_time_unix_ms": 1_790_000_000_400 + at_ms}
    return record | {"request": request} | ({"agent_context": context} if context else {})


DYNAMO = [
    dynamo_record(100, 70, [8, 9]),
    dynamo_record(0, 200, [1, 2, 3, 4]),
    dynamo_record(900, 256, [1, 2, 3, 5]),
]
PAYLOAD = {"schema": "dynamo.request.trace.v1", "event_type": "request_payload", "payload": {"messages": []}}


def turns_of(workload):
    return [
        (r.timestamp_ms, r.input_length, r.output_length, r.session, r.delay_ms) for r in workload.requests
    ]


@pytest.mark.parametrize(
    "content",
    [
        text(DYNAMO),
        b"".join(gzip.compress(text([{"timestamp": 400, "event": each}]).encode()) for each in DYNAMO),
        text([PAYLOAD, *DYNAMO, PAYLOAD | {"event_type": "tool_end", "tool": {"output_tokens": 5}}]),
    ],
    ids=["bare", "as the file sink writes it", "among other records"],
)
def test_dynamos_trace_has_arrivals_lengths_prefixes_and_sessions(load, content):
    workload = load(content)
    assert turns_of(workload) == [(0, 200, 20, 0, 0), (100, 70, 20, 1, 0), (900, 256, 20, 0, 500)]
    assert (workload.block_size, workload.hit_rate_ceiling(), workload.warnings) == (64, 192 / 526, [])


def test_dynamos_sessions_and_what_it_left_out_are_heeded(load):
    old = {"schema": "dynamo.agent.trace.v1", "replay": None, "input_tokens": 90}
    workload = load(
        text(
            [
                dynamo_record(0, 64, [1], context={"session_id": "a"}, total_time_ms=250.0, model="x"),
                dynamo_record(1000, 64, [2], context={"session_id": "a"}, output_tokens=None, model="y"),
                dynamo_record(2000, 0, [], context={"session_id": "a", "trajectory_id": "b"}, **old),
                dynamo_record(3000, 64, [3], request_received_ms=None, total_time_ms=100.0),
                dynamo_record(4000, 0, [], replay=None),
            ]
        )
    )
    assert turns_of(workload) == [
        (0, 64, 20, 0, 0),
        (1000, 64, 20, 0, 750),
        (2000, 90, 20, 1, 0),
        (3300, 64, 20, 2, 0),
    ]
    assert "1 of its requests have no prompt" in workload.warnings[0] and "2 models" in workload.warnings[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text([PAYLOAD]), "a trace of Dynamo's, but has no `request_end`"),
        (text(DYNAMO).replace("v1", "v2"), "line 1: `schema` is 'dynamo.request.trace.v2', but of Dynamo's"),
        (
            text(DYNAMO).replace(": 64", ": 32", 1),
            "line 2: `trace_block_size` is 64, but that of earlier lines is 32",
        ),
        (text([dynamo_record(0, 64, [1, 2])]), "line 1: its 2 `input_sequence_hashes` are too many"),
        (
            text([dynamo_record(0, 64, [1], request_received_ms=None)]),
            "line 1: it has no `request_received_ms`",
        ),
    ],
    ids=itertools.count(),
)
def test_a_trace_of_dynamos_that_cannot_be_replayed_says_why(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


@pytest.mark.parametrize("content", [text(), text(DYNAMO), "Title\n" + AZURE], ids=itertools.count())
def test_a_trace_in_a_tar_archive_is_refused_by_name(load, content):
    member, packed = tarfile.TarInfo("trace"), io.BytesIO()
    member.size = len(content)
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content.encode()))
    with pytest.raises(UserError, match="is a tar archive"):
        load(packed.getvalue())


def test_burstgpt_has_sessions_and_failures(load):
    workload = load(
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "100.0,a,4,GPT-4,900,40,940,Conversation log\n101.0,,0,ChatGPT,0,0,0,API log\n"
        "102.0,,1,ChatGPT,50,0,50,API log\n110.0,a,2,GPT-4,300,40,340,Conversation log\n"
    )
    turns = [(r.session, r.delay_ms, r.input_length, r.output_length) for r in workload.requests]
    assert turns == [(0, 0, 900, 40), (None, 0, 50, 40), (0, 6000, 300, 40)]
    assert "1 of its rows have no prompt" in workload.warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AZURE.replace("2023-11-17", "11/17/2023"), "line 3: `TIMESTAMP` is '11/17/2023"),
        (AZURE.replace("374", "1.000"), "line 2: `ContextTokens` is '1.000'"),
        (AZURE.replace("374", "1,374"), "line 2: it has 4 cells"),
        ("time,prompt,reply\n1,2,3\n", "none of the known headers.*ContextTokens"),
        (
            json.dumps([{"id": "a", "conversations": [{"from": "human", "value": "Hi"}]}], indent=2),
            "ShareGPT",
        ),
        (json.dumps({"id": "a", "block_size": 64, "hash_id_scope": "local", "requests": []}), "WEKA"),
        (text([{"timestamp": 0, "text_input": "Hi", "output_length": 5}]), "AIPerf"),
        (text([{"custom_id": "a", "body": {"messages": []}}]), "OpenAI's batch"),
        (text([{"messages": []}]), "holds text and no token counts"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PAR1\x15\x04\xff", "Parquet"),
    ],
    ids=itertools.count(),
)
def test_what_cannot_be_read_rightly_is_refused_by_name(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


def test_recordings_under_different_keys_do_not_join_silently(load):
    lines = [line | {"kvroute_trace": 1, "block_size": 512, "key_id": "a"} for line in LINES]
    assert not load(text(lines)).warnings
    assert "--record-key" in load(text([*lines, lines[0] | {"key_id": "b"}])).warnings[0]


def test_an_unknown_workload_lists_the_generators(tmp_path):
    with pytest.raises(UserError, match="shared-prefix, chat, agents, bursts"):
        load_workload(str(tmp_path / "chat"))
    with pytest.raises(UserError, match="Is a directory"):
        load_workload(str(tmp_path))
