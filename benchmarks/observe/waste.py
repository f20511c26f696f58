"""How well the report of wasted prefill predicts, and what it costs, with real processes.

python -m benchmarks.observe.waste savings    # seeded tenants, before and after following the advice
python -m benchmarks.observe.waste cost       # the router's CPU, beside a router that makes no outlines
"""

import argparse
import asyncio
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import aiohttp
from huggingface_hub import snapshot_download

from benchmarks.router import forward_cost
from benchmarks.router.front_cost import compare
from benchmarks.router.front_load import WORKLOADS
from tests.support.applications import HEALTHY, PATHS, RARER, WASTEFUL, Application
from tests.support.long_tokenizer import download
from tests.support.nats_server import NatsServer
from tests.support.processes import KVROUTE, Deployment

# Its template shows tools.
MODEL_FILES = ["*config.json", "tokenizer.json", "chat_template.jinja"]
# With no outline, a request is not examined for waste, and its explanation names no place.
WITHOUT = f"""#!{sys.executable}
import sys
from kvroute.cli import main
from kvroute_router.pipeline import entry
entry.outline_of = lambda *_: None
sys.exit(main())
"""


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


async def cost(folder: Path, workloads: list[str], runs: int) -> None:
    download(folder / "model")
    (without := folder / "without").write_text(WITHOUT)
    without.chmod(0o700)
    # A healthy conversation is sketched once in dozens of turns, so a fair run needs that many.
    WORKLOADS["long"] = replace(WORKLOADS["long"], turns=100)
    sides = {
        name: partial(forward_cost.fronted_by, partial(forward_cost.kvroute, program), folder / "model")
        for name, program in (("with", KVROUTE), ("without", without))
    }
    await compare(sides, workloads, runs, together=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=("savings", "cost"))
    parser.add_argument("--seeds", type=int, default=4, help="tenants for each habit")
    parser.add_argument("--workers", type=int, default=1, help="with more, placement moves the saving too")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if args.measure == "savings":
            asyncio.run(savings(Path(name), args.seeds, args.workers))
        else:
            asyncio.run(cost(Path(name), args.workload or ["long"], args.runs))


if __name__ == "__main__":
    main()
