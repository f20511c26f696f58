"""Tiny models with sliding-window or state layers, which real engines run on a CPU with dummy weights."""

import json
import shutil
from pathlib import Path

from tests.support.random_model import default_model_folder
from tests.support.real_engines import SglangServer, VllmServer

CONTEXT_TOKENS = 8192
_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "max_position_embeddings": CONTEXT_TOKENS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
_GEMMA3 = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "sliding_window": 512,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
}
_GEMMA4 = {
    **_GEMMA3,
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "global_head_dim": 64,
}
_QWEN3_NEXT = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "mlp_only_layers": [0, 1, 2],
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}
# By name: the model's config, vLLM's --block-size, and the blocks in its pool.
MODELS = {
    "gemma3": (_GEMMA3, 128, 257),
    "qwen3-next": (_QWEN3_NEXT, 128, 160),
    # gpt-oss alternates full attention with windows of 128 tokens.
    "gpt-oss-layout": (
        {**_GEMMA3, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 128},
        32,
        640,
    ),
    # vLLM gives the layers that need fewer bytes for a token larger blocks.
    "gemma4-small-windows": (
        {**_GEMMA4, "num_attention_heads": 4, "num_key_value_heads": 4, "num_global_key_value_heads": 1},
        64,
        512,
    ),
    "gemma4-large-windows": ({**_GEMMA4, "num_global_key_value_heads": 1}, 64, 400),
}


def write_model(name, parent):
    """Return a new folder with the model's config and the default model's tokenizer."""
    folder = Path(parent, name)
    shutil.copytree(
        default_model_folder(), folder, ignore=shutil.ignore_patterns("*.safetensors", "config.json")
    )
    (folder / "config.json").write_text(json.dumps(_COMMON | MODELS[name][0]))
    return str(folder)


def hybrid_server(engine, name, root, *flags, **options):
    """Return a vLLM or SGLang server of the model in `root`, not yet started."""
    flags = ("--load-format", "dummy", "--dtype", "bfloat16", *flags)
    _, block_size, num_blocks = MODELS[name]
    if engine == "sglang":
        # Its attention for CPUs reads the windows' pool at full attention's places, so that must be as large.
        flags = ("--swa-full-tokens-ratio", "1", *flags)
        return SglangServer(
            None, "--context-length", str(CONTEXT_TOKENS), *flags, root=root, pool_tokens=16384, **options
        )
    sizes = (
        f"--block-size {block_size} --num-gpu-blocks-override {num_blocks} --max-model-len {CONTEXT_TOKENS}"
    )
    events = {"endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
    return VllmServer(
        None, *sizes.split(), "--shutdown-timeout", "5", *flags, root=root, **{"events": events, **options}
    )
