"""Traces in Mooncake's format, of which the router's recordings are one kind."""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from kvroute_harness.lines import bad_line, decode_line, read_lines
from kvroute_harness.workload import MOONCAKE_BLOCK_SIZE, TraceRequest, Workload
from kvroute_protocols.errors import UserError
from kvroute_router.observe.recorder import FORMAT_VERSION, MAX_TOKENS

MAX_REQUESTS = 5_000_000
# Tried in this order for a trace that does not state its own.
_USUAL_BLOCK_SIZES = (MOONCAKE_BLOCK_SIZE, 256, 128, 64, 32, 16, 1024)
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,80}")
_NO_TIMESTAMP = -1.0
_RECORDED_LINE_START = '{"kvroute_trace":'


class TraceLine(msgspec.Struct, kw_only=True, gc=False):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    kvroute_trace: int | None = None


class _WorkloadLine(TraceLine, kw_only=True, gc=False):
    # A turn of a session may have none.
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)] = _NO_TIMESTAMP
    hash_ids: tuple[int | str, ...]
    session_id: int | str | None = None
    delay: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None
    # Read only in a recording, since another trace may use these names for anything.
    block_size: Any = None
    outcome: Any = None

    def __post_init__(self) -> None:
        if self.timestamp == _NO_TIMESTAMP and self.session_id is None:
            raise ValueError("it has neither a `timestamp` nor a `session_id`")
        if str in map(type, self.hash_ids):
            self.hash_ids = tuple(
                int(id_) if _WHOLE_NUMBER.fullmatch(str(id_)) else id_ for id_ in self.hash_ids
            )


L = TypeVar("L", bound=TraceLine)


def read_trace_lines(path: str, line_type: type[L]) -> Iterator[tuple[int, L]]:
    decoder = msgspec.json.Decoder(line_type, strict=False)
    for count, (number, text) in enumerate(read_lines(path)):
        if count == MAX_REQUESTS:
            raise bad_line(path, number, f"a trace may have {MAX_REQUESTS} requests. Split the file.")
        if count and _is_cut_recording(text):
            return
        line = decode_line(decoder, path, number, text)
        if line.kvroute_trace not in (None, FORMAT_VERSION):
            problem = f"`kvroute_trace` is {line.kvroute_trace}, but this kvroute reads {FORMAT_VERSION}."
            raise bad_line(path, number, f"{problem} Upgrade it.")
        yield number, line


def read_trace(path: str, block_size: int | None = None) -> Workload:
    """Time starts at the first request. If every line has a time, their order has no effect."""
    numbered = list(read_trace_lines(path, _WorkloadLine))
    if not numbered:
        raise UserError(f"{path} has no requests. A trace has one JSON object on each line.")
    block_size = _check_block_size(path, numbered, block_size)
    lines = [line for _, line in numbered]
    if has_timestamps := all(line.timestamp != _NO_TIMESTAMP for line in lines):
        lines.sort(key=_order)
    # A request that failed had no chance to show its length, but is part of the demand.
    served = [line.output_length for line in lines if not _failed(line)]
    usual_length = statistics.median_low(served) if served else 1
    numbers: dict[int | str, int] = {}
    sessions: dict[int | str, int] = {}
    requests = [
        TraceRequest(
            timestamp_ms=line.timestamp - lines[0].timestamp if has_timestamps else 0.0,
            session=None if line.session_id is None else sessions.setdefault(line.session_id, len(sessions)),
            delay_ms=line.delay or 0.0,
            input_length=line.input_length,
            output_length=max(1, line.output_length, usual_length if _failed(line) else 0),
            hash_ids=tuple([numbers.setdefault(hash_id, len(numbers)) for hash_id in line.hash_ids]),
        )
        for line in lines
    ]
    return Workload(
        name=Path(path).name, requests=requests, block_size=block_size, has_timestamps=has_timestamps
    )


def _is_cut_recording(text: str) -> bool:
    """What a crash, or reading during a write, leaves at the end."""
    size = len(_RECORDED_LINE_START)
    return not text.rstrip(" \t").endswith(("\n", "}")) and _RECORDED_LINE_START.startswith(text[:size])


def _failed(line: _WorkloadLine) -> bool:
    return line.kvroute_trace is not None and line.outcome == "error"


def _order(line: _WorkloadLine) -> tuple[float, int, str, int, int]:
    # Published traces number their blocks as they appear, so the last id nearly keeps their order.
    last_id = line.hash_ids[-1] if line.hash_ids else 0
    rank = last_id if isinstance(last_id, int) else 0
    return line.timestamp, rank, str(line.hash_ids), line.input_length, line.output_length


def _check_block_size(path: str, numbered: list[tuple[int, _WorkloadLine]], given: int | None) -> int:
    def misfits(size: int) -> list[tuple[int, _WorkloadLine]]:
        return [
            (number, line)
            for number, line in numbered
            if len(line.hash_ids) > -(-line.input_length // size)
            or (not given and 0 < len(line.hash_ids) < line.input_length // size)
        ]

    stated = given
    for number, line in numbered:
        if line.kvroute_trace is not None:
            if not isinstance(line.block_size, int) or line.block_size < 1:
                raise bad_line(path, number, "the field `block_size` must be a whole number above 0.")
            if stated not in (None, line.block_size):
                source = "--trace-block-size" if given else "that of earlier lines"
                raise bad_line(path, number, f"`block_size` is {line.block_size}, but {source} is {stated}.")
            stated = line.block_size
    size = stated or min(_USUAL_BLOCK_SIZES, key=lambda size: len(misfits(size)))
    if wrong := misfits(size):
        number, line = wrong[0]
        raise bad_line(
            path,
            number,
            f"the field `hash_ids` has {len(line.hash_ids)} ids, but an `input_length` of "
            f"{line.input_length} is {-(-line.input_length // size)} blocks of {size} tokens. "
            "Correct the line, or give --trace-block-size.",
        )
    return size
