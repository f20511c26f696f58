"""A request to /v1/responses as a chat."""

import json
from collections.abc import Iterator, Sequence

import msgspec

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.conversion import (
    Converter,
    Turn,
    custom_parameters,
    function_tool,
    text_parts,
    tool_call,
)
from kvroute_protocols.apis.prompt_format import refuse_media

# With those that are known not to reach the prompt.
_TOOL_FIELDS = {"type", "name", "description", "parameters", "strict", "defer_loading", "format", "tools"}
_ITEM_FIELDS = {
    *("type", "id", "status", "role", "content", "summary", "encrypted_content"),
    *("call_id", "name", "namespace", "arguments", "input", "output"),
}
_PART_FIELDS = {"type", "text", "refusal", "annotations", "logprobs"}


class ResponsesConverter(Converter):
    """Converts a conversation that is a list of items."""

    prompt_fields = ("instructions", "input", "tools", "tool_choice", "reasoning", "chat_template_kwargs")
    option_fields = ("max_output_tokens", "text", "previous_response_id", "background", "top_logprobs")
    _function_fields: tuple[str, ...] = ("name", "description", "parameters", "strict")

    def prompt(self, request: Json, earlier: Sequence[Turn] = ()) -> Json:
        """Return the chat's messages, earlier turns first, with the options that change its prompt."""
        messages = [message for turn in earlier for message in self._earlier_messages(turn)]
        messages += self._messages(request["input"])
        if instructions := request.get("instructions"):
            messages.insert(0, {"role": "system", "content": instructions})
        chat: Json = {"messages": messages}
        if tools := request.get("tools"):
            chat["tools"] = [function_tool(each) for tool in tools for each in self._functions(tool)] or None
        match choice := request.get("tool_choice", {}):
            case "none":
                chat["tool_choice"] = "none"
            case {"type": "function" | "custom"}:
                chat["tool_choice"] = {"type": "function", "function": {"name": function_name(choice)}}
            case {"type": kind}:
                self.left_out.add(kind)
        if effort := (request.get("reasoning") or {}).get("effort"):
            chat["reasoning_effort"] = effort
        if variables := request.get("chat_template_kwargs"):
            chat["chat_template_kwargs"] = variables
        return chat

    def options(self, request: Json) -> Json:
        """Return the chat options that shape the reply and leave the prompt as it is."""
        options = {"max_completion_tokens": request.get("max_output_tokens")}
        if request.get("tool_choice") == "required":
            options["tool_choice"] = "required"
        if request.get("top_logprobs"):
            self.left_out.add("top_logprobs")
        match (request.get("text") or {}).get("format"):
            case {"type": "json_schema", "schema": schema}:
                options["response_format"] = {
                    "type": "json_schema",
                    "json_schema": {"schema": schema},
                }
            case {"type": kind}:
                options["response_format"] = {"type": kind}
        return options

    def _functions(self, tool: Json) -> Iterator[Json]:
        """Yield the functions that the model is shown for one of the request's tools."""
        if tool["type"] in ("function", "custom", "namespace"):
            self._note_unknown(tool, _TOOL_FIELDS, "tool")
        if tool["type"] == "function":
            yield {name: tool.get(name) for name in self._function_fields}
        elif tool["type"] == "custom":
            # It takes free text, which a model that knows only functions gives as one argument.
            description = description_with_grammar(tool)
            yield {"name": tool["name"], "description": description, "parameters": custom_parameters()}
        elif tool["type"] == "namespace":
            for member in tool["tools"]:
                yield from self._functions(
                    member | {"name": function_name(member | {"namespace": tool["name"]})}
                )
        else:
            self.left_out.add(tool["type"])

    def _earlier_messages(self, turn: Turn) -> list[Json]:
        return self._messages(msgspec.json.decode(turn.input)) + self._messages(
            msgspec.json.decode(turn.output)
        )

    def _messages(self, items: str | list[Json]) -> list[Json]:
        """Return the items as messages. The assistant's reasoning, text and calls of one turn become one."""
        if isinstance(items, str):
            return [{"role": "user", "content": items}]
        messages: list[Json] = []
        for message in filter(None, self._convert_each(items)):
            if message["role"] != "assistant":
                messages.append(message)
            elif not (messages and self._merge(messages[-1], message)):
                # Later items may be merged into it, and other turns share it.
                messages.append(dict(message))
        return messages

    def _convert_alone(self, item: Json) -> Json | None:
        self._note_unknown(item, _ITEM_FIELDS, "item")
        if (message := self._message(item)) is None:
            self.left_out.add(item["type"])
        return message

    def _merge(self, last: Json, message: Json) -> bool:
        """Add an item to the assistant's last message if it belongs there, and return whether it did."""
        if not last["role"] == message["role"] == "assistant":
            return False
        (name,) = message.keys() - {"role"}
        if name == "tool_calls" or name not in last:
            last[name] = last[name] + message[name] if name in last else message[name]
            return True
        return False

    def _message(self, item: Json) -> Json | None:
        """Return an input item as a chat message, or None if it adds nothing to the prompt."""
        match item.get("type") or "message":
            case "message":
                return {"role": item["role"], "content": self._content(item["content"])}
            case "function_call" | "custom_tool_call":
                arguments = item["arguments"] if "arguments" in item else _custom_arguments(item["input"])
                call = tool_call(item["call_id"], function_name(item), arguments)
                return {"role": "assistant", "tool_calls": [call]}
            case "function_call_output" | "custom_tool_call_output":
                return {
                    "role": "tool",
                    "tool_call_id": item["call_id"],
                    "content": self._content(item["output"]),
                }
            case "reasoning":
                full, summary = ([part["text"] for part in item.get(n) or ()] for n in ("content", "summary"))
                texts = self._reasoning(full, summary)
                return {"role": "assistant", "reasoning_content": "\n".join(texts)} if texts else None
        return None

    def _content(self, content: str | list[Json]) -> str | list[Json]:
        """Return an item's content as that of a chat's message."""
        if isinstance(content, str):
            return content
        for part in content:
            refuse_media(part["type"])
            self._note_unknown(part, _PART_FIELDS, part["type"])
            if part["type"] not in ("input_text", "output_text", "text", "refusal"):
                self.left_out.add(part["type"])
        texts = (part.get("refusal" if part["type"] == "refusal" else "text") for part in content)
        return text_parts([text for text in texts if text is not None])

    def _reasoning(self, full: list[str], summary: list[str]) -> list[str]:
        return full or summary


def function_name(tool: Json) -> str:
    """Return the one name by which the model knows a tool or a call that may be in a namespace."""
    return "__".join(filter(None, (tool.get("namespace"), tool["name"])))


def description_with_grammar(tool: Json) -> str | None:
    """Return a custom tool's description, followed by its grammar if it has one, as SGLang words it."""
    texts, form = [tool.get("description")], tool.get("format") or {}
    if form.get("type") == "grammar":
        syntax, grammar = form.get("syntax") or "lark", form.get("definition") or ""
        texts.append(f"The payload must conform to this {syntax} grammar:\n{grammar}")
    return "\n\n".join(filter(None, texts)) or None


def _custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)
