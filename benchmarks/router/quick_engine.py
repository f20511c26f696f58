"""A stand-in for vLLM that streams a token every 7 ms, and leaves the machine to what is measured."""

import asyncio
import functools
import json
import re

from aiohttp import web

from tests.support.stand_in_engine import StandInEngine
from tests.support.stand_in_prompts import load_tokenizer
from tests.support.stand_in_replies import WORD, Reply

TOKEN_INTERVAL_S = 0.007
_TOKEN_ID = 1234
_HANDLE = {"kv_transfer_params": {"do_remote_prefill": True, "remote_block_ids": [[1]]}}


class QuickEngine(StandInEngine):
    """With `events` it tokenizes each prompt, caches it and publishes what it stores."""

    def __init__(self, folder, *, events=False, num_pages=65536, **options):
        # A million tokens by default. With less room than a workload needs, kvroute makes requests wait.
        super().__init__("vllm", root=str(folder), events=events, num_pages=num_pages, **options)
        _tokenize_by_message(load_tokenizer("vllm", str(folder)))

    async def _describe(self, request):
        if request.path != "/v1/models":
            return await super()._describe(request)
        return web.json_response({"data": [{"id": self.model, "root": self.root, "max_model_len": 2**18}]})

    async def _generate(self, request, body):
        self.requests.clear()
        self.tokenizations.clear()
        # A count of 0 says nothing, where a wrong one would make kvroute doubt its own tokens.
        tokens = self.prompts.tokens_of(request.path, body) if self.publishers else []
        cached = self.caches[0].serve(tokens, body.get("cache_salt") or "") if tokens else 0
        count = body.get("max_tokens") or body["max_output_tokens"]
        reply = Reply("vllm", request.path, body, len(tokens), cached)
        if not body.get("stream"):
            is_prefill = (body.get("kv_transfer_params") or {}).get("do_remote_decode")
            return web.json_response(_with_count(reply.whole, count) | (_HANDLE if is_prefill else {}))
        said = [at for at, event in enumerate(reply.events) if _is_word(event)]
        opening, word, closing = reply.events[: said[0]], reply.events[said[0]], reply.events[said[-1] + 1 :]
        last = reply.events[said[-1]]
        if body.get("return_token_ids"):
            # An image's bytes are far more than its tokens.
            ids = tokens or [_TOKEN_ID] * min(request.content_length // 4, 100_000)
            opening = [opening[0] | {"prompt_token_ids": ids}] if opening else []
            word["choices"][0]["token_ids"] = last["choices"][0]["token_ids"] = [_TOKEN_ID]
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"".join(map(_encode, opening)))
        for event in [_encode(word)] * (count - 1) + [_encode(last)]:
            await asyncio.sleep(TOKEN_INTERVAL_S)
            await response.write(event)
        ending = b"".join(_encode(_with_count(event, count)) for event in closing)
        await response.write_eof(ending + b"data: [DONE]\n\n" * ("choices" in word))
        return response


def _is_word(event):
    return ("choices" in event and WORD in str(event)) or (
        event.get("type", "").endswith("delta") and WORD in str(event)
    )


def _with_count(event, count):
    usage = event.get("response", event).get("usage") or {}
    usage.update(dict.fromkeys(usage.keys() & {"completion_tokens", "output_tokens"}, count))
    return event


def _encode(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


@functools.cache
def _tokenize_by_message(tokenizer):
    """Make SmolLM2's tokenizer remember each message, or a long turn would take it a third of a second."""
    encode = functools.cache(functools.partial(tokenizer.encode, add_special_tokens=False))
    tokenizer.encode = lambda text, **_: [
        token for message in re.split(r"(?=<\|im_start\|>)", text) for token in encode(message)
    ]
