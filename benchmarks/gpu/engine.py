"""Single steps, and a batch through the scheduler, in this process."""

import asyncio
import gc
import logging
import random
import time

import torch

from benchmarks.gpu.models import BLOCK_SIZE, STEPS, Limits, Setup, build, median_s
from kvroute_protocols.blocks import Tier
from kvroute_worker.engines.torch_engine.backends.base import Span
from tests.support.torch_driver import Driver, greedy, load_engine


def measure(setup: Setup) -> tuple[Limits, list[dict]]:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kvroute_worker").setLevel(logging.INFO)
    build(setup)
    limits, rng = Limits.measure(setup), random.Random(0)
    engine = load_engine(
        setup.folder,
        block_size=BLOCK_SIZE,
        num_blocks=setup.scaled(18000),
        num_host_blocks=0,
        devices=setup.device,
        dtype="auto",
        torch_backend=setup.backend,
    )
    gc.freeze()
    rows = [
        {
            "measure": "card",
            "name": "CPU" if setup.device == "cpu" else torch.cuda.get_device_name(),
            "torch": str(torch.__version__),
            "model": setup.name,
            "backend": engine.backend,
            "copy_gb_per_s": limits.bytes_per_s / 1e9,
            "tflop_per_s": limits.operations_per_s / 1e12,
        }
    ]
    # A card multiplies zeros faster.
    engine._pools[Tier.DEVICE].data.normal_()

    def tokens(count: int) -> list[int]:
        return rng.choices(range(setup.model.vocab_size), k=count)

    for name, parts in STEPS.items():
        work = [
            (setup.scaled(new), setup.scaled(old)) for new, old, n in parts for _ in range(setup.scaled(n))
        ]
        free = rng.sample(range(engine.num_blocks), engine.num_blocks)
        spans = [
            Span(tokens(new), old, [free.pop() for _ in range(0, new + old, BLOCK_SIZE)]) for new, old in work
        ]
        wanted = [(index, len(span.tokens) - 1) for index, span in enumerate(spans)]

        def step(spans=spans, wanted=wanted):
            engine._backend.forward(spans, wanted).argmax(1).tolist()

        took_s, floor_s = engine._stepper.submit(median_s, step).result(), limits.floor_s(setup, work)
        times = {"ms": 1000 * took_s, "floor_ms": 1000 * floor_s, "times_floor": took_s / floor_s}
        rows.append({"measure": "step", "name": name, **times})

    requests, prompt, reply = setup.batch
    config = {
        "block_size": BLOCK_SIZE,
        "context_length": 4096,
        "max_num_batched_tokens": engine._limits.tokens,
    }
    prompts, start = [tokens(prompt) for _ in range(requests)], time.perf_counter()
    outputs = asyncio.run(Driver(engine, **config).generate(prompts, greedy(reply, ignore_eos=True)))
    rate = sum(map(len, outputs)) / (time.perf_counter() - start)
    gc.unfreeze()
    return limits, [*rows, batch_row("greedy, through the scheduler", rate, setup, limits)]


def batch_row(name: str, tokens_per_s: float, setup: Setup, limits: Limits) -> dict:
    share = tokens_per_s / limits.batch_tokens_per_s(setup)
    return {"measure": "batch", "name": name, "tokens_per_s": tokens_per_s, "share_of_floor": share}
