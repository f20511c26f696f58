"""The stand-in engine's default replies, in the shapes that tests/engines/recorded/ has of the real ones."""

import secrets

WORD, NUM_TOKENS = " ok", 3
_TEXT = WORD * NUM_TOKENS
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class Reply:
    """Has the reply as `whole`, and as a stream's `events`. `cached` is None if the engine does not say."""

    def __init__(self, kind, path, body, prompt_tokens, cached):
        self._is_vllm, self._body, self._prompt_tokens, self._cached = (
            kind == "vllm",
            body,
            prompt_tokens,
            cached,
        )
        limit = next((body[name] for name in _LIMITS if isinstance(body.get(name), int)), None)
        self._is_at_limit = limit is not None and limit <= NUM_TOKENS
        write = {"/v1/messages": self._message, "/v1/responses": self._response}.get(path, self._choices)
        self.whole, self.events = write(path)

    def _usage(self, prompt, output):
        details = None if self._cached is None else {"cached_tokens": self._cached}
        return {
            f"{prompt}_tokens": self._prompt_tokens,
            f"{output}_tokens": NUM_TOKENS,
            "total_tokens": self._prompt_tokens + NUM_TOKENS,
            f"{prompt}_tokens_details": details,
        }

    def _choices(self, path):
        is_chat, finish = path == "/v1/chat/completions", "length" if self._is_at_limit else "stop"
        kind, usage = "chat.completion" if is_chat else "text_completion", self._usage("prompt", "completion")
        head = {"id": "reply", "object": kind, "created": 1, "model": self._body.get("model")}
        chunk_head = head | {"object": kind + ".chunk" * is_chat}

        def chunk(part, finish_reason=None):
            return chunk_head | {"choices": [{"index": 0, **part, "finish_reason": finish_reason}]}

        word = {"delta": {"content": WORD}} if is_chat else {"text": WORD}
        events = [chunk({"delta": {"role": "assistant", "content": ""}})] * is_chat
        events += [chunk(word)] * (NUM_TOKENS - 1)
        # Only SGLang's chats give the finish an event of its own.
        is_apart = is_chat and not self._is_vllm
        events += (
            [chunk(word), chunk({"delta": {"reasoning_content": None}}, finish)]
            if is_apart
            else [chunk(word, finish)]
        )
        if (self._body.get("stream_options") or {}).get("include_usage"):
            events.append(chunk_head | {"choices": [], "usage": usage})
        said = {"message": {"role": "assistant", "content": _TEXT}} if is_chat else {"text": _TEXT}
        return head | {"choices": [{"index": 0, **said, "finish_reason": finish}], "usage": usage}, events

    def _message(self, _):
        prompt = {
            "input_tokens": self._prompt_tokens - (self._cached or 0),
            "cache_read_input_tokens": self._cached,
        }
        # vLLM tells what was cached at the end of a stream, and SGLang at its start.
        first, last = ({"input_tokens": self._prompt_tokens}, prompt) if self._is_vllm else (prompt, {})
        message = {"id": "msg", "type": "message", "role": "assistant", "model": self._body.get("model")}
        stop, output = (
            {"stop_reason": "max_tokens" if self._is_at_limit else "end_turn"},
            {"output_tokens": NUM_TOKENS},
        )
        delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": WORD}}
        return message | stop | {"content": [{"type": "text", "text": _TEXT}], "usage": prompt | output}, [
            {
                "type": "message_start",
                "message": message | {"content": [], "usage": first | {"output_tokens": 0}},
            },
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *[delta] * NUM_TOKENS,
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": last | output},
            {"type": "message_stop"},
        ]

    def _response(self, _):
        part = {"type": "output_text", "text": _TEXT, "annotations": []}
        item = {"type": "message", "id": "msg", "role": "assistant", "status": "completed", "content": [part]}
        begun = {
            "id": self._body.get("request_id") or f"resp_{secrets.token_hex(8)}",
            "object": "response",
            "created_at": 1,
            "model": self._body.get("model"),
            "status": "in_progress",
            "output": [],
        }
        status = "incomplete" if self._is_at_limit else "completed"
        whole = begun | {"status": status, "output": [item], "usage": self._usage("input", "output")}
        whole["incomplete_details"] = {"reason": "max_output_tokens"} if self._is_at_limit else None
        place = {"item_id": "msg", "output_index": 0, "content_index": 0}
        events = [
            ("created", {"response": begun}),
            ("in_progress", {"response": begun}),
            (
                "output_item.added",
                {"output_index": 0, "item": item | {"status": "in_progress", "content": []}},
            ),
            ("content_part.added", place | {"part": part | {"text": ""}}),
            *[("output_text.delta", place | {"delta": WORD, "logprobs": []})] * NUM_TOKENS,
            ("output_text.done", place | {"text": _TEXT, "logprobs": []}),
            ("content_part.done", place | {"part": part}),
            ("output_item.done", {"output_index": 0, "item": item}),
            ("completed" if self._is_vllm else status, {"response": whole}),
        ]
        return whole, [
            {"type": f"response.{name}", "sequence_number": number, **fields}
            for number, (name, fields) in enumerate(events)
        ]
