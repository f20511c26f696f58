"""A stand-in router for driving real workers over the in-memory bus."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from itertools import count
from zlib import crc32

from kvroute_protocols.blocks import hash_blocks, pack_tokens, root_id, split_ids, update_digest
from kvroute_protocols.bus.memory import MemoryBus
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.codec import Reader, encode
from kvroute_protocols.messages import (
    Cleared,
    EventBatch,
    Files,
    Frame,
    Generate,
    Heartbeat,
    Sampling,
    Snapshot,
    Stored,
)
from kvroute_protocols.subjects import Subjects
from kvroute_worker.engines.mock import MockEngine
from kvroute_worker.models.builtin_model import FILES, builtin_card
from kvroute_worker.service.worker import Worker

BLOCK = 4
SUBJECTS = Subjects("test")


async def until(condition, timeout_s=30):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.001)


def reference(prompt, length):
    """What the mock engine must say, worked out with no blocks at all."""
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(ord("a") + crc32(pack_tokens(tokens)) % 26)
    return tokens[len(prompt) :]


def prompt_of(length, start=0):
    return [(start + position) % 256 for position in range(length)]


def ids_of(prompt, block_size=BLOCK, model="model"):
    return hash_blocks(root_id(model, block_size), pack_tokens(prompt), block_size)


def pairs(runs):
    return {(run.tier, block_id) for run in runs for block_id in split_ids(run.ids)}


def replay(held, events):
    """Apply events to a set of (tier, block) pairs. Each must be a real change."""
    for event in events:
        if isinstance(event, Cleared):
            held.clear()
        elif isinstance(event, Stored):
            assert not held & pairs([event.run])
            held |= pairs([event.run])
        else:
            assert held >= pairs([event.run])
            held -= pairs([event.run])


class Reply:
    def __init__(self, request):
        self.request, self.outputs = request, []

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    @property
    def end(self):
        """The finish reason or the kind of failure, once there is one."""
        last = self.outputs[-1] if self.outputs else None
        return last and (last.failure.kind if last.failure else last.finish)

    @property
    def cached_tokens(self):
        return self.outputs[0].cached_tokens

    def __await__(self):
        yield from until(lambda: self.end).__await__()
        return self


class Rig:
    def __init__(self):
        self.bus = MemoryBus()
        self.workers, self.heartbeats, self.frames, self.bulk = [], [], [], []
        self.replies = {}
        self.index, self.seq = defaultdict(set), defaultdict(int)
        self._attempts = count(1)

    async def listen(self):
        await self.bus.subscribe(SUBJECTS.heartbeats, Reader(Heartbeat, self.heartbeats.append))
        await self.bus.subscribe(SUBJECTS.events, Reader(EventBatch, self._on_events))
        await self.bus.subscribe(SUBJECTS.router_bulk(1), Reader(Snapshot | Files, self.bulk.append))
        for router in (1, 2):
            await self.bus.subscribe(SUBJECTS.router(router), Reader(Frame, self._on_frame))

    async def add_worker(self, engine=None, *, num_blocks=64, num_host_blocks=0, card=None, **options):
        shape = {"block_size": BLOCK, "num_blocks": num_blocks, "num_host_blocks": num_host_blocks}
        model = builtin_card("model", 1000)
        engine = engine or MockEngine(vocab_size=model.vocab_size, **shape)
        card = WorkerCard(model=model, engine="mock", namespace="test", **shape, **(card or {}))
        worker = Worker(engine, card, FILES, self.bus, worker_id=len(self.workers), epoch=7, **options)
        await worker.start()
        self.workers.append(worker)
        return worker

    def send(self, worker, message):
        self.bus.publish(SUBJECTS.worker(worker.id), encode(message))

    def request(self, worker, prompt, max_tokens=4, *, sampling=None, **fields):
        """A reply whose request has not been sent yet."""
        defaults = {"router": 1, "attempt": next(self._attempts), "epoch": worker.epoch, "request_id": "r"}
        request = Generate(
            prompt=prompt if isinstance(prompt, bytes) else pack_tokens(prompt),
            sampling=Sampling(max_tokens=max_tokens, **(sampling or {})),
            **defaults | fields,
        )
        return self.replies.setdefault(request.attempt, Reply(request))

    def generate(self, worker, *args, **fields):
        reply = self.request(worker, *args, **fields)
        self.send(worker, reply.request)
        return reply

    def _on_events(self, batch):
        self.seq[batch.worker] += 1
        assert batch.seq == self.seq[batch.worker]
        replay(self.index[batch.worker], batch.events)

    def _on_frame(self, frame):
        assert frame.seq == self.seq[frame.worker], "events must come before their step's tokens"
        self.frames.append(frame)
        for output in frame.outputs:
            self.replies[output.attempt].outputs.append(output)

    async def check(self):
        """Nothing is left held, and events and digest describe the pool itself."""
        await until(lambda: not any(worker.leaks() for worker in self.workers), 1)
        await asyncio.sleep(0)
        gone = {beat.worker for beat in self.heartbeats if beat.state == "gone"}
        for worker in (worker for worker in self.workers if worker.id not in gone):
            await worker.close()
            await asyncio.sleep(0)
            assert self.index[worker.id] == worker.cache.contents()
            last = [beat for beat in self.heartbeats if beat.worker == worker.id][-1]
            digest = 0
            for tier, block_id in worker.cache.contents():
                digest = update_digest(digest, block_id, tier, 1)
            assert (last.state, last.seq, last.digest) == ("gone", self.seq[worker.id], digest)


@asynccontextmanager
async def running_rig():
    rig, errors, tasks = Rig(), [], asyncio.all_tasks()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    await rig.listen()
    subscriptions = rig.bus.subscriptions
    yield rig
    await rig.check()
    assert not errors
    assert rig.bus.subscriptions == subscriptions
    assert asyncio.all_tasks() == tasks
