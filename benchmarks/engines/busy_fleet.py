"""Stand-ins for vLLM by the hundred, which publish the events of steady traffic over ZeroMQ."""

import asyncio
import random
import time
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
import zmq
import zmq.asyncio

from kvroute.process import allow_more_open_files
from tests.support.stand_in_engine import byte_model
from tests.support.stand_in_events import PagedCache
from tests.support.stand_in_pages import TalkativeEngine
from tests.support.stand_in_prompts import load_tokenizer

TOKENS_PER_S, POOL_TOKENS, PROMPT_TOKENS = 20_000, 320_000, 8000
# Each engine puts a token of its own in place of this first one, so that no two hold the same blocks.
_FIRST_TOKEN = 2**31 - 1
# With these lines a page of metrics has 50 KB, as vLLM's does.
_HISTOGRAMS = "\n".join(
    f'vllm:latency_{number // 25}_seconds_bucket{{engine="0",le="{number % 25}.0",model_name="m"}} 1234.0'
    for number in range(600)
)


class Traffic:
    """One engine's batches: new prompts, prefilled a step at a time. Each removal names one block."""

    def __init__(self, seconds, steps_per_s=10, page_size=16):
        self.steps_per_s, self.page_size, self.batches = steps_per_s, page_size, []
        rng, step_tokens, prompt = random.Random(0), TOKENS_PER_S // steps_per_s, []
        cache = PagedCache("vllm", page_size, POOL_TOKENS // page_size, self._add)
        for _ in range(round(seconds * steps_per_s)):
            prompt = prompt if 0 < len(prompt) < PROMPT_TOKENS else [_FIRST_TOKEN]
            # Low ids are the commonest, as in a real vocabulary.
            count = step_tokens - (len(prompt) == 1)
            prompt += [int(2 ** rng.uniform(3, 17)) for _ in range(count)]
            cache.serve(prompt)
        self.last_blocks = len(cache.pages) * page_size // max(16, page_size)

    def _add(self, events):
        for event in events:
            del event["new_field"]
            event["group_idx"] = 0
            if event["type"] == "BlockStored":
                event["kv_cache_spec_kind"] = "full_attention"
        self.batches.append(msgspec.msgpack.encode([time.time(), events, 0]))

    async def play(self, engines):
        """Have every engine publish every batch in time, each at a moment of its own."""
        began_s, first = time.monotonic(), msgspec.msgpack.encode(_FIRST_TOKEN)
        for step, batch in enumerate(self.batches):
            for number, engine in enumerate(engines):
                due_s = began_s + (step + number / len(engines)) / self.steps_per_s
                if (wait_s := due_s - time.monotonic()) > 0.001 or number % 32 == 0:
                    await asyncio.sleep(wait_s)
                own = msgspec.msgpack.encode(2**20 + number)
                engine.publishers[0].publish_payload(batch.replace(first, own) if first in batch else batch)
        late_s = time.monotonic() - due_s
        assert late_s < 1, f"The engines were {late_s:.1f} s late, so the load was too light."
        # A last block changes each engine's count, which shows when a router has taken in all before it.
        last = {"type": "BlockStored", "block_hashes": [*range(16 // self.page_size or 1)], "group_idx": 0}
        last |= {"token_ids": [1] * max(16, self.page_size), "block_size": self.page_size}
        for engine in engines:
            engine.publishers[0].publish([last])
        return self.last_blocks + 1


@asynccontextmanager
async def stand_ins(count, page_size=16):
    allow_more_open_files()
    # Two fleets would import transformers in two threads at once, which fails.
    load_tokenizer("vllm", byte_model())
    zmq.asyncio.Context.instance().set(zmq.MAX_SOCKETS, 2**15)
    async with AsyncExitStack() as stack:
        engines = []
        for _ in range(count):
            engine = TalkativeEngine(
                root=byte_model(), page_size=page_size, num_pages=POOL_TOKENS // page_size, pause_sign="gauge"
            )
            engine.more_metrics = _HISTOGRAMS
            engines.append(await stack.enter_async_context(engine))
        yield engines
