"""Converting a request on any API that has conversations into a chat in OpenAI's format."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import msgspec

from kvroute_protocols.apis.body import Body, Json, decode_request, invalid_field
from kvroute_protocols.apis.parsed_list import map_items
from kvroute_protocols.apis.prompt_format import ContentError, PromptFormat
from kvroute_protocols.apis.schema import ChatRequest
from kvroute_protocols.apis.sse import MISSHAPEN
from kvroute_protocols.errors import RequestError

_OWN_FORMAT = PromptFormat()


class Turn(msgspec.Struct, frozen=True, gc=False):
    """The input and the output of a stored reply, as JSON."""

    input: bytes
    output: bytes


class Converter:
    """Converts one request. This class serves chats, other APIs extend it, and engines add their quirks."""

    # The request's fields that reach its prompt, and the others that a chat names differently or lacks.
    prompt_fields: tuple[str, ...] = (
        *("messages", "tools", "tool_choice", "response_format", "documents", "task"),
        *("add_generation_prompt", "add_special_tokens", "chat_template", "chat_template_kwargs"),
        *("continue_final_message", "reasoning", "reasoning_effort", "thinking"),
    )
    option_fields: tuple[str, ...] = ()

    def __init__(self, prompt_format: PromptFormat = _OWN_FORMAT) -> None:
        self._format = prompt_format
        # The kinds of tool, part or item that a chat has no place for, and their fields that we do not know.
        self.left_out: set[str] = set()

    def prompt(self, request: Json, earlier: Sequence[Turn] = ()) -> Json:
        """Return the chat's fields that reach its prompt.

        Media raises ContentError, and a malformed request one of MISSHAPEN.
        """
        return request

    def _convert_each(self, items: Iterable[Json]) -> list[Any]:
        """Return `_convert_alone` of each item. Later turns share the results, so do not change them."""
        converted = map_items(items, _AloneConverter(type(self), self._format))
        self.left_out.update(*map(itemgetter(1), converted))
        return list(map(itemgetter(0), converted))

    def _convert_alone(self, item: Json) -> Any:
        """Return what one of the request's items becomes, as far as that depends on nothing but the item."""
        raise NotImplementedError

    def _note_unknown(self, holder: Json, known: Set[str], kind: str) -> None:
        """Add to `left_out` the fields of a tool, message or part that are not among the `known`."""
        if not holder.keys() <= known:
            self.left_out.update(
                f"{kind}.{name}" for name in holder.keys() - known if holder[name] is not None
            )

    def options(self, request: Json) -> Json:
        """Return the chat's fields that stand for the request's `option_fields`."""
        return {}

    def whole_chat(self, body: Body, earlier: Sequence[Turn] = ()) -> Json:
        """Return the whole request as a chat. Fields that we do not know keep their names."""
        request = body.values(names := (*self.prompt_fields, *self.option_fields))
        others = {name: value for name, value in body.fields.items() if name not in names}
        return others | self.prompt(request, earlier) | self.options(request)

    def for_own_workers(self, body: Body, earlier: Sequence[Turn]) -> tuple[ChatRequest, list[str]]:
        """Return the request as a checked chat, and the names of what it has that our workers ignore."""
        try:
            chat = self.whole_chat(body, earlier)
        except ContentError as error:
            raise RequestError(400, str(error), code="unsupported_content") from None
        except MISSHAPEN as error:
            fault = f"lacks {error}" if isinstance(error, KeyError) else "has a value of the wrong type"
            raise RequestError(400, f"A message, item or tool {fault}.", code="invalid_value") from None
        # These clients add fields every month, and refusing one would lock out every user who upgrades.
        unknown = chat.keys() - ChatRequest.__struct_fields__
        known = {name: value for name, value in chat.items() if name not in unknown}
        # These are the bulk of it, and need no round trip through JSON to be checked.
        conversation = {name: known.pop(name) for name in ("messages", "tools") if name in known}
        options = decode_request(msgspec.json.encode(known), Json)
        try:
            request = msgspec.convert(options | conversation, ChatRequest, str_keys=True)
        except msgspec.ValidationError as error:
            raise invalid_field(error) from None
        return request, sorted(self.left_out.union(filter(body.is_set, unknown)))


@dataclass(frozen=True)
class _AloneConverter:
    """Converts an item with a new converter, and returns the result and what that has left out."""

    kind: type[Converter]
    prompt_format: PromptFormat

    def __call__(self, item: Json) -> tuple[Any, tuple[str, ...]]:
        converter = self.kind(self.prompt_format)
        return converter._convert_alone(item), tuple(converter.left_out)


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    """Return an earlier tool call as a chat's message has it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(function: Json) -> Json:
    """Return a function as a chat offers it, without the fields that are null."""
    return {
        "type": "function",
        "function": {name: each for name, each in function.items() if each is not None},
    }


def custom_parameters() -> Json:
    """Return the parameters of a tool that takes free text, in the words that vLLM and SGLang both use."""
    text = {"type": "string", "description": "The freeform text payload for this tool."}
    return {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }


def text_parts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]
