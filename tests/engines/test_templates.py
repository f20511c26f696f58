"""With real models' chat templates, the router's ids are the engine's, or it notices and asks.

The templates are those in the trl wheel. One real server renders them all, as each call names the template.
SGLang therefore decides by the default model's template whether to hand over a message's parts.
"""

import json
import subprocess
import sys
import zipfile
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from kvroute_protocols.apis import APIS
from kvroute_protocols.blocks import unpack_tokens
from kvroute_router.pipeline.request.caller import Caller
from tests.support.any_engine import REAL, on_engines
from tests.support.conversations import AWKWARD, CALL, CALL_ID, CHAT, SCHEMA, TOOL, parts
from tests.support.engine_site import open_site
from tests.support.random_model import ENGINES_DIR
from tests.support.stand_in_engine import StandInEngine
from tests.support.waiting import eventually

TRL_VERSION = "1.20.0"
TEMPLATES = (
    *("cohere2", "deepseek_r1_distill", "deepseekv3", "gemma3", "gemma4", "glm4moe", "gptoss", "lfm2"),
    *("llama3_1", "llama3_2", "mistral", "nemotron_3_nano", "olmo3_instruct", "phi4", "qwen2_5", "qwen3"),
    *("qwen3_5_think", "qwen3_coder", "qwen3_vl", "smolvlm"),
)


def shapes(text):
    user, system = {"role": "user", "content": text}, {"role": "system", "content": AWKWARD}
    calls = [{"id": CALL_ID, "type": "function", "function": CALL}]
    thought = {"role": "assistant", "content": "Yes.", "reasoning_content": text}
    return {
        "plain": {"messages": [user]},
        "turns": {"messages": [system, user, {"role": "assistant", "content": text}, user]},
        "parts": {"messages": [{"role": "user", "content": parts("Read these notes first.", text)}]},
        "developer": {"messages": [system, {"role": "developer", "content": text}, user]},
        "reasoning": {"messages": [user, thought, user], "reasoning_effort": "low"},
        "tools": {
            "tools": [{"type": "function", "function": {"parameters": SCHEMA, **TOOL}}],
            "messages": [
                user,
                {"role": "assistant", "content": None, "tool_calls": calls},
                {"role": "tool", "tool_call_id": CALL_ID, "content": text},
            ],
        },
    }


@pytest.fixture(scope="session")
def trl_wheel():
    folder = ENGINES_DIR / "trl"
    if not any(folder.glob(f"trl-{TRL_VERSION}-*.whl")):
        download = ["pip", "download", "--no-deps", f"trl=={TRL_VERSION}", "--dest", folder]
        subprocess.run([sys.executable, "-m", *download], check=True)
    with zipfile.ZipFile(next(folder.glob(f"trl-{TRL_VERSION}-*.whl"))) as wheel:
        yield wheel


@pytest.fixture
def renderer(engine_name, real_engines):
    return real_engines("vllm-render" if engine_name == "vllm" else engine_name)[0]


class WithTemplate(StandInEngine):
    """It only describes itself. Its /tokenize is the real server's, and it has no render routes."""

    def __init__(self, real, template):
        super().__init__(real.kind, model=real.model, root=real.root)
        self._real, self._template = real, template

    async def call(self, path, body):
        if "messages" in body and self.kind == "vllm":
            body = body | {"chat_template": self._template}
        elif "messages" in body:
            variables = body.get("chat_template_kwargs") or {}
            body = body | {"chat_template_kwargs": variables | {"chat_template": self._template}}
        async with aiohttp.request("POST", self._real.url + path, json=body) as reply:
            return reply.status, await reply.read()

    async def real_prompt(self, body):
        """By the chat route's own code. None if the engine refuses the chat."""
        if self.kind == "vllm":
            status, reply = await self.call(f"{CHAT}/render", body)
            return json.loads(reply)["token_ids"] if status == 200 else None
        status, reply = await self.call(CHAT, body | {"max_tokens": 1, "return_prompt_token_ids": True})
        return json.loads(reply)["choices"][0]["prompt_token_ids"] if status == 200 else None

    async def _tokenize(self, request):
        if request.path != "/tokenize":
            raise web.HTTPNotFound
        status, reply = await self.call(request.path, await request.json())
        return web.Response(status=status, body=reply)


@on_engines(*REAL)
async def test_the_ids_are_the_engines_or_it_is_asked(renderer, trl_wheel, tmp_path, monkeypatch):
    monkeypatch.setattr("kvroute_router.pipeline.prompts.asking.DEADLINE_S", 60)
    outcomes, wrong = {}, []
    for name in TEMPLATES:
        template = trl_wheel.read(f"trl/chat_templates/{name}.jinja").decode()
        (file := tmp_path / f"{name}.jinja").write_text(template)
        async with WithTemplate(renderer, template) as engine, open_site(tmp_path) as site:
            await site.attach(engine, chat_template=str(file))
            tokens = site.router.pipeline.outside.tokens
            await eventually(lambda site=site: any(model.text for model in site.router.catalog.served()), 120)
            await eventually(lambda tokens=tokens: tokens.is_settled, 120)
            # Trust is earned on plain text, and then put to the test.
            for text in ("Hello.", "Good morning.", f" {AWKWARD}\n"):
                for shape, fields in shapes(text).items():
                    body = {"model": engine.model, **fields}
                    request, _ = await site.router.pipeline.dry_run(
                        APIS[CHAT], json.dumps(body).encode(), Caller(request_id="test")
                    )
                    real = await engine.real_prompt(body)
                    outcomes[name, shape] = "refused" if real is None else request.tokens
                    if real is not None and (request.opaque or unpack_tokens(request.prompt) != real):
                        wrong.append((name, shape, text, request.tokens))
    asked = [case for case, outcome in outcomes.items() if outcome == "engine"]
    print(
        f"\nOn {renderer.kind}, of {len(outcomes)} cases: {dict(Counter(outcomes.values()))}. Asked: {asked}"
    )
    assert not wrong
    assert Counter(outcomes.values())["router"] > len(outcomes) / 2
