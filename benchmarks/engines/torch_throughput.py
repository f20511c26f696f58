"""Output tokens per second of the torch engine under its scheduler, against transformers' `generate`.

python -m benchmarks.engines.torch_throughput [--prompt-tokens 128 128] [--skip-serial]

Once `sh scripts/ensure-engine.sh vllm` has installed a vLLM for the CPU, that is measured too.
"""

import argparse
import asyncio
import atexit
import gc
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from pydoc_data.topics import topics

import openai
import torch
from transformers import AutoTokenizer

from tests.support.random_model import ENGINES_DIR, default_model_folder
from tests.support.real_engines import VllmServer
from tests.support.tiny_models import SMOLLM2, load_reference
from tests.support.torch_driver import Driver, greedy, load_engine

BLOCK_SIZE = 16


def make_prompts(count: int, shortest: int, longest: int) -> list[list[int]]:
    """Passages of Python's language reference that share no prefix, so that the cache is no help."""
    rng = random.Random(0)
    text = " ".join(" ".join(topics[name].split()) for name in ("execmodel", "objects", "types"))
    tokens = AutoTokenizer.from_pretrained(SMOLLM2)(text, verbose=False).input_ids
    starts = rng.sample(range(len(tokens) - longest), count)
    return [tokens[start : start + rng.randint(shortest, longest)] for start in starts]


def start_vllm(requests: int, length: int):
    """With as many threads as the others have. It is stopped between its turns, since it polls when idle."""
    options = {"max_seqs": requests, "pool_tokens": 16384, "threads": torch.get_num_threads()}
    flags = ("--max-model-len", "2048", "--distributed-executor-backend", "mp")
    root = default_model_folder(weights=True)
    server = VllmServer(None, *flags, root=root, events=False, log=subprocess.DEVNULL, **options).start()
    atexit.register(server.kill)
    server.wait_ready()
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

    def generate(batch: list[list[int]]) -> list[list[int]]:
        server.send_signal(signal.SIGCONT)
        extra = {"min_tokens": length, "return_token_ids": True, "cache_salt": os.urandom(8).hex()}
        body = {"model": SMOLLM2, "prompt": batch, "max_tokens": length, "temperature": 0, **extra}
        reply = client.post("/completions", body=body, cast_to=object)
        server.send_signal(signal.SIGSTOP)
        return [choice["token_ids"] for choice in reply["choices"]]

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, nargs=2, default=(32, 128), metavar=("MIN", "MAX"))
    parser.add_argument("--output-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-serial", action="store_true", help="leave out one prompt at a time")
    options = parser.parse_args()
    prompts, length = make_prompts(options.requests, *options.prompt_tokens), options.output_tokens
    blocks = sum((len(prompt) + length) // BLOCK_SIZE + 2 for prompt in prompts)
    engine, reference = (
        load_engine(SMOLLM2, block_size=BLOCK_SIZE, num_blocks=blocks),
        load_reference(SMOLLM2),
    )
    gc.freeze()

    def ours(batch: list[list[int]]) -> list[list[int]]:
        driver = Driver(engine, block_size=BLOCK_SIZE, context_length=8192)
        outputs = asyncio.run(driver.generate(batch, greedy(length, min_tokens=length)))
        assert not driver.scheduler.hit_tokens
        return outputs

    def padded(batch: list[list[int]]) -> list[list[int]]:
        width = max(map(len, batch))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in batch])
        output = reference.generate(
            ids.clamp_min(0), attention_mask=(ids >= 0).long(), min_new_tokens=length, max_new_tokens=length
        )
        return output[:, width:].tolist()

    def serial(batch: list[list[int]]) -> list[list[int]]:
        return [padded([prompt])[0] for prompt in batch]

    contenders = {"kvroute": ours, "generate, one padded batch": padded}
    if not options.skip_serial:
        contenders["generate, one at a time"] = serial
    if (ENGINES_DIR / "vllm").exists():
        contenders["vLLM"] = start_vllm(len(prompts), length)
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    replies = {}
    for run in contenders.values():
        run([prompts[0][:8]])
    for _ in range(options.rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            replies[name] = run(prompts)
            rates[name].append(len(prompts) * length / (time.perf_counter() - start))
            print(f"{name}: {rates[name][-1]:.1f} tokens/s", file=sys.stderr)
    for name, measured in rates.items():
        rate = statistics.median(measured)
        same = sum(a == b for a, b in zip(replies[name], replies["kvroute"], strict=True))
        print(
            f"{name:27} {rate:6.1f} tokens/s ({min(measured):.1f} to {max(measured):.1f}); kvroute is "
            f"{statistics.median(rates['kvroute']) / rate:.2f} times that; {same} replies equal"
        )


if __name__ == "__main__":
    main()
