"""How one set-up of an engine turns a chat into a prompt.

All here is a guess that the engine then confirms or corrects, so it covers what is common and no more.
"""

from typing import Any, Literal

import msgspec

from kvroute_router.text.template import Chat

Json = dict[str, Any]

# Beside `messages` and `tools`, the fields of a chat that reach its prompt in either engine.
CHAT_OPTIONS = (
    *("add_generation_prompt", "add_special_tokens", "chat_template", "chat_template_kwargs"),
    *("continue_final_message", "documents", "reasoning", "reasoning_effort", "response_format"),
    *("task", "thinking", "tool_choice"),
)
# Under this key a conversion lists the kinds of thing that it has left out. No engine gets it.
SKIPPED = "skipped"
_MEDIA_WORDS = ("image", "audio", "video", "file", "document")
# Their schemas and names vary without end, and it is their type that decides what the engine does.
_KNOWN_BY_TYPE = ("response_format", "tool_choice")


class MediaError(Exception):
    """Token ids do not tell one image or clip from another."""


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    # As in --engine.
    engine: str
    # Between the text parts of one message.
    part_separator: str = "\n"
    trims_parts: bool = False
    # Whether a system message of /v1/messages or /v1/responses may stand in mid-conversation.
    inline_system: bool = True
    # What becomes of an earlier turn's thinking on /v1/messages, and what its `thinking` switch sets.
    old_thinking: Literal["field", "tags", "dropped"] = "field"
    thinking_switch: Literal["effort_none", "effort_low", "variables", "nothing"] = "effort_none"

    @classmethod
    def usual(cls, engine: str) -> "Dialect":
        if engine == "sglang":
            return cls(engine=engine, part_separator=" ", old_thinking="dropped", thinking_switch="nothing")
        return cls(engine=engine)

    @property
    def is_sglang(self) -> bool:
        return self.engine == "sglang"


def refuse_media(kind: str) -> None:
    if any(word in kind for word in _MEDIA_WORDS):
        raise MediaError


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def shape_of(chat: Json) -> int:
    """The same for chats that differ only in their texts and their length. May raise MediaError."""
    messages, previous = chat["messages"], None
    traits: set[object] = set()
    for message in messages:
        role, content = message["role"], message.get("content")
        traits.add((previous, role))
        previous = role
        if isinstance(content, list):
            kinds = {part["type"] for part in content}
            for kind in kinds - {"text"}:
                refuse_media(kind)
            # A template may trim each part, which agreement on parts without padding would not show.
            is_padded = any(map(_is_padded, content))
            traits.add((role, len(content) > 1, is_padded, *sorted(kinds), *message))
        elif len(message) > 2 or not content:
            traits.add((role, content is None, bool(content), *message))
    traits.add((previous,))
    for name, value in chat.items():
        if name == "tools":
            traits.update(("tool", *tool, *tool["function"]) for tool in value or ())
        elif name in _KNOWN_BY_TYPE and isinstance(value, dict):
            traits.add((name, value.get("type")))
        elif name != "messages":
            traits.add((name, msgspec.json.encode(value)))
    return hash(frozenset(traits))


def _is_padded(part: Json) -> bool:
    text: str = part.get("text") or ""
    return text[:1].isspace() or text[-1:].isspace()


def tokenize_body(chat: Json, dialect: Dialect) -> Json:
    """For /tokenize, so that it does what the chat route would."""
    body = {name: value for name, value in chat.items() if name != SKIPPED}
    if dialect.is_sglang:
        # Its chat route has no such field, and here it would choose another rendering.
        body.pop("add_generation_prompt", None)
        return body
    # vLLM's chat route translates these, and its /tokenize does not.
    body["chat_template_kwargs"] = _variables(chat)
    body["messages"] = [
        {**each, "reasoning": each["reasoning_content"]}
        if each.get("reasoning") is None and "reasoning_content" in each
        else each
        for each in chat["messages"]
    ]
    return body


def template_input(chat: Json, dialect: Dialect, *, knows_developer: bool) -> Chat:
    """What the engine would hand the chat template."""
    messages = [
        each if len(each) == 2 and isinstance(each.get("content"), str) else _shaped(each, dialect)
        for each in chat["messages"]
    ]
    if not knows_developer and not dialect.is_sglang and any(m["role"] == "developer" for m in messages):
        messages = with_one_system(messages)
    tools = None if dialect.is_sglang and chat.get("tool_choice") == "none" else chat.get("tools")
    return Chat(
        messages=messages,
        tools=[_tool(each["function"], dialect) for each in tools] if tools else None,
        add_generation_prompt=dialect.is_sglang or chat.get("add_generation_prompt") is not False,
        variables=_variables(chat),
        keeps_roles=True,
    )


def with_one_system(messages: list[Json]) -> list[Json]:
    """All system and developer messages as one, at the start."""
    texts, rest = [], []
    for message in messages:
        if message["role"] not in ("system", "developer"):
            rest.append(message)
        elif isinstance(content := message["content"], str):
            texts.append(content)
        else:
            texts += [part["text"] for part in content]
    return [{"role": "system", "content": "\n\n".join(texts)}, *rest] if texts else rest


def _variables(chat: Json) -> Json:
    variables: Json = chat.get("chat_template_kwargs") or {}
    if effort := chat.get("reasoning_effort"):
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none", **variables}
    if documents := chat.get("documents"):
        variables = {**variables, "documents": documents}
    return variables


def _shaped(message: Json, dialect: Dialect) -> Json:
    shaped = {name: value for name, value in message.items() if value is not None}
    if not isinstance(content := shaped.get("content", ""), str):
        # A tool's result is joined by the engine even if the template would take parts.
        joiner = Dialect.usual(dialect.engine) if message["role"] == "tool" else dialect
        texts = [part["text"] for part in content]
        content = joiner.part_separator.join(map(str.strip, texts) if joiner.trims_parts else texts)
    shaped["content"] = content
    if (thought := shaped.pop("reasoning", shaped.get("reasoning_content"))) is not None:
        shaped["reasoning_content"] = thought
        if not dialect.is_sglang:
            shaped["reasoning"] = thought
    if not shaped.get("tool_calls"):
        shaped.pop("tool_calls", None)
    return shaped


def _tool(given: Json, dialect: Dialect) -> Json:
    """Each engine has its own record of a tool, with nulls. SGLang keeps the client's order of keys."""
    known = ["name", "description", "parameters", *["strict"] * (given.get("strict") is not None)]
    names = [*(name for name in given if name in known), *known] if dialect.is_sglang else known
    return {"type": "function", "function": {name: given.get(name) for name in names}}
