"""What an open dashboard costs a router that has 1,000 workers, and how long the page takes to draw.

python -m benchmarks.router.dashboard_cost

All but one of the workers are only their heartbeats. Windows with the page open and closed alternate.
"""

import asyncio
import statistics

from benchmarks.router.front_load import cpu_seconds
from kvroute_protocols.bus.nats import NatsBus
from kvroute_protocols.bus.settings import BusSettings
from kvroute_protocols.cards import WorkerCard
from kvroute_worker.models.builtin_model import builtin_card
from tests.support.browser import open_page, start_chromium
from tests.support.crowd import Crowd
from tests.support.live_fleet import deployment

NUM_WORKERS, NUM_MODELS, WINDOW_S, ROUNDS = 1000, 9, 10, 3
# With the layout that follows, which is most of the work.
DRAW_MS = (
    "{const at = performance.now(); show(live.overview); document.body.offsetHeight; performance.now() - at}"
)


async def core_share(router, crowd):
    began_s, began_cpu_s = asyncio.get_running_loop().time(), cpu_seconds([router.popen.pid])
    for _ in range(WINDOW_S):
        await crowd.beat()
        await asyncio.sleep(1)
    return (cpu_seconds([router.popen.pid]) - began_cpu_s) / (asyncio.get_running_loop().time() - began_s)


async def measure():
    with deployment() as processes, start_chromium(processes.folder / "profile") as port_file:
        settings = BusSettings(nats=processes.nats_url)
        router = processes.router("--liveness-timeout", 3600, "--stall-timeout", 3600)
        processes.worker("builtin", "--engine", "mock")
        await processes.ready(router, 1)
        bus = NatsBus(settings)
        await bus.start()
        sizes = {"block_size": 64, "num_blocks": 16384, "max_num_batched_tokens": 8192}
        card = WorkerCard(model=builtin_card("builtin"), engine="mock", namespace=settings.namespace, **sizes)
        crowd = Crowd(bus, card, NUM_WORKERS - 1, [f"model-{n}" for n in range(NUM_MODELS)])
        await core_share(router, crowd)
        closed, opened, draws_ms = [], [], []
        for _ in range(ROUNDS):
            closed.append(await core_share(router, crowd))
            async with open_page(port_file, router.url + "/dashboard") as page:
                await page.shows("#worker-range", f"of {NUM_WORKERS:,} workers")
                opened.append(await core_share(router, crowd))
                draws_ms.append(await page.evaluate(DRAW_MS))
        await bus.close()
    without, with_page = statistics.median(closed), statistics.median(opened)
    print(
        f"The router takes {without:.1%} of a core without the page and {with_page:.1%} with it "
        f"({with_page - without:+.1%}). The page is drawn in {statistics.median(draws_ms):.0f} ms."
    )


if __name__ == "__main__":
    asyncio.run(measure())
