"""Picking tool calls out of a reply as it arrives. `formats` names the ways in which models write them."""

from collections.abc import Mapping
from typing import Any, Protocol

from kvroute_protocols.apis.delta import CallDelta

# The JSON schema of each function's parameters, by the function's name.
Functions = Mapping[str, Mapping[str, Any]]


class CallParser(Protocol):
    """Picks the calls out of one reply, however its text is cut. What turns out to be no call stays text."""

    # The calls begun so far.
    count: int

    def feed(self, text: str) -> tuple[str, list[CallDelta]]: ...

    def flush(self, *, is_cut: bool) -> tuple[str, list[CallDelta]]:
        """Return what is left at the reply's end. A call that a limit has cut is not made to look whole."""


class CallFormat(Protocol):
    """One way in which models write tool calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that open and close calls, which must reach the parser even if they are special."""

    def new_parser(self, functions: Functions, *, parallel: bool) -> CallParser: ...
