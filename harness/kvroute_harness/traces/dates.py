"""A table's column of dates, in any spelling that can be read in only one way."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime

from dateutil import parser

_MAX_CHARS = 100
_NUMERIC_DATE = re.compile(r"(?<![\d:.])(\d{1,4})([-/.])(\d{1,2})\2(\d{1,4})(?!\d)")
# For each order in use, the places of the year, the month and the day.
_ORDERS = ((0, 1, 2), (2, 1, 0), (2, 0, 1))
_EXAMPLE = "a time such as 2024-05-10 18:15:46.68"


class DateColumn:
    """Reads the cells of one column. All of them together tell whether the day or the month comes first."""

    def __init__(self, cells: Iterable[str]) -> None:
        self._orders = set(_ORDERS)
        for spelling in dict.fromkeys(found[0] for cell in cells if (found := _find_numeric_date(cell))):
            # A cell that contradicts those above it is refused when it is read.
            self._orders = {order for order in self._orders if _as_date(spelling, order)} or self._orders
        self._dates: dict[str, date] = {}

    def read_ms(self, cell: str) -> float:
        """Return a cell's Unix time, or raise ValueError with what it should have been."""
        try:
            moment = datetime.fromisoformat(cell)
        except ValueError:
            moment = self._parse(cell)
        return 1000 * moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def _parse(self, cell: str) -> datetime:
        """Return the moment that a cell names. Raise ValueError unless it has exactly one reading."""
        if found := _find_numeric_date(cell):
            cell = cell.replace(found[0], self._date(found[0]).isoformat(), 1)
        readings: set[datetime] = set()
        # The parser guesses what is open or missing, so it is given two sets of guesses that must agree.
        for is_other in (False,) if found else (False, True):
            default = datetime(1 + is_other, 1 + 2 * is_other, 1 + is_other)
            guesses = {"default": default, "dayfirst": is_other, "yearfirst": is_other}
            try:
                readings.add(parser.parse(cell[: _MAX_CHARS + 1], tzinfos=_utc_offset_s, **guesses))
            except (ValueError, ArithmeticError):
                raise ValueError(_EXAMPLE) from None
        if len(readings) > 1 or len(cell) > _MAX_CHARS:
            raise ValueError(f"{_EXAMPLE}, with a clear day, month and year")
        return readings.pop()

    def _date(self, spelling: str) -> date:
        """Return the day that a numeric date names, in the orders that all rows allow."""
        if spelling not in self._dates:
            readings = sorted({day for order in self._orders if (day := _as_date(spelling, order))})
            if not readings:
                raise ValueError(f"{_EXAMPLE}, with its day, month and year in the order of the other rows")
            if len(readings) > 1:
                raise ValueError(f"{_EXAMPLE}, and no row tells if this is {readings[0]} or {readings[1]}")
            self._dates[spelling] = readings[0]
        return self._dates[spelling]


def _find_numeric_date(cell: str) -> re.Match[str] | None:
    return _NUMERIC_DATE.search(cell, 0, _MAX_CHARS)


def _as_date(spelling: str, order: tuple[int, int, int]) -> date | None:
    numbers = re.split(r"[-/.]", spelling)
    year, month, day = (numbers[place] for place in order)
    if len(year) in (2, 4) and len(month) <= 2 and len(day) <= 2:
        with suppress(ValueError):
            return date(int(year) + 2000 * (len(year) == 2), int(month), int(day))
    return None


def _utc_offset_s(name: str | None, offset_s: int | None) -> int:
    """Refuse a zone that is only named: CST, for one, stands for three."""
    if (name and offset_s is None) or abs(offset_s or 0) >= 24 * 3600:
        raise ValueError(name)
    return offset_s or 0
