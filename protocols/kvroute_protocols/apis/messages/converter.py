"""A request to /v1/messages as a chat."""

import json
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.conversion import Converter, Turn, function_tool, text_parts, tool_call
from kvroute_protocols.apis.prompt_format import refuse_media

# With those that are known not to reach the prompt.
_MESSAGE_FIELDS = {"role", "content"}
_TOOL_FIELDS = {"type", "name", "description", "input_schema", "strict", "defer_loading", "cache_control"}
_BLOCK_FIELDS = {
    *("type", "text", "thinking", "signature", "id", "name", "input", "tool", "tool_name"),
    *("tool_use_id", "content", "is_error", "cache_control", "citations"),
}
_TURN_BLOCKS = ("thinking", "tool_use", "tool_result")
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class MessagesConverter(Converter):
    """Converts a conversation in Anthropic's format."""

    prompt_fields = (
        *("system", "messages", "tools", "tool_choice"),
        *("thinking", "output_config", "chat_template_kwargs"),
    )
    option_fields = ("stop_sequences", "output_format")
    # What joins the blocks of a system prompt, and those of a turn's thinking.
    _block_separator = "\n"

    def prompt(self, request: Json, earlier: Sequence[Turn] = ()) -> Json:
        """Return the chat's messages, its tools, and the options that change its prompt."""
        self._tools: list[Json] = request.get("tools") or []
        self._system = self._texts(request.get("system"))
        self._messages: list[Json] = []
        for message, converted in zip(
            request["messages"], self._convert_each(request["messages"]), strict=True
        ):
            if converted is not None:
                self._messages += converted
            else:
                # It may be merged into the message before it, which other turns share.
                self._messages[-1:] = deepcopy(self._messages[-1:])
                self._add_message(message)
        system = [{"role": "system", "content": self._block_separator.join(self._system)}]
        chat = {"messages": system * bool(self._system) + self._messages, **self._prompt_options(request)}
        if tools := self._tools:
            self.left_out.update(tool["type"] for tool in tools if "input_schema" not in tool)
            chat["tools"] = [self._tool(t) for t in tools if "input_schema" in t] or None
        return chat

    def _convert_alone(self, item: Json) -> list[Json] | None:
        """Return a message as a chat's messages, or None if it bears on the system prompt or the tools."""
        if item["role"] == "system":
            return None
        no_tools: list[Json] = []
        self._tools, self._messages = no_tools, []
        self._add_message(item)
        return self._messages if self._tools is no_tools else None

    def _add_message(self, message: Json) -> None:
        """Add one of the request's messages to the chat."""
        role, content = message["role"], message["content"]
        self._note_unknown(message, _MESSAGE_FIELDS, "message")
        if role != "system" and isinstance(content, str):
            self._messages.append({"role": role, "content": content})
        elif role != "system":
            self._add_blocks(role, content)
        elif texts := self._texts(content):
            self._add_system(texts)

    def options(self, request: Json) -> Json:
        """Return the chat options that shape the reply and leave the prompt as it is."""
        options, choice = {"stop": request.get("stop_sequences")}, request.get("tool_choice") or {}
        if choice.get("type") == "any":
            options["tool_choice"] = "required"
        if choice.get("disable_parallel_tool_use"):
            options["parallel_tool_calls"] = False
        if wanted := (request.get("output_config") or {}).get("format") or request.get("output_format"):
            options["response_format"] = {"type": wanted["type"], "json_schema": {"schema": wanted["schema"]}}
        return options

    def _texts(self, content: Any) -> list[str]:
        """Return the texts in a string or a list of blocks that are not empty."""
        if isinstance(content, str):
            return [content] if content else []
        texts = []
        for block in content or ():
            self._note_unknown(block, _BLOCK_FIELDS, block["type"])
            if block["type"] in _TOOL_CHANGES:
                self._change_tools(block["tool"], is_added=block["type"] == "tool_addition")
            elif block["type"] != "text":
                refuse_media(block["type"])
                self.left_out.add(block["type"])
            elif block["text"]:
                texts.append(block["text"])
        return texts

    def _change_tools(self, change: Json, *, is_added: bool) -> None:
        """Apply a block that defines, loads or withdraws a tool in mid-conversation."""
        tools = {tool.get("name"): tool for tool in self._tools}
        if "definition" in change:
            tools[change["definition"]["name"]] = change["definition"]
        elif not is_added:
            tools.pop(change["name"], None)
        elif change["name"] in tools:
            tools[change["name"]] = tools[change["name"]] | {"defer_loading": None}
        self._tools = list(tools.values())

    def _add_system(self, texts: list[str]) -> None:
        if self._format.inline_system:
            self._messages.append({"role": "system", "content": self._block_separator.join(texts)})
        else:
            self._system += texts

    def _add_tool_result(self, block: Json, role: str, texts_before: list[str]) -> None:
        for content in self._result_contents(block.get("content") or ""):
            self._messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": content})

    def _result_contents(self, result: str | list[Json]) -> list[str | list[Json]]:
        """Return the content of each message that a tool's result becomes."""
        others, references = split_references(result)
        return ["\n".join(self._texts(others) + [each["name"] for each in references])]

    def _add_blocks(self, role: str, blocks: list[Json]) -> None:
        """Add one message's blocks to the chat as a turn, after any tool results among them."""
        texts: list[str] = []
        thoughts, calls = [], []
        for block in blocks:
            if block["type"] not in _TURN_BLOCKS:
                texts += self._texts([block])
                continue
            self._note_unknown(block, _BLOCK_FIELDS, block["type"])
            if block["type"] == "thinking":
                thoughts.append(block["thinking"])
            elif block["type"] == "tool_use":
                calls.append(tool_call(block["id"], block["name"], json.dumps(block.get("input") or {})))
            else:
                self._add_tool_result(block, role, texts)
        turn: Json = {"role": role}
        if thoughts:
            thought = self._block_separator.join(thoughts)
            if self._format.old_thinking == "field":
                turn["reasoning_content"] = thought
            elif self._format.old_thinking == "tags":
                texts.insert(0, f"<think>{thought}\n</think>")
            else:
                self.left_out.add("thinking")
        if calls:
            turn["tool_calls"] = calls
        if texts or not calls:
            turn["content"] = content_of(texts)
        if texts or role != "user":
            self._messages.append(turn)

    def _tool(self, tool: Json) -> Json:
        """Return one of Anthropic's tools as a chat's function tool."""
        self._note_unknown(tool, _TOOL_FIELDS, "tool")
        schema = tool["input_schema"]
        function = {
            "name": tool["name"],
            "description": tool.get("description"),
            "parameters": schema if "type" in schema else {**schema, "type": "object"},
            "strict": tool.get("strict"),
            "defer_loading": tool.get("defer_loading"),
        }
        return function_tool(function)

    def _prompt_options(self, request: Json) -> Json:
        """Return the chat options that a template can see: effort, thinking and the choice of tool."""
        options: Json = {}
        if variables := request.get("chat_template_kwargs"):
            options["chat_template_kwargs"] = variables
        if effort := (request.get("output_config") or {}).get("effort"):
            options["reasoning_effort"] = effort
        if thinking := request.get("thinking"):
            is_on, switch = thinking["type"] != "disabled", self._format.thinking_switch
            if switch == "variables":
                options["chat_template_kwargs"] = {"thinking": is_on, "enable_thinking": is_on}
            elif switch != "nothing" and not is_on:
                options["reasoning_effort"] = switch.removeprefix("effort_")
        match request.get("tool_choice"):
            case {"type": "none"}:
                options["tool_choice"] = "none"
            case {"type": "tool", "name": name}:
                options["tool_choice"] = {"type": "function", "function": {"name": name}}
        return options


def split_references(result: str | list[Json]) -> tuple[str | list[Json], list[Json]]:
    """Return a tool's result without the tools that it says were found, and those as a chat's parts."""
    if isinstance(result, str):
        return result, []
    names = [each.get("tool_name") or each["name"] for each in result if each["type"] == "tool_reference"]
    others = [each for each in result if each["type"] != "tool_reference"]
    return others, [{"type": "tool_reference", "name": name} for name in names]


def content_of(texts: list[str]) -> str | list[Json]:
    """Return a message's content, which is a list of parts only if there are several."""
    return text_parts(texts) if len(texts) > 1 else "".join(texts)
