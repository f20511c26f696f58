"""Each step against its floor, a batch's throughput and the transfer rate, on random models of real shapes.

python -m benchmarks.gpu [--model llama-8b] [--json]
python -m benchmarks.gpu --model tiny    checks the benchmark itself, on a CPU if need be

It needs nats-server (`make nats-server`) and no model hub.
llama-8b takes 70 GB of the card, and 16 GB in --folder.
"""

import argparse
import asyncio
import json
import multiprocessing
import shlex
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu import engine, servers
from benchmarks.gpu.models import MODELS, Setup


def show(row: dict, as_json: bool) -> None:
    measure, name, *_ = row.values()
    figures = (
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items()
    )
    print(json.dumps(row) if as_json else f"{measure:9}{name:40}{', '.join(list(figures)[2:])}", flush=True)


async def run(setup: Setup, options: argparse.Namespace) -> None:
    # In a process of its own, which gives the whole card back.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        limits, rows = process.submit(engine.measure, setup).result()
    for row in rows:
        show(row, options.json)
    with tempfile.TemporaryDirectory() as logs:
        async for row in servers.measure_kvroute(setup, limits, logs):
            show(row, options.json)
        if options.vllm:
            show(await servers.measure_vllm(options.vllm, setup, limits, logs), options.json)


def main() -> None:
    vllm = shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="llama-8b")
    parser.add_argument("--torch-backend", choices=("auto", "cuda", "plain"), default="auto")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "kvroute-models"))
    parser.add_argument(
        "--vllm",
        default=vllm and f"{shlex.quote(vllm)} serve",
        help="the command that serves a model's folder; `vllm serve` if that is installed, and '' for none",
    )
    parser.add_argument("--json", action="store_true", help="print one object for each figure")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.device_count() else "cpu"
    if device == "cpu" and options.model != "tiny":
        parser.error("there is no GPU here; --model tiny runs without one")
    folder = options.folder / f"{options.model}-{device}"
    asyncio.run(run(Setup(options.model, folder, device, options.torch_backend), options))


if __name__ == "__main__":
    main()
