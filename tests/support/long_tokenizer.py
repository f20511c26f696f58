"""Puts SmolLM2's tokenizer into a folder, with the context raised to 262,144 tokens, for mock workers."""

import json
import sys
from pathlib import Path

from huggingface_hub import snapshot_download


def download(folder):
    files = ["*config.json", "tokenizer.json", "special_tokens_map.json"]
    snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=folder, allow_patterns=files)
    for name, key in (
        ("config.json", "max_position_embeddings"),
        ("tokenizer_config.json", "model_max_length"),
    ):
        path = Path(folder, name)
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: 262144}))


if __name__ == "__main__":
    download(sys.argv[1])
