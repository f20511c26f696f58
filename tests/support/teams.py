"""A client that holds a conversation on any of the four APIs, and notes what it was told. It shares no code
with the router.
"""

import json
import os
from dataclasses import dataclass, field

PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
CHAT, COMPLETIONS, MESSAGES, RESPONSES = PATHS


def replace_file(path, text):
    """Change a file in one step, as Kubernetes and careful editors do."""
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)


def rollout(percent, old="v1", new="v2"):
    return f'[aliases]\n"claude-*" = "coder"\ncoder = {{ {old} = {100 - percent}, {new} = {percent} }}\n'


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def counts_in(line):
    return line["prompt_tokens"], line["cached_tokens"], line["output_tokens"]


@dataclass
class Told:
    """One reply. `usage` has the prompt's, the cached and the output tokens, or is None if none came."""

    status: int
    headers: object
    models: set = field(default_factory=set)
    text: str = ""
    usage: tuple | None = None
    id: str = ""
    error: object = None
    _counts: dict = field(default_factory=dict)

    @property
    def model(self):
        assert self.status == 200 and not self.error, (self.status, self.error)
        (model,) = self.models
        return model

    def read(self, event):
        inner = event.get("response") or event.get("message") or event
        if event.get("error") or self.status != 200:
            self.error = event.get("error") or event
            return
        self.id = inner.get("id", self.id)
        self.models |= {inner["model"]} if "model" in inner else set()
        self.text += _text_in(event)
        if usage := inner.get("usage"):
            self._counts |= {name: count for name, count in usage.items() if count is not None}
            self.usage = _usage_in(self._counts)


def _text_in(event):
    for choice in event.get("choices") or ():
        return choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
    if event.get("type") == "response.output_text.delta":
        return event["delta"]
    blocks = [event.get("delta") or {}, *event.get("content", ())]
    blocks += [part for item in event.get("output", ()) for part in item.get("content", ())]
    return "".join(block.get("text", "") for block in blocks)


def _usage_in(usage):
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    read, written = (usage.get(f"cache_{kind}_input_tokens", 0) for kind in ("read", "creation"))
    prompt = usage.get("prompt_tokens") or usage["input_tokens"] + read + written
    return (
        prompt,
        details.get("cached_tokens", read),
        usage.get("completion_tokens", usage.get("output_tokens")),
    )


@dataclass
class Conversation:
    """Sends its whole history with each turn."""

    path: str = CHAT
    model: str = "coder"
    system: str = "You are a careful assistant. " * 8
    key: str | None = None
    max_tokens: int = 4
    messages: list = field(default_factory=list)

    def body(self, messages):
        system = [{"role": "system", "content": self.system}]
        if self.path == COMPLETIONS:
            ends = {"user": "\nAssistant:", "assistant": "\nUser: ", "system": "\nUser: "}
            prompt = "".join(each["content"] + ends[each["role"]] for each in system + messages)
            return {"prompt": prompt, "max_tokens": self.max_tokens}
        if self.path == RESPONSES:
            limit = {"max_output_tokens": self.max_tokens}
            return {"instructions": self.system, "input": messages, "store": False, **limit}
        if self.path == MESSAGES:
            return {"system": self.system, "messages": messages, "max_tokens": self.max_tokens}
        return {"messages": system + messages, "max_tokens": self.max_tokens}

    async def say(self, http, text, *, stream=False, wants_usage=True, leaves=False, url="", **fields):
        """With `leaves`, it hangs up once a stream has some text."""
        messages = [*self.messages, {"role": "user", "content": text}]
        body = {"model": self.model, **self.body(messages), "stream": stream, **fields}
        if stream and wants_usage and self.path in (CHAT, COMPLETIONS):
            body["stream_options"] = {"include_usage": True}
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        async with http.post(url + self.path, json=body, headers=headers) as reply:
            told = Told(reply.status, reply.headers)
            if reply.content_type != "text/event-stream":
                told.read(await reply.json())
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    told.read(json.loads(line[6:]))
                if leaves and told.text:
                    reply.close()
                    return told
        if told.status == 200 and not told.error:
            self.messages = [*messages, {"role": "assistant", "content": told.text or "(nothing)"}]
        return told
