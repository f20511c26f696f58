"""Real processes: NATS, workers of either kind, and a router with a cap on its memory."""

import json
import os
import resource
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil

from tests.stress.engine import CONTEXT_TOKENS
from tests.support.live_fleet import deployment
from tests.support.long_tokenizer import download
from tests.support.ports import free_port
from tests.support.processes import START_TIMEOUT_S
from tests.support.stand_in_engine import MODEL
from tests.support.waiting import eventually

CAP_BYTES = 1536 * 2**20
CARRIERS = ("tokens", "forward")


@contextmanager
def workers(carrier):
    """The deployment, and the process of its workers or of their sidecar."""
    with deployment() as processes:
        download(model := processes.folder / "model")
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT_TOKENS}))
        if carrier == "tokens":
            flags = ["--engine", "mock", "--model-name", MODEL, "--num-workers", 2, "--num-gpu-blocks", 2**16]
            worker = processes.worker(model, *flags)
        else:
            port = free_port()
            processes.run("-m", "tests.stress.engine", model, port, program=sys.executable)
            worker = processes.worker(model, "--engine", "vllm", "--engine-url", f"http://127.0.0.1:{port}")
        yield processes, worker


@asynccontextmanager
async def capped_router(processes, *flags, max_files=None, blocks_log=False):
    """An allocation beyond the cap fails. With `blocks_log`, its stderr is a full pipe that nobody reads."""
    unread, log = os.pipe()

    def confine():
        resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        if max_files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
        if blocks_log:
            os.dup2(log, 2)

    async def is_ready():
        if router.popen.poll() is not None:
            raise SystemExit(router.log)
        return (await processes.call(router, "/health"))[0] == 200

    router = processes.router(*flags, *["--log-requests"] * blocks_log, preexec_fn=confine)
    try:
        await eventually(is_ready, START_TIMEOUT_S, interval_s=0.1)
        os.set_blocking(log, False)
        with suppress(BlockingIOError):
            while True:
                os.write(log, b".")
        os.set_blocking(log, True)
        yield router
    finally:
        router.kill()
        os.close(unread)
        os.close(log)


def _tree(process):
    root = psutil.Process(process.popen.pid)
    return [root, *root.children(recursive=True)]


def resident_mb(process):
    return sum(each.memory_info().rss for each in _tree(process)) / 2**20


def cpu_s(process):
    return sum(sum(each.cpu_times()[:2]) for each in _tree(process))


def reset_peak(process):
    for each in _tree(process):
        Path(f"/proc/{each.pid}/clear_refs").write_text("5")


def peak_mb(process):
    """By the kernel's own mark, which misses no spike. Of several processes, the sum of their peaks."""
    pages = [Path(f"/proc/{each.pid}/status").read_text() for each in _tree(process)]
    return sum(int(page.partition("VmHWM:")[2].split()[0]) for page in pages) / 1024
