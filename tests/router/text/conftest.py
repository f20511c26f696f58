"""These tests also run on tokenizers 1.x, where transformers cannot be installed."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from kvroute_protocols.cards import TextFiles
from kvroute_router.text.model import TextModel


@pytest.fixture(scope="session")
def hub_folder():
    def download(model):
        wanted = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
        return Path(snapshot_download(f"HuggingFaceTB/{model}", allow_patterns=wanted))

    return download


@pytest.fixture(scope="session")
def load_folder():
    def load(folder):
        template = folder / "chat_template.jinja"
        files = TextFiles(
            tokenizer_json=(folder / "tokenizer.json").read_bytes(),
            tokenizer_config_json=(folder / "tokenizer_config.json").read_bytes(),
            chat_templates={"default": template.read_text()} if template.exists() else {},
        )
        return TextModel(files)

    return load


@pytest.fixture(scope="session")
def smol(hub_folder, load_folder):
    return load_folder(hub_folder("SmolLM2-135M-Instruct"))


@pytest.fixture(scope="session")
def sentencepiece_json():
    """Builds a tokenizer in Llama 2's style: a BOS, a space in front, and bytes for unknown characters."""

    def build(added=(), legacy=False, **changes):
        merges = [["▁", "a"], ["a", "b"], ["▁a", "b"], ["▁", "▁"], ["b", "▁"]]
        words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab<>"]
        vocab = {word: number for number, word in enumerate([*words, *map("".join, merges)])}
        flags = dict(single_word=False, lstrip=False, rstrip=False, normalized=False, special=True)  # noqa: C408
        tokens = [{"id": vocab[word], "content": word, **flags} for word in words[:3]]
        tokens += [{"id": len(vocab) + i, **flags, **token} for i, token in enumerate(added)]
        bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
        spaces = [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        spec = {
            "version": "1.0",
            "added_tokens": tokens,
            "normalizer": {"type": "Sequence", "normalizers": spaces} if legacy else None,
            "pre_tokenizer": None if legacy else metaspace,
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, text],
                "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
            },
            "decoder": {
                "type": "Sequence",
                "decoders": [
                    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                    {"type": "ByteFallback"},
                    {"type": "Fuse"},
                    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
                ],
            },
            "model": {
                "type": "BPE",
                "unk_token": "<unk>",
                "byte_fallback": True,
                "vocab": vocab,
                "merges": merges,
            },
        }
        return json.dumps({**spec, **changes}).encode()

    return build
