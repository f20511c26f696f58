"""A request to /v1/messages as the chat that the engine makes of it."""

import json
from typing import Any

from kvroute_router.pipeline.forward.prompts.dialect import SKIPPED, Dialect, Json, refuse_media, tool_call

MESSAGES_FIELDS = (
    *("system", "messages", "tools", "tool_choice"),
    *("thinking", "output_config", "chat_template_kwargs"),
)


def chat_of_messages(request: Json, dialect: Dialect) -> Json:
    """May raise MediaError, and anything else for a request that the engine would refuse."""
    skipped: set[str] = set()
    system = _texts(request.get("system"), skipped)
    messages: list[Json] = []
    for message in request["messages"]:
        role, content = message["role"], message["content"]
        if role == "system":
            _add_system(_texts(content, skipped), system, messages, dialect)
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            _add_blocks(role, content, messages, dialect, skipped)
    if system:
        messages.insert(0, {"role": "system", "content": ("\n" if dialect.is_sglang else "").join(system)})
    chat = {"messages": messages, **_options(request, dialect)}
    if tools := request.get("tools"):
        skipped.update(tool["type"] for tool in tools if "input_schema" not in tool)
        chat["tools"] = [_tool(tool) for tool in tools if "input_schema" in tool] or None
    if skipped:
        chat[SKIPPED] = sorted(skipped)
    return chat


def _texts(content: Any, skipped: set[str]) -> list[str]:
    if isinstance(content, str):
        return [content] if content else []
    texts = []
    for block in content or ():
        if block["type"] != "text":
            refuse_media(block["type"])
            skipped.add(block["type"])
        elif block["text"]:
            texts.append(block["text"])
    return texts


def _add_system(texts: list[str], system: list[str], messages: list[Json], dialect: Dialect) -> None:
    if not texts:
        return
    if dialect.inline_system:
        messages.append(
            {"role": "system", "content": _content(texts) if dialect.is_sglang else "".join(texts)}
        )
    elif not dialect.is_sglang:
        system += texts
    elif not messages:
        system += map(str.strip, texts)
    else:
        note = "<system>{}</system>".format("\n".join(map(str.strip, texts)))
        last = messages[-1]
        if last["role"] == "assistant":
            messages.append({"role": "user", "content": note})
        elif isinstance(last["content"], str):
            last["content"] = f"{last['content']}\n\n{note}" if last["content"] else note
        else:
            last["content"].append({"type": "text", "text": note})


def _add_blocks(
    role: str, blocks: list[Json], messages: list[Json], dialect: Dialect, skipped: set[str]
) -> None:
    texts: list[str] = []
    thoughts, calls = [], []
    for block in blocks:
        if block["type"] == "thinking":
            thoughts.append(block["thinking"])
        elif block["type"] == "tool_use":
            calls.append(tool_call(block["id"], block["name"], json.dumps(block.get("input") or {})))
        elif block["type"] == "tool_result":
            if dialect.is_sglang and texts:
                messages.append({"role": role, "content": _content(texts)})
                texts = []
            results = _texts(block.get("content"), skipped)
            result = _content(results) if dialect.is_sglang else "\n".join(results)
            messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result})
        else:
            texts += _texts([block], skipped)
    turn: Json = {"role": role}
    if thoughts:
        thought = ("\n" if dialect.is_sglang else "").join(thoughts)
        if dialect.old_thinking == "field":
            turn["reasoning_content"] = thought
        elif dialect.old_thinking == "tags":
            texts.insert(0, f"<think>{thought}\n</think>")
        else:
            skipped.add("thinking")
    if calls:
        turn["tool_calls"] = calls
    if texts or not calls:
        turn["content"] = _content(texts)
    if texts or role != "user":
        messages.append(turn)


def _content(texts: list[str]) -> str | list[Json]:
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


def _tool(tool: Json) -> Json:
    schema = tool["input_schema"]
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": schema if "type" in schema else {**schema, "type": "object"},
        "strict": tool.get("strict"),
    }
    return {
        "type": "function",
        "function": {name: each for name, each in function.items() if each is not None},
    }


def _options(request: Json, dialect: Dialect) -> Json:
    options: Json = {}
    if not dialect.is_sglang and (variables := request.get("chat_template_kwargs")):
        options["chat_template_kwargs"] = variables
    if effort := (request.get("output_config") or {}).get("effort"):
        options["reasoning_effort"] = "max" if dialect.is_sglang and effort == "xhigh" else effort
    if thinking := request.get("thinking"):
        is_on = thinking["type"] != "disabled"
        if dialect.thinking_switch == "variables":
            options["chat_template_kwargs"] = {"thinking": is_on, "enable_thinking": is_on}
        elif dialect.thinking_switch != "nothing" and not is_on:
            options["reasoning_effort"] = dialect.thinking_switch.removeprefix("effort_")
    match request.get("tool_choice"):
        case {"type": "none"}:
            options["tool_choice"] = "none"
        case {"type": "tool", "name": name}:
            options["tool_choice"] = {"type": "function", "function": {"name": name}}
    return options
