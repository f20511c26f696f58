"""A model whose weights are a script: it calls an agent's shell tool a few times, and then says DONE.

Its chat template ends each prompt with a cue for the tool and the step, and its weights map each token to the
next. So every engine runs it as it is, with its real scheduler, cache and tool parser.
"""

import itertools
import json
import shutil

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer

from tests.support.random_model import default_model_folder

MODEL = "coder"
NUM_CALLS = 7
DONE = "All steps are done."
CONTEXT_TOKENS = 49152
WIDTH = 128
# Each agent's shell tool, and the name of its argument.
_SHELLS = {"Bash": "command", "bash": "command", "exec_command": "cmd", "exec": "input"}
_END = "<|im_end|>"
_TEMPLATE = r"""
{%- set state = namespace(shell='', step=0) %}
{%- if tools %}
    {{- '<|im_start|>system\nCall these between <tool_call> and </tool_call>:' }}
    {%- for tool in tools %}
        {{- '\n' + tool | tojson }}
        {%- if tool.function.name in SHELLS %}{% set state.shell = tool.function.name %}{% endif %}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.content is string %}{{ message.content }}
    {%- elif message.content %}{{ message.content | map(attribute='name') | join(' ') }}{% endif %}
    {%- for call in message.tool_calls or [] %}
        {{- '\n<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
    {%- endfor %}
    {%- if message.role == 'tool' %}{% set state.step = state.step + 1 %}{% endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if state.shell and state.step < NUM_CALLS %}<|{{ state.shell }} {{ state.step }}|>
    {%- else %}<|done|>{% endif %}
{%- endif %}"""


def _replies():
    """Yields each cue, followed by the tokens of its reply."""
    yield "<|done|>", DONE, _END
    for (shell, argument), step in itertools.product(_SHELLS.items(), range(NUM_CALLS)):
        # A command that every agent runs without asking. Each step is another, or they would see a loop.
        command = f"echo result-of-step-{step}"
        if shell == "exec":
            # Under the name of one of OpenAI's newest models, Codex takes a program that calls its tools.
            command = f"text((await tools.exec_command({{cmd: '{command}'}})).output)"
        arguments = json.dumps({argument: command})
        opening = f'Step {step}.\n<tool_call>\n{{"name": "{shell}", "arguments":'
        yield f"<|{shell} {step}|>", opening, f" {arguments}", "}\n</tool_call>", _END


def write_agent_model(folder):
    """Writes the model into a new folder, and returns that as a string."""
    shutil.copytree(default_model_folder(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    successors = dict(pair for reply in _replies() for pair in itertools.pairwise(reply))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in successors])
    tokenizer.save(str(folder / "tokenizer.json"))
    size = -(-tokenizer.get_vocab_size() // 64) * 64
    template = _TEMPLATE.replace("SHELLS", repr(list(_SHELLS))).replace("NUM_CALLS", str(NUM_CALLS))
    # transformers takes the added tokens from here, and not from the tokenizer's own file.
    added = {each.pop("id"): each for each in json.loads(tokenizer.to_str())["added_tokens"]}
    _update(
        folder / "tokenizer_config.json",
        added_tokens_decoder=added,
        chat_template=template,
        model_max_length=CONTEXT_TOKENS,
    )
    _update(
        folder / "config.json",
        **dict.fromkeys(("hidden_size", "intermediate_size"), WIDTH),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
        vocab_size=size,
        max_position_embeddings=CONTEXT_TOKENS,
        tie_word_embeddings=False,
        torch_dtype="float32",
    )

    # Each token of the script has a dimension of its own. All others share the first, which ends the reply.
    embeddings, head = np.zeros((2, size, WIDTH), np.float32)
    embeddings[:, 0], head[tokenizer.token_to_id(_END), 0] = 1, 10
    for dimension, (token, successor) in enumerate(successors.items(), 1):
        embeddings[tokenizer.token_to_id(token)] = np.eye(WIDTH)[dimension]
        head[tokenizer.token_to_id(successor), dimension] = 10
    weights = {"model.embed_tokens.weight": embeddings, "lm_head.weight": head}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{norm}.weight"] = np.ones(WIDTH, np.float32)
    for part in (*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        weights[f"model.layers.0.{part}_proj.weight"] = np.zeros((WIDTH, WIDTH), np.float32)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def _update(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
