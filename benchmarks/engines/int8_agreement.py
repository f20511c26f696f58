"""How often the top token with an int8 cache is float32's, when both read the same text.

python -m benchmarks.engines.int8_agreement
"""

import asyncio
import math
import statistics
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from tests.support.tiny_models import SMOLLM2
from tests.support.torch_driver import Driver, greedy, load_engine

# Sections of Python's language reference, which every installation has.
TOPICS, TOKENS_EACH, BLOCK_SIZE = ("execmodel", "objects", "try"), 700, 16


async def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    prompts = [ids[:TOKENS_EACH] for ids in tokenizer([topics[name] for name in TOPICS]).input_ids]
    tops, sizes = [], []
    for name in ("auto", "int8"):
        engine = load_engine(SMOLLM2, block_size=BLOCK_SIZE, devices="auto", kv_cache_dtype=name)
        driver = Driver(engine, block_size=BLOCK_SIZE)
        await driver.generate(prompts, greedy(1, logprobs=1, prompt_logprobs=True))
        entries = [entry for (result,) in driver.results for entry in result.prompt_logprobs]
        perplexity = math.exp(-statistics.fmean(entry.logprob for entry in entries))
        print(f"{name}: {engine.block_bytes // BLOCK_SIZE} bytes a token, perplexity {perplexity:.2f}")
        tops.append([entry.top[0][0] for entry in entries])
        sizes.append(engine.block_bytes)
    agreement = statistics.fmean(exact == rounded for exact, rounded in zip(*tops, strict=True))
    print(f"The top token agrees at {agreement:.1%} of {len(tops[0])} positions.")
    gain = sizes[0] / sizes[1]
    print(f"Tokens per byte: {gain:.2f} times float32's, {gain / 2:.2f} times a 16-bit cache's.")


if __name__ == "__main__":
    asyncio.run(main())
