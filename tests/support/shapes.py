"""Small exchanges with an engine, reduced to their shapes so that two engines' can be compared."""

import itertools
import json
import re

import aiohttp

from tests.support.conversations import CHAT, COMPLETIONS, MESSAGES, RESPONSES

# The values of these fields tell a reader what follows, so they are part of the shape.
_KINDS = ("type", "object", "role", "finish_reason", "stop_reason", "status")
_PROMPT = "Say something about the river, the stone, the window and the garden. " * 4
# Enough that a stream has events in its middle even if the engine merges tokens.
_NUM_TOKENS = 64
_USER = [{"role": "user", "content": _PROMPT}]
_BODIES = {
    CHAT: {"messages": _USER, "max_tokens": _NUM_TOKENS},
    COMPLETIONS: {"prompt": _PROMPT, "max_tokens": _NUM_TOKENS},
    MESSAGES: {"messages": _USER, "max_tokens": _NUM_TOKENS},
    RESPONSES: {"input": _PROMPT, "max_output_tokens": _NUM_TOKENS},
}
_WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
# Each is a path and a body. A request is sent twice, so that its prompt is cached.
REPLIES = {
    **{path: (path, body) for path, body in _BODIES.items()},
    **{f"{path}, streamed": (path, body | {"stream": True}) for path, body in _BODIES.items()},
    **{f"{path}, streamed with usage": (path, _BODIES[path] | _WITH_USAGE) for path in (CHAT, COMPLETIONS)},
    "/tokenize": ("/tokenize", {"messages": _USER}),
    f"{MESSAGES}/count_tokens": (f"{MESSAGES}/count_tokens", {"messages": _USER}),
}
PAGES = {
    "vllm": ("/v1/models", "/version", "/kv_event_sources", "/metrics"),
    "sglang": ("/v1/models", "/server_info", "/v1/loads", "/metrics"),
}


async def shape_of_reply(engine, path, body, **changes):
    """Returns the status, the type and the events' shapes, with a run of like events as one."""
    for _ in range(2):
        sent = {"model": engine.model, "temperature": 0, **body, **changes}
        async with aiohttp.request("POST", engine.url + path, json=sent) as reply:
            text = await reply.text()
    if reply.content_type == "text/event-stream":
        events = [_shape_of_event(each) for each in text.split("\n\n") if each]
    else:
        events = [_fields(json.loads(text))]
    events = [event for event, _ in itertools.groupby(events)]
    return {"path": path, "body": body, "status": reply.status, "type": reply.content_type, "events": events}


async def shape_of_page(engine, path):
    """Returns the fields of a page of JSON, or each metric's name with each of its labels."""
    async with aiohttp.request("GET", engine.url + path, raise_for_status=True) as reply:
        text = await reply.text()
    if path != "/metrics":
        return set(_fields(json.loads(text), keeps_nulls=True))
    samples = re.findall(r"^([\w:]+)(\{.*\})? ", text, re.M)
    return {f"{name} {label}" for name, labels in samples for label in ["", *re.findall(r'(\w+)="', labels)]}


def _shape_of_event(text):
    lines = dict(line.split(": ", 1) for line in text.splitlines())
    data = lines.pop("data")
    return lines | ({"data": data} if data == "[DONE]" else _fields(json.loads(data)))


def _fields(value, path="", keeps_nulls=False):
    """Returns the type of each value by its path. A null counts as missing, as it does to every client."""
    if isinstance(value, dict | list) and value:
        items = value.items() if isinstance(value, dict) else (("[]", each) for each in value)
        inner = (_fields(each, f"{path}.{name}".lstrip("."), keeps_nulls) for name, each in items)
        return {name: kind for fields in inner for name, kind in fields.items()}
    if value is None and not keeps_nulls:
        return {}
    is_kind = path.rpartition(".")[2] in _KINDS
    return {path: json.dumps(value) if is_kind else type(value).__name__}
