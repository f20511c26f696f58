"""What a user sees in the terminal when a command starts, fails or is interrupted."""

import os
import re
import signal
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.support.processes import KVROUTE, Deployment
from tests.support.waiting import eventually

MOCK = ["builtin", "--engine", "mock"]
HEAVY = {
    "torch",
    "transformers",
    "numpy",
    "fastapi",
    "uvicorn",
    "aiohttp",
    "tokenizers",
    "nats",
    "rich",
    "jinja2",
}
HELLO = {"model": "builtin", "messages": [{"role": "user", "content": "Hello, " * 30}], "max_tokens": 3}


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment


def only_line(*arguments, program=(KVROUTE,), **variables):
    result = subprocess.run(
        [*program, *arguments], capture_output=True, text=True, timeout=120, env=os.environ | variables
    )
    assert result.returncode != 0
    [line] = (result.stdout + result.stderr).splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "cause", "remedy"),
    [
        ("serve ./no-such-folder --http-port 0", "no-such-folder", "folder"),
        ("router", "--nats is missing", "kvroute serve"),
        ("worker --nats http://127.0.0.1:1", "not a NATS address", "nats://"),
        ("serve --http-port 70000", "--http-port", "at most 65535"),
        ("serve --router-temperature nan", "--router-temperature", "at least 0"),
        ("serve --router-mode best", "--router-mode", "round-robin"),
        ("serve --no-such-flag", "--no-such-flag", "--help"),
        ("dance", "dance", "--help"),
    ],
)
def test_a_mistake_gives_one_line_with_cause_and_remedy(arguments, cause, remedy):
    line = only_line(*arguments.split())
    assert cause in line and remedy in line


def test_a_model_that_the_hub_does_not_have_gives_one_line(tmp_path):

    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        line = only_line(
            "serve", "nobody/nothing", "--http-port", "0", HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path)
        )
        hub.shutdown()
    assert "nobody/nothing" in line and "Check" in line


def test_a_port_in_use_is_reported_before_any_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = only_line("serve", KVROUTE_HTTP_PORT=str(taken.getsockname()[1]))
    assert "already in use" in line and "--http-port" in line


def test_a_missing_extra_is_named():
    hide_torch = "import sys; sys.modules['torch'] = None; from kvroute.cli import main; sys.exit(main())"
    line = only_line("serve", "--http-port", "0", program=(sys.executable, "-c", hide_torch))
    assert "torch" in line and "pip install" in line


@pytest.mark.parametrize("command", ["", "serve", "router", "worker"])
def test_help_imports_no_heavy_library(command):
    words = [sys.executable, "-X", "importtime", "-m", "kvroute", *command.split(), "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "usage: kvroute" in result.stdout and "msgspec" in imported
    assert not imported & HEAVY


async def test_an_unreachable_nats_is_reported_once_and_retried(deployment, make_nats):
    nats = make_nats()
    deployment.nats_url = nats.url
    router, worker = deployment.router(), deployment.worker(*MOCK)
    await router.says("Listening")
    await worker.says("Started workers")
    assert (await deployment.call(router, "/health"))[0] == 503
    nats.start()
    await deployment.ready(router, 1)
    for process in (router, worker):
        assert process.log.count(f"Cannot reach NATS at {nats.url}") == 1
    replies = [(await deployment.ask(router, **HELLO))[0] for _ in range(2)]
    assert replies[1].usage.prompt_tokens_details.cached_tokens > 0
    await deployment.check(router)


@pytest.mark.parametrize("moment", ["serving a stream", "starting"])
async def test_ctrl_c_leaves_nothing_running(deployment, moment):
    process = deployment.serve(
        *MOCK, "--num-workers", 2, "--startup-time", 600 if moment == "starting" else 0
    )
    async with deployment.client(process) as client:
        if moment == "starting":

            async def listening():
                return (await deployment.call(process, "/live"))[0] == 200

            await eventually(listening, 60)
        else:
            await process.says("curl ")
            curl = next(line for line in process.log.splitlines() if "curl " in line)
            assert b'"chat.completion"' in subprocess.run(curl, shell=True, capture_output=True).stdout
            await deployment.check(process)
            await anext(
                await client.chat.completions.create(**HELLO | {"max_tokens": 100_000, "stream": True})
            )
        os.killpg(process.popen.pid, signal.SIGINT)
        assert await process.exit_status(10) == 0
    with pytest.raises(ProcessLookupError):
        os.killpg(process.popen.pid, 0)
