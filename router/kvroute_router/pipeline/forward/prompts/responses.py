"""A request to /v1/responses as the chat that the engine makes of it."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from kvroute_router.pipeline.forward.prompts.dialect import (
    SKIPPED,
    Dialect,
    Json,
    refuse_media,
    tool_call,
    with_one_system,
)

RESPONSES_FIELDS = ("instructions", "input", "tools", "tool_choice", "reasoning", "chat_template_kwargs")
_SGLANG_DEVELOPER_LABEL = "Developer instructions:\n"


class Turn(msgspec.Struct, frozen=True, gc=False):
    """The `input` and `output` of a stored response, as JSON."""

    input: bytes
    output: bytes


def chat_of_response(request: Json, earlier: Sequence[Turn], dialect: Dialect) -> Json:
    """May raise MediaError, and anything else for a request that the engine would refuse."""
    skipped: set[str] = set()
    messages: list[Json] = []
    for turn in earlier:
        given, output = msgspec.json.decode(turn.input), msgspec.json.decode(turn.output)
        if dialect.is_sglang:
            messages += _messages(given, dialect, skipped) + _messages(output, dialect, skipped)
        else:
            # vLLM keeps neither earlier system messages, nor any output but its text.
            messages += [each for each in _messages(given, dialect, skipped) if each["role"] != "system"]
            parts = (part for item in output if item["type"] == "message" for part in item["content"])
            messages += [{"role": "assistant", "content": part["text"]} for part in parts]
    messages += _messages(request["input"], dialect, skipped)
    if instructions := request.get("instructions"):
        messages.insert(0, {"role": "system", "content": instructions})
    if dialect.is_sglang and not dialect.inline_system:
        messages = with_one_system(messages)

    chat: Json = {"messages": messages}
    if tools := request.get("tools"):
        skipped.update(tool["type"] for tool in tools if tool["type"] != "function")
        chat["tools"] = [_tool(tool, dialect) for tool in tools if tool["type"] == "function"] or None
    match request.get("tool_choice"):
        case "none":
            chat["tool_choice"] = "none"
        case {"type": "function", "name": name}:
            chat["tool_choice"] = {"type": "function", "function": {"name": name}}
    if effort := (request.get("reasoning") or {}).get("effort"):
        chat["reasoning_effort"] = effort
    if variables := request.get("chat_template_kwargs"):
        chat["chat_template_kwargs"] = variables
    if skipped:
        chat[SKIPPED] = sorted(skipped)
    return chat


def _messages(items: str | list[Json], dialect: Dialect, skipped: set[str]) -> list[Json]:
    """One turn of the assistant comes as several items: its reasoning, its text and each call."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []
    for item in items:
        message = _message(item, dialect)
        if message is None:
            skipped.add(item["type"])
        elif not (messages and _joins(messages[-1], message, dialect)):
            messages.append(message)
    return messages


def _joins(last: Json, message: Json, dialect: Dialect) -> bool:
    """Adds the message to the last one, if the engine would."""
    if not last["role"] == message["role"] == "assistant":
        return False
    (name,) = message.keys() - {"role"}
    if name not in last:
        last[name] = message[name]
    elif name == "tool_calls":
        last[name] += message[name]
    elif not dialect.is_sglang:
        return False
    elif isinstance(last[name], str) and isinstance(message[name], str):
        last[name] += ("\n\n" if name == "content" else "\n") + message[name]
    else:
        last[name] = _parts(last[name]) + _parts(message[name])
    return True


def _message(item: Json, dialect: Dialect) -> Json | None:
    match item.get("type") or "message":
        case "message":
            role, content = item["role"], item["content"]
            content = content if isinstance(content, str) else _parts(content)
            if dialect.is_sglang and role == "developer":
                role, content = "system", _labelled(content)
            elif not dialect.is_sglang and role == "assistant" and not isinstance(content, str):
                content = content[0]["text"]
            return {"role": role, "content": content}
        case "function_call" | "custom_tool_call":
            arguments = item["arguments"] if "arguments" in item else json.dumps({"input": item["input"]})
            return {"role": "assistant", "tool_calls": [tool_call(item["call_id"], item["name"], arguments)]}
        case "function_call_output" | "custom_tool_call_output":
            output = item["output"] if isinstance(item["output"], str) else _parts(item["output"])
            if dialect.is_sglang and not isinstance(output, str):
                output = "".join(part["text"] for part in output)
            return {"role": "tool", "tool_call_id": item["call_id"], "content": output}
        case "reasoning":
            full, summary = ([part["text"] for part in item.get(n) or ()] for n in ("content", "summary"))
            texts = (summary or full) if dialect.is_sglang else (full or summary or [""])[:1]
            return {"role": "assistant", "reasoning_content": "\n".join(texts)} if texts else None
    return None


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    for part in content:
        refuse_media(part["type"])
    return [{"type": "text", "text": part["text"]} for part in content]


def _labelled(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return _SGLANG_DEVELOPER_LABEL + content
    return _parts(_SGLANG_DEVELOPER_LABEL + content[0]["text"]) + list(content[1:])


def _tool(tool: Json, dialect: Dialect) -> Json:
    function = {name: tool.get(name) for name in ("name", "description", "parameters", "strict")}
    if dialect.is_sglang:
        function["strict"] = bool(function["strict"])
    return {"type": "function", "function": function}
