from contextlib import AsyncExitStack

import pytest

from kvroute_protocols.messages import Generate
from tests.support.tap import Tap


@pytest.fixture
def sent(fleet):
    return Tap(fleet.bus, Generate).seen


@pytest.fixture
async def start_input(fleet):
    """Takes the router's settings by name, and those of its echo worker as `workers`."""
    async with AsyncExitStack() as stack:

        async def start(input, workers=(), **settings):
            router = await fleet.add_router(input=input, **settings)
            opened = router.open_input()
            stack.push_async_callback(opened.stop)
            await opened.start()
            await fleet.add_workers(**{"engine": "echo", "echo_delay_ms": 0, **dict(workers)})
            return opened

        yield start
