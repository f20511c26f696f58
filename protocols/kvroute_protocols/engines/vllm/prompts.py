"""Where vLLM turns a request into a prompt in a way of its own."""

from collections.abc import Iterator

import msgspec

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.conversion import Turn
from kvroute_protocols.apis.messages.converter import MessagesConverter, split_references
from kvroute_protocols.apis.prompt_format import Chat, PromptFormat, with_deferral, with_one_system
from kvroute_protocols.apis.responses.converter import ResponsesConverter


class VllmFormat(PromptFormat, frozen=True, kw_only=True):
    """Prepares a chat for the template as vLLM does."""

    def template_input(self, chat: Json, *, knows_developer: bool = True) -> Chat:
        made = super().template_input(chat)
        if not knows_developer and any(each["role"] == "developer" for each in made.messages):
            made.messages = with_one_system(made.messages)
        made.keeps_roles = True
        return made

    def _reasoning_fields(self) -> tuple[str, ...]:
        return "reasoning_content", "reasoning"

    def _join(self, role: str, texts: list[str]) -> str:
        # It joins a tool's result itself, even if the template would take parts.
        return "\n".join(texts) if role == "tool" else super()._join(role, texts)

    def _tool(self, tool: Json) -> Json:
        # Its record of a function has these three, null or not, and the other two if they are given.
        given = tool["function"]
        function = {name: given.get(name) for name in ("name", "description", "parameters")}
        function |= {name: given[name] for name in ("strict", "defer_loading") if given.get(name) is not None}
        return with_deferral(tool, function)


class VllmMessages(MessagesConverter):
    """Converts a request to /v1/messages as vLLM does."""

    _block_separator = ""

    def _result_contents(self, result: str | list[Json]) -> list[str | list[Json]]:
        others, references = split_references(result)
        return [*super()._result_contents(others), *[references] * bool(references)]


class VllmResponses(ResponsesConverter):
    """Converts a request to /v1/responses as vLLM does."""

    _function_fields = (*ResponsesConverter._function_fields, "defer_loading")

    def _earlier_messages(self, turn: Turn) -> list[Json]:
        # It keeps neither earlier system messages, nor any output but its text.
        given = [each for each in self._messages(msgspec.json.decode(turn.input)) if each["role"] != "system"]
        items = [item for item in msgspec.json.decode(turn.output) if item["type"] == "message"]
        return given + [
            {"role": "assistant", "content": p["text"]} for item in items for p in item["content"]
        ]

    def _functions(self, tool: Json) -> Iterator[Json]:
        if tool["type"] == "namespace":
            tool = tool | {"tools": [each for each in tool["tools"] if each["type"] == "function"]}
        return super()._functions(tool)

    def _message(self, item: Json) -> Json | None:
        message = super()._message(item)
        if message and message["role"] == "assistant" and isinstance(message.get("content"), list):
            message["content"] = message["content"][0]["text"]
        return message

    def _reasoning(self, full: list[str], summary: list[str]) -> list[str]:
        return (full or summary or [""])[:1]
