"""Agents past the cache cliff, live: kvroute beside Dynamo's KV router and its ThunderAgent router.

benchmarks/dynamo-peer.sh PEER
python -m benchmarks.live.duel PEER [--agents 24]

Each side has two mock workers with the same timing, whose pools hold about 12 conversations. ThunderAgent
gets the session headers that it needs, and the others get none. A run takes five minutes, and prints a JSON
line for each side. Dynamo's event sockets listen on every interface, so all of it runs in a network namespace
of its own, which needs Linux and root.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.support.processes import KVROUTE, START_TIMEOUT_S, Deployment
from tests.support.waiting import eventually

RAMP_S, WARM_UP_S, DURATION_S = 20, 80, 260
SYSTEM_WORDS, CONTEXT_WORDS, TURN_WORDS, TURNS, REPLY_TOKENS, PAUSE_S = 2048, 38_000, 200, 12, 32, 1
WORDS = (
    *("tide", "bee", "rope", "salt", "lamp", "river", "stone", "cloud", "field", "horse"),
    *("bread", "glass", "night", "paper", "wheel", "north", "green", "table", "music", "water"),
)
PORTS = {"kvroute": 8001, "dynamo": 8002, "thunderagent": 8003}
_INSIDE = "KVROUTE_DUEL_IS_ISOLATED"


def message(role, rng, words):
    return {"role": role, "content": " ".join(rng.choices(WORDS, k=words))}


async def chat(http, side, messages, headers=None, tokens=REPLY_TOKENS):
    """Return when the reply's first text came, once the reply has ended."""
    body = {"model": "m", "messages": messages, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    url, first_s = f"http://127.0.0.1:{PORTS[side]}/v1/chat/completions", None
    async with http.post(url, json=body, headers=headers, raise_for_status=True) as reply:
        async for line in reply.content:
            if first_s is None and line.startswith(b"data: {"):
                has_text = any(each["delta"].get("content") for each in json.loads(line[6:])["choices"])
                first_s = time.monotonic() if has_text else None
    return first_s or time.monotonic()


async def agent(http, side, number, turns):
    """Add each turn to `turns` as a list of the times of its sending, its first text and its end."""
    rng = random.Random(number + 1)
    await asyncio.sleep(rng.uniform(0, RAMP_S))
    while True:
        session = f"s{rng.getrandbits(48)}"
        headers = {"x-dynamo-session-id": session} if side == "thunderagent" else {}
        messages = [message("system", random.Random(0), SYSTEM_WORDS), message("user", rng, CONTEXT_WORDS)]
        for _ in range(TURNS):
            turns.append(turn := [time.monotonic()])
            turn += [await chat(http, side, messages, headers), time.monotonic()]
            messages += [{"role": "assistant", "content": "Done."}, message("user", rng, TURN_WORDS)]
            await asyncio.sleep(PAUSE_S)
        if headers:
            await chat(http, side, [message("user", rng, 1)], headers | {"x-dynamo-session-final": "true"}, 1)


def start_sides(processes, peer):
    model, size = peer / "model", ["--num-workers", 2, "--block-size", 64]
    ours = ["--engine", "mock", "--model-name", "m", *size, "--num-gpu-blocks", 4096]
    processes.run("serve", model, *ours, "--http-port", PORTS["kvroute"], program=KVROUTE)

    def dynamo(side, module, *flags):
        hosts = ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
        variables = {f"DYN_{name}_HOST": "127.0.0.1" for name in hosts} | {
            "DYN_FILE_KV": str(processes.folder / side),
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_LOG": "warn",
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": "",
        }
        python = peer / "venv/bin/python"
        processes.run("-m", f"dynamo.{module}", *flags, program=python, env=os.environ | variables)

    for side, name, mode in ("dynamo", "m", "kv"), ("thunderagent", "wrapped", "round-robin"):
        common = ["--discovery-backend", "file"]
        pool = ["--num-gpu-blocks-override", 4096]
        dynamo(side, "mocker", *common, "--model-path", model, "--model-name", name, *size, *pool)
        address = ["--http-host", "127.0.0.1", "--http-port", PORTS[side]]
        dynamo(side, "frontend", *common, "--router-mode", mode, *address)
    flags = ["--endpoint", "dynamo.backend.generate", "--model-name", "m", "--router-block-size", 64]
    dynamo("thunderagent", "thunderagent_router", "--model-path", model, *flags)


async def duel(agents):
    timeout, connector = aiohttp.ClientTimeout(), aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as http:

        async def do_all_answer():
            try:
                return [await chat(http, side, [message("user", random, 1)]) for side in PORTS]
            except aiohttp.ClientError as error:
                raise AssertionError(error) from None

        await eventually(do_all_answer, START_TIMEOUT_S, interval_s=1)
        # A side answers as soon as it knows its first worker.
        await asyncio.sleep(5)
        began_s, turns = time.monotonic(), {side: [] for side in PORTS}
        tasks = {
            side: [asyncio.create_task(agent(http, side, number, turns[side])) for number in range(agents)]
            for side in PORTS
        }
        await asyncio.sleep(DURATION_S)
        for side, running in tasks.items():
            ended = [each for each in turns[side] if len(each) == 3 and each[2] > began_s + WARM_UP_S]
            waits_s = [first_s - sent_s for sent_s, first_s, _ in ended]
            waits_s += [time.monotonic() - each[0] for each in turns[side] if len(each) == 1]
            figures = {
                "turns_a_minute": round(60 * len(ended) / (DURATION_S - WARM_UP_S), 1),
                "longest_wait_s": round(max(waits_s, default=0), 1),
                "failed_agents": sum(not task.cancel() for task in running),
            }
            print(json.dumps({"side": side, "agents": agents, **figures}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--agents", type=int, default=24)
    options = parser.parse_args()
    if _INSIDE not in os.environ:
        os.execvpe("unshare", ["unshare", "-n", *sys.orig_argv], os.environ | {_INSIDE: "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as processes:
        start_sides(processes, options.peer.resolve())
        asyncio.run(duel(options.agents))


if __name__ == "__main__":
    main()
