"""Starts an engine's own serving code, with any of its parsers, in front of a script instead of a model."""

import asyncio
import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import aiohttp

from tests.support.nats_server import free_port
from tests.support.real_engines import SERVERS

MODEL = "scripted"
# Some families reason only when they are asked to.
_THINKING = json.dumps({"thinking": True, "enable_thinking": True})
_FLAGS = {
    "vllm": "--enforce-eager --disable-log-stats --disable-uvicorn-access-log --disable-fastapi-docs"
    " --enable-prompt-tokens-details",
    "sglang": "--device cpu --attention-backend triton --skip-server-warmup --log-level warning",
}
# An engine takes over a second to describe its API to the sidecar. Its development routes need a real core.
_ENVIRONMENT = {"DISABLE_OPENAPI_DOC": "1", "VLLM_SERVER_DEV_MODE": "0"}


class ScriptedEngine:
    """One process, which runs one server at a time."""

    def __init__(self, kind, log_path):
        self.kind, self._log_path, self.url = kind, log_path, None
        real = SERVERS[kind]
        with log_path.open("ab") as log:
            self._process = subprocess.Popen(
                [real.programs() / "python", Path(__file__).with_name(f"{kind}_server.py")],
                env=real.variables() | _ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )

    async def serve(self, folder, tool_parser, reasoning_parser):
        """Replaces the running server, and returns once the new one is ready."""
        port, is_vllm = free_port(), self.kind == "vllm"
        flags = [
            *("--model" if is_vllm else "--model-path", str(folder), "--served-model-name", MODEL),
            *("--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", *_FLAGS[self.kind].split()),
            *("--default-chat-template-kwargs", _THINKING),
            *("--tool-call-parser", tool_parser, *["--enable-auto-tool-choice"] * is_vllm)
            * bool(tool_parser),
            *("--reasoning-parser", reasoning_parser) * bool(reasoning_parser),
        ]
        self.url = f"http://127.0.0.1:{port}"
        self._process.stdin.write(json.dumps(flags).encode() + b"\n")
        self._process.stdin.flush()
        await asyncio.to_thread(self._process.stdout.readline)
        logged = self._log_path.stat().st_size
        while (
            self._process.poll() is None and b"server has ended" not in self._log_path.read_bytes()[logged:]
        ):
            with suppress(aiohttp.ClientError):
                async with aiohttp.request("GET", self.url + SERVERS[self.kind].ready_path) as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(0.05)
        raise RuntimeError(f"{self.kind} did not start:\n{self._log_path.read_text()[-3000:]}")

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
