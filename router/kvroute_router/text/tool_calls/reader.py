"""A call parser as straight-line code: its steps are generators, which yield to wait for more text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from kvroute_protocols.apis.delta import CallDelta
from kvroute_router.text.scanner import Scanner
from kvroute_router.text.tool_calls import Functions

T = TypeVar("T")
Steps = Generator[None, None, T]

_MAX_NAME_CHARS = 256
_NAME = re.compile(r"""\s*["']?([\w.-]*)["']?""")


class Reader(ABC):
    """A CallParser written as a generator, in which no step decides what later text could change."""

    def __init__(self, functions: Functions, *, parallel: bool) -> None:
        self.count = 0
        self._functions = functions
        self._parallel = parallel
        self._unread = ""
        # Read, and to be dropped if it proves to be part of a call.
        self._held = ""
        self._ended = self._is_cut = False
        self._text = ""
        self._calls: list[CallDelta] = []
        self._steps = self._read_reply()

    def feed(self, text: str) -> tuple[str, list[CallDelta]]:
        self._unread += text
        next(self._steps, None)
        result = self._text, [call for call in self._calls if self._parallel or call.index == 0]
        self._text, self._calls = "", []
        return result

    def flush(self, *, is_cut: bool) -> tuple[str, list[CallDelta]]:
        self._ended, self._is_cut = True, is_cut
        return self.feed("")

    @abstractmethod
    def _read_reply(self) -> Steps[None]: ...

    def _text_until(self, markers: Sequence[str]) -> Steps[str]:
        """Passes text on, but holds the marker and the space before it. Space after a call is dropped."""
        has_text = not self.count

        def pass_on(piece: str) -> None:
            nonlocal has_text
            text = self._held + piece
            solid = text.rstrip()
            self._text, self._held, has_text = self._text + solid, text[len(solid) :], has_text or bool(solid)

        marker = yield from self._until(markers, pass_on)
        self._held += marker
        if not marker and has_text:
            self._text += self._held
        return marker

    def _until(self, markers: Sequence[str], on_text: Callable[[str], object]) -> Steps[str]:
        """Read up to and including the first of `markers`. Return it, or nothing at the reply's end."""
        scanner = Scanner(markers)
        while True:
            on_text(scanner.feed(self._unread))
            self._unread = scanner.rest
            if scanner.found:
                return scanner.found
            if self._ended:
                on_text(scanner.flush())
                return ""
            yield

    def _collect(self, markers: Sequence[str]) -> Steps[tuple[str, str]]:
        """Return the text before the first of `markers`, and that marker."""
        pieces: list[str] = []
        marker = yield from self._until(markers, pieces.append)
        return "".join(pieces), marker

    def _comes_next(self, *markers: str) -> Steps[bool]:
        """Return whether one of `markers` comes next after any space, without reading it."""
        while not (ahead := self._unread.lstrip()).startswith(markers):
            if self._ended or not any(marker.startswith(ahead) for marker in markers):
                return False
            yield
        return True

    def _accept(self, marker: str) -> Steps[bool]:
        if comes_next := (yield from self._comes_next(marker)):
            self._hold(self._unread.index(marker) + len(marker))
        return comes_next

    def _name(self) -> Steps[str]:
        """Read a function's name, bare or quoted. It is empty if there is none."""
        while True:
            match = _NAME.match(self._unread, 0, _MAX_NAME_CHARS)
            assert match
            if match.end() < len(self._unread) or self._ended:
                self._hold(match.end())
                return match[1]
            yield

    def _hold(self, chars: int) -> None:
        self._held, self._unread = self._held + self._unread[:chars], self._unread[chars:]

    def _start_call(self, name: str, arguments: str) -> None:
        self._calls.append(CallDelta(self.count, name, arguments))
        self.count += 1
        self._held = ""

    def _add_arguments(self, text: str) -> None:
        if self._calls:
            self._calls[-1].arguments += text
        elif text:
            self._calls.append(CallDelta(self.count - 1, None, text))
