"""Estimated tokens for a request that we cannot tokenize as the engine does.

They are the bytes of its tools and messages, in a form that stays the same as a conversation grows, so that
a follow-up shares a prefix with the turn before it.
"""

from hashlib import shake_128
from typing import Any

import msgspec

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.engines.images import MEDIA_TOKENS

# In the order in which prompts have them.
PROMPT_FIELDS = (
    *(
        "extra_key",
        "lora_path",
        "previous_response_id",
        "tools",
        "system",
        "instructions",
        "messages",
        "input",
    ),
    *("prompt", "text", "input_ids", "token_ids", "query", "text_1", "texts", "documents", "text_2"),
)

# Clients move cache markers to the newest turn, and send the others back or not as they please.
_UNSTABLE_KEYS = frozenset({"cache_control", "id", "status", "annotations", "citations", "logprobs", "type"})
_MEDIA_KEYS = frozenset({"url", "image_url", "data", "file_data", "image_embeds"})


def estimated_tokens(fields: dict[str, msgspec.Raw], max_tokens: int) -> bytes:
    """Return at least one token, and one for every four bytes, which is near the engine's count."""
    pieces: list[bytes] = []
    max_bytes = max_tokens * TOKEN_BYTES
    for name in PROMPT_FIELDS:
        if name in fields:
            try:
                _flatten(msgspec.json.decode(fields[name]), pieces, max_bytes)
            except (msgspec.DecodeError, UnicodeDecodeError):
                pieces.append(bytes(fields[name]))
    data = b"\x1f".join(pieces)[:max_bytes]
    return data + bytes(TOKEN_BYTES - len(data) % TOKEN_BYTES)


def _flatten(value: Any, pieces: list[bytes], max_bytes: int) -> None:
    """Collect only the values, so that a string and a list of one text part come to the same."""
    if isinstance(value, str):
        if value:
            pieces.append(value[:max_bytes].encode())
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _UNSTABLE_KEYS):
            if key in _MEDIA_KEYS and isinstance(value[key], str):
                pieces.append(shake_128(value[key].encode()).digest(MEDIA_TOKENS * TOKEN_BYTES))
            else:
                _flatten(value[key], pieces, max_bytes)
    elif isinstance(value, list):
        for item in value:
            _flatten(item, pieces, max_bytes)
    elif value is not None:
        pieces.append(str(value).encode())
