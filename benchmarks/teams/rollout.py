"""Eight users hold conversations on all four APIs, while the weight of v2 goes up and back."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from math import comb

from benchmarks.router.front_load import text
from benchmarks.teams.fleet import new_conversation, open_fleet
from tests.support.teams import replace_file, rollout

PERCENTS, USERS, TURNS = (0, 10, 50, 100, 50, 0), 8, 5
# A router reads an edit within this time, in which either weight may apply.
_READ_S = 0.3


def chance_of(count, total, share):
    """Return the probability of a count that is no more likely than this one: the exact binomial test."""
    chances = [comb(total, k) * share**k * (1 - share) ** (total - k) for k in range(total + 1)]
    return sum(each for each in chances if each <= chances[count] * (1 + 1e-9))


async def run(engines, num_routers, stage_s):
    async with open_fleet(engines) as fleet:
        urls = [each.url for each in await asyncio.gather(*(fleet.router() for _ in range(num_routers)))]
        # The stages so far, as (when it began, its percent). The first only warms up.
        stages, counts, is_over = [(0.0, 0)], defaultdict(Counter), False

        def percents_since(began_s):
            ends = [at for at, _ in stages[1:]] + [float("inf")]
            return {each for (_, each), end in zip(stages, ends, strict=True) if end + _READ_S > began_s}

        async def user(rng):
            while not is_over:
                conversation, model, before_s = new_conversation(rng), None, 0.0
                for _ in range(rng.randint(2, 2 * TURNS - 2)):
                    began_s, stage = time.monotonic(), counts[len(stages) - 1]
                    options = {"stream": rng.random() < 0.5, "url": rng.choice(urls), "temperature": 0}
                    told = await conversation.say(fleet.http, text(rng, 30), **options)
                    stage["requests"] += 1
                    if told.status != 200 or told.error or len(told.models) != 1:
                        stage["failed"] += 1
                        print("failed:", told.status, told.error, told.models)
                        break
                    stage.update(prompt=told.usage[0], cached=told.usage[1])
                    if model is None and len(percents_since(began_s)) == 1:
                        stage.update(new=1, new_on_v2=told.model == "v2")
                    elif model not in (None, told.model):
                        was_zero = {"v1": 100, "v2": 0}[model] in percents_since(before_s)
                        stage["moved" if was_zero else "moved_early"] += 1
                    model, before_s = told.model, began_s

        users = [asyncio.create_task(user(random.Random(f"{num_routers} {each}"))) for each in range(USERS)]
        await asyncio.sleep(stage_s / 2)
        for percent in PERCENTS:
            replace_file(fleet.aliases, rollout(percent))
            stages.append((time.monotonic(), percent))
            await asyncio.sleep(stage_s)
        is_over = True
        await asyncio.gather(*users)
    print(f"Rollout through {num_routers} router(s)")
    print("weight  requests  failed  new on v2      p  moved at 0  moved early  hit rate")
    for number, percent in enumerate(PERCENTS, 1):
        each = counts[number]
        print(
            f"{percent:5}% {each['requests']:9} {each['failed']:7} {each['new_on_v2']:5}/{each['new']:<4}",
            f"{chance_of(each['new_on_v2'], each['new'], percent / 100):6.2f} {each['moved']:11}",
            f"{each['moved_early']:12} {each['cached'] / each['prompt']:9.1%}",
        )
