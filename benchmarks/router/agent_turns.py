"""A coding agent's turns on each API, with tools, calls and results. The texts are Python's own library."""

import base64
import inspect
import json
import random

CHAT, COMPLETIONS, MESSAGES, RESPONSES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)
# ChatML with tools, in the manner of the templates that open models have.
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\n# Tools' }}
{%- for tool in tools %}{{ '\\n' + tool | tojson }}{% endfor %}
{{- '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
{%- if message.role == 'tool' %}
{%- if loop.first or messages[loop.index0 - 1].role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
{{- '\\n<tool_response>\\n' + message.content + '\\n</tool_response>' }}
{%- if loop.last or messages[loop.index0 + 1].role != 'tool' %}{{ '<|im_end|>\\n' }}{% endif %}
{%- else %}{{ '<|im_start|>' + message.role + '\\n' + (message.content or '').lstrip('\\n') }}
{%- for call in message.tool_calls or [] %}
{{- '\\n<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\\n' }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
_SOURCE = "".join(map(inspect.getsource, (inspect, random, base64, json.decoder)))


class Agent:
    """One conversation. A large one has 30 tools and begins after 150 calls, at about 75,000 tokens."""

    def __init__(self, path, seed, *, is_large, images=0):
        self.path, self._rng, self._is_large = path, random.Random(seed), is_large
        self._system = self._text(8000 if is_large else 200)
        self._tools = [self._tool(number) for number in range(30 * is_large)]
        self._items = [{"role": "user", "content": self._text(300)}]
        self._items += [self._screenshot() for _ in range(images)]
        for _ in range(150 * is_large):
            self._step()

    def next_body(self, output_tokens):
        """A large agent goes a step further. A small one asks a new question."""
        if self._is_large:
            self._step()
        else:
            self._items[0] = {"role": "user", "content": self._text(300)}
        body = {"stream": True, "ignore_eos": True, **({"tools": self._tools} if self._tools else {})}
        if self.path == RESPONSES:
            options = {"max_output_tokens": output_tokens, "store": False}
            return body | {"instructions": self._system, "input": self._items, **options}
        body["max_tokens"] = output_tokens
        if self.path == MESSAGES:
            return body | {"system": [{"type": "text", "text": self._system}], "messages": self._items}
        if self.path == CHAT:
            return body | {"messages": [{"role": "system", "content": self._system}, *self._items]}
        body.pop("tools", None)
        return body | {"prompt": "\n".join([self._system, *(each["content"] for each in self._items)])}

    def _text(self, chars):
        start = self._rng.randrange(len(_SOURCE) - chars)
        return _SOURCE[start : start + chars]

    def _tool(self, number):
        fields = {name: {"type": "string", "description": self._text(120)} for name in ("path", "old", "new")}
        tool = {"name": f"tool{number}", "description": self._text(600)}
        schema = {"type": "object", "properties": fields, "required": ["path"]}
        if self.path == MESSAGES:
            return tool | {"input_schema": schema}
        tool["parameters"] = schema
        return {"type": "function", **(tool if self.path == RESPONSES else {"function": tool})}

    def _screenshot(self):
        url = "data:image/png;base64," + base64.b64encode(self._rng.randbytes(150_000)).decode()
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}

    def _step(self):
        call, said, result = f"call{len(self._items):05}", self._text(150), self._text(1100)
        arguments = {"path": "src/main.py", "old": self._text(100)}
        function = {"name": "tool1", "arguments": json.dumps(arguments)}
        if self.path == MESSAGES:
            use = {"type": "tool_use", "id": call, "name": "tool1", "input": arguments}
            self._items += [
                {"role": "assistant", "content": [{"type": "text", "text": said}, use]},
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": call, "content": result}],
                },
            ]
        elif self.path == RESPONSES:
            self._items += [
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": said}]},
                {"type": "function_call", "call_id": call, **function},
                {"type": "function_call_output", "call_id": call, "output": result},
            ]
        else:
            calls = [{"id": call, "type": "function", "function": function}]
            self._items += [
                {"role": "assistant", "content": said, "tool_calls": calls},
                {"role": "tool", "tool_call_id": call, "content": result},
            ]
