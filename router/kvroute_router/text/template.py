"""A model's Jinja chat templates, run in a sandbox, in the dialect that transformers gives them."""

import json
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import msgspec

from kvroute_protocols.apis.prompt_format import Chat

# JSON inside a string escapes the limits on a request body, so a chat's arguments have their own.
_MAX_ARGUMENT_STRUCTURE = 500_000
_LOOP_POSITIONS = frozenset({"first", "last", "index", "index0"})


class TemplateError(Exception):
    """The model has no usable chat template, or it refused this conversation."""


def _with_parsed_arguments(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Decode each call's arguments, as templates expect. As in vLLM, any that are no object become `{}`."""
    structure_left = _MAX_ARGUMENT_STRUCTURE

    def parse(call: Any) -> Any:
        nonlocal structure_left
        if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
            return call
        if isinstance(arguments := function.get("arguments"), str):
            structure_left -= sum(map(arguments.count, "[{,"))
            if structure_left < 0:
                return call
            with suppress(RecursionError, msgspec.DecodeError):
                arguments = msgspec.json.decode(arguments)
        return {
            **call,
            "function": {**function, "arguments": arguments if isinstance(arguments, dict) else {}},
        }

    return [
        {**m, "tool_calls": list(map(parse, m["tool_calls"]))} if "tool_calls" in m else m for m in messages
    ]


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
    # Jinja's own filter sorts keys and escapes HTML, which models were not trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, without two costs that dominate the rendering of a long chat."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Templates read these for every message, and the full check costs more than all the rest.
        if type(obj) is jinja2.runtime.LoopContext and attr in _LOOP_POSITIONS:
            return True
        return super().is_safe_attribute(obj, attr, value)

    def make_globals(self, d: MutableMapping[str, Any] | None) -> MutableMapping[str, Any]:
        """Return a plain dictionary, since Jinja copies its own ChainMap key by key for each rendering."""
        return {**self.globals, **(d or {})}


_SANDBOX = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))


class ChatTemplates:
    """A model's compiled templates: its default one, and perhaps one for chats with tools."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.source = "\n".join(sources.values())
        self._special_tokens = special_tokens
        self.knows_developer = "'developer'" in self.source or '"developer"' in self.source
        self._compiled: dict[str, jinja2.Template] = {}
        # A broken template must not take plain completions down with it.
        self._problem = "This model has no chat template. Use /v1/completions, or give the worker one."
        for name, source in sources.items():
            try:
                self._compiled[name] = _SANDBOX.from_string(source)
            except jinja2.TemplateSyntaxError as error:
                self._problem = (
                    f"This model's chat template is broken at line {error.lineno}: {error.message}"
                )

    def render(self, chat: Chat) -> str:
        """Return the chat's prompt, or raise TemplateError."""
        name = "tool_use" if chat.tools is not None and "tool_use" in self._compiled else "default"
        if name not in self._compiled:
            raise TemplateError(self._problem)
        messages = chat.messages
        if not (self.knows_developer or chat.keeps_roles):
            messages = [{**m, "role": "system"} if m.get("role") == "developer" else m for m in messages]
        try:
            return self._compiled[name].render(
                {**self._special_tokens, "documents": None, **chat.variables},
                messages=_with_parsed_arguments(messages),
                tools=chat.tools,
                add_generation_prompt=chat.add_generation_prompt,
            )
        # A template is a program, and odd messages can make it fail in any way.
        except Exception as error:
            raise TemplateError(f"The model's chat template refused the request: {error!s:.300}") from error
