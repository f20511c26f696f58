"""A stand-in engine's model, for tests of what a reply says: it samples, reasons, calls a tool and stops.

    engine.script = Writer(engine.kind, engine.prompts.tokens_of)

Its tokens are bytes. Like a real model it sees only one run of ids, so it cannot tell a reply that was sent
back as prompt from its own. It writes numbered words ("0aé 1qé 2cé ..."), whose letters are sampled, so a gap
or a repeat shows. A prompt with THINK makes it reason first; one with CALL makes it end in a call of `f`.
"""

import asyncio
import codecs
import json
import random
import re
import secrets
import zlib
from contextlib import suppress

from aiohttp import web

END, USER, ASSISTANT = 256, 257, 258
# A completion's prompt ends with this.
PROMPT_END = "###"
NUM_WORDS = 6
_CALL_OPENING, _CALL_CLOSING = '<tool_call>{"name": "f", "arguments": ', "}</tool_call>"


def words(count=NUM_WORDS):
    return " ".join(f"{number}?é" for number in range(count))


def is_whole(text, count=NUM_WORDS):
    return re.fullmatch(words(count).replace("?", "[a-z]"), text) is not None


def byte_tokens(path, body):
    """A prompt as the byte model's template writes it, for those who cannot wait for transformers."""
    given = body.get("prompt") or body.get("messages") or body["input"]
    if path == "/v1/completions":
        return list(given.encode()) if isinstance(given, str) else given
    [message] = [{"content": given}] if isinstance(given, str) else given
    return [USER, *message["content"].encode(), END, ASSISTANT]


