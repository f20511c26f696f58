"""A prefix cache that publishes events the way vLLM and SGLang do, written from their formats."""

import asyncio
import hashlib
import struct
import time
from collections import OrderedDict, deque

import msgspec
import zmq
import zmq.asyncio

END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)


class Publisher:
    """Live batches on `port`, and replays on `replay_port`. Ports stay the same over a restart."""

    def __init__(self, *, replay=True, buffer_steps=10_000, topic=b"kv", replay_has_topic=True, dials=None):
        self.port = self.replay_port = 0
        # How many of the next batches reach only the replay buffer, and the most that one replay sends.
        self.lose = 0
        self.send_limit = None
        self.answers_replays = True
        self.replays_asked = 0
        self.has_replay = replay
        self.buffer = deque(maxlen=buffer_steps)
        self.topic = topic
        self._replay_topic = [topic] if replay_has_topic else []
        self.dials = dials
        self.host = "127.0.0.1"
        self._live = None

    def open(self):
        context = zmq.asyncio.Context.instance()
        self.seq = 0
        self.buffer.clear()
        # Unlike a plain PUB, this one shows when the subscriber is ready.
        self._live, self._replay = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        try:
            if self.dials:
                self.port = self.dials
                self._live.connect(f"tcp://127.0.0.1:{self.port}")
            else:
                self.port = _bind(self._live, self.host, self.port)
            self.replay_port = _bind(self._replay, self.host, self.replay_port)
        except zmq.ZMQError:
            self._live.close(0)
            self._replay.close(0)
            self._live = None
            raise
        self._serving = asyncio.create_task(self._serve_replays())
        return self

    async def close(self):
        if self._live is not None:
            self._serving.cancel()
            await asyncio.wait([self._serving])
            self._live.close(0)
            self._replay.close(0)
            self._live = None

    async def subscribed(self):
        assert await self._live.poll(10_000)
        await self._live.recv()

    def publish(self, events):
        self.publish_payload(msgspec.msgpack.encode([time.time(), events, 0]))

    def publish_payload(self, payload):
        self.buffer.append((self.seq, payload))
        if self.lose:
            self.lose -= 1
        else:
            self.send([self.topic, self.seq.to_bytes(8, "big"), payload])
        self.seq += 1

    def send(self, frames):
        self._live.send_multipart(frames)

    async def _serve_replays(self):
        while True:
            client, _, start = await self._replay.recv_multipart()
            self.replays_asked += 1
            first = int.from_bytes(start, "big")
            replies = [(seq.to_bytes(8, "big"), payload) for seq, payload in self.buffer if seq >= first]
            if self.has_replay and self.answers_replays:
                for seq, payload in [*replies, (END_OF_REPLAY, b"")][: self.send_limit]:
                    self._replay.send_multipart([client, b"", *self._replay_topic, seq, payload])


def _bind(socket, host, port):
    # A closed socket gives its port back a moment later, in ZeroMQ's own thread.
    for tries_left in reversed(range(50)):
        try:
            socket.bind(f"tcp://{host}:{port or '*'}")
            break
        except zmq.ZMQError:
            if not tries_left:
                raise
            time.sleep(0.005)
    return int(socket.last_endpoint.rpartition(b":")[2])


def _vllm_array(event):
    names = (
        "block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys group_idx"
    )
    if event["type"] == "BlockRemoved":
        names = "block_hashes medium group_idx"
    return [event["type"], *(event.get(name) for name in names.split()), None, "from a later release"]


def _sglang_array(event):
    if event["type"] == "BlockRemoved":
        return ["BlockRemoved", event["block_hashes"], event["medium"]]
    names = ["block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"]
    salt = [{"cache_salt": event["cache_salt"]}] if event.get("cache_salt") else []
    return [event["type"], *(event.get(name) for name in names), *salt]


# By name: the engine, an event's form on the wire, and a hash's.
DIALECTS = {
    "vllm": ("vllm", lambda event: {**event, "new_field": 1}, lambda digest: int.from_bytes(digest[:8])),
    "vllm-bytes": ("vllm", dict, bytes),
    "vllm-arrays": ("vllm", _vllm_array, lambda digest: int.from_bytes(digest[:8], signed=True)),
    "sglang": ("sglang", dict, lambda digest: int.from_bytes(digest[:8], signed=True)),
    "openai": ("openai", dict, bytes),
    "sglang-arrays": ("sglang", _sglang_array, lambda digest: int.from_bytes(digest[:8], signed=True)),
}


class PagedCache:
    """Least recently used pages go first, and a chain from its end. `emit` gets each request's events."""

    def __init__(self, dialect, page_size, num_pages, emit):
        self.kind, self._on_wire, self._hash_on_wire = DIALECTS[dialect]
        self.page_size, self.num_pages = page_size, num_pages
        self.pages = OrderedDict()
        self._emit = emit

    def serve(self, tokens, salt="", adapter="", weights="", *, report_hits=False):
        """Returns how many tokens were cached. `report_hits` is vLLM's full report."""
        size, digest, chain = self.page_size, repr((salt, adapter, weights)).encode(), []
        if self.kind == "sglang" and not adapter:
            digest = hashlib.sha256(b"sglang-cache-salt-v1\0" + salt.encode()).digest() if salt else b""
        for end in range(size, len(tokens) + 1, size):
            digest = hashlib.sha256(digest + struct.pack(f"<{size}I", *tokens[end - size : end])).digest()
            chain.append(self._hash_on_wire(digest))
        held = next((at for at, page in enumerate(chain) if page not in self.pages), len(chain))
        for page in reversed(chain):
            self.pages[page] = None
            self.pages.move_to_end(page)
        events = []
        while len(self.pages) > self.num_pages:
            evicted = self.pages.popitem(last=False)[0]
            events.append({"type": "BlockRemoved", "block_hashes": [evicted], "medium": "GPU"})
        # SGLang has an event for each page, and vLLM one for the whole run.
        step = 1 if self.kind == "sglang" else max(1, len(chain))
        hit = min(held, (len(tokens) - 1) // size)
        runs = [(0, hit)] if report_hits and hit and self.kind == "vllm" else []
        for start, end in runs + [(start, start + step) for start in range(held, len(chain), step)]:
            hashes = chain[start:end]
            event = {
                "type": "BlockStored",
                "block_hashes": hashes,
                "parent_block_hash": chain[start - 1] if start else None,
                "token_ids": tokens[start * size : (start + len(hashes)) * size],
                "block_size": size,
                "lora_id": None,
                "medium": "GPU",
                "lora_name": adapter or None,
            }
            if self.kind == "sglang":
                event["cache_salt"] = salt or None
            else:
                keys = ([adapter, "" if start + at else salt] for at in range(len(hashes)))
                event["extra_keys"] = [list(filter(None, each)) or None for each in keys]
            events.append(event)
        if events:
            self._emit(list(map(self._on_wire, events)))
        return hit * size

    def reset(self):
        self.pages.clear()
        self._emit([{"type": "AllBlocksCleared"} if self._on_wire is dict else ["AllBlocksCleared"]])
