"""The stand-in's prompts: made by transformers, from messages shaped as vLLM or SGLang shapes them.

Nothing here comes from kvroute. tests/engines/test_stand_in.py holds it to the real engines.
"""

import functools
import json
import re
from pathlib import Path

_BILLING = "x-anthropic-billing-header"
_LOOPS_OVER_CONTENT = re.compile(r"""for\s+\w+\s+in\s+\w+(\.content\b|\[['"]content['"]\])""")
_PART_SEPARATORS = {"vllm": "\n", "sglang": " ", "openai": "\n"}
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


class PromptError(Exception):
    """The engine would answer 400."""


@functools.cache
def load_tokenizer(kind, folder):
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    if kind != "vllm":
        # transformers rebuilds these by the tokenizer's class. Only vLLM leaves it at that.
        written, backend = (
            Tokenizer.from_file(str(Path(folder, "tokenizer.json"))),
            tokenizer.backend_tokenizer,
        )
        if type(written.pre_tokenizer) is not type(backend.pre_tokenizer):
            backend.pre_tokenizer, backend.normalizer = written.pre_tokenizer, written.normalizer
    return tokenizer


class Prompts:
    def __init__(self, kind, folder, own_preamble=""):
        self.kind, self.tokenizer = kind, load_tokenizer(kind, folder)
        self._preamble = self.tokenizer.encode(own_preamble, add_special_tokens=False)

    def tokens_of(self, path, body, earlier=()):
        """`earlier` are the chat messages of a stored response that this one continues."""
        if path.startswith("/v1/messages"):
            return self._preamble + self._of_chat(self._chat_of_messages(body))
        if path.startswith("/v1/responses"):
            return self._preamble + self._of_chat(self.chat_of_response(body, earlier))
        if path == "/tokenize" and self.kind == "sglang" and body.get("tools"):
            body = body | {"tools": list(map(_without_nulls, body["tools"]))}
        if "messages" in body:
            return self._preamble * (path != "/tokenize") + self._of_chat(body)
        prompt = next((body[name] for name in ("prompt", "input_ids", "text", "input") if body.get(name)), "")
        if isinstance(prompt, list) and isinstance(prompt[0], int):
            return prompt
        return self.tokenizer.encode(str(prompt), add_special_tokens=body.get("add_special_tokens", True))

    def _of_chat(self, body):
        template = body.get("chat_template") or self.tokenizer.chat_template
        takes_parts = bool(_LOOPS_OVER_CONTENT.search(template))
        if self.kind == "sglang":
            takes_parts |= any(word in template for word in ("image", "audio", "video", "vision"))
        try:
            messages = [self._shape(message, takes_parts) for message in body["messages"]]
            has_developer = any(each["role"] == "developer" for each in messages)
            if self.kind == "vllm" and has_developer and not re.search("['\"]developer['\"]", template):
                messages = _with_one_system(messages)
            ends_open = bool(body.get("continue_final_message"))
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=self._tools(body),
                chat_template=template,
                tokenize=False,
                add_generation_prompt=body.get("add_generation_prompt", not ends_open),
                continue_final_message=ends_open,
                **body.get("chat_template_kwargs") or {},
            )
        except Exception as error:
            raise PromptError(f"{type(error).__name__}: {error}") from error
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _tools(self, body):
        """Both engines read a tool into a class of their own, which has nulls for what is missing."""
        if not body.get("tools") or (self.kind == "sglang" and body.get("tool_choice") == "none"):
            return None
        tools = []
        for tool in body["tools"]:
            name, description, parameters = map(tool["function"].get, ("name", "description", "parameters"))
            if self.kind == "sglang":
                # It keeps the order that the client gave.
                function = {
                    **tool["function"],
                    "name": name,
                    "description": description,
                    "parameters": parameters,
                }
            else:
                function = {"name": name, "description": description, "parameters": parameters}
                function |= (
                    {"strict": strict} if (strict := tool["function"].get("strict")) is not None else {}
                )
            deferred = {name: tool[name] for name in ("defer_loading",) if tool.get(name) is not None}
            if tool["function"].get("defer_loading") is not None:
                function["defer_loading"] = tool["function"]["defer_loading"]
            tools.append({"type": "function", "function": function | deferred, **deferred})
        return tools

    def _shape(self, message, takes_parts):
        shaped = {name: value for name, value in message.items() if value is not None}
        content = shaped.get("content", [] if self.kind == "vllm" else "")
        if self.kind == "vllm" or isinstance(content, list):
            texts = [content] if isinstance(content, str) else [_text_of_part(part) for part in content]
            if self.kind == "vllm" and shaped["role"] == "system":
                kept = (
                    text.partition("\n")[2] or None if text.startswith(_BILLING) else text for text in texts
                )
                texts = [text for text in kept if text is not None]
            if takes_parts and shaped["role"] != "tool":
                content = [{"type": "text", "text": text} for text in texts]
            else:
                content = _PART_SEPARATORS[self.kind].join(texts)
        shaped["content"] = content
        if self.kind == "vllm" and (thought := shaped.get("reasoning") or shaped.get("reasoning_content")):
            shaped["reasoning"] = shaped["reasoning_content"] = thought
        if calls := shaped.pop("tool_calls", None):
            shaped["tool_calls"] = [self._with_arguments_read(call) for call in calls]
        return shaped

    def _with_arguments_read(self, call):
        arguments = call["function"].get("arguments") or "{}"
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            if self.kind == "sglang":
                raise ValueError("A tool call's arguments must be a JSON object.")
            arguments = {}
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def _chat_of_messages(self, body):
        if self.kind == "sglang" and body.get("thinking", {}).get("type") in ("adaptive", "enabled"):
            raise PromptError("Anthropic thinking is not supported for models without a reasoning parser")
        system = _blocks(body.get("system"))
        if self.kind == "vllm":
            system = "".join(block["text"] for block in system if not block["text"].startswith(_BILLING))
        else:
            system = "\n".join(block["text"] for block in system)
        messages = [{"role": "system", "content": system}] if system else []
        for message in body["messages"]:
            turn = {"role": message["role"]}
            for block in _blocks(message["content"]):
                if block["type"] == "tool_use":
                    call = _call(block["id"], block["name"], json.dumps(block["input"]))
                    turn.setdefault("tool_calls", []).append(call)
                elif block["type"] == "tool_result":
                    parts = _blocks(block.get("content"))
                    result = _PART_SEPARATORS[self.kind].join(map(_text_of_part, parts))
                    if self.kind == "sglang" and len(turn) > 1:
                        messages.append(turn)
                        turn = {"role": message["role"]}
                    messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result})
                elif block["type"] != "thinking":
                    turn.setdefault("content", []).append(block)
                elif self.kind == "vllm":
                    turn["reasoning"] = turn.get("reasoning", "") + block["thinking"]
            if len(turn.get("content", ())) == 1:
                turn["content"] = _text_of_part(turn["content"][0])
            if len(turn) > 1:
                messages.append(turn)
        tools = [
            {
                "function": {
                    "name": each["name"],
                    "description": each.get("description"),
                    "parameters": each["input_schema"],
                }
            }
            for each in body.get("tools") or ()
        ]
        for tool, given in zip(tools, body.get("tools") or (), strict=True):
            if self.kind == "sglang":
                tool["function"]["strict"] = given.get("strict", False)
            if given.get("defer_loading") is not None:
                (tool if self.kind == "sglang" else tool["function"])["defer_loading"] = given[
                    "defer_loading"
                ]
        return {"messages": messages, "tools": tools}

    def chat_of_response(self, body, earlier=()):
        messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        messages += [each for each in earlier if each["role"] != "system"]
        items = body.get("input") or ""
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            if item.get("type") == "additional_tools":
                raise PromptError("Unsupported input item type: additional_tools")
            if item.get("type") == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
                continue
            if item.get("type") == "function_call":
                turn = {
                    "role": "assistant",
                    "tool_calls": [_call(item["call_id"], item["name"], item["arguments"])],
                }
            elif item.get("type") == "reasoning":
                parts = item.get("content") or item.get("summary") or ()
                turn = {"role": "assistant", "reasoning_content": "".join(map(_text_of_part, parts))}
            else:
                turn = {"role": item["role"], "content": item["content"]}
            # One turn of the assistant comes as several items.
            last = messages[-1] if messages else {}
            if turn["role"] == last.get("role") == "assistant" and not (
                "content" in turn and "content" in last
            ):
                calls = last.get("tool_calls", []) + turn.get("tool_calls", [])
                messages[-1] = {**last, **turn, "tool_calls": calls}
            else:
                messages.append(turn)
        if self.kind == "sglang":
            messages = [
                _as_labelled_system(each) if each["role"] == "developer" else each for each in messages
            ]
        names = ("name", "description", "parameters", "strict")
        functions = [{name: tool.get(name) for name in names} for tool in self._functions(body)]
        if self.kind == "sglang":
            functions = [{**each, "strict": bool(each["strict"])} for each in functions]
        return {"messages": messages, "tools": [{"function": each} for each in functions]}

    def _functions(self, body):
        """Yields the functions that the model is shown of a response's tools."""
        for tool in body.get("tools") or ():
            if tool["type"] == "function":
                yield tool
            elif tool["type"] == "namespace" and self.kind == "vllm":
                members = (each for each in tool["tools"] if each["type"] == "function")
                yield from (each | {"name": f"{tool['name']}__{each['name']}"} for each in members)
            elif tool["type"] == "custom":
                description, grammar = tool.get("description"), tool.get("format") or {}
                if grammar.get("type") == "grammar":
                    if self.kind == "vllm":
                        raise PromptError("Custom tools with a grammar format are not supported.")
                    description += f"\n\nThe payload must conform to this {grammar['syntax']} grammar:\n"
                    description += grammar["definition"]
                yield {"name": tool["name"], "description": description, "parameters": _FREE_TEXT}


def _without_nulls(tool):
    """SGLang's /tokenize reads a tool, writes it out without its nulls, and makes a chat request of that."""
    function = dict(tool["function"])
    if function.get("defer_loading") is None:
        function["defer_loading"] = tool.get("defer_loading")
    return tool | {"function": {name: value for name, value in function.items() if value is not None}}


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _text_of_part(part):
    """An image or the like stands for itself, so that two different ones make different prompts."""
    return part["text"] if "text" in part else json.dumps(part)


def _call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _as_labelled_system(message):
    first, *rest = _blocks(message["content"])
    return {
        "role": "system",
        "content": [{**first, "text": f"Developer instructions:\n{first['text']}"}, *rest],
    }


def _with_one_system(messages):
    """Developer messages count as system messages, and all of those become one, at the start."""
    leading = [each for each in messages if each["role"] in ("system", "developer")]
    rest = [each for each in messages if each["role"] not in ("system", "developer")]
    if len(leading) == 1 and messages[0] is leading[0]:
        return [{**leading[0], "role": "system"}, *rest]
    texts = ["\n".join(map(_text_of_part, _blocks(each["content"]))) for each in leading]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *rest] if leading else rest
