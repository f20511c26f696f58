"""What a decision costs the router, under `latency` and under `dynamo` in the same run.

python -m benchmarks.router.placement_cost
"""

import random
import timeit
from functools import partial

import numpy as np

from kvroute_protocols.blocks import ID_BYTES, Run
from kvroute_protocols.cards import ModelCard, WorkerCard
from kvroute_router.core.load.booking import Prompt
from kvroute_router.core.placer import Placer
from kvroute_router.settings.placement import PlacementSettings

BLOCK_SIZE, PROMPT_BLOCKS, REQUESTS_PER_WORKER = 64, 128, 20
MODEL = ModelCard(name="m", context_length=2**20)
CARD = WorkerCard(model=MODEL, engine="mock", namespace="", block_size=BLOCK_SIZE, num_blocks=16384)


def prompt_of(ids):
    return Prompt(model="m", num_tokens=PROMPT_BLOCKS * BLOCK_SIZE, chains={("m", BLOCK_SIZE, ""): ids})


def best_us(call):
    return min(timeit.repeat(call, number=20, repeat=50)) / 20 * 1e6


def main():
    print("workers  policy   cost, µs  whole decision, µs")
    for workers in (8, 64, 1000):
        rng = random.Random(0)
        placer = Placer(PlacementSettings(), rng)
        for number in range(workers):
            worker = placer.ledger.add_worker(number, CARD)
            for _ in range(REQUESTS_PER_WORKER):
                booking = placer.ledger.book(
                    worker, prompt_of(rng.randbytes(PROMPT_BLOCKS * ID_BYTES)), 0, 0.0
                )
                placer.ledger.on_tokens(booking, 1, 0.2)
        ids, rows = rng.randbytes(PROMPT_BLOCKS * ID_BYTES), np.arange(workers)
        placer.index.store(worker.sync.slot, Run(b"", ids[: len(ids) // 2]))
        for policy in ("latency", "dynamo"):
            placer.set_policy(policy)
            cost_us = best_us(partial(placer.policy.terms, placer.survey(prompt_of(ids), rows, 1.0)))
            whole_us = best_us(partial(placer.choose, prompt_of(ids), rows, 1.0))
            print(f"{workers:7}  {policy:8} {cost_us:8.0f}  {whole_us:18.0f}")


if __name__ == "__main__":
    main()