class Writer:
    def __init__(self, kind, tokens_of, *, token_s=0.0, num_words=NUM_WORDS, rng=None, on_prompt=None):
        self._on_prompt = on_prompt
        self._rng = rng or random.Random()
        self._is_vllm, self._tokens_of, self._token_s = kind == "vllm", tokens_of, token_s
        self._num_words = num_words
        # Cleared, it holds every reply. Set `aborts` to end them all as an engine's shutdown does.
        self.stepping, self.aborts = asyncio.Event(), False
        self.stepping.set()

    async def __call__(self, request, body):
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        with suppress(ConnectionResetError):
            await response.prepare(request)
            async for event in self.stream(request.path, body):
                await response.write(event)
            await response.write_eof()
        return response

    async def stream(self, path, body):
        ids = self._prompt(path, body)
        if self._on_prompt:
            self._on_prompt(ids)
        write = {"/v1/messages": self._message, "/v1/responses": self._response}.get(path, self._choices)
        async for event in write(path, body, ids, self._parsed(path, body, ids)):
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"))
            yield f"{name}data: {data}\n\n".encode()

    def _prompt(self, path, body):
        if self._is_vllm and (ids := (body.get("kv_transfer_params") or {}).get("prompt_token_ids")):
            return ids
        if body.get("continue_final_message"):
            *earlier, last = body["messages"]
            return [*self._tokens_of(path, {"messages": earlier}), *last["content"].encode()]
        if self._is_vllm and isinstance(given := body.get("input"), list) and "status" in given[-1]:
            return [*self._tokens_of(path, {"input": given[:-1]}), *given[-1]["content"][0]["text"].encode()]
        return self._tokens_of(path, body)

    def _script(self, body, asked):
        text = words(self._num_words)
        is_forced = body.get("tool_choice") in ("required", {"type": "any"})
        if b"CALL" in asked or is_forced:
            text = f'{text * (not is_forced)}{_CALL_OPENING}{{"a": "{text}"}}{_CALL_CLOSING}'
        elif "json_schema" in json.dumps(body):
            text = f'{{"a": "{text}"}}'
        return (f"<think>{words(self._num_words)}</think>" * (b"THINK" in asked) + text).encode()

    async def _sampled(self, path, body, ids):
        """Each token, and then the reason for stopping."""
        marker = ASSISTANT if ASSISTANT in ids else ord(PROMPT_END[-1])
        # A probe's prompt has none.
        end = len(ids) - (ids[::-1].index(marker) if marker in ids else 0)
        asked, said = bytes(token for token in ids[:end] if token < 256), ids[end:]
        script, made = self._script(body, asked), 0
        if "json_schema" in json.dumps(body) or body.get("tool_choice") in ("required", {"type": "any"}):
            # A grammar starts at its root with the first new token.
            said = []
        limits = (body.get(name) for name in ("max_completion_tokens", "max_output_tokens", "max_tokens"))
        limit = next(filter(None, limits), 16 if path == "/v1/completions" else 10**6)
        takes_seed = path != "/v1/messages" and (self._is_vllm or path != "/v1/responses")
        seed = body.get("seed") if takes_seed and body.get("seed") is not None else self._rng.getrandbits(64)
        # As in vLLM, a seeded generator starts with the request.
        rng = random.Random(seed)
        while len(said) < len(script) and made < limit:
            await asyncio.sleep(self._token_s)
            await self.stepping.wait()
            if self.aborts:
                yield "abort"
                return
            token = script[len(said)]
            if token == ord("?"):
                penalty = made if body.get("frequency_penalty") else 0
                noise = 0 if body.get("temperature") == 0 else rng.randrange(26)
                token = ord("a") + (zlib.crc32(asked + bytes(said)) + penalty + noise) % 26
            said, made = [*said, token], made + 1
            yield token
        yield "length" if made == limit else "stop"

    async def _parsed(self, path, body, ids):
        """(token, channel, text) for each token, and at last (None, the reason for stopping, text)."""
        said = bytes(token for token in ids[-400:] if token < 256).decode(errors="ignore")
        channel = "reasoning" if said.rfind("<think>") > said.rfind("</think>") else "content"
        markers = {
            "<think>": "reasoning",
            "</think>": "content",
            _CALL_OPENING: "call",
            _CALL_CLOSING: "content",
        }
        markers = {} if path == "/v1/completions" else markers
        stops = body.get("stop") or body.get("stop_sequences") or []
        lag, decoder, held = max(map(len, stops), default=1) - 1, codecs.getincrementaldecoder("utf-8")(), ""
        async for token in self._sampled(path, body, ids):
            if isinstance(token, str):
                yield None, token, held
                return
            held += decoder.decode(bytes([token]))
            if found := [stop for stop in stops if stop in held]:
                yield token, channel, held.partition(found[0])[0]
                yield None, "stop", ""
                return
            if marker := next((each for each in markers if held.endswith(each)), None):
                yield token, channel, held.removesuffix(marker)
                channel, held = markers[marker], ""
                continue
            begun = [at for at in range(len(held)) if any(each.startswith(held[at:]) for each in markers)]
            free = max(0, min([len(held) - lag, *begun]))
            yield token, channel, held[:free]
            held = held[free:]

    async def _choices(self, path, body, ids, parsed):
        is_chat, count, has_call, made = "chat" in path, 0, False, []
        head = {"id": secrets.token_hex(8), "created": secrets.randbelow(10**9), "model": body.get("model")}
        head["object"] = "chat.completion.chunk" if is_chat else "text_completion"
        gives_ids = body.get("return_token_ids")
        echo = {"prompt_token_ids": ids} if gives_ids else {}
        if is_chat:
            role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield {**head, "choices": [role], **echo}
            echo = {}
        async for token, channel, text in parsed:
            finish = (
                None if token is not None else "tool_calls" if has_call and channel == "stop" else channel
            )
            delta = {"content" if token is None else channel: text} if text else {}
            if "call" in delta:
                opening = {} if has_call else {"id": secrets.token_hex(4), "type": "function"}
                function = {"arguments": text} | ({} if has_call else {"name": "f"})
                delta, has_call = {"tool_calls": [{"index": 0, **opening, "function": function}]}, True
            choice = {
                "index": 0,
                **({"delta": delta} if is_chat else {"text": text}),
                "finish_reason": finish,
            }
            count += token is not None
            made += [token] * (token is not None)
            yield {
                **head,
                "choices": [choice | echo | ({"token_ids": [token]} if gives_ids and token else {})],
            }
            echo = {}
        if body.get("return_output_ids_in_sglext") and not self._is_vllm:
            yield {**head, "choices": [], "sglext": {"output_ids": [made]}}
        if (body.get("stream_options") or {}).get("include_usage"):
            usage = {"prompt_tokens": len(ids), "completion_tokens": count, "total_tokens": len(ids) + count}
            yield {**head, "choices": [], "usage": usage}
        yield "[DONE]"

    async def _message(self, path, body, ids, parsed):
        usage = {"input_tokens": len(ids), "output_tokens": 0}
        message = {"id": secrets.token_hex(8), "type": "message", "role": "assistant", "content": []}
        yield {"type": "message_start", "message": {**message, "model": body.get("model"), "usage": usage}}
        shapes = {
            "content": ({"type": "text", "text": ""}, "text_delta", "text"),
            "reasoning": (
                {"type": "thinking", "thinking": "", "signature": ""},
                "thinking_delta",
                "thinking",
            ),
            "call": (
                {"type": "tool_use", "id": secrets.token_hex(4), "name": "f", "input": {}},
                "input_json_delta",
                "partial_json",
            ),
        }
        index, current, count = -1, None, 0
        async for token, channel, text in parsed:
            count += token is not None
            kind = channel if token is not None else "content"
            if text and kind != current:
                if current:
                    yield {"type": "content_block_stop", "index": index}
                index, current = index + 1, kind
                yield {"type": "content_block_start", "index": index, "content_block": shapes[kind][0]}
            if text:
                yield {
                    "type": "content_block_delta",
                    "index": index,
                    "delta": {"type": shapes[kind][1], shapes[kind][2]: text},
                }
        if current:
            yield {"type": "content_block_stop", "index": index}
        reason = {"length": "max_tokens", "stop": "tool_use" if current == "call" else "end_turn"}.get(
            channel
        )
        yield {
            "type": "message_delta",
            "delta": {"stop_reason": reason},
            "usage": {**usage, "output_tokens": count},
        }
        yield {"type": "message_stop"}

    async def _response(self, path, body, ids, parsed):
        number = 0
        async for event in self._response_events(body, ids, parsed):
            yield {**event, "type": f"response.{event['type']}", "sequence_number": number}
            number += 1

    async def _response_events(self, body, ids, parsed):
        response = {"id": body.get("request_id") or f"resp_{secrets.token_hex(8)}", "object": "response"}
        response |= {"created_at": secrets.randbelow(10**9), "output": [], "status": "in_progress"}
        yield {"type": "created", "response": response}
        items, current, said, count = [], None, "", 0
        async for token, channel, text in parsed:
            count += token is not None
            kind = channel if token is not None else "content"
            if text and kind != current:
                for event in _item_ends(items, current, said):
                    yield event
                current, said = kind, ""
                items.append(_item(kind, secrets.token_hex(8), ""))
                yield {
                    "type": "output_item.added",
                    "output_index": len(items) - 1,
                    "item": items[-1] | ({} if kind == "call" else {"content": []}),
                }
                if kind == "content":
                    yield {"type": "content_part.added", **_place(items), "part": items[-1]["content"][0]}
            if text:
                said += text
                yield {"type": f"{_TEXT_EVENTS[kind]}.delta", **_place(items), "delta": text, "logprobs": []}
        for event in _item_ends(items, current, said):
            yield event
        usage = {"input_tokens": len(ids), "output_tokens": count, "total_tokens": len(ids) + count}
        status = {"length": "incomplete", "abort": "cancelled"}.get(channel, "completed")
        yield {
            "type": "completed",
            "response": response | {"output": items, "usage": usage, "status": status},
        }


_TEXT_EVENTS = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


def _item(kind, item_id, text):
    if kind == "call":
        return {
            "type": "function_call",
            "id": item_id,
            "call_id": item_id[::-1],
            "name": "f",
            "arguments": text,
        }
    part = {"type": _TEXT_EVENTS[kind], "text": text, "annotations": []}
    rest = (
        {"type": "message", "role": "assistant"}
        if kind == "content"
        else {"type": "reasoning", "summary": []}
    )
    return {"id": item_id, "status": "completed", "content": [part], **rest}


def _place(items):
    place = {"item_id": items[-1]["id"], "output_index": len(items) - 1}
    return place if items[-1]["type"] == "function_call" else place | {"content_index": 0}


def _item_ends(items, kind, text):
    if kind:
        items[-1] = item = _item(kind, items[-1]["id"], text)
        yield {
            "type": f"{_TEXT_EVENTS[kind]}.done",
            **_place(items),
            "arguments" if kind == "call" else "text": text,
        }
        if kind == "content":
            yield {"type": "content_part.done", **_place(items), "part": item["content"][0]}
        yield {"type": "output_item.done", "output_index": len(items) - 1, "item": item}
