"""Twice the agents that fit, live: `latency` against `affinity`, with a client that sends no hint.

python -m benchmarks.live.agents [--routers 2] [--stand-ins]
python -m benchmarks.live.agents --engine-url URL --engine-url URL --agents N --workload SPEC

By default two mock workers hold seven conversations each. With several routers, turns take them in rotation.
"""

import argparse
import asyncio
import copy
import secrets
from contextlib import AsyncExitStack

from kvroute_harness.loadtest.driver import LoadTest
from kvroute_harness.loadtest.endpoint import open_endpoint
from kvroute_harness.loadtest.settings import EndpointSettings, LoadSettings
from kvroute_harness.measures import Slo
from kvroute_harness.sources import load_workload
from tests.support.live_fleet import deployment, router
from tests.support.stand_in_engine import StandInEngine

WORKLOAD = "agents:prefix=0,context=4000,turns=10,input=32,output=3,pause=1,spread=0.2,block=64"
POOL_TOKENS, BLOCK_SIZE = 32_768, 64
SPEEDUP_RATIO = 0.15
STAND_IN_STEP_S, STAND_IN_TOKEN_S = 0.05, 1.3e-4


class Rotation:
    def __init__(self, endpoints):
        self._endpoints = endpoints

    async def send(self, request, block_size, number, *rest):
        await self._endpoints[number % len(self._endpoints)].send(request, block_size, number, *rest)


def slow_stand_in():
    """It prefills one prompt at a time, and takes time for each token that it lacks."""
    engine, turn = StandInEngine(page_size=BLOCK_SIZE, num_pages=POOL_TOKENS // BLOCK_SIZE), asyncio.Lock()

    async def script(request, body):
        async with turn:
            trial, tokens = copy.copy(engine.caches[0]), body["prompt"]
            trial.pages, trial._emit = trial.pages.copy(), lambda events: None
            await asyncio.sleep(STAND_IN_STEP_S + STAND_IN_TOKEN_S * (len(tokens) - trial.serve(tokens)))
            return await engine._generate(request, body)

    engine.script = script
    return engine


async def measure(options, policy):
    async with AsyncExitStack() as stack:
        processes, urls = stack.enter_context(deployment()), options.engine_url
        if options.stand_ins:
            urls = [(await stack.enter_async_context(slow_stand_in())).url for _ in range(2)]
        flags = ["--engine", "vllm", *(f"--engine-url={url}" for url in urls)]
        if not urls:
            flags = ["builtin", "--engine", "mock", "--num-workers", 2, "--speedup-ratio", SPEEDUP_RATIO]
            flags += ["--block-size", BLOCK_SIZE, "--num-gpu-blocks", POOL_TOKENS // BLOCK_SIZE]
        workers, endpoints = processes.worker(*flags), []
        # A conversation has the same tokens through every router, and none that an earlier run cached.
        seed = secrets.randbits(64)
        for _ in range(options.routers):
            url = await stack.enter_async_context(
                router(processes, workers, len(urls) or 2, "--policy", policy)
            )
            endpoint = open_endpoint(EndpointSettings(url=url, prompt_seed=seed))
            endpoints.append(await stack.enter_async_context(endpoint))
        load = LoadSettings(agents=options.agents, warm_up=options.duration / 4, duration=options.duration)
        test = LoadTest(Rotation(endpoints), load_workload(options.workload), load)
        await test.run()
    s = test.outcome(policy, Slo()).summary
    print(
        f"{policy:9} {60 * s.requests_per_s:4.0f} turns a minute, hit rate {s.hit_rate or 0:.1%}, "
        f"median TTFT {s.ttft_p50_ms:.0f} ms, longest {s.ttft_max_ms:.0f} ms, errors {s.errors}",
        flush=True,
    )
    return s.requests_per_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routers", type=int, default=1)
    parser.add_argument("--stand-ins", action="store_true")
    parser.add_argument("--engine-url", action="append", default=[])
    parser.add_argument("--agents", type=int, default=30)
    parser.add_argument("--workload", default=WORKLOAD)
    parser.add_argument("--duration", type=float, default=80)
    options = parser.parse_args()
    ours, rival = (asyncio.run(measure(options, policy)) for policy in ("latency", "affinity"))
    print(f"ratio {ours / rival:.2f}")


if __name__ == "__main__":
    main()
