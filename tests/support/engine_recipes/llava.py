"""Writes a tiny LLaVA with random weights: `llava.py TOKENIZER_FOLDER FOLDER`, in vLLM's environment."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlavaConfig, LlavaForConditionalGeneration

source, folder = map(Path, sys.argv[1:])
IMAGE_TOKEN, REPLACED = 3, "<repo_name>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
config = LlavaConfig(
    architectures=["LlavaForConditionalGeneration"],
    image_token_index=IMAGE_TOKEN,
    image_seq_length=256,
    vision_feature_layer=-1,
    text_config={"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 49152, **sizes},
    vision_config={"model_type": "clip_vision_model", "image_size": 224, "patch_size": 14, **sizes},
)
config.save_pretrained(folder)

torch.manual_seed(0)
# vLLM reads the names of LLaVA 1.5's own checkpoint.
OLD_NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.multi_modal_projector.": "multi_modal_projector.",
}
weights = {}
for name, weight in LlavaForConditionalGeneration(config).state_dict().items():
    prefix = next(each for each in OLD_NAMES if name.startswith(each))
    # With the usual small weights, every image would get the same answer.
    weights[name.replace(prefix, OLD_NAMES[prefix])] = weight.normal_(0, 0.2) if weight.ndim > 1 else weight
save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

for name in ("tokenizer.json", "tokenizer_config.json"):
    (folder / name).write_text((source / name).read_text().replace(REPLACED, "<image>"))
(folder / "chat_template.jinja").write_text(TEMPLATE)
processor = {"processor_class": "LlavaProcessor", "image_token": "<image>", "patch_size": 14}
processor |= {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
(folder / "processor_config.json").write_text(json.dumps(processor))
(folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": "CLIPImageProcessor"}))
