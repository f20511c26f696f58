"""OpenAI's responses as kvroute writes them."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.delta import Delta, Usage
from kvroute_protocols.apis.events import Transcript
from kvroute_protocols.apis.responses.converter import function_name
from kvroute_protocols.apis.sse import MISSHAPEN, decode_event
from kvroute_protocols.apis.writer import Block, BlockWriter, Pieces

ITEM_ADDED = "response.output_item.added"
OPENING_EVENTS = ("response.created", "response.in_progress")
ANSWER_KEY = (0, "response.output_text.delta", 0, 0, None)
# The fields of the request that a response repeats, with their defaults.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning", "metadata")),
    **dict.fromkeys(("temperature", "top_p", "text")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "store": True,
}
_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseWriter(BlockWriter):
    """Writes a response."""

    def __init__(self, request: Body, reply_id: str, model: str, pieces: Pieces) -> None:
        super().__init__(request, reply_id, model, pieces)
        self.reply_id = f"resp_{reply_id}"
        self._response = new_response(request, self.reply_id, model)
        self._sequence_number = 0
        # By block: the ids that the engine before us gave its items.
        self._item_ids: dict[int, str] = {}
        self._tools: dict[str, Json] | None = None

    def start(self, usage: Usage) -> bytes:
        return self._encode([{"type": kind, "response": self._response} for kind in OPENING_EVENTS])

    def resume(self, sent: Transcript) -> None:
        self._response, self._sequence_number = sent.first_event["response"], sent.next_sequence_number
        self._blocks = [Block("text", 0, "", pieces=[sent.texts[ANSWER_KEY]])]
        self._item_ids[0] = item_sent(sent, 0)["id"]

    def end(self, last: Delta | None, usage: Usage | None, extra: Json) -> bytes:
        events = self._events_for(last) if last else []
        status = self._finish(last, usage, extra)["status"]
        events += self._closing_events(self._blocks[-1], status) if self._blocks else []
        # vLLM ends even an incomplete response with this event, so its clients may know no other.
        kind = "response.completed" if self._item_ids else f"response.{status}"
        return self._encode([*events, {"type": kind, "response": self._response}])

    def whole(self, choices: Sequence[Delta], usage: Usage | None, extra: Json) -> Json:
        for choice in choices:
            self._events_for(choice)
        return self._finish(choices[0] if choices else None, usage, extra)

    def stored_reply(self) -> Json:
        return self._response

    def _finish(self, last: Delta | None, usage: Usage | None, extra: Json) -> Json:
        """Return the finished response, which is incomplete if it ran into the limit on tokens."""
        is_cut = last is not None and last.finish == "length"
        status = "incomplete" if is_cut else "completed"
        self._response = (
            self._response
            | extra
            | {
                "status": status,
                "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
                "output": [
                    self._item(each, status if each is self._blocks[-1] else "completed")
                    for each in self._blocks
                ],
                "usage": _usage(usage or Usage()),
            }
        )
        return self._response

    def _add(self, kind: Literal["reasoning", "text", "call"], text: str) -> list[Json]:
        # White space after a call only separates it from the next, and gets no message of its own.
        if kind == "text" and text.isspace() and self._blocks and self._blocks[-1].kind == "call":
            return []
        return super()._add(kind, text)

    def _encode(self, events: list[Json]) -> bytes:
        # A custom tool's input is known only once its call is whole, so its deltas are empty until then.
        events = [event for event in events if event.get("delta") != ""]
        for event in events:
            event["sequence_number"] = self._sequence_number
            self._sequence_number += 1
        return super()._encode(events)

    def _opening_events(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            return [{"type": ITEM_ADDED, "output_index": block.index, "item": item}]
        return [
            {"type": ITEM_ADDED, "output_index": block.index, "item": item | {"content": []}},
            {"type": "response.content_part.added", **self._place(block), "part": item["content"][0]},
        ]

    def _delta_event(self, block: Block, text: str) -> Json:
        if block.kind != "call":
            kind = f"response.{_PART_TYPES[block.kind]}.delta"
            return {"type": kind, **self._place(block), "delta": text, "logprobs": []}
        text = "" if self._tool_of(block).get("type") == "custom" else text
        return {"type": "response.function_call_arguments.delta", **self._place(block), "delta": text}

    def _closing_events(self, block: Block, status: str = "completed") -> list[Json]:
        """Return the events that end a block's output item, each with its whole content."""
        item, place = self._item(block, status), self._place(block)
        events: list[Json]
        if "input" in item:
            events = [
                {"type": "response.custom_tool_call_input.delta", **place, "delta": item["input"]},
                {"type": "response.custom_tool_call_input.done", **place, "input": item["input"]},
            ]
        elif "arguments" in item:
            whole = {"name": item["name"], "arguments": item["arguments"]}
            events = [{"type": "response.function_call_arguments.done", **place, **whole}]
        else:
            part = item["content"][0]
            events = [
                {"type": f"response.{part['type']}.done", **place, "text": part["text"], "logprobs": []},
                {"type": "response.content_part.done", **place, "part": part},
            ]
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]

    def _place(self, block: Block) -> Json:
        item_id = self._item_ids.get(block.index) or f"{_ID_PREFIXES[block.kind]}_{block.id}"
        place = {"item_id": item_id, "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, status: str) -> Json:
        """Return a block as an output item: reasoning, a message or a tool call."""
        item, text = {"id": self._place(block)["item_id"], "status": status}, "".join(block.pieces)
        if block.kind == "reasoning":
            return item | {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": text}],
            }
        if block.kind == "text":
            part = {"type": "output_text", "text": text, "annotations": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        tool = self._tool_of(block)
        item |= {"call_id": block.id, "name": block.name} | {
            n: tool[n] for n in ("name", "namespace") if n in tool
        }
        if tool.get("type") != "custom":
            return item | {"type": "function_call", "arguments": text}
        with suppress(*MISSHAPEN):
            text = str(decode_event(text)["input"])
        return item | {"type": "custom_tool_call", "input": text}

    def _tool_of(self, block: Block) -> Json:
        """Return the request's tool that a call is of, with its namespace if it is in one."""
        if self._tools is None:
            self._tools = {}
            for tool in self._request.get("tools", list[Json]) or ():
                members = [each | {"namespace": tool["name"]} for each in tool.get("tools") or ()]
                self._tools |= {function_name(each): each for each in members or [tool] if "name" in each}
        return self._tools.get(block.name, {})


def new_response(request: Body, response_id: str, model: str) -> Json:
    """Return a response to this request that has no output yet."""
    return {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        **{
            name: request.fields[name] if request.is_set(name) else usual for name, usual in _REPEATED.items()
        },
        **{name: False for name in ("parallel_tool_calls", "store") if request.get(name) is False},
    }


def item_sent(sent: Transcript, index: int | None) -> Json:
    """Return the item at this place in the output as the client first saw it, or nothing if it has not."""
    item: Json = sent.markers.get((0, ITEM_ADDED, index, None, None), {}).get("item", {})
    return item


def _usage(usage: Usage) -> Json:
    """Return usage under the names that a response gives it."""
    prompt, output = usage.prompt_tokens or 0, usage.output_tokens or 0
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens or 0, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": prompt + output,
    }
