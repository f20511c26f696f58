"""Calls written as in a program, such as `[agenda(day="Monday")]`. Each block is read once it is whole."""

import ast
import re
from collections.abc import Callable
from typing import Any

import msgspec

from kvroute_router.text.tool_calls import CallParser, Functions
from kvroute_router.text.tool_calls.reader import Reader, Steps
from kvroute_router.text.tool_calls.values import literal, python_statements, to_json, typed, types_of

Calls = list[tuple[str, dict[str, Any]]]

_NAME = re.compile(r"[\w.-]+")
_GEMMA_CALL = re.compile(r"\s*call:([\w.-]+)(\{.*\})\s*", re.DOTALL)
_BARE_KEY = re.compile(r"(?<=[{,])\s*+([^\s{}\[\],:]++)\s*+:")


class LiteralFormat(msgspec.Struct, frozen=True, kw_only=True):
    """A format in which calls are written as in a program."""

    block: tuple[str, str]
    # Takes a block's text and `quote`, and raises ValueError if it is not calls.
    read: Callable[[str, str], Calls]
    # What stands on both sides of a string, if that is a token of its own.
    quote: str = ""
    # A whole reply may be a list of calls, with no block around it.
    bare: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.block, self.quote)))

    def new_parser(self, functions: Functions, *, parallel: bool) -> CallParser:
        return _LiteralParser(self, functions, parallel=parallel)


def read_python(text: str, _quote: str) -> Calls:
    """Read Python calls, which are in a list or one on each line."""
    calls = []
    for statement in python_statements(text):
        for call in statement.elts if isinstance(statement, ast.List | ast.Tuple) else [statement]:
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError("not a call with named arguments")
            calls.append(
                (ast.unparse(call.func), {str(each.arg): literal(each.value) for each in call.keywords})
            )
    return calls


def read_gemma(text: str, quote: str) -> Calls:
    """Read `call:name{key:value}`, which is JSON but for its bare keys and its quotes."""
    if not (match := _GEMMA_CALL.fullmatch(text)):
        raise ValueError("not a call")
    parts = enumerate(match[2].split(quote))
    as_json = "".join(
        to_json(part) if number % 2 else _BARE_KEY.sub(r'"\1":', part) for number, part in parts
    )
    return [(match[1], msgspec.json.decode(as_json))]


class _LiteralParser(Reader):
    """Parses one reply in a LiteralFormat."""

    def __init__(self, call_format: LiteralFormat, functions: Functions, *, parallel: bool) -> None:
        super().__init__(functions, parallel=parallel)
        self._format = call_format

    def _read_reply(self) -> Steps[None]:
        # Without a marker, only a known name tells a call from an answer that opens with a bracket.
        if self._format.bare and (yield from self._comes_next(*(f"[{name}(" for name in self._functions))):
            yield from self._read_block()
        while (yield from self._text_until(self._format.block[:1])):
            yield from self._read_block()

    def _read_block(self) -> Steps[None]:
        """Read a block to its end, and pass on its calls. One that cannot be read stays text."""
        text, marker = yield from self._collect(self._format.block[1:])
        self._held += text + marker
        try:
            calls = [
                (name, self._typed(name, given))
                for name, given in self._format.read(text, self._format.quote)
            ]
        except (ValueError, RecursionError, msgspec.DecodeError):
            return
        if all(_NAME.fullmatch(name) for name, _ in calls):
            for name, arguments in calls:
                self._start_call(name, arguments)

    def _typed(self, name: str, given: dict[str, Any]) -> str:
        schema = self._functions.get(name, {})

        def convert(key: str, value: Any) -> Any:
            is_misquoted = isinstance(value, str) and "string" not in (types := types_of(schema, key))
            return typed(value, types) if is_misquoted else value

        return to_json({key: convert(key, value) for key, value in given.items()})
