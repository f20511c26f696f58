"""Calibrates the simulator on real engines at one load, and compares it with them at others.

python -m benchmarks.calibration --engine-url URL --engine-url URL [--recorded-agents N] [--agents N...]

Conversations take the four APIs in turn, and every other request is not streamed. Each load is a closed loop,
so its throughput is a prediction too. The engines should be vLLM servers that nothing else is using.
"""

import argparse
import asyncio
import json
import shutil
from contextlib import AsyncExitStack

import aiohttp

from benchmarks.live_fleet import deployment, router, run_json
from kvroute_harness.loadtest.driver import LoadTest
from kvroute_harness.loadtest.endpoint import open_endpoint
from kvroute_harness.loadtest.settings import EndpointSettings, LoadSettings
from kvroute_harness.loadtest.stream import ReplyError
from kvroute_harness.measures import Slo
from kvroute_harness.sources import load_workload

WORKLOAD = "chat:prefixes=2,prefix=32,context=160,turns=4,input=32,output=16,pause=0.3,block=32"
APIS = ("text", "chat", "messages", "responses")
WARM_UP_S = 5


class MixedClient:
    def __init__(self, endpoints, http):
        self._endpoints, self._http = endpoints, http

    async def send(self, request, block_size, number, result, now_s):
        endpoint = self._endpoints[request.session % len(self._endpoints)]
        if number % 2:
            await endpoint.send(request, block_size, number, result, now_s)
            return
        body = json.loads(endpoint.body(request, block_size, number)) | {"stream": False}
        body.pop("stream_options", None)
        async with self._http.post(endpoint.url + endpoint.path, json=body) as reply:
            answer = await reply.read()
        if reply.status != 200:
            raise ReplyError.from_body(answer, reply.status)
        result.output_tokens, result.ended_at_s = request.output_length, now_s()


async def run_live(url, options, agents):
    async with AsyncExitStack() as stack:
        settings = (EndpointSettings(url=url, prompts=api) for api in APIS)
        endpoints = [await stack.enter_async_context(open_endpoint(each)) for each in settings]
        client = MixedClient(endpoints, await stack.enter_async_context(aiohttp.ClientSession()))
        load = LoadSettings(agents=agents, warm_up=WARM_UP_S, duration=options.duration)
        test = LoadTest(client, load_workload(options.workload), load)
        await test.run()
    return test.outcome("live", Slo()).summary


def compare(agents, live, recording, options):
    loop = ("--agents", agents, "--warm-up", WARM_UP_S, "--duration", options.duration)
    simulated = run_json("simulate", options.workload, "--calibrate-from", recording, *loop)
    ttft_ms, rate = simulated["ttft_mean_ms"], simulated["requests_per_s"]
    print(
        f"{agents} agents, live then simulated: "
        f"mean TTFT {live.ttft_mean_ms:.0f} and {ttft_ms:.0f} ms ({ttft_ms / live.ttft_mean_ms - 1:+.0%}), "
        f"{live.requests_per_s:.2f} and {rate:.2f} a second ({rate / live.requests_per_s - 1:+.0%}), "
        f"errors {live.errors}"
    )


async def measure(options):
    with deployment() as processes:
        recording, urls, runs = processes.folder / "recording.jsonl", options.engine_url, {}
        workers = processes.worker("--engine", "vllm", *(f"--engine-url={url}" for url in urls))
        async with router(processes, workers, len(urls), "--record", recording) as url:
            runs[options.recorded_agents] = await run_live(url, options, options.recorded_agents)
        async with router(processes, workers, len(urls)) as url:
            for agents in options.agents:
                runs[agents] = await run_live(url, options, agents)
        if options.keep:
            shutil.copy(recording, options.keep)
        for agents, live in runs.items():
            compare(agents, live, recording, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine-url", action="append", required=True)
    parser.add_argument("--recorded-agents", type=int, default=6)
    parser.add_argument("--agents", type=int, nargs="+", default=(3, 10))
    parser.add_argument("--workload", default=WORKLOAD)
    parser.add_argument("--duration", type=float, default=45, help="of each run, in seconds")
    parser.add_argument("--keep", metavar="FILE", help="copy the recording here")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
