"""What explanations and metrics cost a request, against hashing and placing it in the same run.

python -m benchmarks.router.observe_cost
"""

import asyncio
import gc
import random
import statistics
import tracemalloc
from time import perf_counter

from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.cards import ModelCard, WorkerCard
from kvroute_protocols.messages import Heartbeat
from kvroute_router.observe.calls import Call
from kvroute_router.observe.records import Records
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.router import Router
from kvroute_router.settings.router import RouterSettings

# Workers, those of them that are cordoned, prompt tokens and requests.
CASES = ((8, 0, 200, 3000), (1000, 0, 200, 3000), (8, 2, 200, 3000), (1000, 0, 100_000, 200))
CARD = WorkerCard(
    model=ModelCard(name="m", context_length=2**20),
    engine="mock",
    namespace="n",
    block_size=16,
    num_blocks=2**16,
)


async def serve(router: Router, request_id: str, prompt: bytes) -> tuple[float, float]:
    """Seconds spent placing the request, and observing it."""
    now, model = asyncio.get_running_loop().time(), router.catalog.served()[0]
    request = TokenRequest(request_id=request_id, prompt=prompt, arrived_at_s=now)
    trace = RequestTrace(request=request, model="m", received_at_s=now, placed_at_s=now, first_token_at_s=now)
    started_s = perf_counter()
    # Nothing waits here, so no carrier is needed.
    lease = await router.leases.place(model, trace, None)
    placed_s = perf_counter()
    trace.decision, trace.cached_tokens, trace.output_tokens, trace.outcome = lease.decision, 0, 100, "ok"
    trace.ended_at_s = now
    router.monitor.on_placed(trace)
    router.monitor.on_ended(trace)
    router.monitor.on_answered(Call(request_id=request_id, path="/v1/completions", status=200))
    observed_s = perf_counter()
    lease.release()
    # The monitor's own callbacks get their turn, as they would in a server.
    await asyncio.sleep(0)
    return placed_s - started_s, observed_s - placed_s


async def measure(num_workers: int, num_cordoned: int, prompt_tokens: int, num_requests: int) -> None:
    rng, router = random.Random(0), Router(RouterSettings(liveness_timeout=3600), MemoryBus(), "n")
    await router.start()
    for worker in range(num_workers):
        heartbeat = Heartbeat(worker=worker, epoch=1, beat=1, interval_s=1, card=CARD)
        router.membership.on_heartbeat(heartbeat, asyncio.get_running_loop().time())
    for worker in range(num_cordoned):
        router.controls.cordon(worker, True)
    times = [await serve(router, f"{n:032}", rng.randbytes(4 * prompt_tokens)) for n in range(num_requests)]
    placing_us, observing_us = (1e6 * statistics.mean(each) for each in zip(*times, strict=True))

    # A record's size is what dropping it frees. The placer also keeps something of each recent prompt.
    tracemalloc.start()
    for number in range(100):
        await serve(router, f"kept-{number:027}", rng.randbytes(4 * prompt_tokens))
    router.monitor.catch_up()
    gc.collect()
    held_bytes = tracemalloc.get_traced_memory()[0]
    router.monitor.records = Records(0)
    gc.collect()
    record_bytes = (held_bytes - tracemalloc.get_traced_memory()[0]) / 100
    tracemalloc.stop()

    started_s = perf_counter()
    await router.whole.metrics()
    scraped_s = perf_counter()
    print(
        f"{num_workers} workers, {num_cordoned} cordoned, {prompt_tokens:,} tokens: "
        f"{observing_us:.0f} us a request ({observing_us / placing_us:.2f} of placing), "
        f"{record_bytes / 1000:.1f} KB a record, "
        f"{1000 * (scraped_s - started_s):.0f} ms a scrape"
    )
    await router.close()


if __name__ == "__main__":
    for case in CASES:
        asyncio.run(measure(*case))
