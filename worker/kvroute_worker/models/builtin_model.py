"""A model that needs no files: token n is byte n, and five more tokens mark the turns of a chat."""

import json

from kvroute_protocols.cards import ModelCard, TextFiles

_MARKERS = ("<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>")
END, USER = 256, 257
VOCAB_SIZE = 256 + len(_MARKERS)
CONTEXT_LENGTH = 131_072

_CHAT_TEMPLATE = """\
{%- if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages -%}
<|{{ message.role if message.role in ("user", "assistant", "tool") else "system" }}|>
{{- message.content or "" }}
{%- if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""


def _byte_level_vocab() -> dict[str, int]:
    """Return the ByteLevel alphabet: visible Latin-1 bytes are themselves, the rest U+0100 onwards."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}


def _tokenizer_json() -> bytes:
    """Return the built-in model's tokenizer.json, a byte-level BPE with no merges."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    marker = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": END + index, "content": text, **marker} for index, text in enumerate(_MARKERS)
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": _byte_level_vocab(), "merges": []},
    }
    return json.dumps(tokenizer).encode()


FILES = TextFiles(
    tokenizer_json=_tokenizer_json(),
    tokenizer_config_json=json.dumps({"eos_token": _MARKERS[0]}).encode(),
    chat_templates={"default": _CHAT_TEMPLATE},
)


def builtin_card(name: str, context_length: int | None = None) -> ModelCard:
    """Return the built-in model's card, under a served name."""
    return ModelCard(
        name=name,
        context_length=context_length or CONTEXT_LENGTH,
        files_digest=FILES.digest(),
        vocab_size=VOCAB_SIZE,
    )
