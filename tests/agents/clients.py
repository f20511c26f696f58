"""The real coding agents, set up as docs/agents.md says, each with a scratch home and a made-up key."""

import asyncio
import json
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

from tests.support.random_model import ENGINES_DIR

KEY = "made-up-key-for-the-tests"
PROGRAMS = Path(os.environ.get("TEST_AGENTS_DIR") or ENGINES_DIR / "agents") / "node_modules"
_TASK = "Run the steps."


class Agent:
    """One client. `path` is the route that it generates on."""

    path: str

    def __init__(self, home, url, context_tokens, idle_limit_ms=None):
        self._home, self._url = home, url
        self._context_tokens, self._idle_limit_ms = context_tokens, idle_limit_ms

    async def run(self):
        """Runs one task to its end, and returns the exit status and all that was printed."""
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "The agents run only where there is no network. Use `make test-agents`."
        (project := self._home / "project").mkdir(parents=True)
        command, variables = self._set_up()
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=project,
            env={"HOME": str(self._home), "TMPDIR": str(self._home), "PATH": os.defpath, **variables},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            printed, _ = await process.communicate()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return process.returncode, printed.decode()

    def _set_up(self):
        """Writes the client's settings, and returns its command and its variables."""
        raise NotImplementedError

    def _write(self, name, text):
        (self._home / name).parent.mkdir(parents=True, exist_ok=True)
        (self._home / name).write_text(text)


def _program(pattern):
    # The packages' install scripts, which only link these, are not run.
    return min(PROGRAMS.glob(pattern), key=lambda path: len(str(path)))


class ClaudeCode(Agent):
    path = "/v1/messages"

    def _set_up(self):
        variables = {
            "ANTHROPIC_BASE_URL": self._url,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(self._context_tokens),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8192",
        }
        if self._idle_limit_ms:
            names = ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS", "API_TIMEOUT_MS")
            variables |= dict.fromkeys(names, str(self._idle_limit_ms))
        program = _program("@anthropic-ai/claude-code-*/claude")
        return [program, "-p", _TASK, "--output-format", "stream-json", "--verbose"], variables


class Codex(Agent):
    path = "/v1/responses"

    def _set_up(self):
        settings = f"""
            model_provider = "kvroute"
            model_context_window = {self._context_tokens}

            [model_providers.kvroute]
            name = "kvroute"
            base_url = "{self._url}/v1"
            env_key = "KVROUTE_KEY"
        """
        if self._idle_limit_ms:
            settings += f"stream_idle_timeout_ms = {self._idle_limit_ms}"
        self._write(".codex/config.toml", settings)
        program = _program("@openai/codex-*/vendor/*/bin/codex")
        return [program, "exec", "--skip-git-repo-check", _TASK], {"KVROUTE_KEY": KEY}


class Opencode(Agent):
    path = "/v1/chat/completions"

    def _set_up(self):
        options = {"baseURL": f"{self._url}/v1", "apiKey": "{env:KVROUTE_KEY}"}
        if self._idle_limit_ms:
            options |= dict.fromkeys(("headerTimeout", "chunkTimeout"), self._idle_limit_ms)
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": options,
            "models": {"coder": {"limit": {"context": self._context_tokens, "output": 8192}}},
        }
        settings = {"model": "kvroute/coder", "provider": {"kvroute": provider}}
        self._write(".config/opencode/opencode.json", json.dumps(settings))
        # With a title, it does not ask the model for one.
        return [_program("opencode-*-*/bin/opencode"), "run", "--title", "Steps", _TASK], {"KVROUTE_KEY": KEY}


AGENTS = {"claude-code": ClaudeCode, "codex": Codex, "opencode": Opencode}
