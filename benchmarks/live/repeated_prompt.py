"""Time to the first token of a 1,500-token prompt, cold and repeated, through NATS and two torch workers.

python -m benchmarks.live.repeated_prompt
"""

import asyncio
import random
import statistics
import time

from tests.support import live_fleet
from tests.support.tiny_models import SMOLLM2

PROMPT_TOKENS, RUNS = 1500, 3


async def first_token_s(client, prompt):
    began = time.perf_counter()
    async with await client.completions.create(
        model=SMOLLM2, prompt=prompt, max_tokens=1, stream=True
    ) as stream:
        await anext(stream)
        return time.perf_counter() - began


async def main(deployment):
    router = deployment.router()
    deployment.worker(SMOLLM2, "--num-workers", 2, "--dtype", "float32", "--num-gpu-blocks", 512)
    await deployment.ready(router, 2)
    async with deployment.client(router) as client:
        await asyncio.gather(*(first_token_s(client, [token] * 20) for token in (100, 101)))
        prompts = [random.Random(seed).choices(range(100, 40_000), k=PROMPT_TOKENS) for seed in range(RUNS)]
        pairs = [[await first_token_s(client, prompt) for _ in range(2)] for prompt in prompts]
    await deployment.check(router)
    cold_s, repeated_s = map(statistics.median, zip(*pairs, strict=True))
    print(f"cold {1e3 * cold_s:.0f} ms, repeated {1e3 * repeated_s:.0f} ms: {cold_s / repeated_s:.1f}x")


if __name__ == "__main__":
    with live_fleet.deployment() as processes:
        asyncio.run(main(processes))
