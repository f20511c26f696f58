"""Tiny models with random weights, saved as a user's model folder would be, and what `generate` says."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLIDING_WINDOW = 24
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# One token for each byte, then these two.
START_TOKEN, END_TOKEN = 256, 257
VOCAB_SIZE = 258

_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    # Large weights, so that attention is sharp and any wrong key changes the reply.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END_TOKEN,
}
_WINDOWS = {
    # Its first layer sees everything; its second slides.
    "qwen3": {"use_sliding_window": True, "sliding_window": SLIDING_WINDOW, "max_window_layers": 1},
    "mistral": {"sliding_window": SLIDING_WINDOW},
}


def make_tiny_model(folder, model_type="qwen3", *, seed=0, **config):
    """Write a model of any transformers `model_type` into `folder`, and return the folder."""
    settings = AutoConfig.for_model(model_type, **(_SHAPE | _WINDOWS.get(model_type, {}) | config))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def load_reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def reference_tokens(reference, prompt, max_tokens, **options):
    """transformers' greedy reply to the token ids `prompt`, with its end token if it has one."""
    ids = torch.tensor([prompt])
    output = reference.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        pad_token_id=0,
        **options,
    )
    return output[0, len(prompt) :].tolist()
