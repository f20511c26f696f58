"""Pick tool calls out of a reply as it arrives, and build the grammar that forces one."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from kvroute_router.text.scanner import Scanner


class CallFormat(msgspec.Struct, frozen=True):
    # The first one announces calls. All of them may be special tokens.
    markers: tuple[str, ...]
    # A reply that starts with a JSON object may be a call without any marker.
    bare: bool = False


HERMES = CallFormat(("<tool_call>", "</tool_call>"))
LLAMA = CallFormat(("<|python_tag|>",), bare=True)
MISTRAL = CallFormat(("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"))
# By the names that engines give their tool-call parsers.
CALL_FORMATS = {"hermes": HERMES, "qwen25": HERMES, "llama3_json": LLAMA, "mistral": MISTRAL}

_FILLER = re.compile(r"\A(?:</?tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]|[\s,;\[\]])*")
_CLOSING = re.compile(r"\A\s*(?:</tool_call>|\])?(?:\s*\Z)?")
_NAME_OUTSIDE = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?")
_NAME_INSIDE = re.compile(r'\{\s*"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_MAX_GAP_CHARS = 256


def detect_format(template_source: str) -> CallFormat:
    if MISTRAL.markers[0] in template_source:
        return MISTRAL
    return LLAMA if "ipython" in template_source and HERMES.markers[0] not in template_source else HERMES


def call_grammar(parameters: Mapping[str, Any], *, parallel: bool, or_schema: Any = None) -> str:
    """llguidance's Lark for Hermes-style calls of these functions, or else for JSON that fits `or_schema`."""

    def json_rule(schema: Any) -> str:
        # Free whitespace lets a weak model pad for ever.
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return "%json " + json.dumps({**schema, "x-guidance": layout})

    # Each schema is a rule of its own, so that its references to `#` still find it.
    rules = ["start: call" + (' ("\\n" call)*' if parallel else "") + (" | answer" if or_schema else "")]
    rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(parameters))))
    for number, (name, schema) in enumerate(parameters.items()):
        head = json.dumps(f'<tool_call>\n{{"name": "{name}", "arguments": ')
        rules.append(f'call_{number}: {head} arguments_{number} "}}\\n</tool_call>"')
        # A schema allows arguments that it does not list by default, but no function takes them.
        is_listed = "properties" in schema and schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
        defaults = {"type": "object", "additionalProperties": not is_listed}
        rules.append(f"arguments_{number}: {json_rule({**defaults, **schema})}")
    if or_schema:
        rules.append(f"answer: {json_rule(or_schema)}")
    return "\n".join(rules)


class CallDelta(msgspec.Struct, gc=False):
    """More of call number `index`. Only its first delta has a name."""

    index: int
    name: str | None
    arguments: str


class CallParser:
    """The result does not depend on how the text is cut. What turns out to be no call stays text."""

    def __init__(self, call_format: CallFormat, names: Collection[str], *, parallel: bool) -> None:
        self._format = call_format
        self._names = names
        self._parallel = parallel
        self._scanner: Scanner | None = Scanner(call_format.markers[:1])
        self._may_be_bare = call_format.bare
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

    def flush(self) -> str:
        if self._scanner:
            return self._lead + self._scanner.flush()
        return "" if self._in_call else self._give_up() + self._object

    def _read_text(self, scanner: Scanner, text: str) -> str:
        if self._may_be_bare and (start := text.lstrip()):
            self._may_be_bare = False
            if start[0] == "{":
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
        for at, char in enumerate(text):
            if self._depth:
                self._read_object(char)
                if self._scanner:
                    return text[at + 1 :]
            elif char == "{" and self._open_object():
                self._read_object(char)
            elif char == "{" or len(self._gap) >= _MAX_GAP_CHARS:
                gap, self._gap = self._gap if self._lead else _CLOSING.sub("", self._gap), ""
                self._text += self._give_up()
                # The gap may hold the marker of a real call.
                return gap + text[at:]
            else:
                self._gap += char
        return ""

    def _open_object(self) -> bool:
        before = _FILLER.sub("", self._gap)
        if self._format == MISTRAL and (match := _NAME_OUTSIDE.fullmatch(before)):
            self._start_call(match[1], "")
            self._arguments_depth = 1
            return True
        return not before

    def _read_object(self, char: str) -> None:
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
            if opened and (match := _NAME_INSIDE.fullmatch(self._object)) and self._is_callable(match[1]):
                self._start_call(match[1], char)
                self._arguments_depth = self._depth
            elif not self._depth:
                self._read_whole_object()
        self._in_call = self._in_call and self._depth > 0

    def _read_whole_object(self) -> None:
        """An object that could not be passed on as it came, such as one that names its function last."""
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
        return name in self._names or not self._format.bare

    def _start_call(self, name: str, arguments: str) -> None:
        self._calls.append(CallDelta(self.count, name, arguments))
        self.count += 1
        self._in_call = True
        self._lead = self._gap = self._object = ""

    def _give_up(self) -> str:
        """Go back to reading text, and return what was held. What closes a call is not text."""
        held = self._lead + self._gap if self._lead else _CLOSING.sub("", self._gap)
        self._lead = self._gap = ""
        self._scanner = Scanner(self._format.markers[:1])
        return held
