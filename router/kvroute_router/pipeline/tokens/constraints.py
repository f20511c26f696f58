"""What `tools`, `tool_choice` and `response_format` ask of the engine and of the reply's parser."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from kvroute_protocols.apis.body import Json, invalid_field
from kvroute_protocols.apis.schema import ChatRequest, GenerationRequest, Tool
from kvroute_protocols.cards import ModelCard
from kvroute_router.errors import RequestError
from kvroute_router.text.model import TextModel
from kvroute_router.text.reasoning import REASONING_TAGS, ReasoningSplitter
from kvroute_router.text.tool_calls import CallFormat, CallParser
from kvroute_router.text.tool_calls.formats import CALL_FORMATS, HERMES, detect_format
from kvroute_router.text.tool_calls.grammar import call_grammar

MAX_SCHEMA_BYTES = 128 * 1024
T = TypeVar("T")

# A function without parameters takes none.
_NO_PARAMETERS = {"additionalProperties": False}


class Constraints(msgspec.Struct, kw_only=True):
    """What the worker must enforce, and the parsers that the router applies to the reply."""

    json_schema: str | None = None
    grammar: str | None = None
    # Special tokens that the parsers must see.
    markers: tuple[str, ...] = ()
    new_call_parser: Callable[[], CallParser] | None = None
    # By name, the schemas of strict tools whose calls no grammar enforces.
    strict_schemas: dict[str, Json] = {}
    # Takes the rendered prompt.
    new_reasoning_splitter: Callable[[str], ReasoningSplitter] | None = None


def plain_constraints(request: GenerationRequest) -> Constraints:
    """Return the constraints of a request that has no tools and no reasoning."""
    schema = _answer_schema(request)
    return Constraints(json_schema=_within_limit(msgspec.json.encode(schema).decode()) if schema else None)


def chat_constraints(request: ChatRequest, card: ModelCard, text: TextModel) -> Constraints:
    """Return a chat's constraints, or raise RequestError."""
    result = plain_constraints(request)
    choice, tools = request.tool_choice or "auto", _tools(request)
    functions = {tool.function.name: tool.function.parameters or _NO_PARAMETERS for tool in tools}
    if isinstance(choice, Tool):
        if choice.function.name not in functions:
            raise RequestError(400, f"No tool is named {choice.function.name!r}.", param="tool_choice")
        functions = {choice.function.name: functions[choice.function.name]}
    elif choice == "required" and not functions:
        raise RequestError(400, "`tool_choice` requires a call, but there are no tools.", param="tool_choice")

    if functions and choice != "none":
        parallel = request.parallel_tool_calls is not False and not isinstance(choice, Tool)
        call_format: CallFormat
        if choice != "auto" or result.json_schema:
            _within_limit(msgspec.json.encode(functions).decode(), "tools")
            or_schema = _answer_schema(request) if choice == "auto" else None
            grammar = call_grammar(functions, parallel=parallel, or_schema=or_schema)
            call_format, result = HERMES, Constraints(grammar=grammar)
        elif card.tool_call_parser:
            call_format = _named(CALL_FORMATS, card.tool_call_parser, "--tool-call-parser")
        else:
            call_format = detect_format(text.templates.source)
        if result.grammar is None:
            names = [tool.function.name for tool in tools if tool.function.strict]
            result.strict_schemas = {name: functions[name] for name in names}
            _within_limit(msgspec.json.encode(result.strict_schemas).decode(), "tools")
        result.markers = call_format.markers
        result.new_call_parser = partial(call_format.new_parser, functions, parallel=parallel)

    # A grammar holds from the first token, which leaves no room to reason.
    is_free = not result.json_schema and not result.grammar
    if is_free and (tags := _named(REASONING_TAGS, card.reasoning_parser or "basic", "--reasoning-parser")):
        result.markers += tags
        result.new_reasoning_splitter = partial(ReasoningSplitter, tags)
    return result


def _tools(request: ChatRequest) -> list[Tool]:
    try:
        return msgspec.convert(request.tools, list[Tool]) if request.tools else []
    except msgspec.ValidationError as error:
        raise invalid_field(error, within="tools") from None


def _answer_schema(request: GenerationRequest) -> dict[str, Any] | None:
    wanted = request.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise RequestError(400, "`response_format.json_schema` is required.", param="response_format")
    schema = wanted.json_schema.schema if wanted.json_schema else None
    return schema or {"type": "object"}


def _within_limit(schema: str, param: str = "response_format") -> str:
    if len(schema) > MAX_SCHEMA_BYTES:
        message = f"The schemas in `{param}` are over the limit of {MAX_SCHEMA_BYTES >> 10} KiB."
        raise RequestError(400, message, param=param, code="schema_too_large")
    return schema


def _named(known: dict[str, T], name: str, flag: str) -> T:
    if name not in known:
        message = f"The model's workers have {flag} {name!r}, but the router knows only {', '.join(known)}."
        raise RequestError(400, message, param="model", code="unknown_parser")
    return known[name]
