"""A real router told of 100 and of 1,000 workers, each with 10,000 blocks: what grows with the fleet?

    python -m benchmarks.router.fleet_scale

The workers are only their messages. Times are CPU time. It needs about 3 GB of memory.
"""

import argparse
import asyncio
import gc
import json
import random
import statistics
import subprocess
import sys
import time

import uvloop

from kvroute_protocols.blocks import ID_BYTES, Run, Tier, update_digest
from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.codec import encode
from kvroute_protocols.messages import EventBatch, Heartbeat, Snapshot, SnapshotRequest, Stored
from kvroute_protocols.subjects import Subjects
from kvroute_router.core.load.booking import Prompt
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.router import Router
from kvroute_router.settings.router import RouterSettings
from kvroute_worker.models.builtin_model import builtin_card
from tests.support.tap import Tap

BLOCK_TOKENS, SYSTEM_BLOCKS, CHAT_BLOCKS, CHATS_PER_WORKER = 64, 30, 100, 100
PLACEMENTS, REQUESTS_IN_FLIGHT_PER_WORKER = 2000, 4
SUBJECTS = Subjects("scale")
CARD = WorkerCard(
    model=builtin_card("m"),
    engine="mock",
    namespace="scale",
    block_size=BLOCK_TOKENS,
    num_blocks=16384,
    max_num_batched_tokens=8192,
)


class Scene:
    """Every worker holds one shared system prompt, and chats of its own that follow it."""

    def __init__(self, num_workers):
        self.rng, self.bus = random.Random(0), MemoryBus()
        self.router = Router(RouterSettings(liveness_timeout=3600), self.bus, "scale", rng=random.Random(0))
        self.system = self.rng.randbytes(SYSTEM_BLOCKS * ID_BYTES)
        self.chats = [
            [self.rng.randbytes(CHAT_BLOCKS * ID_BYTES) for _ in range(CHATS_PER_WORKER)]
            for _ in range(num_workers)
        ]
        self.digests, self.beats = [0] * num_workers, 0

    def runs(self, worker):
        return [Run(b"", self.system), *(Run(self.system[-ID_BYTES:], chat) for chat in self.chats[worker])]

    def heartbeat(self, worker, **fields):
        self.beats += 1
        fields = {"seq": bool(self.digests[worker]) * 1, "digest": self.digests[worker]} | fields
        return encode(Heartbeat(worker=worker, epoch=1, beat=self.beats, interval_s=0.5, card=CARD, **fields))

    async def longest_turn_s(self, subject, payload):
        """The longest that the loop goes without a turn for others, until the message has been dealt with."""
        longest_s, turns = 0.0, 0
        self.bus.publish(subject, payload)
        while turns < 2 or not self.router.indexer.idle:
            began = time.thread_time()
            await asyncio.sleep(0)
            longest_s, turns = max(longest_s, time.thread_time() - began), turns + 1
        return longest_s

    async def fill(self):
        await self.router.start()
        longest_s = 0.0
        for worker in range(len(self.chats)):
            await self.longest_turn_s(SUBJECTS.heartbeats, self.heartbeat(worker))
            runs = self.runs(worker)
            batch = EventBatch(worker=worker, epoch=1, seq=1, events=[Stored(run) for run in runs])
            longest_s = max(longest_s, await self.longest_turn_s(SUBJECTS.events, encode(batch)))
            self.digests[worker] = update_digest(0, b"".join(run.ids for run in runs), Tier.DEVICE, 1)
        return longest_s

    async def placement_s(self):
        """Follow-up turns: match, cost, pick, book, first token and release, with the ids already hashed."""
        leases, model = self.router.leases, self.router.catalog.find("m")
        request, in_flight = TokenRequest(request_id="", prompt=b""), []
        filling = REQUESTS_IN_FLIGHT_PER_WORKER * len(self.chats)
        prompts = []
        for _ in range(filling + PLACEMENTS):
            ids = (
                self.system + self.rng.choice(self.rng.choice(self.chats)) + self.rng.randbytes(4 * ID_BYTES)
            )
            num_tokens = len(ids) // ID_BYTES * BLOCK_TOKENS + 1
            prompts.append(Prompt(model="m", num_tokens=num_tokens, chains={("m", BLOCK_TOKENS, ""): ids}))
        for number, prompt in enumerate(prompts):
            if number == filling:
                began = time.thread_time()
            in_flight.append(leases.take(leases.decide(model, request, prompt)))
            in_flight[-1].on_tokens(1, asyncio.get_running_loop().time() + 0.02)
            if number >= filling:
                in_flight.pop(0).release()
        return (time.thread_time() - began) / PLACEMENTS

    async def snapshot_s(self, worker):
        requests = Tap(self.bus, SnapshotRequest).seen
        self.bus.publish(SUBJECTS.heartbeats, self.heartbeat(worker, digest=1))
        while not requests:
            await asyncio.sleep(0.01)
        self.bus.faults = None
        snapshot = Snapshot(worker=worker, epoch=1, nonce=requests[0].nonce, seq=1, runs=self.runs(worker))
        return await self.longest_turn_s(SUBJECTS.router_bulk(self.router.id), encode(snapshot))

    async def upkeep_share(self):
        """Of one core, for heartbeats and timers alone."""
        rounds = [[self.heartbeat(worker) for worker in range(len(self.chats))] for _ in range(4)]
        began = time.thread_time()
        for beats in rounds:
            for beat in beats:
                self.bus.publish(SUBJECTS.heartbeats, beat)
            await asyncio.sleep(0.5)
        return (time.thread_time() - began) / (0.5 * len(rounds))


async def measure(num_workers):
    scene = Scene(num_workers)
    gc.freeze()
    growth_s = await scene.fill()
    blocks = scene.router.placer.index.num_blocks
    figures = {
        "blocks indexed": blocks,
        "placement, us": 1e6 * await scene.placement_s(),
        "upkeep, % of a core": 100 * await scene.upkeep_share(),
        "longest turn while the index grew, us": 1e6 * growth_s,
        "longest turn of a snapshot, us": 1e6 * await scene.snapshot_s(0),
        "longest turn of a departure, us": 1e6
        * await scene.longest_turn_s(SUBJECTS.heartbeats, scene.heartbeat(1, state="gone")),
    }
    assert scene.router.placer.index.num_blocks == blocks - CHAT_BLOCKS * CHATS_PER_WORKER
    assert {worker.index for worker in scene.router.status.workers()} == {"exact"}
    return figures


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workers", type=int, help="Measure one size once, in this process.")
    args = parser.parse_args()
    if args.workers:
        print(json.dumps(uvloop.run(measure(args.workers))))
        return
    runs = {100: [], 1000: []}
    for _ in range(args.runs):
        for size, figures in runs.items():
            command = [sys.executable, "-m", "benchmarks.router.fleet_scale", "--workers", str(size)]
            figures.append(json.loads(subprocess.check_output(command)))
    print(f"{'workers':40}{100:12}{1000:12}{'ratio':>8}")
    for name in runs[100][0]:
        small, large = (statistics.median(run[name] for run in size) for size in runs.values())
        print(f"{name:40}{small:12.1f}{large:12.1f}{large / small:8.2f}")


if __name__ == "__main__":
    main()
