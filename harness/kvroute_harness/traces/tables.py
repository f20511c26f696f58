"""Traces that are CSV tables of times and lengths. A table is known by the names of its columns."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from kvroute_harness.lines import bad_line
from kvroute_harness.traces.dates import DateColumn
from kvroute_harness.traces.entry import Entry, Numbered
from kvroute_router.observe.recorder import MAX_TOKENS

T = TypeVar("T")

_MIN_ROWS_TO_JUDGE = 20
# Three zeros after a point may be thousands.
_COUNT = re.compile(r"[0-9]{1,9}(?:\.00?|(?:\.[0-9]+)?[eE]\+?[0-9]{1,2})?")
_NUMBER = re.compile(r"[0-9]{1,15}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?")


def _tokens(cell: str) -> int:
    if not _COUNT.fullmatch(cell) or float(cell) % 1 or float(cell) > MAX_TOKENS:
        raise ValueError(f"a whole number up to {MAX_TOKENS}, in plain digits")
    return int(float(cell))


def _seconds(cell: str) -> float:
    """Return a number of seconds as milliseconds."""
    if not _NUMBER.fullmatch(cell):
        raise ValueError("a number such as 12.5")
    return 1000 * float(cell)


class TableFormat(msgspec.Struct, frozen=True):
    """The columns of one publisher's CSV traces."""

    name: str
    # The time of arrival, the prompt's tokens and the reply's.
    columns: tuple[str, str, str]
    # If not, its times are seconds.
    has_dates: bool = False
    session_column: str = "session_id"
    # The seconds until the reply's end.
    duration_column: str = ""


TABLE_FORMATS = (
    TableFormat("Azure", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), has_dates=True),
    TableFormat(
        "BurstGPT",
        ("Timestamp", "Request tokens", "Response tokens"),
        session_column="Session ID",
        duration_column="Elapsed time",
    ),
    TableFormat("Vidur", ("arrived_at", "num_prefill_tokens", "num_decode_tokens")),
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
    numbered, times, promptless = [], [], 0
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
            row = dict(zip(header.names, cells, strict=False))
            entry = _read_row(header.table, row)
        except (ValueError, csv.Error) as error:
            raise bad_line(path, number, f"{error}. Correct or remove the line.") from None
        if entry.input_length:
            numbered.append((number, entry))
            times.append(row.get(_normalize(header.table.columns[0]), ""))
        else:
            promptless += 1
    _set_times(path, header.table, numbered, times)
    if (
        header.table.has_dates
        and len(times) >= _MIN_ROWS_TO_JUDGE
        and not any(e.timestamp % 60_000 for _, e in numbered)
    ):
        warnings.append(
            "Its times have no seconds, as when a spreadsheet has cut them, so its requests come in bursts."
        )
    if promptless:
        warnings.append(f"{promptless:,} of its rows have no prompt tokens, and are left out.")
    return numbered


def _set_times(path: str, table: TableFormat, numbered: list[Numbered], cells: list[str]) -> None:
    """Give each entry the time in its cell. That comes last, since a later date may tell how to read one."""
    convert = DateColumn(cells).read_ms if table.has_dates else _seconds
    for (number, entry), cell in zip(numbered, cells, strict=True):
        try:
            entry.timestamp = _read_cell(table, table.columns[0], cell, convert)
        except ValueError as error:
            raise bad_line(path, number, f"{error}. Correct or remove the line.") from None


def _read_cell(table: TableFormat, column: str, cell: str, convert: Callable[[str], T]) -> T:
    try:
        return convert(cell)
    except ValueError as error:
        raise ValueError(f"`{column}` is {cell[:40]!r}, but {table.name}'s format has {error}") from None


def _read_row(table: TableFormat, row: dict[str, str]) -> Entry:
    """Return a row's lengths, session and duration. A row with no output counts as failed."""

    def read(column: str, convert: Callable[[str], T]) -> T:
        return _read_cell(table, column, row.get(_normalize(column), ""), convert)

    _, prompt, reply = table.columns
    entry = Entry(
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
