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
"$python" "$(dirname "$0")/../tests/support/long_tokenizer.py" "$dir/model"
