"""An operator's TOML file, which is read again when it changes."""

import abc
import logging
import re
import time
import tomllib
import unicodedata
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from kvroute_protocols.errors import UserError
from kvroute_protocols.user_files import open_text

_CHECK_INTERVAL_S = 0.25
T = TypeVar("T")

logger = logging.getLogger(__name__)


class WatchedFile(abc.ABC, Generic[T]):
    """Holds what was in the file when it was last good. At the start, a bad file raises UserError."""

    # For messages: what the file holds, the flag that names it, and a sentence on its format.
    contents: ClassVar[str]
    flag: ClassVar[str]
    format: ClassVar[str]

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._checked_at = time.monotonic()
        self._version = self._current_version()
        self._value = self._read()

    @abc.abstractmethod
    def parse(self, tables: dict[str, Any]) -> T:
        """Return what the tables mean, or raise ValueError with a clause that says what is wrong where."""

    def current(self) -> T:
        """Return the file's contents, which are at most a quarter of a second old."""
        if (now := time.monotonic()) - self._checked_at >= _CHECK_INTERVAL_S:
            self._checked_at = now
            self._reload_if_changed()
        return self._value

    def _reload_if_changed(self) -> None:
        """Read the file again if it has changed. After a bad edit, the last good contents stay."""
        if (version := self._current_version()) == self._version:
            return
        self._version = version
        try:
            self._value = self._read()
        except UserError as error:
            logger.error("%s The previous %s stay in force.", error, self.contents)
        else:
            logger.info("Read the %s in %s again.", self.contents, self._path)

    def _current_version(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size

    def _read(self) -> T:
        """Return the file's parsed contents, or raise an error that says what is wrong with it."""
        problem = f"Cannot use the {self.contents} in {self._path}"
        try:
            with open_text(self._path.open("rb")) as file:
                return self.parse(tomllib.loads(text := file.read()))
        except OSError as error:
            raise UserError(f"{problem}: {error.strerror}. Check the path given to {self.flag}.") from None
        except UnicodeError:
            raise UserError(f"{problem}: it is not UTF-8. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise UserError(
                f"{problem}: it is not valid TOML {_place_of(error, text)}. {self.format}"
            ) from None
        except ValueError as error:
            raise UserError(f"{problem}: {error}. {self.format}") from None


def _place_of(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Say where the parser stopped. The rest of its message may quote the file, which may hold secrets."""
    place = str(error).rpartition("(")[2].rstrip(")")
    if numbers := re.fullmatch(r"at line (\d+), column (\d+)", place):
        line, column = map(int, numbers.groups())
        # Pasted text brings spaces and quotes that look like the plain ones.
        if not (found := text.split("\n")[line - 1][column - 1 : column]).isascii():
            return f"{place}, which has the character {unicodedata.name(found, ascii(found))}"
    return place
