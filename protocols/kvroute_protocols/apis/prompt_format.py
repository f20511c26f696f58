"""From a chat in OpenAI's format to what its chat template is given."""

from typing import Literal

import msgspec

from kvroute_protocols.apis.body import Json

_MEDIA_WORDS = ("image", "audio", "video", "file", "document")


class ContentError(Exception):
    """A message has content that cannot be given to a template as text, such as an image."""


class Chat(msgspec.Struct, kw_only=True):
    """A conversation in plain JSON values, as templates expect it."""

    messages: list[Json]
    tools: list[Json] | None = None
    add_generation_prompt: bool = True
    variables: Json = {}
    # Otherwise `developer` becomes `system` for a template that does not know it.
    keeps_roles: bool = False

    def beside_texts(self) -> list[object]:
        """Return all but the messages' texts: what a template may have to write out piece by piece."""
        extras = [{**each, "content": ""} for each in self.messages if len(each) > 2]
        return [self.tools, self.variables, extras]


class PromptFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How a server prepares a chat for its template. This is our own workers' way, which engines override.

    The fields vary with an engine's release and its model's template, so the router finds them by probing.
    """

    # What joins the text parts of one message, and whether each is trimmed first.
    part_separator: str = "\n"
    trims_parts: bool = False
    # Whether a system message of /v1/messages or /v1/responses may stand in mid-conversation.
    inline_system: bool = True
    # What becomes of an earlier turn's thinking on /v1/messages, and what its `thinking` switch sets.
    old_thinking: Literal["field", "tags", "dropped"] = "field"
    thinking_switch: Literal["effort_none", "effort_low", "variables", "nothing"] = "effort_none"
    # Whether it accepts a request to /v1/messages that leaves it to the model whether to think.
    takes_adaptive_thinking: bool = True

    def template_input(self, chat: Json, *, knows_developer: bool = True) -> Chat:
        """Return what the template is given, where `knows_developer` says if it has that role."""
        return Chat(
            messages=[
                each if len(each) == 2 and isinstance(each.get("content"), str) else self._message(each)
                for each in chat["messages"]
            ],
            tools=list(map(self._tool, chat.get("tools") or ())) or None,
            add_generation_prompt=chat.get("add_generation_prompt") is not False,
            variables=template_variables(chat),
        )

    def as_tokenized(self, chat: Json) -> Json:
        """Return the chat whose tokens the server's /tokenize gives for this one. It should be the same."""
        return chat

    def _reasoning_fields(self) -> tuple[str, ...]:
        # Each family of templates has its own name for an earlier turn's reasoning.
        return "reasoning_content", "reasoning", "thinking"

    def _tool(self, tool: Json) -> Json:
        return tool

    def _join(self, role: str, texts: list[str]) -> str:
        return self.part_separator.join(map(str.strip, texts) if self.trims_parts else texts)

    def _message(self, given: Json) -> Json:
        """Return a message with its parts joined, and its reasoning where templates look for it."""
        # Templates cope with a missing key, but would print a null as "None".
        message = {name: value for name, value in given.items() if value is not None}
        reasoning = message.pop("reasoning", message.get("reasoning_content"))
        if not isinstance(content := message.setdefault("content", ""), str):
            thoughts = [_text_of(part) for part in content if part.get("type") == "thinking"]
            texts = [_text_of(part) for part in content if part.get("type") != "thinking"]
            message["content"] = self._join(message["role"], texts)
            reasoning = "\n".join(thoughts) if thoughts and reasoning is None else reasoning
        if reasoning is not None:
            message.update(dict.fromkeys(self._reasoning_fields(), reasoning))
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        return message


def _text_of(part: Json) -> str:
    if (kind := part.get("type")) not in ("text", "refusal", "thinking"):
        raise ContentError(f"Content parts of type {str(kind)[:40]!r} are not supported, only text.")
    if not isinstance(text := part.get(kind), str):
        raise ContentError(f"A content part of type {kind!r} needs a string named {kind!r}.")
    return text


def with_deferral(tool: Json, function: Json) -> Json:
    """Return a tool as both engines give it to a template, with `defer_loading` on its function too."""
    if (is_deferred := tool.get("defer_loading")) is None:
        return {"type": "function", "function": function}
    function = function | {"defer_loading": function.get("defer_loading", is_deferred)}
    return {"type": "function", "function": function, "defer_loading": is_deferred}


def refuse_media(kind: str) -> None:
    """Raise ContentError for a part that is media, since token ids do not tell one image from another."""
    if any(word in kind for word in _MEDIA_WORDS):
        raise ContentError(f"Content parts of type {kind[:40]!r} are not supported, only text.")


def template_variables(chat: Json) -> Json:
    """Return what the template is given beside the messages and the tools."""
    variables: Json = chat.get("chat_template_kwargs") or {}
    if effort := chat.get("reasoning_effort"):
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none", **variables}
    if documents := chat.get("documents"):
        variables = {**variables, "documents": documents}
    return variables


def with_one_system(messages: list[Json]) -> list[Json]:
    """Return the messages with all system and developer messages merged into one, at the start."""
    texts, rest = [], []
    for message in messages:
        if message["role"] not in ("system", "developer"):
            rest.append(message)
        elif isinstance(content := message["content"], str):
            texts.append(content)
        else:
            texts += [part["text"] for part in content]
    return [{"role": "system", "content": "\n\n".join(texts)}, *rest] if texts else rest
