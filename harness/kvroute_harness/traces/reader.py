"""Reads a trace of any known format as a workload."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

from kvroute_harness.lines import bad_line, read_lines
from kvroute_harness.traces.dynamo import is_dynamo_trace, read_dynamo_trace
from kvroute_harness.traces.entry import NO_TIMESTAMP, Entry, Numbered
from kvroute_harness.traces.foreign import is_archive, refuse_if_foreign
from kvroute_harness.traces.json_lines import read_json_lines
from kvroute_harness.traces.sessions import add_histories, find_sessions, follow_ups
from kvroute_harness.traces.tables import find_header, read_table
from kvroute_harness.workload import MOONCAKE_BLOCK_SIZE, TraceRequest, Workload
from kvroute_protocols.errors import UserError
from kvroute_router.observe.recorder import MAX_TOKENS

MAX_LINES = 5_000_000
# Tried in this order for a trace that does not state its own.
_USUAL_BLOCK_SIZES = (MOONCAKE_BLOCK_SIZE, 256, 128, 64, 32, 16, 1024)
_HEAD_LINES, _HEAD_LINE_CHARS = 50, 2**16


def trace_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield a trace's lines with their numbers, up to the limit of MAX_LINES."""
    for count, (number, text) in enumerate(read_lines(path)):
        if count == MAX_LINES:
            raise bad_line(path, number, f"a trace may have {MAX_LINES} lines. Keep a part, as `head` does.")
        yield number, text


def read_trace(path: str, block_size: int | None = None) -> Workload:
    """Read a trace. Time starts at its first request, and lines that all have times may be in any order."""
    warnings: list[str] = []
    lines = trace_lines(path)
    head = list(itertools.islice(lines, _HEAD_LINES))
    starts = [(number, text[:_HEAD_LINE_CHARS]) for number, text in head]
    opening = "".join(text for _, text in starts)
    if is_archive(opening):
        # The lines of a file inside it may look like a trace's.
        refuse_if_foreign(path, opening)
    header, is_dynamos = None, is_dynamo_trace(opening)
    if is_dynamos:
        numbered, block_size = read_dynamo_trace(path, itertools.chain(head, lines), block_size, warnings)
    elif header := find_header(starts):
        numbered = read_table(path, header, itertools.chain(head, lines), warnings)
    else:
        try:
            numbered = read_json_lines(path, itertools.chain(head, lines), warnings)
        except UserError:
            refuse_if_foreign(path, opening)
            raise
    if not numbered:
        raise UserError(f"{path} has no requests. A trace has one on each line.")
    block_size = _check_block_size(path, numbered, block_size)
    entries = [entry for _, entry in numbered]
    if has_timestamps := all(entry.timestamp != NO_TIMESTAMP for entry in entries):
        entries.sort(key=_order)
    if is_dynamos or all(entry.is_recorded for entry in entries):
        find_sessions(entries, block_size)
    pairs = follow_ups(entries)
    for before, turn in pairs:
        if turn.delay is None and has_timestamps:
            turn.delay = max(0.0, turn.timestamp - before.timestamp - (before.ended_ms or 0))
    if not header and not is_dynamos and entries[0].chat_id is None:
        try:
            add_histories(pairs, block_size, warnings)
        except ValueError as error:
            raise UserError(f"{path}: {error}.") from None
    if not any(entry.hash_ids for entry in entries):
        warnings.append("It does not say which prompts share a prefix, so none does, and the hit rate is 0.")
    return Workload(
        name=Path(path).name,
        requests=_requests(entries, has_timestamps),
        block_size=block_size,
        has_timestamps=has_timestamps,
        warnings=[f"{Path(path).name}: {text}" for text in warnings],
    )


def _requests(entries: list[Entry], has_timestamps: bool) -> list[TraceRequest]:
    """Return the entries as requests, with times from 0 and with blocks and sessions renumbered."""
    # A request that failed had no chance to show its length, but is part of the demand.
    served = [entry.output_length for entry in entries if entry.outcome != "error"]
    usual_length = statistics.median_low(served) if served else 1
    numbers: dict[int | str, int] = {}
    sessions: dict[int | str, int] = {}
    return [
        TraceRequest(
            timestamp_ms=entry.timestamp - entries[0].timestamp if has_timestamps else 0.0,
            session=None
            if entry.session_id is None
            else sessions.setdefault(entry.session_id, len(sessions)),
            delay_ms=entry.delay or 0.0,
            input_length=entry.input_length,
            output_length=max(1, entry.output_length, usual_length if entry.outcome == "error" else 0),
            hash_ids=tuple([numbers.setdefault(hash_id, len(numbers)) for hash_id in entry.hash_ids or ()]),
            streamed=not (entry.outcome == "ok" and entry.ended_ms and entry.first_token_ms is None),
        )
        for entry in entries
    ]


def _order(entry: Entry) -> tuple[float, int, str, int, int]:
    # Published traces number their blocks as they appear, so the last id nearly keeps their order.
    last_id = entry.hash_ids[-1] if entry.hash_ids else 0
    rank = last_id if isinstance(last_id, int) else 0
    return entry.timestamp, rank, str(entry.hash_ids), entry.input_length, entry.output_length


def _check_block_size(path: str, numbered: list[Numbered], given: int | None) -> int:
    """Return the tokens per hash id, as given, stated or inferred. Raise if a line does not fit it."""

    def misfits(size: int) -> list[Numbered]:
        return [
            (number, entry)
            for number, entry in numbered
            if (count := len(entry.hash_ids or ())) > -(-entry.input_length // size)
            or (not given and 0 < count < entry.input_length // size)
        ]

    stated = given
    for number, entry in numbered:
        if entry.is_recorded:
            if not isinstance(entry.block_size, int) or not 1 <= entry.block_size <= MAX_TOKENS:
                raise bad_line(path, number, "the field `block_size` must be a whole number of tokens.")
            if stated not in (None, entry.block_size):
                source = "--trace-block-size" if given else "that of earlier lines"
                raise bad_line(path, number, f"`block_size` is {entry.block_size}, but {source} is {stated}.")
            stated = entry.block_size
    size = stated or min(_USUAL_BLOCK_SIZES, key=lambda size: len(misfits(size)))
    if wrong := misfits(size):
        number, entry = wrong[0]
        raise bad_line(
            path,
            number,
            f"the field `hash_ids` has {len(entry.hash_ids or ())} ids, but an `input_length` of "
            f"{entry.input_length} is {-(-entry.input_length // size)} blocks of {size} tokens. "
            "Correct the line, or give --trace-block-size.",
        )
    return size
