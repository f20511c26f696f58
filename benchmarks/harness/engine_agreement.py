"""Calibrate on mixed traffic to a real engine, and predict a second run at another load.

python -m benchmarks.harness.engine_agreement URL [--engine vllm] [--agents 3 6] [--rounds 6]

The first run is recorded. Its sessions take turns among the four APIs, and half of its requests are not
streamed. The second is a load test through another router, which `kvroute simulate` predicts from
that recording alone. The two alternate in short rounds, so that a machine whose speed drifts slows both.
"""

import argparse
import asyncio
import json
import os
import shutil
from contextlib import AsyncExitStack

import aiohttp
from msgspec.structs import asdict

from kvroute_harness.loadtest.driver import LoadTest
from kvroute_harness.loadtest.endpoint import open_endpoint
from kvroute_harness.loadtest.settings import EndpointSettings, LoadSettings
from kvroute_harness.measures import Slo, summarize
from kvroute_harness.sources import load_workload
from tests.support.live_fleet import deployment, router, run_json

# It fits a context of 2,048 tokens.
WORKLOAD = "chat:requests=400,prefix=128,context=320,turns=4,input=96,output=24,pause=0.5,spread=0.4,block=32"
FORMS = ("text", "chat", "messages", "responses")
WARM_UP_S = 2
MEANS = ("ttft_mean_ms", "requests_per_s", "tpot_mean_ms")


class MixedEndpoint:
    def __init__(self, endpoints, http):
        self._endpoints, self._http = endpoints, http

    async def send(self, request, block_size, number, result, now_s):
        endpoint = self._endpoints[request.session % len(self._endpoints)]
        if number % 2:
            await endpoint.send(request, block_size, number, result, now_s)
            return
        body = json.loads(endpoint.body(request, block_size, number)) | {"stream": False}
        body.pop("stream_options", None)
        async with self._http.post(endpoint.url + endpoint.path, json=body, raise_for_status=True) as reply:
            await reply.read()
        result.ended_at_s = now_s()


async def one_round(url, forms, workload, agents, seconds):
    async with AsyncExitStack() as stack:
        endpoints = [
            await stack.enter_async_context(open_endpoint(EndpointSettings(url=url, prompts=form)))
            for form in forms
        ]
        http = await stack.enter_async_context(aiohttp.ClientSession())
        endpoint = MixedEndpoint(endpoints, http) if len(forms) > 1 else endpoints[0]
        load = LoadSettings(agents=agents, warm_up=WARM_UP_S, duration=seconds)
        test = LoadTest(endpoint, load_workload(workload), load)
        await test.run()
    return test.outcome("live", Slo()).results


async def measure(options):
    (first, second), results, loads = options.agents, [], []
    predicted = f"{options.workload},seed=0"
    with deployment() as processes:
        recording = processes.folder / "recording.jsonl"
        sidecar = processes.worker("--engine", options.engine, "--engine-url", options.url)
        async with (
            router(processes, sidecar, 1, "--record", recording, "--record-block-size", 32) as recorded_url,
            router(processes, sidecar, 1) as url,
        ):
            for seed in range(1, options.rounds + 1):
                await one_round(
                    recorded_url, FORMS, f"{options.workload},seed={seed}", first, options.seconds
                )
                results += await one_round(url, [options.prompts], predicted, second, options.seconds)
                loads.append(os.getloadavg()[0])
        if options.keep:
            shutil.copy(recording, options.keep)
        pace = ("--agents", second, "--warm-up", WARM_UP_S, "--duration", options.seconds)
        simulated = run_json("simulate", predicted, "--calibrate-from", recording, *pace)
    live = asdict(summarize("live", results, Slo(), options.rounds * (options.seconds - WARM_UP_S)))
    for name, run in (("live", live), ("simulated", simulated)):
        ttft, rate, tpot = (f"{run[key]:.1f} ({run[key] / live[key] - 1:+.0%})" for key in MEANS)
        print(
            f"{name:>10}: mean TTFT in ms {ttft}, requests a second {rate}, ms per token {tpot}, "
            f"hit rate {run['hit_rate']:.0%}, {run['requests']} requests, errors {run['errors']}"
        )
    print(f"The load average was {min(loads):.1f} to {max(loads):.1f}, on {os.cpu_count()} cores.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="an idle engine, with its KV events on")
    parser.add_argument("--engine", default="vllm")
    parser.add_argument(
        "--agents", type=int, nargs=2, default=(3, 6), help="in the first run and in the second"
    )
    parser.add_argument("--seconds", type=float, default=8, help="of each run in a round")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--workload", default=WORKLOAD)
    parser.add_argument("--prompts", default="ids", choices=("ids", *FORMS), help="of the second run")
    parser.add_argument("--keep", metavar="FILE", help="copy the recording here")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
