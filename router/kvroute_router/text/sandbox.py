"""The Jinja sandbox that chat templates run in, with the dialect that transformers gives them."""

import json
from collections.abc import MutableMapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2.runtime import Context, LoopContext
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
# What templates read for every message, and is safe whatever the object holds.
_SAFE_ATTRIBUTES: dict[type, frozenset[str]] = {
    LoopContext: frozenset({"first", "last", "index", "index0"}),
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"}),
}
_PLAIN_TYPES = frozenset({str, int, bool, list, dict, type(None)})
# What Jinja adds to a call in a loop or a block, for functions that ask for their context.
_CONTEXT_KEYWORDS = ("_loop_vars", "_block_vars")


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing when serving."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Return a value as JSON, as the `tojson` filter of transformers does."""
    # Jinja's own filter sorts keys and escapes HTML, which models were not trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def attributes_of(namespace: Namespace) -> dict[str, Any]:
    """Return the dictionary in which one of Jinja's namespaces keeps its attributes."""
    attributes: dict[str, Any] = namespace._Namespace__attrs
    return attributes


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with short ways for plain data, on which its checks would spend most of the time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Return an attribute, skipping the sandbox's slow checks for those known to be safe."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            value = attributes_of(obj).get(attribute, self)
            if type(value) in _PLAIN_TYPES:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, func: Any, /, *args: Any, **options: Any) -> Any:
        if type(func) is BuiltinMethodType and func.__name__ in _SAFE_ATTRIBUTES.get(type(func.__self__), ()):
            for name in _CONTEXT_KEYWORDS:
                options.pop(name, None)
            return func(*args, **options)
        return super().call(context, func, *args, **options)

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        """Return a plain dictionary, since Jinja copies its own ChainMap key by key for each rendering."""
        return {**self.globals, **(d or {})}


SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
