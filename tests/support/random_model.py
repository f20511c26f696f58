"""One layer of seeded random weights with the default model's tokenizer, which real engines run cheaply.

Unlike an engine's own dummy weights, these are the same in every engine and give varied text that depends on
the whole prompt, so a reply that went on from the wrong place would show.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ENGINES_DIR = Path(os.environ.get("TEST_ENGINES_DIR") or _CACHE / "kvroute" / "engines")
_WIDTH = 64


def default_model_folder(*, weights=False):
    patterns = ["*.json", "merges.txt", *["model.safetensors"] * weights]
    return snapshot_download(MODEL, allow_patterns=patterns, ignore_patterns=["*/*"])


def random_model_folder(name="random-model", **config):
    """Written once under each `name`. `config` changes config.json, but the weights stay Llama's."""
    folder = ENGINES_DIR / name
    if not folder.exists():
        ENGINES_DIR.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=ENGINES_DIR) as work:
            _write(Path(work, name), config)
            if not folder.exists():
                Path(work, name).rename(folder)
    return str(folder)


def _write(folder, changes):
    shutil.copytree(default_model_folder(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text()) | {
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        **changes,
    }
    (folder / "config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)

    def matrix(rows, scale):
        return scale * rng.standard_normal((rows, _WIDTH), np.float32)

    ones = np.ones(_WIDTH, np.float32)
    weights = {
        "model.embed_tokens.weight": matrix(config["vocab_size"], 0.5),
        "model.norm.weight": ones,
        "lm_head.weight": matrix(config["vocab_size"], 0.5),
    }
    for layer in range(config["num_hidden_layers"]):
        for part in (*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
            weights[f"model.layers.{layer}.{part}_proj.weight"] = matrix(_WIDTH, 0.2)
        for part in ("input", "post_attention"):
            weights[f"model.layers.{layer}.{part}_layernorm.weight"] = ones
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
