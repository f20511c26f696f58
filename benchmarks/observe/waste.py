"""How well the report of wasted prefill predicts, and what it costs, with real processes.

python -m benchmarks.observe.waste savings    # seeded tenants, before and after following the advice
python -m benchmarks.observe.waste cost       # its share of the router's CPU on the workload `long`
"""

import argparse
import asyncio
import json
import os
import signal
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import aiohttp
from huggingface_hub import snapshot_download

from benchmarks.router.forward_cost import fronted_by, kvroute
from benchmarks.router.front_cost import MODEL
from benchmarks.router.front_load import WORKLOADS, measure
from tests.support.applications import HEALTHY, PATHS, RARER, WASTEFUL, Application
from tests.support.long_tokenizer import download
from tests.support.nats_server import NatsServer
from tests.support.processes import Deployment
from tests.support.waiting import eventually

# Its template shows tools.
MODEL_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja"]
# Two routers side by side differ by more than is to be measured, so this one times its own functions.
TIMED = f"""#!{sys.executable}
import json, signal, sys, time
from pathlib import Path
from kvroute.cli import main
from kvroute_router.observe import explanation
from kvroute_router.observe.waste.finder import WasteFinder
from kvroute_router.pipeline import entry

spent = dict.fromkeys(("outline_of", "add", "locate_match_end"), 0.0)

def time_it(owner, name):
    function = getattr(owner, name)
    def timed(*arguments):
        if name == "outline_of":
            # It is only the first to ask for these, which tokenizing needs anyway.
            arguments[1].values(("messages", "input", "tools"))
        start = time.thread_time()
        try:
            return function(*arguments)
        finally:
            spent[name] += time.thread_time() - start
            if name == "add":
                readings.append(spent | dict(all=time.process_time()))
    setattr(owner, name, timed)

readings = []
for owner, name in zip((entry, WasteFinder, explanation), spent):
    time_it(owner, name)
path = Path(__file__).with_suffix(".json")
signal.signal(signal.SIGUSR1, lambda *_: path.write_text(json.dumps(readings) + "\\n"))
sys.exit(main())
"""
# A healthy conversation is sketched once in dozens of turns, so a fair run needs that many.
TURNS, WARM_TURNS = 120, 10


async def prefill_of(http: aiohttp.ClientSession, prompts, path: str, tenant: str) -> int:
    """Sends the prompts, and returns how many tokens the workers say they computed."""
    total = 0
    for prompt in prompts:
        async with http.post(path, json=prompt.on(path), headers={"x-api-key": tenant}) as reply:
            usage = (await reply.json())["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        total += usage.get("prompt_tokens", usage.get("input_tokens")) - details.get("cached_tokens", 0)
    return total


async def savings(folder: Path, seeds: int, workers: int) -> None:
    cases = [(habit, seed) for habit in WASTEFUL + RARER + HEALTHY for seed in range(seeds)]
    tenants = [f"{habit}-{seed}{state}" for habit, seed in cases for state in ("", "-mended")]
    keys = [f'{{key = "{each}", tenant = "{each}"}}' for each in tenants]
    keys.append('{key = "admin", tenant = "ops", admin = true}')
    (folder / "keys.toml").write_text(f"keys = [{', '.join(keys)}]")
    nats = NatsServer(folder).start()
    try:
        with Deployment(folder, nats.url) as deployment:
            router = deployment.router("--processes", 2, "--api-keys", folder / "keys.toml")
            model = snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=MODEL_FILES)
            pool = ("--block-size", 16, "--num-gpu-blocks", 2**17)
            deployment.worker(
                model, "--engine", "mock", "--num-workers", workers, "--speedup-ratio", 1000, *pool
            )
            await router.says("Serving")
            # A new connection for each request spreads a conversation's turns over the processes.
            connector = aiohttp.TCPConnector(force_close=True)
            async with aiohttp.ClientSession(router.url, connector=connector) as http:
                await check_cases(http, cases)
    finally:
        nats.kill()


async def check_cases(http: aiohttp.ClientSession, cases: list[tuple[str, int]]) -> None:
    ratios, wrong = [], 0
    for habit, seed in cases:
        application, path, tenant = Application(habit, seed), PATHS[seed % 4], f"{habit}-{seed}"
        before = await prefill_of(http, application.prompts(), path, tenant)
        async with http.get("/admin/waste", headers={"x-api-key": "admin"}) as reply:
            findings = [each for each in (await reply.json())["findings"] if each["tenant"] == tenant]
        wrong += bool(findings) == (habit in HEALTHY)
        said, saved = sum(each["tokens"] for each in findings), 0
        if habit not in HEALTHY:
            saved = before - await prefill_of(
                http, application.prompts(mended=True), path, f"{tenant}-mended"
            )
            ratios.append(said / saved)
        places = ", ".join(f"{each['kind']} in {each['place']}" for each in findings) or "nothing"
        print(f"{tenant:22}{path:22}said {said:7,}  saved {saved:7,}  {places}", flush=True)
    print(f"{len(cases)} tenants, {wrong} wrongly named or left out.")
    print(f"The report said {min(ratios):.2f} to {max(ratios):.2f} times what was saved.")


async def cost(folder: Path) -> None:
    download(folder / "model")
    (program := folder / "timed").write_text(TIMED)
    program.chmod(0o700)
    load, path = replace(WORKLOADS["long"], turns=TURNS), program.with_suffix(".json")
    async with fronted_by(partial(kvroute, program), folder / "model", folder) as (url, pids):
        await measure(url, MODEL, pids, load, 0)
        os.kill(pids[0], signal.SIGUSR1)
        await eventually(lambda: path.exists() and path.read_text().endswith("\n"))
    readings = json.loads(path.read_text())[WARM_TURNS * load.clients :]
    spent = {name: (readings[-1][name] - first) / (len(readings) - 1) for name, first in readings[0].items()}
    print(f"A turn takes {1000 * (total := spent.pop('all')):.2f} ms of the router's CPU.")
    for name, seconds in (*spent.items(), ("together", sum(spent.values()))):
        print(f"{name:18}{1e6 * seconds:5.0f} us  {seconds / total:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=("savings", "cost"))
    parser.add_argument("--seeds", type=int, default=4, help="tenants for each habit")
    parser.add_argument("--workers", type=int, default=1, help="with more, placement moves the saving too")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if args.measure == "savings":
            asyncio.run(savings(Path(name), args.seeds, args.workers))
        else:
            asyncio.run(cost(Path(name)))


if __name__ == "__main__":
    main()
