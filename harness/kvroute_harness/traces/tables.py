"""Traces that are CSV tables of times and lengths. A table is known by the names of its columns."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import TypeVar

import msgspec

from kvroute_harness.lines import bad_line
from kvroute_harness.traces.entry import Entry, Numbered
from kvroute_router.observe.recorder import MAX_TOKENS

T = TypeVar("T")

# Three zeros after a point may be thousands.
_COUNT = re.compile(r"[0-9]{1,9}(?:\.00?|(?:\.[0-9]+)?[eE]\+?[0-9]{1,2})?")
_NUMBER = re.compile(r"[0-9]{1,15}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?")


def _tokens(cell: str) -> int:
    if not _COUNT.fullmatch(cell) or float(cell) % 1 or float(cell) > MAX_TOKENS:
        raise ValueError(f"a whole number up to {MAX_TOKENS}, in plain digits")
    return int(float(cell))


def _milliseconds(cell: str) -> float:
    if not _NUMBER.fullmatch(cell):
        raise ValueError("a number such as 12.5")
    return float(cell)


def _seconds(cell: str) -> float:
    return 1000 * _milliseconds(cell)


def _date(cell: str) -> float:
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        raise ValueError("a time such as 2024-05-10 18:15:46.68") from None
    return 1000 * moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class TableFormat(msgspec.Struct, frozen=True):
    """The columns of one publisher's CSV traces."""

    name: str
    # The time of arrival, the prompt's tokens and the reply's.
    columns: tuple[str, str, str]
    read_time_ms: Callable[[str], float]
    session_column: str = "session_id"
    # The seconds until the reply's end.
    duration_column: str = ""


TABLE_FORMATS = (
    TableFormat("Azure", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), _date),
    TableFormat(
        "BurstGPT", ("Timestamp", "Request tokens", "Response tokens"), _seconds, "Session ID", "Elapsed time"
    ),
    TableFormat("Vidur", ("arrived_at", "num_prefill_tokens", "num_decode_tokens"), _seconds),
)


class Header(msgspec.Struct, frozen=True):
    """A table's header line, and the format that it shows."""

    number: int
    table: TableFormat
    delimiter: str
    names: list[str]


def find_header(head: Sequence[tuple[int, str]]) -> Header | None:
    """Return the first of these lines that is a known format's header. A title may stand above it."""
    for number, text in head:
        for delimiter in ",;\t":
            names = [_normalize(name) for name in text.split(delimiter)]
            for table in TABLE_FORMATS:
                if all(_normalize(column) in names for column in table.columns):
                    return Header(number, table, delimiter, names)
    return None


def read_table(
    path: str, header: Header, lines: Iterable[tuple[int, str]], warnings: list[str]
) -> list[Numbered]:
    """Return an entry for each row below the header. A row with no prompt tokens is left out."""
    numbered, promptless = [], 0
    for number, text in lines:
        if number <= header.number:
            continue
        try:
            cells = [
                cell.strip()
                for cell in next(csv.reader([text], delimiter=header.delimiter, skipinitialspace=True))
            ]
            # Files that were joined repeat the header.
            if not any(cells) or _normalize(cells[0]) == header.names[0] != "":
                continue
            if any(cells[len(header.names) :]):
                raise ValueError(f"it has {len(cells)} cells, but the header has {len(header.names)}")
            entry = _read_row(header.table, dict(zip(header.names, cells, strict=False)))
        except (ValueError, csv.Error) as error:
            raise bad_line(path, number, f"{error}. Correct or remove the line.") from None
        if entry.input_length:
            numbered.append((number, entry))
        else:
            promptless += 1
    if promptless:
        warnings.append(f"{promptless:,} of its rows have no prompt tokens, and are left out.")
    return numbered


def _read_row(table: TableFormat, row: dict[str, str]) -> Entry:
    def read(column: str, convert: Callable[[str], T]) -> T:
        cell = row.get(_normalize(column), "")
        try:
            return convert(cell)
        except ValueError as error:
            raise ValueError(f"`{column}` is {cell[:40]!r}, but {table.name}'s format has {error}") from None

    time, prompt, reply = table.columns
    entry = Entry(
        timestamp=read(time, table.read_time_ms),
        input_length=read(prompt, _tokens),
        output_length=read(reply, _tokens),
        session_id=row.get(_normalize(table.session_column)) or None,
    )
    if not entry.output_length:
        entry.outcome = "error"
    if table.duration_column and row.get(_normalize(table.duration_column)):
        entry.ended_ms = read(table.duration_column, _seconds)
    return entry


def _normalize(name: str) -> str:
    return name.strip().strip('"').strip().lower().replace("_", "").replace(" ", "")
