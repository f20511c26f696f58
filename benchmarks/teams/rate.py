"""Two tenants each send three times their rate for two minutes. The prompts of one are mostly cached."""

import asyncio
import random
import time

from benchmarks.teams.fleet import KEYS, open_fleet
from tests.support.teams import PATHS, Conversation, replace_file

RATE, SECONDS = 30_000, 120
# A mock's token is a byte.
SHARED_TOKENS, OWN_TOKENS, MEAN_OUTPUT_TOKENS = 500, 150, 50
SET_UPS = {"one process": (1, ()), "two processes": (1, ("--processes", 2)), "two routers": (2, ())}


async def offer(fleet, urls, tenant):
    """Send requests at random times, and return what each was told."""
    rng, tasks = random.Random(0), []
    per_s = 3 * RATE / 60 / (SHARED_TOKENS + OWN_TOKENS + MEAN_OUTPUT_TOKENS)
    ends_s = (due_s := time.monotonic()) + SECONDS
    while (due_s := due_s + rng.expovariate(per_s)) < ends_s:
        await asyncio.sleep(due_s - time.monotonic())
        system = rng.randbytes(SHARED_TOKENS // 2).hex()
        system = "x" * SHARED_TOKENS if tenant == "cached" else system
        limit = rng.randint(1, 2 * MEAN_OUTPUT_TOKENS)
        conversation = Conversation(rng.choice(PATHS), "coder", system, f"sk-{tenant}", limit)
        say = conversation.say(
            fleet.http, rng.randbytes(OWN_TOKENS // 2).hex(), stream=True, url=rng.choice(urls)
        )
        tasks.append(asyncio.create_task(say))
    return await asyncio.gather(*tasks)


async def measure(fleet, name, routers):
    tenants = ("uncached", "cached")
    urls = [each.url for each in routers]
    for tenant, told in zip(
        tenants, await asyncio.gather(*(offer(fleet, urls, each) for each in tenants)), strict=True
    ):
        served = [each.usage for each in told if each.status == 200]
        spent = sum(prompt - cached + output for prompt, cached, output in served)
        refused = sum(each.status == 429 for each in told)
        print(
            f"{name:14} {tenant:9} {len(told):5} {len(served):7} {refused:8}",
            f"{spent / (RATE * SECONDS / 60):15.1%}",
        )


async def run():
    async with open_fleet("mock") as one, open_fleet("mock") as two, open_fleet("mock") as three:
        tables = [
            f'[[keys]]\nkey = "sk-{each}"\ntenant = "{each}"\ntokens_per_minute = {RATE}\n'
            for each in ("uncached", "cached")
        ]
        ready = []
        for fleet, (name, (count, flags)) in zip((one, two, three), SET_UPS.items(), strict=True):
            replace_file(fleet.keys, KEYS + "".join(tables))
            ready.append((fleet, name, [await fleet.router(*flags) for _ in range(count)]))
        print("set-up         prompts    sent  served  refused  spent of the rate")
        await asyncio.gather(*(measure(*each) for each in ready))
