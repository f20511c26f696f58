"""Trace files of every format. A file is read, or refused with a message for its user."""

import bz2
import gzip
import lzma
import math
import tempfile
from contextlib import suppress
from functools import partial

import msgspec

from kvroute_harness.lines import zstd
from kvroute_harness.traces.reader import read_trace
from kvroute_protocols.errors import UserError
from tests.compatibility.release import RELEASED

_RECORDING = (RELEASED / "recording.jsonl").read_bytes().splitlines()[:8]
_TABLES = (
    ("TIMESTAMP,ContextTokens,GeneratedTokens", "2024-05-10 18:15:4{0}.68,70{0},{0}"),
    ("TIMESTAMP,ContextTokens,GeneratedTokens", "1{0}/05/2024 6:15:4{0} PM +02:00,70{0},{0}"),
    ("TIMESTAMP,ContextTokens,GeneratedTokens", "1{0} May 2024 18:15:4{0} UTC,70{0},{0}"),
    ("Timestamp;Session ID;Elapsed time;Request tokens;Response tokens", '{0}.5;"s";2;70{0};{0}'),
    ("arrived_at\tnum_prefill_tokens\tnum_decode_tokens", "{0}e1\t70{0}\t{0}"),
)
# The usual preset of xz takes 94 MiB to compress, which would be held against the reader.
_PACKERS = (partial(gzip.compress, mtime=0), bz2.compress, partial(lzma.compress, preset=0), zstd.compress)
# What Mooncake's, AIPerf's and Bailian's formats add to a request's lengths.
_FIELDS = (
    lambda number: {"timestamp": 100 * number, "hash_ids": [0, number + 1]},
    lambda number: {"session_id": f"s{number % 2}", "delay": 5, "hash_ids": [str(number), f"h{number}"]},
    lambda number: {"timestamp": number / 8, "chat_id": number, "parent_chat_id": number - 1},
)


def run(mutator):
    rng = mutator.rng
    lines, encoding = _lines(rng)
    data = b"\n".join(mutator.sometimes(0.2, line, encoding) for line in lines) + b"\n"
    match rng.randrange(10):
        case 0:
            data = mutator.sometimes(0.5, rng.choice(_PACKERS)(data))
        case 1:
            data = mutator.sometimes(0.5, data.decode(errors="replace").encode("utf-16"))
        case 2:
            data = mutator.damage(data)
    with tempfile.NamedTemporaryFile() as file, suppress(UserError):
        file.write(data)
        file.flush()
        for request in read_trace(file.name, rng.choice((None, None, 512))).requests:
            assert request.input_length > 0 and request.output_length > 0, request
            assert 0 <= request.timestamp_ms < math.inf and 0 <= request.delay_ms < math.inf, request


def _lines(rng):
    if (kind := rng.randrange(4)) == 0:
        return _RECORDING, msgspec.json
    if kind == 1:
        header, row = rng.choice(_TABLES)
        return [line.encode() for line in (header, *map(row.format, range(6)))], None
    if kind == 2:
        return [msgspec.json.encode(_dynamo_line(number)) for number in range(6)], msgspec.json
    fields = rng.choice(_FIELDS)
    entries = [{"input_length": 900 - number, "output_length": 9} | fields(number) for number in range(6)]
    return [msgspec.json.encode(entry) for entry in entries], msgspec.json


def _dynamo_line(number):
    replay = {"trace_block_size": 512, "input_length": 900, "input_sequence_hashes": [2**63, number]}
    request = {
        "request_received_ms": 1000 * number,
        "total_time_ms": 5.5,
        "output_tokens": 9,
        "replay": replay,
    }
    record = {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "request": request}
    return {"timestamp": number, "event": record | {"agent_context": {"session_id": f"s{number % 2}"}}}
