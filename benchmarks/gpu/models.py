"""Random models with the shapes of real ones, the work that they are given, and the floor of each step."""

import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BLOCK_SIZE = 16


class Model(NamedTuple):
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    tie_word_embeddings: bool = False

    def kv_bytes(self, dtype: torch.dtype) -> int:
        """For one token."""
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim * dtype.itemsize


MODELS = {
    "llama-8b": Model("llama", 128256, 4096, 14336, 32, 32, 8, 128),
    "llama-3b": Model("llama", 128256, 3072, 8192, 28, 24, 8, 128, tie_word_embeddings=True),
    "qwen3-0.6b": Model("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, tie_word_embeddings=True),
    # Shows on a CPU that the benchmark works. Its figures mean nothing.
    "tiny": Model("llama", 1024, 64, 128, 2, 8, 8, 256),
}

# Each is (new tokens, context before them, sequences).
STEPS = {
    "decode 1 of 1k": [(1, 1024, 1)],
    "decode 1 of 32k": [(1, 32768, 1)],
    "decode 32 of 2k": [(1, 2048, 32)],
    "decode 128 of 2k": [(1, 2048, 128)],
    "decode 16 of 16k": [(1, 16384, 16)],
    "prefill 512": [(512, 0, 1)],
    "prefill 2048": [(2048, 0, 1)],
    "prefill 2048 after 32k": [(2048, 32768, 1)],
    "prefill 64 after 96k": [(64, 98304, 1)],
    "20 decodes and 2 prefills": [(1, 12288, 20), (700, 5000, 1), (33, 0, 1)],
}


class Setup(NamedTuple):
    name: str
    folder: Path
    device: str
    backend: str

    @property
    def model(self) -> Model:
        return MODELS[self.name]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.device == "cpu" else torch.bfloat16

    def scaled(self, count: int) -> int:
        """Every count of tokens, blocks and sequences is smaller for the tiny model."""
        return -(-count // 32) if self.name == "tiny" else count

    @property
    def batch(self) -> tuple[int, int, int]:
        """Requests, and the tokens that each takes in and gives out."""
        return self.scaled(128), self.scaled(1024), self.scaled(128)


def build(setup: Setup) -> None:
    """Saves the model as a user's folder, unless an earlier run did."""
    if (setup.folder / "tokenizer.json").exists():
        return
    shape = setup.model._asdict() | {"max_position_embeddings": 131072, "initializer_range": 0.01}
    config = AutoConfig.for_model(**shape, eos_token_id=0, bos_token_id=None)
    torch.manual_seed(0)
    with torch.device(setup.device):
        AutoModelForCausalLM.from_config(config, dtype=setup.dtype).save_pretrained(setup.folder)
    # A word for every id, so that a server has text to stream.
    words = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"Ġw{number}" for number in range(len(words), setup.model.vocab_size)]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(setup.folder)


def median_s(work, rounds=7, warm_ups=2) -> float:
    """`work` must wait for its own result."""
    times = []
    for _ in range(warm_ups + rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])


class Limits(NamedTuple):
    bytes_per_s: float
    operations_per_s: float

    @classmethod
    def measure(cls, setup: Setup) -> "Limits":
        source = torch.randn(setup.scaled(2**29), device=setup.device)
        target, side = torch.empty_like(source), setup.scaled(8192)
        matrix = torch.randn(side, side, device=setup.device, dtype=setup.dtype)
        copy_s = median_s(lambda: [target.copy_(source) for _ in range(10)][-1][0].item()) / 10
        product_s = median_s(lambda: [matrix @ matrix for _ in range(10)][-1][0, 0].item()) / 10
        return cls(2 * source.nbytes / copy_s, 2 * side**3 / product_s)

    def floor_s(self, setup: Setup, work: list[tuple[int, int]]) -> float:
        """For (new tokens, context) pairs: the matrices and then attention, each at the tighter limit."""
        m, (bandwidth, rate) = setup.model, self
        attention_width = 2 * m.head_dim * (m.num_attention_heads + m.num_key_value_heads)
        body = m.num_hidden_layers * m.hidden_size * (3 * m.intermediate_size + attention_width)
        head = m.vocab_size * m.hidden_size
        operations = 2 * (body * sum(new for new, _ in work) + head * len(work))
        dense_s = max(setup.dtype.itemsize * (body + head) / bandwidth, operations / rate)
        per_pair = 4 * m.num_hidden_layers * m.num_attention_heads * m.head_dim
        return dense_s + sum(
            max(m.kv_bytes(setup.dtype) * (new + old) / bandwidth, per_pair * new * (old + new / 2) / rate)
            for new, old in work
        )

    def batch_tokens_per_s(self, setup: Setup) -> float:
        """With the prompts in steps of eight, and then all replies together."""
        requests, prompt, reply = setup.batch
        prefill_s = requests / 8 * self.floor_s(setup, [(prompt, 0)] * 8)
        decode_s = reply * self.floor_s(setup, [(1, prompt + reply // 2)] * requests)
        return requests * reply / (prefill_s + decode_s)
