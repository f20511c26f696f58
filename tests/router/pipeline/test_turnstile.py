import asyncio
from collections import Counter

from kvroute_router.pipeline.request.turnstile import Turnstile


async def test_a_crowd_passes_in_order_and_a_few_in_each_turn():
    turnstile, passed, turn = Turnstile(3), [], 0
    for number in range(10):
        turnstile.call(lambda number=number: passed.append((number, turn)))
    while len(passed) < 10:
        turn += 1
        await asyncio.sleep(0)
    assert [number for number, _ in passed] == list(range(10))
    assert Counter(turn for _, turn in passed) == {0: 3, 1: 3, 2: 3, 3: 1}


async def test_one_that_gives_up_holds_up_nobody():
    turnstile = Turnstile(1)
    first, second, third = (asyncio.create_task(turnstile.wait()) for _ in range(3))
    await asyncio.sleep(0)
    assert (first.done(), second.done()) == (True, False)
    second.cancel()
    await third
