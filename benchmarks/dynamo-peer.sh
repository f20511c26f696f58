#!/usr/bin/env bash
# Installs NVIDIA Dynamo 1.6.1 into DIR/venv, for the benchmarks that measure beside it.
# DIR/model gets SmolLM2's tokenizer with the context raised to 262,144 tokens, for both sides' mock workers.
set -euo pipefail
dir=${1:?usage: dynamo-peer.sh DIR}
python=$dir/venv/bin/python
python3 -m venv "$dir/venv"
"$python" -m pip install -q ai-dynamo-runtime==1.6.1 aiohttp certifi msgspec numpy prometheus-client psutil \
    pyzmq tqdm transformers zstandard 'kubernetes<33' 'redis<9'
"$python" -m pip install -q --no-deps ai-dynamo==1.6.1
"$python" - "$dir/model" <<'PY'
import json, pathlib, sys
from huggingface_hub import snapshot_download
files = ["*config.json", "tokenizer.json", "special_tokens_map.json"]
snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", local_dir=sys.argv[1], allow_patterns=files)
for name, key in ("config.json", "max_position_embeddings"), ("tokenizer_config.json", "model_max_length"):
    path = pathlib.Path(sys.argv[1], name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: 262144}))
PY
