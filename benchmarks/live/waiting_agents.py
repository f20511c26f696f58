"""Whether admitted agents keep their pace when many more arrive and wait, within the router's request memory.

python -m benchmarks.live.waiting_agents [--more 400] [--mock] [ROUTER_FLAG...]
python -m benchmarks.live.waiting_agents --more 100 --request-memory-mb 1024

Twelve agents send chats of 451 messages and 127,000 tokens, with pauses of 1 s, to two stand-ins for vLLM or
two mock workers, whose pools hold just those twelve. It fails unless they keep 0.9 of their turns.
"""

import argparse
import asyncio
import random
import sys
import time
from collections import Counter

import aiohttp
import msgspec
import psutil

from benchmarks.live.duel import message
from tests.support.live_fleet import deployment, router
from tests.support.long_tokenizer import download
from tests.support.ports import free_port
from tests.support.waiting import eventually

AGENTS, MESSAGES, MESSAGE_WORDS, TURN_WORDS, PAUSE_S = 12, 451, 276, 50, 1
POOL_TOKENS = 940_000
# The others arrive over the first of these times. The pace is measured over the second.
ARRIVAL_S, WINDOW_S = 10, 25
LEAST_PACE = 0.9


def opening(rng):
    """Return a conversation's body, without the two bytes that close its list of messages."""
    messages = [message(("user", "assistant")[number % 2], rng, MESSAGE_WORDS) for number in range(MESSAGES)]
    return msgspec.json.encode({"model": "m", "stream": True, "max_tokens": 16, "messages": messages})[:-2]


async def agent(http, body, start_s, ends_s, errors):
    rng = random.Random()
    await asyncio.sleep(start_s)
    while True:
        async with http.post("/v1/chat/completions", data=body + b"]}") as reply:
            if (await reply.read()).endswith(b"[DONE]\n\n"):
                ends_s.append(time.monotonic())
                turn = [{"role": "assistant", "content": "Done."}, message("user", rng, TURN_WORDS)]
                body += b"," + msgspec.json.encode(turn)[1:-1]
            else:
                errors[reply.status] += 1
        await asyncio.sleep(PAUSE_S)


async def measure(options, flags):
    rng = random.Random(0)
    bodies = [opening(rng) for _ in range(AGENTS + options.more)]
    with deployment() as processes:
        download(model := processes.folder / "model")
        if options.mock:
            pools = ["--block-size", 64, "--num-gpu-blocks", POOL_TOKENS // 64]
            workers = processes.worker(
                model, "--engine", "mock", "--model-name", "m", "--num-workers", 2, *pools
            )
        else:
            ports = [free_port() for _ in range(2)]
            for port in ports:
                processes.run(
                    "-m", "tests.support.queueing_engine", model, port, POOL_TOKENS, program=sys.executable
                )
            urls = ",".join(f"http://127.0.0.1:{port}" for port in ports)
            workers = processes.worker(model, "--engine", "vllm", "--engine-url", urls)
        async with (
            router(processes, workers, 2, *flags) as url,
            aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http,
        ):
            ends_s, errors, others_errors = [[] for _ in range(AGENTS)], Counter(), Counter()

            async def turns_in(seconds):
                began_s = time.monotonic()
                await asyncio.sleep(seconds)
                return sum(each > began_s for own in ends_s for each in own)

            starts = [agent(http, bodies[n], n, own, errors) for n, own in enumerate(ends_s)]
            tasks = list(map(asyncio.create_task, starts))
            await eventually(lambda: all(len(own) > 1 for own in ends_s), 120, interval_s=0.5)
            before = await turns_in(WINDOW_S)
            starts = [
                agent(http, each, rng.uniform(0, ARRIVAL_S), [], others_errors) for each in bodies[AGENTS:]
            ]
            tasks += map(asyncio.create_task, starts)
            during, after = await turns_in(WINDOW_S), await turns_in(WINDOW_S)
            process = processes.processes[-1]
            resident_mb = psutil.Process(process.popen.pid).memory_info().rss >> 20
            waiting = (await processes.call(process, "/admin/overview"))[1]["queued_requests"]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
    print(
        f"Turns in {WINDOW_S} s: {before} alone, "
        f"{during} ({during / before:.2f}) as {options.more} more arrive, "
        f"{after} ({after / before:.2f}) after that, with {waiting} in line and {resident_mb} MiB resident. "
        f"Errors of the admitted: {dict(errors)}; of the others: {dict(others_errors)}"
    )
    return min(during, after) >= LEAST_PACE * before and not errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--more", type=int, default=400)
    parser.add_argument("--mock", action="store_true")
    if not asyncio.run(measure(*parser.parse_known_args())):
        raise SystemExit("The target was missed.")


if __name__ == "__main__":
    main()
