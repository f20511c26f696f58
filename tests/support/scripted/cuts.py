"""Cutting a scripted engine's streams, and reading what a client gets of them."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from tests.support.cutter import let_the_router_read

# A client's headers, which reach the engine. The first has a value of its own for each request.
CASE_HEADER, CUT_HEADER = "x-case", "x-cut-after-events"


class CuttingFleet:
    """Looks like two engines, and breaks the first attempt at each request after the events that it names.

    A script always answers a body in the same way, so each body goes to the engine once for first attempts
    and once for later ones, which thus have other ids.
    """

    def __init__(self, engine):
        self._engine, self._replies = engine, {}
        # For each case, the events in its first attempt before any cut, and the bodies of its attempts.
        self.num_events, self.attempts = {}, defaultdict(list)

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(self._engine.url)
        self._runner = web.ServerRunner(web.Server(self._relay, access_log=None), shutdown_timeout=1)
        await self._runner.setup()
        for _ in range(2):
            await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.urls = tuple(f"http://127.0.0.1:{port}" for _, port in self._runner.addresses)
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        await self._http.close()

    async def _relay(self, request):
        body, case = await request.read(), request.headers.get(CASE_HEADER)
        fields = json.loads(body or "{}")
        if not fields.get("stream"):
            status, kind, content = await self._ask(request, body)
            return web.Response(status=status, content_type=kind, body=content)
        self.attempts[case].append(fields)
        is_first = len(self.attempts[case]) == 1
        key = (request.path, is_first, json.dumps(fields | {"seed": None}))
        if key not in self._replies:
            self._replies[key] = asyncio.create_task(self._ask(request, body))
        status, kind, content = await asyncio.shield(self._replies[key])
        response = web.StreamResponse(status=status, headers={"content-type": kind})
        await response.prepare(request)
        events = [each + b"\n\n" for each in content.split(b"\n\n")[:-1]]
        self.num_events.setdefault(case, len(events))
        if is_first and CUT_HEADER in request.headers:
            await response.write(b"".join(events[: int(request.headers[CUT_HEADER])]))
            await let_the_router_read()
            request.transport.close()
        else:
            await response.write_eof(content)
        return response

    async def _ask(self, request, body):
        headers = {"content-type": "application/json"}
        async with self._http.request(request.method, request.path_qs, data=body, headers=headers) as reply:
            return reply.status, reply.content_type, await reply.read()


@dataclass
class Received:
    """A streamed reply, put together. `calls` has the name and the arguments of each."""

    reasoning: str = ""
    text: str = ""
    calls: dict = field(default_factory=dict)
    finishes: list = field(default_factory=list)
    # On messages and responses: each block or item as it was opened and closed, and the last event's output.
    framing: list = field(default_factory=list)
    error: str = ""


async def receive(http, path, body, headers=None):
    """Sends a request, and returns its reply. Only a status or an event counts as an error, not a break."""
    received, content = Received(), b""
    with suppress(aiohttp.ClientError):
        async with http.post(path, json=body, headers=headers) as reply:
            content = await reply.read()
            received.error = "" if reply.ok else content.decode()
    for line in content.splitlines():
        if line.startswith(b"data: {"):
            event = json.loads(line[6:])
            if "error" in event or event.get("type") in ("error", "response.failed"):
                received.error = line.decode()
            else:
                _READERS[path](received, event)
    return received


def _add_to_call(received, index, name, arguments):
    before = received.calls.get(index, ("", ""))
    received.calls[index] = (before[0] + (name or ""), before[1] + (arguments or ""))


def _read_chat_event(received, event):
    for choice in event["choices"]:
        delta = choice["delta"]
        received.reasoning += delta.get("reasoning") or delta.get("reasoning_content") or ""
        received.text += delta.get("content") or ""
        for call in delta.get("tool_calls") or ():
            function = call.get("function") or {}
            _add_to_call(received, call["index"], function.get("name"), function.get("arguments"))
        received.finishes += filter(None, [choice.get("finish_reason")])


def _read_message_event(received, event):
    delta, block = event.get("delta", {}), event.get("content_block", {})
    received.reasoning += delta.get("thinking") or ""
    received.text += delta.get("text") or ""
    if block.get("type") == "tool_use" or "partial_json" in delta:
        _add_to_call(received, event["index"], block.get("name"), delta.get("partial_json"))
    if event["type"] in ("content_block_start", "content_block_stop"):
        received.framing.append((event["index"], block.get("type", "stop")))
    if event["type"] == "message_delta":
        received.finishes.append(delta.get("stop_reason"))


def _read_response_event(received, event):
    kind, item = event["type"].removeprefix("response."), event.get("item", {})
    if kind in ("reasoning_text.delta", "reasoning_summary_text.delta"):
        received.reasoning += event["delta"]
    elif kind == "output_text.delta":
        received.text += event["delta"]
    elif kind == "function_call_arguments.delta":
        _add_to_call(received, event["output_index"], "", event["delta"])
    elif kind == "output_item.added" and item["type"] == "function_call":
        _add_to_call(received, event["output_index"], item["name"], "")
    elif kind == "output_item.done":
        received.framing.append((event["output_index"], _summary(item)))
    elif kind in ("completed", "incomplete"):
        whole = event["response"]
        received.finishes.append(whole["status"])
        received.framing.append([_summary(each) for each in whole["output"]])


def _summary(item):
    texts = "".join(part["text"] for part in item.get("content") or ())
    return item["type"], item.get("name") or "", item.get("arguments") or texts


_READERS = {
    "/v1/chat/completions": _read_chat_event,
    "/v1/messages": _read_message_event,
    "/v1/responses": _read_response_event,
}
