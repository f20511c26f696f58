"""The folder of a scripted model: a family's replies, and a tokenizer and a chat template that suit them."""

import itertools
import json
import re
import subprocess
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.random_model import ENGINES_DIR

REASONING = "Try {}\n\n[1]."
# Each of its lines would be a call to some parser, were it the start of a reply.
PROSE = 'See\n{"name": "f", "arguments": {}}\n\n[f(a=1)] or [2] é.'
SHORT_TEXT = "So\n[1] ok."
ARGUMENTS = {"a": "x y"}
# These are several tokens in the models that have them.
_NOT_MARKERS = re.compile(r"</(\w+:)?(function|parameter|param|invoke)>|.*[DG][SC]ML.*")
_MARKER = re.compile(r'<[^<>\s="]+>')
_TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function.name }}{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}
{{- TURN if message.role == 'assistant' else '<|im_start|>' + message.role + '\\n' }}
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content or [] %}{{ part.text }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}{{ TURN + OPENED }}{% endif %}"""


@dataclass
class Family:
    """One table of formats.toml, which explains the fields."""

    name: str
    thought: str = ""
    opened: str = ""
    answer: str = "TEXT"
    call: str = ""
    turn: str = "<|im_start|>assistant\n"
    end: str = "<|im_end|>"
    tokens: list = field(default_factory=list)
    words: list = field(default_factory=list)
    special: bool = False
    fixed_ids: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    tokenizer_config: dict = field(default_factory=dict)
    reasoning_effort: str = ""
    vllm: list = field(default_factory=list)
    sglang: list = field(default_factory=list)


@dataclass
class Reply:
    """What the model writes for a question, and the parts that a parser should find in it."""

    question: str
    written: str
    reasoning: str
    text: str
    has_call: bool = False


def families():
    tables = tomllib.loads(Path(__file__).with_name("formats.toml").read_text())
    return [Family(name, **table) for name, table in tables.items()]


def replies_of(family, *, reasons, calls):
    """Returns the replies for a server with a reasoning parser if `reasons`, and a tool parser if `calls`."""

    def reply(question, reasoning, text, form=family.answer):
        thought = family.thought.replace("WHY", reasoning) if reasons else ""
        written = thought + re.sub(r"(?<!_)TEXT", lambda _: text, form)
        has_call = form is family.call
        return Reply(question, written, reasoning * reasons, text * (text in written), has_call)

    replies = [reply("Write prose.", "", PROSE)]
    if reasons:
        replies.append(reply("Think first.", REASONING, SHORT_TEXT))
    if calls:
        replies.append(reply("Make a call.", "Hm.", "On it.", family.call))
    return replies


def write_model(folder, family, replies, *, reasons, harmony):
    """Writes all but the weights. With `harmony`, the tokenizer is gpt-oss's own."""
    folder.mkdir()
    if harmony:
        (folder / "tokenizer.json").symlink_to(_harmony_tokenizer())
    else:
        _train_tokenizer(family, replies).save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ends = [tokenizer.token_to_id(each) for each in (family.end, *["<|call|>"] * harmony)]
    template = _TEMPLATE.replace("TURN", json.dumps(family.turn))
    scripts = {
        each.question: {"reply": each.written + family.end, "text_start": each.written.find(each.text)}
        for each in replies
    }
    files = {
        "scripts.json": scripts,
        "generation_config.json": {"eos_token_id": ends},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": family.end,
            "chat_template": template.replace("OPENED", json.dumps(family.opened * reasons)),
            **family.tokenizer_config,
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": tokenizer.get_vocab_size(),
            "eos_token_id": ends[0],
            "max_position_embeddings": 2048,
            **dict.fromkeys(("hidden_size", "intermediate_size"), 64),
            **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1),
            **family.config,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def _train_tokenizer(family, replies):
    """Each word of the replies is one token, but `é` is two, so that a cut can fall within a character."""
    forms = "".join((family.thought, family.answer, family.call, family.turn))
    markers = {each for each in _MARKER.findall(forms) if not _NOT_MARKERS.fullmatch(each)}
    controls = {"<|im_start|>", "<|im_end|>", family.end}
    markers = sorted((markers | set(family.tokens) | controls) - set(family.words))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = [family.turn, "user system", *(f"{each.question}\n{each.written}" for each in replies)]
    pieces = [piece for text in texts for piece in re.split("|".join(map(re.escape, [*markers, "é"])), text)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(pieces, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    if family.fixed_ids:
        tokenizer = _with_fixed_ids(tokenizer, family.fixed_ids)
    tokenizer.add_tokens(
        [AddedToken(each, special=family.special or each in controls, normalized=False) for each in markers]
    )
    return tokenizer


def _with_fixed_ids(tokenizer, fixed_ids):
    """Gives these tokens their ids, and the rest of the vocabulary, and then fillers, the ids in between."""
    fields = json.loads(tokenizer.to_str())
    others = [word for word in fields["model"]["vocab"] if word not in fixed_ids]
    free_ids = sorted(set(range(max(fixed_ids.values()))) - set(fixed_ids.values()))
    fillers = (f"unused{number}" for number in itertools.count())
    fields["model"]["vocab"] = fixed_ids | dict(zip(itertools.chain(others, fillers), free_ids, strict=False))
    tokenizer = Tokenizer.from_str(json.dumps(fields))
    tokenizer.add_tokens(list(fixed_ids))
    return tokenizer


def _harmony_tokenizer():
    path = ENGINES_DIR / "harmony-tokenizer.json"
    if not path.exists():
        program = Path(__file__).with_name("harmony_tokenizer.py")
        subprocess.run([ENGINES_DIR / "vllm/bin/python", "-I", program, path], check=True)
    return path
