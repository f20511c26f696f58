"""Floods, a burst and a closed loop against two live mock workers, with the router's default settings.

python -m benchmarks.live.flood [--times 2 5 10] [--keys 2000] [--patient]

Capacity is what the workers serve of a burst with admission off. Flooding clients give up after 20 s, and a
second tenant sends one such prompt every two seconds. The figures begin 20 s into each flood.
With --keys the flood comes from that many tenants, and there is no second one: its fair share would be tiny.

It fails unless 90% of capacity is served, 90% of the rest are refused within 5 s, the second tenant is served
within three times its idle TTFT, and no patient client is refused.
"""

import argparse
import asyncio
import random
import statistics
import time
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from kvroute_harness.measures import RequestResult
from tests.support.live_fleet import deployment, router

PROMPT_TOKENS, OUTPUT_TOKENS = 2000, 8
PATIENCE_S, SETTLED_S, FLOOD_S = 20, 20, 60
# Until the router no longer takes new arrivals for part of the last flood.
BETWEEN_FLOODS_S = 7
WANTED_SHARE, EARLY_S = 0.9, 5


@asynccontextmanager
async def asking(processes, workers, num_keys, *flags):
    flooders = [f"flood-{number}" for number in range(num_keys)]
    tables = (f'[[keys]]\nkey = "key-{name}"\ntenant = "{name}"\n' for name in (*flooders, "calm"))
    (keys := processes.folder / "keys.toml").write_text("".join(tables))
    rng, connector = random.Random(), aiohttp.TCPConnector(limit=0)

    async def ask(tenant=None, patience_s=None):
        tenant = tenant or rng.choice(flooders)
        prompt, headers = rng.randbytes(PROMPT_TOKENS // 2).hex(), {"authorization": f"Bearer key-{tenant}"}
        body = msgspec.json.encode({"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "stream": True})
        result = RequestResult(arrived_at_s=time.monotonic(), input_tokens=PROMPT_TOKENS, tenant=tenant)
        try:
            async with (
                asyncio.timeout(patience_s),
                http.post("/v1/completions", data=body, headers=headers) as reply,
            ):
                result.first_token_at_s = time.monotonic()
                if b"[DONE]" not in await reply.read():
                    result.error = "refused" if "retry-after" in reply.headers else str(reply.status)
        except TimeoutError:
            result.error = "gave up"
        result.ended_at_s = time.monotonic()
        return result

    async with (
        router(processes, workers, 2, "--api-keys", keys, *flags) as url,
        aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout()) as http,
    ):
        yield ask


async def burst(ask, count):
    began_s = time.monotonic()
    results = await asyncio.gather(*(ask() for _ in range(count)))
    return count / (time.monotonic() - began_s), sum(bool(result.error) for result in results)


async def closed_loop(ask, clients):
    async def client():
        return [await ask() for _ in range(2)]

    results = await asyncio.gather(*(client() for _ in range(clients)))
    return sum(bool(result.error) for pair in results for result in pair)


async def flood(ask, rate, has_calm_tenant):
    began_s, rng, tasks = time.monotonic(), random.Random(0), []

    async def send(tenant, gap_s):
        due_s = began_s
        while (due_s := due_s + gap_s()) < began_s + FLOOD_S:
            await asyncio.sleep(due_s - time.monotonic())
            tasks.append(asyncio.create_task(ask(tenant, PATIENCE_S)))

    calm_gap_s = 2 if has_calm_tenant else FLOOD_S
    await asyncio.gather(send(None, lambda: rng.expovariate(rate)), send("calm", lambda: calm_gap_s))
    results = await asyncio.gather(*tasks)
    served = sum(not r.error and SETTLED_S <= r.ended_at_s - began_s < FLOOD_S for r in results)
    return served / (FLOOD_S - SETTLED_S), [r for r in results if r.arrived_at_s >= began_s + SETTLED_S]


def judge_flood(times, served_share, results, idle_ms):
    """Prints the figures, and says whether they meet the targets."""
    unserved, calm = [r for r in results if r.error], [r for r in results if r.tenant == "calm"]
    early = sum(r.error == "refused" and r.ended_at_s - r.arrived_at_s <= EARLY_S for r in unserved)
    calm_served, longest_ms = sum(not r.error for r in calm), max((r.ttft_ms or 0 for r in calm), default=0)
    print(
        f"{times:g} times: {served_share:.2f} of capacity served; "
        f"{early} of {len(unserved)} others refused within {EARLY_S} s; "
        f"second tenant: {calm_served} of {len(calm)} served, longest TTFT {longest_ms:.0f} ms",
        flush=True,
    )
    # Twice its idle TTFT, and one prefill, which is all that an idle TTFT is.
    is_calm_served = calm_served == len(calm) and longest_ms <= 3 * idle_ms
    return served_share >= WANTED_SHARE and early >= WANTED_SHARE * len(unserved) and is_calm_served


async def measure(options):
    """Whether every target was met."""
    met = []
    with deployment() as processes:
        workers = processes.worker("builtin", "--engine", "mock", "--num-workers", 2, "--speedup-ratio", 0.25)
        async with asking(processes, workers, 1, "--admission", "off") as ask:
            capacity, _ = await burst(ask, 300)
        async with asking(processes, workers, options.keys) as ask:
            idle_ms = statistics.median([(await ask("calm")).ttft_ms for _ in range(5)])
            print(f"capacity {capacity:.1f} a second, idle TTFT {idle_ms:.0f} ms", flush=True)
            for times in options.times:
                rate, results = await flood(ask, times * capacity, options.keys == 1)
                met.append(judge_flood(times, rate / capacity, results, idle_ms))
                await asyncio.sleep(BETWEEN_FLOODS_S)
            if options.patient:
                rate, errors = await burst(ask, 1000)
                print(f"burst of 1,000: {errors} errors, {rate / capacity:.2f} of capacity", flush=True)
                loop_errors = await closed_loop(ask, 512)
                print(f"closed loop of 512: {loop_errors} errors")
                met.append(not errors and not loop_errors)
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=float, nargs="*", default=(2, 5, 10))
    parser.add_argument("--keys", type=int, default=1)
    parser.add_argument("--patient", action="store_true", help="also the burst and the closed loop")
    if not asyncio.run(measure(parser.parse_args())):
        raise SystemExit("A target was missed.")


if __name__ == "__main__":
    main()
