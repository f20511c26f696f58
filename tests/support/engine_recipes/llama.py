"""Writes a Llama model with SmolLM2's tokenizer as GGUF: llama.py FOLDER FILE. Needs gguf and safetensors."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.numpy import load_file

folder = Path(sys.argv[1])
config, tokenizer, tokenizer_config = (
    json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
)
writer = gguf.GGUFWriter(sys.argv[2], "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])

vocab, special = tokenizer["model"]["vocab"], {each["id"] for each in tokenizer["added_tokens"]}
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(vocab, key=vocab.get))
writer.add_token_types(
    [gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in range(len(vocab))]
)
writer.add_token_merges(tokenizer["model"]["merges"])
writer.add_bos_token_id(config["bos_token_id"])
writer.add_eos_token_id(config["eos_token_id"])
writer.add_add_bos_token(False)
writer.add_chat_template(tokenizer_config["chat_template"])

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
head_size = config["hidden_size"] // config["num_attention_heads"]
for name, weight in load_file(folder / "model.safetensors").items():
    if "q_proj" in name or "k_proj" in name:
        # llama.cpp rotates neighbouring dimensions together, and transformers those half a head apart.
        weight = weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
