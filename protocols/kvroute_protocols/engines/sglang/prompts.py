"""Where SGLang turns a request into a prompt in a way of its own."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.conversion import Turn, text_parts
from kvroute_protocols.apis.messages.converter import MessagesConverter, content_of, split_references
from kvroute_protocols.apis.prompt_format import Chat, PromptFormat, with_deferral, with_one_system
from kvroute_protocols.apis.responses.converter import ResponsesConverter

_DEVELOPER_LABEL = "Developer instructions:\n"


class SglangFormat(PromptFormat, frozen=True, kw_only=True):
    """Prepares a chat for the template as SGLang does."""

    def template_input(self, chat: Json, *, knows_developer: bool = True) -> Chat:
        """Return the template's input, with only the tools that `tool_choice` allows."""
        made = super().template_input(chat)
        match chat.get("tool_choice"):
            case "none":
                made.tools = None
            case {"function": {"name": name}}:
                made.tools = [each for each in made.tools or () if each["function"]["name"] == name] or None
        made.add_generation_prompt = made.keeps_roles = True
        return made

    def as_tokenized(self, chat: Json) -> Json:
        """Return the chat as SGLang's /tokenize will see it, which may reorder a tool's keys."""
        # Its /tokenize reads the request twice. In between it drops a function's nulls, which then come back
        # last, and gives the function its tool's `defer_loading`, which so comes before them.
        tools = chat.get("tools") or ()
        read = [
            with_deferral(each, {k: v for k, v in each["function"].items() if v is not None})
            for each in tools
        ]
        orders = [[list(self._tool(each)["function"]) for each in which] for which in (tools, read)]
        return chat if orders[0] == orders[1] else chat | {"tools": read}

    def _reasoning_fields(self) -> tuple[str, ...]:
        return ("reasoning_content",)

    def _join(self, role: str, texts: list[str]) -> str:
        # It joins a tool's result itself, even if the template would take parts.
        return " ".join(texts) if role == "tool" else super()._join(role, texts)

    def _tool(self, tool: Json) -> Json:
        # Its record of a function has three fields, null or not, and keeps the client's order of keys.
        given = tool["function"]
        known = ["name", "description", "parameters"]
        known += [name for name in ("strict", "defer_loading") if given.get(name) is not None]
        names = [*(name for name in given if name in known), *known]
        return with_deferral(tool, {name: given.get(name) for name in names})


class SglangMessages(MessagesConverter):
    """Converts a request to /v1/messages as SGLang does."""

    def _add_system(self, texts: list[str]) -> None:
        """Add a system message: in place, to the system prompt, or as a note in another's turn."""
        messages = self._messages
        if self._format.inline_system:
            messages.append({"role": "system", "content": content_of(texts)})
        elif not messages:
            self._system += map(str.strip, texts)
        else:
            note, last = "<system>{}</system>".format("\n".join(map(str.strip, texts))), messages[-1]
            if last["role"] == "assistant":
                messages.append({"role": "user", "content": note})
            elif isinstance(last["content"], str):
                last["content"] = f"{last['content']}\n\n{note}" if last["content"] else note
            else:
                last["content"] += text_parts([note])

    def _add_tool_result(self, block: Json, role: str, texts_before: list[str]) -> None:
        if texts_before:
            self._messages.append({"role": role, "content": content_of(texts_before)})
            texts_before.clear()
        super()._add_tool_result(block, role, texts_before)

    def _result_contents(self, result: str | list[Json]) -> list[str | list[Json]]:
        """Return the content of each message that a tool's result becomes."""
        if isinstance(result, str):
            return [result]
        # Each run of texts, and each run of tools that were found, is a message of its own.
        runs = (
            split_references(list(run)) for _, run in groupby(result, lambda b: b["type"] == "tool_reference")
        )
        contents = [references or content_of(self._texts(others)) for others, references in runs]
        return [each for each in contents if each] or [""]

    def _tool(self, tool: Json) -> Json:
        made = super()._tool(tool | {"strict": bool(tool.get("strict"))})
        if "defer_loading" in made["function"]:
            made["defer_loading"] = made["function"].pop("defer_loading")
        return made

    def _prompt_options(self, request: Json) -> Json:
        options = super()._prompt_options(request | {"chat_template_kwargs": None})
        return (
            options | {"reasoning_effort": "max"} if options.get("reasoning_effort") == "xhigh" else options
        )


class SglangResponses(ResponsesConverter):
    """Converts a request to /v1/responses as SGLang does."""

    def prompt(self, request: Json, earlier: Sequence[Turn] = ()) -> Json:
        chat = super().prompt(request, earlier)
        for tool in chat.get("tools") or ():
            # The template is shown a missing description or schema as a null, in its usual place.
            tool["function"] = dict.fromkeys(self._function_fields) | tool["function"]
        return chat if self._format.inline_system else chat | {"messages": with_one_system(chat["messages"])}

    def _functions(self, tool: Json) -> Iterator[Json]:
        if tool["type"] not in ("function", "custom"):
            self.left_out.add(tool["type"])
            return
        for function in super()._functions(tool):
            yield function | {"strict": bool(tool.get("strict"))}

    def _merge(self, last: Json, message: Json) -> bool:
        """Merge a message into the last one if SGLang would, and return whether it did."""
        if super()._merge(last, message):
            return True
        if not last["role"] == message["role"] == "assistant":
            return False
        (name,) = message.keys() - {"role"}
        if isinstance(last[name], str) and isinstance(message[name], str):
            last[name] += ("\n\n" if name == "content" else "\n") + message[name]
        else:
            last[name] = _as_parts(last[name]) + _as_parts(message[name])
        return True

    def _message(self, item: Json) -> Json | None:
        """Return an input item as SGLang converts it, which makes a developer's message a system one."""
        # It shows the model no namespace, neither among the tools nor in a call.
        message = super()._message(item | {"namespace": None})
        if message is None or "content" not in message:
            return message
        role, content = message["role"], message["content"]
        if role == "developer" and isinstance(content, str):
            return {"role": "system", "content": _DEVELOPER_LABEL + content}
        if role == "developer":
            return {
                "role": "system",
                "content": text_parts([_DEVELOPER_LABEL + content[0]["text"]]) + content[1:],
            }
        if role == "tool" and not isinstance(content, str):
            message["content"] = "".join(part["text"] for part in content)
        return message

    def _reasoning(self, full: list[str], summary: list[str]) -> list[str]:
        return summary or full


def _as_parts(content: str | list[Json]) -> list[Json]:
    return text_parts([content]) if isinstance(content, str) else content
