"""Anthropic's messages as kvroute writes them."""

from collections.abc import Sequence

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.delta import Delta, Usage
from kvroute_protocols.apis.events import Transcript
from kvroute_protocols.apis.sse import MISSHAPEN, decode_event
from kvroute_protocols.apis.writer import Block, BlockWriter

ANSWER_KEY = (0, 0, "text")
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
# By the kind of block: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    """Writes a message."""

    def start(self, usage: Usage) -> bytes:
        message = self._message(None, Usage(usage.prompt_tokens, usage.cached_tokens, 0))
        return self._encode([{"type": "message_start", "message": message}])

    def resume(self, sent: Transcript) -> None:
        self._blocks = [Block("text", 0, "")]

    def end(self, last: Delta | None, usage: Usage | None, extra: Json) -> bytes:
        events = self._events_for(last) if last else []
        events += self._closing_events(self._blocks[-1]) if self._blocks else []
        events.append({"type": "message_delta", "delta": _ending(last), "usage": _usage(usage), **extra})
        return self._encode([*events, {"type": "message_stop"}])

    def whole(self, choices: Sequence[Delta], usage: Usage | None, extra: Json) -> Json:
        for choice in choices:
            self._events_for(choice)
        return self._message(choices[0] if choices else None, usage) | extra

    def _message(self, last: Delta | None, usage: Usage | None) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": list(map(_content, self._blocks)), **_ending(last), "usage": _usage(usage)}

    def _opening_events(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _delta_event(self, block: Block, text: str) -> Json:
        kind, name = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def _closing_events(self, block: Block) -> list[Json]:
        signature = {"type": "signature_delta", "signature": block.id}
        signing = [{"type": "content_block_delta", "index": block.index, "delta": signature}]
        return [*signing * (block.kind == "reasoning"), {"type": "content_block_stop", "index": block.index}]


def _content(block: Block) -> Json:
    """Return a block as a message's content: text, thinking or the use of a tool."""
    text = "".join(block.pieces)
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        # Clients drop thinking that has no signature. Nothing checks it when it comes back.
        return {"type": "thinking", "thinking": text, "signature": block.id if text else ""}
    try:
        arguments = decode_event(text)
    except MISSHAPEN:
        # The call has only begun, or the limit has cut it short.
        arguments = {}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}


def _ending(last: Delta | None) -> Json:
    if last is None:
        return {"stop_reason": None, "stop_sequence": None}
    reason = _STOP_REASONS.get(last.finish or "", "stop_sequence" if last.stop else "end_turn")
    return {"stop_reason": reason, "stop_sequence": last.stop if reason == "stop_sequence" else None}


def _usage(usage: Usage | None) -> Json:
    """Return usage in Anthropic's form, whose input leaves out the cached tokens."""
    usage = usage or Usage()
    cached = usage.cached_tokens
    counts = {
        "input_tokens": (usage.prompt_tokens or 0) - (cached or 0),
        "output_tokens": usage.output_tokens or 0,
    }
    return (
        counts
        if cached is None
        else counts | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
    )
