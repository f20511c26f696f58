"""vLLM's handshake with NixlConnector: the prefill engine's reply names blocks that the decode engine reads.

Nothing checks that they still hold the prompt. A handle that is used late, twice or for another prompt gives
wrong text with the status 200.
"""

import random
import re
from typing import Any

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.apis.messages import MESSAGES
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.engines.handshake import BEAM_SEARCH, PROMPT_SCORES, Handshake
from kvroute_protocols.engines.parsing import dig, parse_json

_FIELD = "kv_transfer_params"
_HANDSHAKE_KEYS = re.compile(r"_.*|(do_)?remote_.*|(tp|dcp|pp)_size|transfer_(mode|id)")
_TRUNCATES = "It may be truncated, and each leg would cut it in another place."
_OBSTACLES = {
    "echo": PROMPT_SCORES,
    "prompt_logprobs": PROMPT_SCORES,
    "use_beam_search": BEAM_SEARCH,
    "prompt_embeds": "It has embeddings for a prompt.",
    "truncate_prompt_tokens": _TRUNCATES,
}
# vLLM runs these itself, and would send the handle again with each further turn.
_SERVER_TOOLS = ("web_search_preview", "code_interpreter", "container", "mcp")
# Media that is given by its address, in OpenAI's forms and in Anthropic's.
_MEDIA_ADDRESSES = (
    re.compile(rb'"(?:image|video|audio|file)_url"\s*:\s*(?:\{[^{}]{0,200}?"url"\s*:\s*)?"(?!data:)'),
    re.compile(rb'"url"\s*[,}]'),
)


class _Tool(msgspec.Struct):
    """One of a request's tools, of which only the type is read."""

    type: str = ""


class _Reply(msgspec.Struct):
    """A prefill engine's reply, of which only the handle is read."""

    kv_transfer_params: Json


class NixlHandshake(Handshake):
    """Asks the prefill engine for one token, and passes the object in its reply on whole."""

    apis = (CHAT, COMPLETIONS, MESSAGES, RESPONSES)

    def obstacle(self, api: Api, body: Body) -> str:
        """Return why this request cannot be split, or an empty string if it can."""
        if obstacle := super().obstacle(api, body):
            return obstacle
        # What we cannot read may still be a list to vLLM, which takes 1.0 or "1" for a token.
        if api is COMPLETIONS and len(api.plain_prompts(body)) != 1:
            return "It has a list of prompts, and a transfer serves only one."
        if name := next(filter(body.is_set, _OBSTACLES), None):
            return _OBSTACLES[name]
        if api is RESPONSES and body.get("truncation") == "auto":
            return _TRUNCATES
        tools = body.get("tools", list[_Tool]) if api is RESPONSES and body.is_set("tools") else []
        if tools is None or any(tool.type in _SERVER_TOOLS for tool in tools):
            return "The engine may run its tools itself, and a transfer serves only one turn."
        turns = body.fields.get("input" if api is RESPONSES else "messages", b"")
        if any(pattern.search(memoryview(turns)) for pattern in _MEDIA_ADDRESSES):
            return "Each leg would fetch its media, and they might not get the same."
        return ""

    def invitation(self, prefill: WorkerCard, rng: random.Random) -> Json:
        return {_FIELD: {"do_remote_decode": True}}

    def prefill_request(self, api: Api, fields: Json) -> Json:
        request = super().prefill_request(api, fields)
        # Another limit would win over ours, and a least length would be refused.
        for name in (*api.limit_fields, "min_tokens", "return_token_ids"):
            request.pop(name, None)
        return request | {api.limit_fields[-1]: 1}

    def handle_in(self, reply: bytes) -> Json | None:
        handle = found.kv_transfer_params if (found := parse_json(reply, _Reply)) else {}
        # A handle without blocks fails an assertion in the decode engine's core.
        is_usable = handle.get("do_remote_prefill") and handle.get("remote_block_ids")
        return {_FIELD: handle} if is_usable and handle.get("transfer_mode", "pull") == "pull" else None

    def remove_client_fields(self, body: Body) -> None:
        """Remove the handshake's fields from each place where a client could have put them."""
        # What cannot be read is refused, since vLLM's parser may make more of it.
        if given := body.require(_FIELD, Json | None):
            body.set(_FIELD, _without_handshake(given))
        # vLLM copies both of these into the place where the connector looks.
        if _FIELD in (extra := body.require("vllm_xargs", Json | None) or {}):
            del extra[_FIELD]
            body.set("vllm_xargs", extra)
        options = body.require("sampling_params", Any)
        if isinstance(given := dig(options, "extra_args", _FIELD), dict):
            options["extra_args"][_FIELD] = _without_handshake(given)
            body.set("sampling_params", options)


def _without_handshake(params: Json) -> Json:
    """Return what is left for other uses, such as another connector's options."""
    return {name: value for name, value in params.items() if not _HANDSHAKE_KEYS.fullmatch(name)}
