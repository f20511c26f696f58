"""Dynamo's request traces: a JSON record on each line, bare or in the `event` of a file sink's line."""

import re
from collections.abc import Iterable
from typing import Annotated

import msgspec

from kvroute_harness.lines import bad_line, decode_line
from kvroute_harness.traces.entry import Entry, Milliseconds, Numbered
from kvroute_protocols.errors import UserError
from kvroute_router.observe.recorder import MAX_TOKENS

# The second is the first's name up to Dynamo 1.2.
_SCHEMAS = ("dynamo.request.trace.v1", "dynamo.agent.trace.v1")
_MARK = re.compile(r'"schema"\s*:\s*"dynamo\.|"input_sequence_hashes"\s*:')
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _Replay(msgspec.Struct):
    """A prompt's length and block hashes, from which it can be replayed."""

    trace_block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    input_length: _Tokens
    # One for each block, the last partial one included. Each stands for all the tokens up to its end.
    input_sequence_hashes: tuple[int, ...]


class _Request(msgspec.Struct):
    """Dynamo leaves out whatever it did not record."""

    model: str | None = None
    request_received_ms: Milliseconds | None = None
    total_time_ms: Milliseconds | None = None
    input_tokens: _Tokens | None = None
    output_tokens: _Tokens | None = None
    replay: _Replay | None = None


class _AgentContext(msgspec.Struct):
    """In older records a session has several agents, and one of the other ids names each."""

    trajectory_id: str | None = None
    program_id: str | None = None
    session_id: str | None = None


class _Record(msgspec.Struct):
    """One line of a trace, which may wrap the real record in `event`."""

    schema: str | None = None
    event_type: str | None = None
    event_time_unix_ms: Milliseconds | None = None
    agent_context: _AgentContext | None = None
    request: _Request | None = None
    event: "_Record | None" = None


def is_dynamo_trace(head: str) -> bool:
    return bool(_MARK.search(head))


def read_dynamo_trace(
    path: str, lines: Iterable[tuple[int, str]], block_size: int | None, warnings: list[str]
) -> tuple[list[Numbered], int | None]:
    """Return an entry for each request that ended, and the size of their blocks."""
    decoder, source = msgspec.json.Decoder(_Record, strict=False), "--trace-block-size"
    numbered, models, promptless = [], set(), 0
    for number, text in lines:
        line = decode_line(decoder, path, number, text)
        record = line.event or line
        if record.schema not in _SCHEMAS:
            problem = f"`schema` is {str(record.schema)[:60]!r}, but of Dynamo's traces this kvroute reads"
            raise bad_line(path, number, f"{problem} {' and '.join(_SCHEMAS)}.")
        if record.event_type != "request_end":
            continue
        request = record.request or _Request()
        if replay := request.replay:
            if block_size is None:
                block_size, source = replay.trace_block_size, "that of earlier lines"
            if replay.trace_block_size != block_size:
                problem = f"`trace_block_size` is {replay.trace_block_size}, but {source} is {block_size}."
                raise bad_line(path, number, problem)
        try:
            entry = _read_request(record, request)
        except ValueError as error:
            raise bad_line(path, number, f"{error}. Correct or remove the line.") from None
        if entry.input_length:
            numbered.append((number, entry))
            models.add(request.model)
        else:
            promptless += 1
    if not numbered:
        raise UserError(
            f"{path} is a trace of Dynamo's, but has no `request_end` record with a prompt's length. "
            "Capture it with request_end among DYN_REQUEST_TRACE_RECORDS."
        )
    if promptless:
        warnings.append(f"{promptless:,} of its requests have no prompt tokens, and are left out.")
    if len(models := models - {None}) > 1:
        warnings.append(f"It has requests for {len(models)} models, which are replayed as if for one.")
    return numbered, block_size


def _read_request(record: _Record, request: _Request) -> Entry:
    """Return a record's request as an entry. One with no output counts as failed."""
    start_ms, end_ms, took_ms = request.request_received_ms, record.event_time_unix_ms, request.total_time_ms
    if start_ms is None:
        if end_ms is None or took_ms is None:
            raise ValueError("it has no `request_received_ms`")
        start_ms = max(0.0, end_ms - took_ms)
    replay, context = request.replay, record.agent_context or _AgentContext()
    if replay and (count := len(replay.input_sequence_hashes)) > -(
        -replay.input_length // replay.trace_block_size
    ):
        raise ValueError(f"its {count} `input_sequence_hashes` are too many for its `input_length`")
    return Entry(
        timestamp=start_ms,
        input_length=replay.input_length if replay else request.input_tokens or 0,
        output_length=request.output_tokens or 0,
        hash_ids=replay.input_sequence_hashes if replay else None,
        session_id=context.trajectory_id or context.program_id or context.session_id,
        outcome=None if request.output_tokens else "error",
        ended_ms=max(0.0, (end_ms or start_ms) - start_ms) if took_ms is None else took_ms,
    )
