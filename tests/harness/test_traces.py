import gzip
import itertools
import json
import random

import pytest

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


def test_an_unknown_workload_lists_the_generators(tmp_path):
    with pytest.raises(UserError, match="shared-prefix, chat, agents, bursts"):
        load_workload(str(tmp_path / "chat"))
    with pytest.raises(UserError, match="Is a directory"):
        load_workload(str(tmp_path))
