"""Engines from a text file, one URL to a line."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

from kvroute_protocols.user_files import open_text
from kvroute_worker.sidecar.discovery.source import Engine, Listing, SourceError, clean_url

POLL_S = 0.25
MAX_CHARS = 2**20
# A file that is written in place is empty or cut short for a moment, so a change must stand for some reads.
_READS_TO_BELIEVE, _READS_TO_BELIEVE_EMPTY = 2, 8


class FileSource:
    """Lists the engines in a file, and again whenever it changes."""

    def __init__(self, path: str) -> None:
        """Raises SourceError if the file cannot be used, since at the start that is likely a slip."""
        self._path = Path(path).expanduser()
        self._first: Listing | None = _parse(self._read())

    async def listings(self) -> AsyncIterator[Listing]:
        """Yield the file's engines after each change, once several reads in a row agree."""
        if (first := self._first) is not None:
            self._first = None
            yield first
        text, reads = None, 0
        while True:
            previous, text = text, await asyncio.to_thread(self._read)
            reads = reads + 1 if text == previous else 1
            if reads == (_READS_TO_BELIEVE if text else _READS_TO_BELIEVE_EMPTY):
                yield _parse(text)
            await asyncio.sleep(POLL_S)

    def _read(self) -> str:
        """Return the file's text, or raise an error if it is unreadable or too long."""
        try:
            # A comment in another encoding does no harm, and a URL is ASCII.
            with open_text(self._path.open("rb"), errors="replace") as file:
                text = file.read(MAX_CHARS + 1)
        except (OSError, ValueError) as error:
            raise SourceError(f"it cannot be read ({getattr(error, 'strerror', error)})") from None
        if len(text) > MAX_CHARS:
            raise SourceError(f"it has more than {MAX_CHARS} characters")
        return text


def _parse(text: str) -> Listing:
    """Return the engines in a file's text, in which `#` begins a comment."""
    engines = set()
    for number, line in enumerate(text.split("\n"), 1):
        if url := line.partition("#")[0].strip():
            try:
                engines.add(Engine(clean_url(url)))
            except ValueError as error:
                raise SourceError(f"line {number}: {error}") from None
    return Listing(frozenset(engines))
