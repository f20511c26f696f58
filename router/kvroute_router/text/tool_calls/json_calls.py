"""Calls written as JSON objects, whose arguments are passed on as they come."""

import json
import re
from collections.abc import Collection
from typing import Literal

import msgspec

from kvroute_protocols.apis.delta import CallDelta
from kvroute_router.text.scanner import Scanner
from kvroute_router.text.tool_calls import CallParser, Functions

_NAME_OUTSIDE = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?")
_NAME_INSIDE = re.compile(r'\{\s*"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_NAME_AS_KEY = re.compile(r'\{\s*"([\w.-]+)"\s*:\s*\{')
_MAX_GAP_CHARS = 256


class JsonFormat(msgspec.Struct, frozen=True, kw_only=True):
    """A format in which each call is a JSON object."""

    # Any of these announces one call, or a list of them.
    openings: tuple[str, ...]
    closing: str = ""
    # A reply that starts with one of these characters may be calls without any marker.
    bare_starts: str = ""
    # Where else the name may be than in the field `name`: before the arguments, or as their key.
    name_is: Literal["field", "outside", "key"] = "field"

    @property
    def markers(self) -> tuple[str, ...]:
        others = ("[CALL_ID]", "[ARGS]") if self.name_is == "outside" else ()
        return tuple(filter(None, (*self.openings, self.closing, *others)))

    def new_parser(self, functions: Functions, *, parallel: bool) -> CallParser:
        return _JsonParser(self, functions, parallel=parallel)


class _JsonParser:
    """Parses one reply in a JsonFormat."""

    def __init__(self, call_format: JsonFormat, names: Collection[str], *, parallel: bool) -> None:
        closing = re.escape(call_format.closing)
        markers = "|".join(map(re.escape, filter(None, (*call_format.openings, call_format.closing))))
        # What may stand between two calls, and what is dropped after the last.
        self._filler = re.compile(rf"\A(?:{markers}|[\s,;\[\]])*")
        self._closing = re.compile(
            rf"\A\s*\]?(?:\s*{closing})?(?:\s*\Z)?" if closing else r"\A\s*\]?(?:\s*\Z)?"
        )
        self._head = _NAME_AS_KEY if call_format.name_is == "key" else _NAME_INSIDE
        self._format = call_format
        self._names = names
        self._parallel = parallel
        self._scanner: Scanner | None = Scanner(call_format.openings)
        self._may_be_bare = bool(call_format.bare_starts)
        # Space that is dropped if a call follows it, and the marker that was seen after it.
        self._lead = ""
        # Text since the marker or the last call, then the object being read, until it proves to be a call.
        self._gap = self._object = ""
        self._depth = 0
        self._in_string = self._escaped = False
        self._in_call = False
        # The depth of the arguments while they are being passed on, else 0.
        self._arguments_depth = 0
        self._text = ""
        self._calls: list[CallDelta] = []
        self.count = 0

    def feed(self, text: str) -> tuple[str, list[CallDelta]]:
        while text:
            text = self._read_text(self._scanner, text) if self._scanner else self._read_calls(text)
        result = self._text, [call for call in self._calls if self._parallel or call.index == 0]
        self._text, self._calls = "", []
        return result

    def flush(self, *, is_cut: bool) -> tuple[str, list[CallDelta]]:
        if self._scanner:
            return self._lead + self._scanner.flush(), []
        return "" if self._in_call else self._give_up() + self._object, []

    def _read_text(self, scanner: Scanner, text: str) -> str:
        """Take in ordinary text up to the start of a call, and return what is left unread."""
        if self._may_be_bare and (start := text.lstrip()):
            self._may_be_bare = False
            if start[0] in self._format.bare_starts:
                self._lead += text[: -len(start)]
                self._scanner = None
                return start
        passed = self._lead + scanner.feed(text)
        solid = passed.rstrip()
        self._text += solid
        self._lead = passed[len(solid) :]
        if scanner.found:
            self._lead += scanner.found
            self._scanner = None
        return scanner.rest

    def _read_calls(self, text: str) -> str:
        """Take in calls and what stands between them. Return what must be read as ordinary text."""
        for at, char in enumerate(text):
            if self._depth:
                self._read_object(char)
                if self._scanner:
                    return text[at + 1 :]
            elif char == "{" and self._open_object():
                self._read_object(char)
            elif char == "{" or len(self._gap) >= _MAX_GAP_CHARS:
                gap, self._gap = self._gap if self._lead else self._closing.sub("", self._gap), ""
                self._text += self._give_up()
                # The gap may hold the marker of a real call.
                return gap + text[at:]
            else:
                self._gap += char
        return ""

    def _open_object(self) -> bool:
        before = self._filler.sub("", self._gap)
        if self._format.name_is == "outside" and (match := _NAME_OUTSIDE.fullmatch(before)):
            self._start_call(match[1], "")
            self._arguments_depth = 1
            return True
        return not before

    def _read_object(self, char: str) -> None:
        """Take in one character of a call's object, and pass it on if it belongs to the arguments."""
        opened = False
        if self._in_string:
            self._in_string = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        elif char == '"':
            self._in_string = True
        elif char in "{}":
            opened = char == "{"
            self._depth += 1 if opened else -1
        elif char == "<" and self._in_call:
            # The closing marker, from a model that forgot a brace.
            self._depth = self._arguments_depth = 0
            self._gap = char

        if self._arguments_depth:
            if not self._calls:
                self._calls.append(CallDelta(self.count - 1, None, ""))
            self._calls[-1].arguments += char
            if self._depth < self._arguments_depth:
                self._arguments_depth = 0
        elif not self._in_call:
            self._object += char
            if opened and (match := self._head.fullmatch(self._object)) and self._is_callable(match[1]):
                self._start_call(match[1], char)
                self._arguments_depth = self._depth
            elif not self._depth:
                self._read_whole_object()
        self._in_call = self._in_call and self._depth > 0

    def _read_whole_object(self) -> None:
        """Read an object that could not be passed on as it came, such as one that names its function last."""
        try:
            call = msgspec.json.decode(self._object)
        except (msgspec.DecodeError, RecursionError):
            call = {}
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if isinstance(name, str) and self._is_callable(name):
            as_text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            self._start_call(name, as_text)
        else:
            self._text += self._give_up() + self._object
            self._object = ""

    def _is_callable(self, name: str) -> bool:
        # Without a marker, only a known name tells a call from an answer in JSON.
        return name in self._names or not self._format.bare_starts

    def _start_call(self, name: str, arguments: str) -> None:
        self._calls.append(CallDelta(self.count, name, arguments))
        self.count += 1
        self._in_call = True
        self._lead = self._gap = self._object = ""

    def _give_up(self) -> str:
        """Go back to reading text, and return what was held. What closes a call is not text."""
        held = self._lead + self._gap if self._lead else self._closing.sub("", self._gap)
        self._lead = self._gap = ""
        self._scanner = Scanner(self._format.openings)
        return held
