"""Each leak check must fail when a leak is planted."""

import asyncio

import pytest

from tests.support.fleet import Fleet, tokens
from tests.support.virtual_time import on_virtual_time


@on_virtual_time
async def test_a_router_with_a_task_left_over_is_not_idle():
    async with Fleet() as fleet:
        await fleet.add_router()
        await fleet.add_mock_workers()
        stream = await fleet.start(tokens(20))
        leak = asyncio.create_task(stream.wait(0))
        # Before the task has run, so that nothing else can be what the check objects to.
        stream.close()
        with pytest.raises(AssertionError, match="leaked tasks"):
            fleet.check_zero()
        leak.cancel()


@on_virtual_time
async def test_any_task_that_outlives_a_fleet_fails_the_test():
    with pytest.raises(AssertionError, match="leaked tasks"):
        async with Fleet():
            leak = asyncio.create_task(asyncio.Event().wait())
    leak.cancel()
