"""Arguments that a model wrote as plain text, given the types of the tool's schema."""

import ast
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

_JSON_TYPES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
# Templates write earlier calls with Python's spellings, and models follow them.
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_MAX_SCHEMAS = 64


def types_of(parameters: Mapping[str, Any], key: str) -> set[str]:
    """Return the JSON types that an argument may have. One that the schema does not describe is a string."""
    owners = [each.get("properties") for each in _alternatives([parameters], parameters)]
    types: set[str] = set()
    for schema in _alternatives([each.get(key) for each in owners if isinstance(each, dict)], parameters):
        named = schema.get("type")
        types.update(
            each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)
        )
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if named is None and isinstance(values, list):
            types.update(_JSON_TYPES[type(value)][0] for value in values)
    return types or {"string"}


def typed(text: str, types: set[str]) -> Any:
    """Read a text as one of these types. If it is none of them, it is left for the tool to refuse."""
    if types == {"string"}:
        return text
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        try:
            [statement] = python_statements(text)
            value = literal(statement)
        except ValueError:
            return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    if value in (0, 1) and types - {"null"} == {"boolean"}:
        return bool(value)
    fits = not isinstance(value, str) and not types.isdisjoint(_JSON_TYPES[type(value)])
    return value if fits or "string" not in types else text


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def python_statements(text: str) -> list[ast.expr]:
    """Parse Python without running it. Anything but expressions raises ValueError."""
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, RecursionError, MemoryError):
        body = ast.parse(text.strip()).body
        if len(values := [each.value for each in body if isinstance(each, ast.Expr)]) == len(body):
            return values
    raise ValueError("not Python")


class _JsonConstants(ast.NodeTransformer):
    """Lets Python's syntax have JSON's `true`, `false` and `null`."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id.lower()]) if node.id.lower() in _CONSTANTS else node


def literal(node: ast.expr) -> Any:
    """Return a Python literal's value in JSON's types, or raise ValueError."""
    with suppress(TypeError, RecursionError):
        return json.loads(to_json(ast.literal_eval(_JsonConstants().visit(node))).encode())
    raise ValueError("not a JSON value")


def _alternatives(schemas: list[Any], root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return these schemas and those that they refer to or combine. A limit ends a circle of references."""
    found: list[Mapping[str, Any]] = []
    while schemas and len(found) < _MAX_SCHEMAS:
        if not isinstance(schema := schemas.pop(), dict):
            continue
        found.append(schema)
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(parts := schema.get(keyword), list):
                schemas += parts[:_MAX_SCHEMAS]
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            target: Any = root
            for step in reference.split("/", _MAX_SCHEMAS)[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            schemas.append(target)
    return found
