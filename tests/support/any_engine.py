"""For tests that run on the stand-in and on real engines. The fixtures are in tests/engines/conftest.py."""

import secrets

import aiohttp
import pytest

REAL = ("vllm", "sglang")
STAND_INS = ("stand-in-vllm", "stand-in-sglang")


def engine_params(*names):
    """A real engine's tests have its marker, and time for it to start."""
    return [
        pytest.param(
            name, marks=[] if "stand-in" in name else [getattr(pytest.mark, name), pytest.mark.timeout(1800)]
        )
        for name in names
    ]


def on_engines(*names):
    """Runs a test on these only. Without it, a test runs on REAL and STAND_INS."""
    return pytest.mark.parametrize("engine_name", engine_params(*names))


def fresh_ids(count):
    """A prompt that no engine has seen, since real ones keep their caches between tests and runs."""
    return [100 + secrets.randbelow(40_000) for _ in range(count)]


def fresh_text(words):
    """The same, with about one token for each word."""
    choices = ["river", "stone", "window", "garden", "letter", "music", "winter", "bread"]
    return " ".join(secrets.choice(choices) for _ in range(words))


async def ask(engine, path, body):
    """Straight to the engine, past any router."""
    async with aiohttp.request("POST", engine.url + path, json={"model": engine.model, **body}) as reply:
        assert reply.status == 200, await reply.text()
        return await reply.json()


def cached_tokens(reply):
    """From the usage of any of the four APIs. SGLang leaves a zero out."""
    usage = reply["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0
