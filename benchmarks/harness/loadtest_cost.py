"""CPU that the load test's client spends, against the official OpenAI client on the same requests.

python -m benchmarks.harness.loadtest_cost
"""

import asyncio
import json
import tempfile
import time

import uvloop

from kvroute_harness.loadtest.driver import LoadTest
from kvroute_harness.loadtest.endpoint import open_endpoint
from kvroute_harness.loadtest.prompts import prompt_json
from kvroute_harness.loadtest.settings import EndpointSettings, LoadSettings
from kvroute_harness.measures import Slo
from kvroute_harness.sources import load_workload
from tests.support.processes import Deployment

CONCURRENCY = 64
WORKLOADS = {
    "8,000 tokens in, 4 out": "shared-prefix:requests=256,prefix=7900,input=100,output=4,spread=0",
    "100 tokens in, 400 out": "shared-prefix:requests=64,prefix=0,input=100,output=400,spread=0",
}


async def ours(url, workload):
    async with open_endpoint(EndpointSettings(url=url)) as endpoint:
        test = LoadTest(endpoint, workload, LoadSettings(concurrency=CONCURRENCY))
        started_s = time.process_time()
        await test.run()
        cpu_s = time.process_time() - started_s
    if errors := test.outcome("ours", Slo()).summary.errors:
        raise SystemExit(f"Requests failed: {errors}")
    return cpu_s


async def official(client, workload):
    """Its prompts are made before the clock starts, and go in `extra_body`, which it does not inspect."""
    pending = [
        (json.loads(prompt_json(request, workload.block_size, seed=0, number=number, as_ids=True)), request)
        for number, request in enumerate(workload.requests)
    ]

    async def send_in_turn():
        while pending:
            prompt, request = pending.pop()
            body = {"prompt": prompt, "max_tokens": request.output_length}
            async for _ in await client.completions.create(
                model="builtin", prompt="", stream=True, extra_body=body
            ):
                pass

    started_s = time.process_time()
    await asyncio.gather(*(send_in_turn() for _ in range(CONCURRENCY)))
    return time.process_time() - started_s


async def main():
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as processes:
        server = processes.serve("builtin", "--engine", "mock")
        await server.says("Serving")
        async with processes.client(server) as client:
            await official(client, load_workload("chat:requests=1,output=2"))
            for name, spec in WORKLOADS.items():
                workload = load_workload(spec)
                ours_s, official_s = await ours(server.url, workload), await official(client, workload)
                ours_ms, official_ms = (1000 * s / len(workload.requests) for s in (ours_s, official_s))
                print(f"{name}: {ours_ms:.2f} ms each against {official_ms:.2f}, {ours_s / official_s:.2f}x")


if __name__ == "__main__":
    uvloop.run(main())
