"""Chat workloads, and the CPU that the given processes spend on them, measured from outside."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass, replace

import aiohttp
import msgspec
import psutil

_PROSE = "the of and to in is for with cache block router worker request prefix token stream"
_CODE = "def return self.index (x, y): 42 1024 error: None value = [] naïve 数据 path/to/file.py"
WORDS = _PROSE.split() + _CODE.split()


@dataclass(frozen=True)
class Workload:
    clients: int
    conversations: int  # per client
    turns: int
    system_words: int  # the same for every conversation
    first_words: int
    later_words: int
    output_tokens: int
    # Messages that each conversation already has.
    history_messages: int = 0
    # The first turns, which are not counted.
    warm_turns: int = 0
    api: str = "chat"


LONG = Workload(4, 1, 33, 3000, 150, 150, 4, history_messages=400, warm_turns=3)
WORKLOADS = {
    "short": Workload(32, 40, 1, 0, 40, 0, 16),
    "agent": Workload(16, 2, 10, 2000, 1800, 150, 64),
    "stream": Workload(128, 1, 1, 0, 40, 0, 800),
    "long": LONG,
    "long-messages": replace(LONG, api="messages"),
    "long-responses": replace(LONG, api="responses"),
}
USUAL = ["short", "agent", "stream", "long"]


def text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def tree(pids: list[int]) -> list[psutil.Process]:
    roots = [psutil.Process(pid) for pid in pids]
    return roots + [child for root in roots for child in root.children(recursive=True)]


def cpu_seconds(pids: list[int]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in tree(pids))


def request_for(api: str, model: str, messages: list[dict], tokens: int) -> tuple[str, dict]:
    """The path and the body of a streamed request."""
    body = {"model": model, "ignore_eos": True, "stream": True}
    if api == "chat":
        options = {"max_tokens": tokens, "stream_options": {"include_usage": True}}
        return "/v1/chat/completions", {**body, "messages": messages, **options}
    if api == "responses":
        # SGLang's gateway refuses it here.
        del body["ignore_eos"]
        return "/v1/responses", {**body, "input": messages, "max_output_tokens": tokens, "store": False}
    system = [each["content"] for each in messages[:1] if each["role"] == "system"]
    body |= {"system": "".join(system), "messages": messages[len(system) :], "max_tokens": tokens}
    return "/v1/messages", body


async def ask(session: aiohttp.ClientSession, path: str, body: dict, tokens: int) -> tuple[str, int, float]:
    """The reply, the length of its prompt, and the seconds to its first text."""
    start, first, parts, usage = time.perf_counter(), 0.0, [], {}
    async with session.post(path, json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = msgspec.json.decode(line[6:])
                usage |= event.get("response", event.get("message", event)).get("usage") or {}
                if content := _text_in(event):
                    first = first or time.perf_counter() - start
                    parts.append(content)
    if usage.get("completion_tokens", usage.get("output_tokens")) != tokens:
        raise RuntimeError(f"asked for {tokens} tokens, got usage {usage}")
    counts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    return "".join(parts), sum(usage.get(name) or 0 for name in counts), first


def _text_in(event: dict) -> str | None:
    delta = (event.get("choices") or [event])[0].get("delta") or {}
    return delta if isinstance(delta, str) else delta.get("content") or delta.get("text")


class Conversations:
    """A workload's conversations with one server, whose CPU is that of the given processes."""

    def __init__(self, url: str, model: str, pids: list[int], load: Workload, seed: object) -> None:
        self._url, self._model, self._pids, self._load = url, model, pids, load
        self._system = text(random.Random(seed), load.system_words)
        rngs = [random.Random(f"{seed}/{number}/{load.api}") for number in range(load.clients)]
        self._clients = [(rng, [self._begin(rng) for _ in range(load.conversations)]) for rng in rngs]

    def _begin(self, rng: random.Random) -> list[dict]:
        roles = ("user", "assistant") * (self._load.history_messages // 2)
        history = [{"role": role, "content": text(rng, 110)} for role in roles]
        return [{"role": "system", "content": self._system}] * bool(self._system) + history

    async def take_turns(self, turns: int) -> dict:
        """Each client takes its conversations through this many turns, one after another."""
        load, results = self._load, []

        async def client(rng: random.Random, conversations: list[list[dict]]) -> None:
            for messages in conversations:
                for _ in range(turns):
                    words = load.later_words if len(messages) > 1 else load.first_words
                    messages.append({"role": "user", "content": text(rng, words)})
                    request = request_for(load.api, self._model, messages, load.output_tokens)
                    reply, *figures = await ask(session, *request, load.output_tokens)
                    messages.append({"role": "assistant", "content": reply})
                    results.append(figures)

        async with aiohttp.ClientSession(self._url, connector=aiohttp.TCPConnector(limit=0)) as session:
            before, start = cpu_seconds(self._pids), time.perf_counter()
            async with asyncio.timeout(600):
                await asyncio.gather(*(client(*each) for each in self._clients))
            cpu, wall = cpu_seconds(self._pids) - before, time.perf_counter() - start
        return {
            "requests": len(results),
            "prompt_tokens": round(statistics.mean(tokens for tokens, _ in results)),
            "cpu_ms_per_request": round(1e3 * cpu / len(results), 2),
            "cpu_us_per_token": round(1e6 * cpu / len(results) / load.output_tokens, 1),
            "median_ttft_ms": round(1e3 * statistics.median(ttft for _, ttft in results), 1),
            "wall_s": round(wall, 1),
            "rss_mb": sum(process.memory_info().rss for process in tree(self._pids)) >> 20,
        }


async def measure(url: str, model: str, pids: list[int], load: Workload, seed: object) -> dict:
    conversations = Conversations(url, model, pids, load, seed)
    if load.warm_turns:
        await conversations.take_turns(load.warm_turns)
    return await conversations.take_turns(load.turns - load.warm_turns)
