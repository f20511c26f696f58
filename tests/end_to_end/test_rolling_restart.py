import asyncio
import signal

from tests.support.processes import Deployment
from tests.support.traffic import Traffic
from tests.support.waiting import eventually

# Long streams outlast this drain, so they have to move.
WORKER = ["builtin", "--engine", "mock", "--drain-timeout", "0.3"]


async def test_replacing_every_worker_and_router_under_load_shows_no_error(nats, tmp_path):
    with Deployment(tmp_path, nats.url) as deployment:
        routers = [deployment.router() for _ in range(2)]
        workers = [deployment.worker(*WORKER) for _ in range(2)]
        for router in routers:
            await deployment.ready(router, 2)
        async with Traffic([router.url for router in routers], clients=8, output_tokens=(5, 200)) as traffic:

            async def replace(old):
                served = traffic.served
                await eventually(lambda: traffic.served > served + 4, 60)
                old.signal(signal.SIGTERM)
                assert await old.exit_status() == 0

            for old in workers:
                await replace(old)
                deployment.worker(*WORKER)
                await asyncio.gather(*(deployment.ready(router, 2) for router in routers))
            for number, old in enumerate(routers):
                await replace(old)
                routers[number] = deployment.router(port=old.port)
                await deployment.ready(routers[number], 2)
                await eventually(lambda: len(traffic.healthy) == 2)
        assert traffic.failures == []
        for router in routers:
            await deployment.check(router)
